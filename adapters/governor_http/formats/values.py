"""Reads JSON that may have any shape. A value of the wrong type counts as absent."""

import json
import math
from typing import Any


def dig(value: Any, *path: str | int) -> Any:
    """The value at a path of keys and indexes, or `None`."""
    for step in path:
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and isinstance(step, int) and step < len(value):
            value = value[step]
        else:
            return None
    return value


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    """A list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def as_dicts(value: Any) -> list[dict[str, Any]]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def as_count(value: Any) -> int:
    """A positive number as an integer, or else 0. Some APIs take numbers in strings."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return 0
    return math.ceil(value) if 0 < value < math.inf else 0


def as_json(value: Any) -> str | None:
    """A tool call's arguments as the text that the model wrote."""
    return None if not value else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def pick(body: dict[str, Any], *keys: str) -> dict[str, Any]:
    """The members with these keys that are not empty."""
    return {key: body[key] for key in keys if body.get(key)}


def has_roles(messages: Any) -> bool:
    """Whether this is a list of chat messages."""
    return isinstance(messages, list) and as_text(dig(messages, 0, "role")) is not None


def inline_data(value: Any) -> str | None:
    """A data URL or base64 as it is, and `None` for an address that the provider fetches."""
    text = as_text(value)
    return None if text is None or "://" in text[:16] else text
