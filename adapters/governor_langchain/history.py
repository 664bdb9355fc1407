"""Reads who wrote each message that a call is given, for the rules on where data came from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ChatMessage

from governor.adapter import Passage, PassageRole
from governor.util.serialization import to_jsonable, to_payload
from governor_langchain.compat.task import GraphTask
from governor_langchain.messages import REFUSAL_METADATA, as_message, join_text_blocks
from governor_langchain.state import fields_of

_ROLES = ("user", "human", "assistant", "ai", "system", "developer")

Seen = dict[int, Any]
"""The messages that have been read, by identity. They are kept so that no other object gets their id."""


def is_history(key: str, value: Any) -> bool:
    """Whether a value in a state or an input is a list of messages."""
    if key == "messages":
        return True
    last = value[-1] if isinstance(value, list | tuple) and value else None
    if isinstance(last, list | tuple):
        return len(last) == 2 and isinstance(last[0], str) and last[0] in _ROLES
    return isinstance(last, BaseMessage) or (isinstance(last, dict) and {"role", "content"} <= last.keys())


def histories_in(state: Any) -> Iterator[Sequence[Any]]:
    for key, value in (fields_of(state) or {"": state}).items():
        if is_history(key, value):
            yield value if isinstance(value, list) or key != "messages" else [value]


def read_new(history: Sequence[Any], seen: Seen, human: PassageRole) -> Iterator[Passage]:
    """The passages of the messages that are not in `seen`. Of a history that has only grown, the rest is not read."""
    start = len(history) if history and id(history[0]) in seen else 0
    while start and id(history[start - 1]) not in seen:
        start -= 1
    return read_from(history, start, seen, human)


def read_from(history: Sequence[Any], start: int, seen: Seen, human: PassageRole) -> Iterator[Passage]:
    """`human` is the role of the messages that have the user's role."""
    for index in range(start, len(history)):
        if id(item := history[index]) not in seen:
            seen[id(item)] = item
            if (message := as_message(item)) is not None:
                yield from _passages_of(message, history, index, human)
            elif isinstance(item, dict) and item.get("role") in (
                "tool",
                "function",
            ):  # It has no call id, say.
                name = item["name"] if isinstance(item.get("name"), str) else None
                yield Passage("result", to_jsonable(item.get("content")), name)


def _passages_of(
    message: BaseMessage, history: Sequence[Any], index: int, human: PassageRole
) -> Iterator[Passage]:
    role = message.role if isinstance(message, ChatMessage) else message.type
    role = role.removesuffix("MessageChunk").lower()
    if role in ("system", "developer"):
        yield Passage("prompt", message.text)
    elif role in ("human", "user"):
        is_summary = message.additional_kwargs.get("lc_source") == "summarization"
        yield Passage("message" if is_summary else human, message.text)
        for block in _blocks(message, "tool_result"):  # Anthropic's format
            name, args = _find_call(history, index, block.get("tool_use_id"))
            content = join_text_blocks(to_jsonable(block.get("content")))
            yield Passage("result", content, name, args, bool(block.get("is_error")))
    elif role in ("tool", "function") and not REFUSAL_METADATA.items() <= message.response_metadata.items():
        name, args = _find_call(history, index, getattr(message, "tool_call_id", None))
        failed = getattr(message, "status", None) == "error"
        for tool in dict.fromkeys(filter(None, (name, message.name))) or [None]:
            yield Passage("result", message.text, tool, args, failed)


def _blocks(message: BaseMessage, kind: str) -> list[dict[str, Any]]:
    content = message.content if isinstance(message.content, list) else ()
    return [block for block in content if isinstance(block, dict) and block.get("type") == kind]


def _find_call(history: Sequence[Any], index: int, call_id: str | None) -> tuple[str | None, Any]:
    """The name and arguments of the call that a result answers. Ids are reused, so it is the nearest."""
    for before in range(index - 1, -1, -1) if call_id else ():
        if isinstance(reply := as_message(history[before]), AIMessage):
            calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls, *_blocks(reply, "tool_use")]
            for call in calls:
                if call.get("id") == call_id:
                    return str(call.get("name") or "") or None, call.get("args", call.get("input"))
    return None, None


def batch_of(task: GraphTask, call_id: str, name: str, args: Mapping[str, Any]) -> str | None:
    """A name for the reply in the task's state that requests exactly this call."""
    for history in histories_in(task.state()):
        replies = (each for each in map(as_message, reversed(history)) if isinstance(each, AIMessage))
        if (reply := next(replies, None)) is not None:
            calls = [(each["id"], each["name"], each["args"]) for each in reply.tool_calls]
            if (call_id, name, args) in calls:
                return to_payload([task.graph, task.superstep, reply.id, calls]).hash
    return None
