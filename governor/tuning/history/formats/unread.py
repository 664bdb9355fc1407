"""Finds tool calls in what no format has read, so that such a record is an error and not a run without calls."""

import re
from typing import Any

from governor.tuning.history.messages import MessageError, plain_name
from governor.util.serialization import maybe_parse_json

_CALL = re.compile(
    r"(tool|function)(use|call|invocation|request|result|response)s?(block|part|content|chunks)?"
)
_REPR = re.compile(r"\b\w*(ToolUseBlock|ToolCall|FunctionCall)\(\s*\w+=|'type': 'tool_use'|'toolUse': {")
_SERIALIZED_LIST = re.compile(r"\[\s*({|\w+\()")
_CONTAINERS = ("content", "contents", "contentblocks", "parts", "blocks", "items", "message")
_MAX_DEPTH = 6


def reject_unread_calls(value: Any) -> None:
    """`value` is a message, or its content."""
    if (name := _find_call(value, _MAX_DEPTH, in_list=False)) is not None:
        raise MessageError(
            f"has a tool call or result that cannot be read, as `{name:.40}`. "
            "Save it as the provider's API gives it, with model_dump() for an SDK's objects"
        )


def _find_call(value: Any, depth: int, *, in_list: bool) -> str | None:
    if isinstance(value, str):
        if not (in_list or _SERIALIZED_LIST.match(value)):
            return None
        if not isinstance(parsed := maybe_parse_json(value), dict | list):
            return found[0] if (found := _REPR.search(value)) else None
        value = parsed
    if isinstance(value, dict):
        if name := next((name for key, item in value.items() if (name := _call_name(key, item))), None):
            return name
        children = [(item, False) for key, item in value.items() if plain_name(key) in _CONTAINERS]
    else:
        children = [(item, True) for item in value] if isinstance(value, list) else []
    names = (_find_call(child, depth - 1, in_list=listed) for child, listed in children if depth)
    return next(filter(None, names), None)


def _call_name(key: str, value: Any) -> str | None:
    name = plain_name(key)
    if name.endswith(("type", "kind")) and isinstance(value, str):
        return value if _CALL.fullmatch(plain_name(value)) or value.startswith("tool-") else None
    if _CALL.fullmatch(name) and (data := maybe_parse_json(value)):
        return key if isinstance(data, dict | list) or _REPR.search(str(data)) else None
    return None
