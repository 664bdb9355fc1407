"""Reads LlamaIndex's chat messages, and writes those that Governor adds."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from llama_index.core.agent.react.output_parser import parse_action_reasoning_step
from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock

from governor.adapter import Attachment, Passage, PassageRole, RequestedCall
from governor.util.serialization import maybe_parse_json, to_jsonable, to_payload

_ROLES = {"user": "human", "assistant": "ai", "model": "ai", "chatbot": "ai", "developer": "system"}
"""The names that records use."""
_MEDIA: dict[str, tuple[Literal["image", "file", "audio", "video"], str]] = {
    "image": ("image", "image"),
    "audio": ("audio", "audio"),
    "video": ("video", "video"),
    "document": ("file", "data"),
}
"""By the type of a block: its kind of attachment, and the field with its bytes."""
_OBSERVATION = "Observation:"
_MAX_REWORDED = 20
"""The characters that an action may lose in its usual form, which is also the one that is measured."""
_ACTION = re.compile(r"^\s*Action: *([^\s(]+)", re.MULTILINE)


def role_of(message: ChatMessage) -> str:
    return _ROLES.get(message.role.value, message.role.value)


def calls_in(message: ChatMessage) -> list[RequestedCall]:
    """The tool calls of a reply, with text for arguments that are not JSON. Older integrations have no blocks."""
    blocks = [each for each in message.blocks if isinstance(each, ToolCallBlock)]
    found = [(each.tool_call_id, each.tool_name, each.tool_kwargs) for each in blocks]
    for each in () if found else to_jsonable(message.additional_kwargs.get("tool_calls")) or ():
        if isinstance(each, dict):
            fields = {**each, **(each.get("function") or {})}
            name, args = (
                _first(fields, "name", "tool_name"),
                _first(fields, "arguments", "input", "tool_kwargs"),
            )
            found.append((_first(fields, "id", "tool_id"), str(name), args))
    return [RequestedCall(id, name, maybe_parse_json(args or {})) for id, name, args in found]


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next(filter(None, map(fields.get, keys)), None)


def actions_in(message: ChatMessage) -> list[str]:
    """The tools that a ReAct agent's reply names in its text."""
    return _ACTION.findall(message.content or "") if role_of(message) == "ai" else []


def _action_of(message: ChatMessage) -> Any:
    try:
        return parse_action_reasoning_step(message.content or "") if len(actions_in(message)) == 1 else None
    except Exception:  # The agent will ask for it again.
        return None


def action_call(message: ChatMessage) -> list[RequestedCall]:
    """The call in a ReAct agent's reply, if it has one."""
    step = _action_of(message)
    return [] if step is None else [RequestedCall(None, step.action, step.action_input)]


def is_observation(message: ChatMessage) -> bool:
    """Whether it is a tool's result as a ReAct agent gives it, in the user's role."""
    return role_of(message) == "human" and (message.content or "").startswith(_OBSERVATION)


def reply_id(message: ChatMessage) -> str:
    """A reply has no id, so it goes by what a later prompt repeats of it."""
    calls = [each.id or each.name for each in calls_in(message)] or actions_in(message)
    return calls[0] if calls else to_payload(message.content).hash


def as_data(message: ChatMessage) -> dict[str, Any]:
    """What a model reads of a message. Call ids differ from run to run, and are left out."""
    others = [each for each in message.blocks if not isinstance(each, TextBlock | ToolCallBlock)]
    content: Any = message.content or ""
    if others:
        content = [{"type": "text", "text": content}, *map(_block_data, others)]
    requested = calls_in(message)
    # A ReAct agent repeats an action in its own words. With one form for both, it is known for the same reply.
    action = None if others or requested else _action_of(message)
    if action is not None and len(action.get_content()) + _MAX_REWORDED >= len(content):
        content, requested = action.get_content(), action_call(message)
    calls = [{"name": each.name, "args": each.args} for each in requested]
    role = "tool" if is_observation(message) else role_of(message)
    return {"role": role, "content": content, **({"tool_calls": calls} if calls else {})}


def _block_data(block: Any) -> Any:
    if block.block_type in _MEDIA:
        return {"type": block.block_type, "hash": to_payload(dict(block)).hash}
    return to_jsonable(dict(block))


def uncounted_parts(message: ChatMessage) -> tuple[list[Attachment], int]:
    """What a prompt is charged for beside `as_data`: attachments, and the bytes of call ids."""
    media = ((each, *_MEDIA[each.block_type]) for each in message.blocks if each.block_type in _MEDIA)
    attachments = [Attachment(kind, _encoded(getattr(block, field))) for block, kind, field in media]
    return attachments, 2 * len(answered_id(message) or "")


def _encoded(data: Any) -> str | None:
    """A block keeps its bytes as base64."""
    return data.decode(errors="replace") if isinstance(data, bytes) else None


def answered_id(message: ChatMessage) -> str | None:
    return message.additional_kwargs.get("tool_call_id") if role_of(message) == "tool" else None


def passages_of(
    messages: Sequence[ChatMessage], start: int, human: PassageRole, *, results_are_known: bool
) -> Iterator[Passage]:
    """Those of the messages from `start` on. `human` is the role of the user's.

    A message does not say whether its tool failed, so where the steps that made the results `are_known`,
    only those steps can ground an argument.
    """
    for index in range(start, len(messages)):
        role, text = role_of(message := messages[index]), message.content or ""
        if role in ("system", "human"):
            yield Passage(human if role == "human" else "prompt", text)
        elif role == "ai" and not results_are_known and _OBSERVATION in text:
            # A ReAct agent's memory has its tools' results inside its replies, where a model can imitate them.
            yield from (Passage("result", text, name, failed=True) for name in actions_in(message))
        elif role in ("tool", "function") and not (results_are_known and is_failure_report(text)):
            call = _call_answered(messages, index)
            yield Passage("result", text, call and call.name, call and call.args, results_are_known)


def _call_answered(messages: Sequence[ChatMessage], index: int) -> RequestedCall | None:
    wanted = answered_id(messages[index])
    earlier = (call for before in range(index - 1, -1, -1) for call in calls_in(messages[before]))
    return next((call for call in earlier if call.id == wanted), None)


def with_user_message(
    history: Iterable[ChatMessage] | None, message: ChatMessage | str | None
) -> list[ChatMessage]:
    messages = list(history or ())
    if message:
        messages.append(ChatMessage(message) if isinstance(message, str) else message)
    return messages


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(to_jsonable(value), ensure_ascii=False)


def failure_report(content: Mapping[str, Any]) -> str:
    return json.dumps(content, ensure_ascii=False)


def is_failure_report(text: str) -> bool:
    """Whether it is the text in which Governor reports a failure to the model."""
    return text.startswith('{"status": "error", "code": ')


def assistant_message(text: str) -> ChatMessage:
    return ChatMessage(role="assistant", content=text)
