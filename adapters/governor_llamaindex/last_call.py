"""The prompt and the reply of the last call of `wrap_up`, which offers no tools."""

from collections.abc import Sequence

from llama_index.core.base.llms.types import ChatMessage

from governor.adapter import LAST_CALL_NOTE, NO_ANSWER, cut_text, tool_result_text
from governor_llamaindex.messages import (
    actions_in,
    answered_id,
    as_text,
    assistant_message,
    calls_in,
    is_observation,
    role_of,
)


def transcript(messages: Sequence[ChatMessage], limit: int | None) -> list[ChatMessage]:
    """The conversation with its tool calls as text. Their arguments and results are cut to `limit` characters."""
    calls: dict[str | None, str] = {}
    written = []
    for message in messages:
        role, text = role_of(message), message.content or ""
        if requested := calls_in(message):
            calls |= {each.id: f"{each.name} {cut_text(as_text(each.args), limit)}" for each in requested}
            written += [assistant_message(text)] if text.strip() else []
        elif role == "tool" or is_observation(message):
            called = calls.get(answered_id(message), "a tool")
            written.append(ChatMessage(tool_result_text(called, text, limit)))
        else:
            written.append(message)
    return [*written, ChatMessage(LAST_CALL_NOTE)]


def without_tool_calls(reply: ChatMessage) -> ChatMessage:
    """A model can call a tool that it was not offered, and nothing would answer that call."""
    if actions_in(reply):
        return assistant_message(NO_ANSWER)
    return assistant_message(reply.content or NO_ANSWER) if calls_in(reply) else reply
