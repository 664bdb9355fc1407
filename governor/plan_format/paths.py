"""The path of a reference, such as `.rows[-1]["Unit Price"]`: reading it, writing it and following it."""

import re
from collections.abc import Container, Mapping
from types import EllipsisType
from typing import Any

from governor.errors import PlanError
from governor.util.error_text import did_you_mean, quoted
from governor.util.serialization import fields_as_dict, maybe_parse_json

EVERY = ...
"""`[*]`. Any string could be a key."""
KeyPath = tuple[str | EllipsisType, ...]

_QUOTED = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
BRACKETS = rf"\[ *+(?:-?\d++|\*|{_QUOTED}) *+\]"
_PART = re.compile(rf"\.([^.\[]++)|\[ *+(-?\d++|\*|{_QUOTED})")
_INDEX = re.compile(r"-?[0-9]{1,18}")


def parse_path(text: str) -> KeyPath:
    """`text` is a series of `.key` and `BRACKETS`."""
    return tuple(key or _in_brackets(inside) for key, inside in _PART.findall(text))


def _in_brackets(text: str) -> str | EllipsisType:
    if text[0] in "'\"":
        return re.sub(r"""\\(["'\\])""", r"\1", text[1:-1])
    return EVERY if text == "*" else text


def format_path(path: KeyPath) -> str:
    return "".join(map(_format_part, path))


def _format_part(part: str | EllipsisType) -> str:
    if part is EVERY:
        return "[*]"
    if re.fullmatch(r"-\d+", part):
        return f"[{part}]"
    return (
        f".{part}" if re.fullmatch(r"[\w-]+", part) else "['{}']".format(re.sub(r"['\\]", r"\\\g<0>", part))
    )


def first_key(path: KeyPath, keys: Container[str]) -> tuple[str | EllipsisType, KeyPath]:
    """The first key of a path and the rest. A key with dots, such as `1. open`, has been read as several."""
    for length in range(1, len(path) + 1):
        if path[length - 1] is EVERY:
            break
        if (key := ".".join(map(str, path[:length]))) in keys:
            return key, path[length:]
    return path[0], path[1:]


def follow_path(value: Any, path: KeyPath, name: str) -> Any:
    """The part of `value` at `path`. Only keys, indexes and fields are followed. `name` is `value`'s, for errors."""
    while path:
        value = fields_as_dict(maybe_parse_json(value))
        part, path = first_key(path, value if isinstance(value, Mapping) else ())
        if part is EVERY:
            if not isinstance(value, list | tuple):
                raise PlanError(f"{quoted(name)} is not a list, so it has no `[*]`. {_describe(value)}")
            return [follow_path(row, path, f"{name}.{at}") for at, row in enumerate(value)]
        index = int(part) if _INDEX.fullmatch(part) else None
        if isinstance(value, Mapping) and (part in value or (index is not None and index in value)):
            value = value[part if part in value else index]
        elif isinstance(value, list | tuple) and index is not None and -len(value) <= index < len(value):
            value = value[index]
        else:
            has_keys = isinstance(value, Mapping) and value
            hint = did_you_mean(part, map(str, value)) if has_keys else _describe(value)
            raise PlanError(f"{quoted(name)} has no {quoted(part)}. {hint}")
        name += _format_part(part)
    return value


def _describe(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        return f"It is a {type(value).__name__} of length {len(value)}."
    return f"Its type is {type(value).__name__}."
