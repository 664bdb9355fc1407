"""The request and the reply of the last call of `wrap_up`, which offers no tools."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, merge_message_runs

from governor.adapter import MIN_CUT_CHARACTERS, NO_ANSWER, cut_text, tool_result_text
from governor_langchain.messages import as_message, as_text, name_of_tool
from governor_langchain.structured_output import AnswerFormat

_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "tool_config", "functions", "function_call")


def without_tools(params: Mapping[str, Any], answer_format: AnswerFormat | None) -> dict[str, Any]:
    """A tool that stands for a structured answer is kept."""
    names = answer_format.tool_names if answer_format is not None else ()
    if not names:
        return {key: value for key, value in params.items() if key not in _TOOL_KEYS}
    kept = [tool for tool in params.get("tools") or () if name_of_tool(tool) in names]
    return {**params, "tools": kept} if kept else dict(params)


def without_tool_calls(reply: AIMessage, answer_format: AnswerFormat | None) -> AIMessage:
    """A model can call a tool that it was not offered, and nothing would answer that call."""
    names = answer_format.tool_names if answer_format is not None else ()
    if all(call["name"] in names for call in reply.tool_calls) and not reply.invalid_tool_calls:
        return reply
    calls = [call for call in reply.tool_calls if call["name"] in names]
    text = str(reply.text) or ("" if calls else NO_ANSWER)
    update = {"content": text, "tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": {}}
    return reply.model_copy(update=update)


class ToolTranscript:
    """A conversation with its tool calls as text, which every provider accepts in a request without tools.

    Bedrock rejects tool blocks there, and has no way to offer tools but forbid their use.
    """

    def __init__(self, messages: Sequence[Any]) -> None:
        self._messages = [as_message(each) or each for each in messages]

    @property
    def has_results(self) -> bool:
        return any(isinstance(each, ToolMessage) for each in self._messages)

    def reply_ids(self) -> list[str]:
        return [str(each.id) for each in self._messages if isinstance(each, AIMessage)]

    def messages(self, limit: int | None, note: str | None) -> list[BaseMessage]:
        """Each call's arguments and result are cut to `limit` characters. `note` comes last."""
        return merge_message_runs([*self._rewrite(limit), *([HumanMessage(note)] if note else [])])

    def size(self, limit: int | None) -> int:
        return sum(len(each.text) for each in self._rewrite(limit))

    def limit_for(self, size: float) -> int:
        """The highest limit at which the text has at most `size` characters, or else the lowest that there is."""
        limits = range(MIN_CUT_CHARACTERS + 1, int(size))
        return MIN_CUT_CHARACTERS + bisect_right(limits, size, key=self.size)

    def _rewrite(self, limit: int | None) -> Iterator[BaseMessage]:
        """Calls are shown with their results, and not in the model's turn, where it would imitate them."""
        calls: dict[str | None, str] = {}
        for message in self._messages:
            if isinstance(message, AIMessage):
                for call in message.tool_calls:
                    calls[call["id"]] = f"{call['name']} {cut_text(as_text(call['args']), limit)}"
                if message.text.strip():
                    yield AIMessage(str(message.text))
            elif isinstance(message, ToolMessage):
                called = calls.get(message.tool_call_id) or message.name or "a tool"
                text = str(message.text) or ("[not text]" if message.content else "")
                yield HumanMessage(tool_result_text(called, text, limit))
            else:
                yield message
