"""Reading LangChain's messages, and writing those that close a conversation."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages

from governor.adapter import Attachment, RunHandle
from governor.util.serialization import maybe_parse_json, to_jsonable, to_payload

SUPERSEDED = "New input came while this turn was waiting for a person, so check what has been done."
LEFT_UNFINISHED = (
    "New input came before this call had ended, and its outcome is unknown. Check whether it took effect."
)
REFUSAL_METADATA = {"governor": "refusal"}
"""Marks an answer that has nothing from its tool in it. A tool could imitate the text of one."""
_ATTACHMENTS: dict[str, Literal["image", "file", "audio", "video"]] = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("file", "input_file", "document", "media"), "file"),
    **dict.fromkeys(("audio", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
}


def as_message(item: Any) -> BaseMessage | None:
    if isinstance(item, BaseMessage):
        return item
    try:
        return convert_to_messages([item])[0]
    except (ValueError, NotImplementedError, KeyError, TypeError, AttributeError):
        return None  # LangChain will say what is wrong with it.


def is_message(item: Any) -> bool:
    return _base_class(type(item)) is not None


def _find_base_class(kind: type) -> type | None:
    return next((each for each in (AIMessage, ToolMessage, BaseMessage) if issubclass(kind, each)), None)


_base_class: Callable[[type], type | None] = functools.lru_cache(maxsize=256)(_find_base_class)
"""Cached, since `isinstance` is slow for pydantic's classes."""


def as_data(item: Any) -> Any:
    """What a model reads of a message. Ids and usage differ from run to run, and are left out."""
    if (base := _base_class(type(item))) is None:
        if (message := as_message(item)) is None:
            return item
        item, base = message, _base_class(message.__class__)
    content = item.content
    data: dict[str, Any] = {
        "role": _role(item.type),
        "content": content if isinstance(content, str) else [_without_bytes(block) for block in content],
    }
    if item.name:
        data["name"] = item.name
    if base is AIMessage:
        if calls := [*item.tool_calls, *item.invalid_tool_calls]:
            data["tool_calls"] = [{"name": call["name"], "args": call["args"]} for call in calls]
        elif legacy := item.additional_kwargs.get("function_call"):
            data["function_call"] = legacy
    elif base is ToolMessage and item.status == "error":
        data["status"] = "error"
    return data


@functools.lru_cache(maxsize=64)
def _role(kind: str) -> str:
    return kind.removesuffix("MessageChunk").lower()


def uncounted_parts(item: Any) -> tuple[Sequence[Attachment], int]:
    """What a prompt is charged for beside `as_data`: attachments, and the bytes of call ids."""
    if (base := _base_class(type(item))) is None:
        if (item := as_message(item)) is None:
            return (), 0
        base = _base_class(item.__class__)
    # An id is sent once in the call, and once in its answer.
    ids = 2 * len(item.tool_call_id) if base is ToolMessage else 0
    if isinstance(content := item.content, str):
        return (), ids
    return [_as_attachment(block, kind) for block in content if (kind := _attachment_type(block))], ids


def _attachment_type(block: Any) -> str | None:
    if not isinstance(block, dict):
        return None
    kind = (
        next(iter(block)) if len(block) == 1 and "type" not in block else block.get("type")
    )  # Bedrock's has none.
    return kind if isinstance(kind, str) and kind in _ATTACHMENTS else None


def _as_attachment(block: Any, kind: str) -> Attachment:
    """Reads LangChain's standard blocks, and the providers' own, which nest the same fields more deeply."""
    fields = dict(block)
    for key in (kind, "source", "extras"):
        if isinstance(inner := fields.get(key), dict):
            fields |= inner
    data = next(filter(None, map(fields.get, ("base64", "data", "file_data", "bytes", "url"))), None)
    mime_type = next(filter(None, map(fields.get, ("mime_type", "media_type", "format"))), None)
    if isinstance(text := fields.get("text") or data, str) and "text" in map(
        fields.get, ("type", "source_type")
    ):
        data, mime_type = text.encode(errors="replace"), "text/plain"
    return Attachment(_ATTACHMENTS[kind], data, mime_type, fields.get("detail") == "low")


def _without_bytes(block: Any) -> Any:
    if kind := _attachment_type(block):
        return {"type": kind, "hash": to_payload(block).hash}
    return block


def join_text_blocks(content: Any) -> Any:
    """Content that is nothing but blocks of text, as MCP tools return, as that text."""
    if isinstance(content, list) and content and all(map(_is_text, content)):
        return "\n".join(block["text"] for block in content)
    return content


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(to_jsonable(value), ensure_ascii=False)


def _is_text(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "text" and isinstance(block.get("text"), str)


def history_of(state: Any) -> list[Any] | None:
    messages = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", None)
    return messages if isinstance(messages, list) else None


def error_message(content: Mapping[str, Any], call_id: str, name: str, *, ran: bool = False) -> ToolMessage:
    text, metadata = json.dumps(content, ensure_ascii=False), {} if ran else dict(REFUSAL_METADATA)
    return ToolMessage(text, tool_call_id=call_id, name=name, status="error", response_metadata=metadata)


def is_failure_report(result: Any) -> bool:
    """Whether a tool's result is one in which Governor reports a failure to the model."""
    text = result.content if isinstance(result, ToolMessage) and result.status == "error" else result
    if not (isinstance(text, str) and text.startswith('{"status": "error", "code": ')):
        return False
    return isinstance(data := maybe_parse_json(text), dict) and "error_message" in data


def closing_messages(
    history: Sequence[Any], run: RunHandle, code: str, reason: str, *, finish: bool
) -> list[BaseMessage]:
    """An answer to each open tool call and, to `finish`, a last message that says why."""
    answered, closing = set(), []
    for message in map(as_message, reversed(history)):
        if isinstance(message, ToolMessage):
            answered.add(message.tool_call_id)
            continue
        if isinstance(message, AIMessage):
            for call in (*message.tool_calls, *message.invalid_tool_calls):
                if call["id"] and call["id"] not in answered:
                    ran = run.tool_call_ran(call["id"])
                    prefix = "This call ran, but its result was lost. " if ran else "This call did not run. "
                    text = reason if reason in (SUPERSEDED, LEFT_UNFINISHED) else prefix + reason
                    content = {"status": "error", "code": code, "error_message": text}
                    closing.append(error_message(content, call["id"], call["name"] or ""))
        break
    return [*closing, AIMessage(reason)] if finish else [*closing]


def answer_superseded_calls(history: list[Any]) -> list[Any]:
    """The history with an answer to each call that new input replaced while it waited for a person."""
    repaired: list[Any] = []
    waiting: dict[str, str] = {}
    for item in history:
        if isinstance(message := as_message(item), ToolMessage):
            waiting.pop(message.tool_call_id, None)
        elif message is not None and not (waiting and _has_tool_results(message)):
            content = {"status": "error", "code": "APPROVAL_DENIED", "error_message": SUPERSEDED}
            repaired += [error_message(content, *call) for call in waiting.items()]
            waiting = {call["id"]: call["name"] for call in getattr(message, "tool_calls", ()) if call["id"]}
        else:
            waiting = {}
        repaired.append(item)
    return repaired if len(repaired) > len(history) else history


def _has_tool_results(message: BaseMessage) -> bool:
    """In Anthropic's format, a message in the user's role answers tool calls."""
    return any(isinstance(block, dict) and block.get("type") == "tool_result" for block in message.content)


def name_of_tool(tool: Any) -> str | None:
    """Of a tool as it is bound to a model."""
    return tool.get("function", tool).get("name") if isinstance(tool, dict) else None
