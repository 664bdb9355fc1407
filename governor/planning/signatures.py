"""Describes operations and values for a model, by their names and types."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from governor.contracts.schema_view import SchemaView
from governor.plan_format.binding import Signature
from governor.planning.names import by_python_name, python_name
from governor.util.error_text import shorten
from governor.util.serialization import fields_as_dict

MAX_LISTED = 12
"""The limit on keys, choices or problems in one list."""
_TYPES = ((bool, "boolean"), (int, "integer"), (float, "number"), (str, "string"), (type(None), "null"))


def describe_value(value: Any, depth: int = 2) -> str:
    """Describe a value's type and keys, without its content."""
    value = fields_as_dict(value)
    if isinstance(value, Mapping) and depth:
        parts = (f"{_format_key(key)}: {describe_value(item, depth - 1)}" for key, item in value.items())
        return f"{{{_join_truncated(parts)}}}"
    if isinstance(value, list | tuple):
        return f"[{describe_value(value[0], depth - 1)}]" if value and depth else "array"
    named = (name for kind, name in (*_TYPES, (Mapping, "object")) if isinstance(value, kind))
    return next(named, type(value).__name__)


def format_operation(name: str, signature: Signature) -> str:
    parameters = ", ".join(_format_fields(signature.input, by_python_name(signature.input.keys), 2, True))
    returns = format_type(signature.output)
    summary = shorten(" ".join(signature.description.strip().split("\n\n")[0].split()), 1000)
    return f"{name}({parameters}){f' -> {returns}' if returns else ''}{f': {summary}' if summary != name else ''}"


def format_type(schema: SchemaView, depth: int = 2, is_input: bool = False) -> str:
    enums = schema.get_all("enum")
    if enums and isinstance(choices := enums[0], list) and choices:
        return _join_truncated((json.dumps(each, ensure_ascii=False, default=str) for each in choices), " | ")
    if schema.keys and depth:
        keys = {_format_key(key): key for key in schema.keys}
        return f"{{{', '.join(_format_fields(schema, keys, depth - 1, is_input))}}}"
    if "array" in schema.types and depth and (items := format_type(schema.child("0"), depth - 1, is_input)):
        return f"[{items}]"
    return " | ".join(name for name in schema.types if name != "null")


def _format_fields(schema: SchemaView, keys: Mapping[str, str], depth: int, is_input: bool) -> Iterator[str]:
    for shown, key in keys.items():
        part = schema.child(key)
        kind, descriptions = format_type(part, depth, is_input), part.get_all("description")[:is_input]
        note = "".join(f" ({shorten(' '.join(str(text).split()), 200)})" for text in descriptions)
        is_optional = is_input and key not in schema.required
        yield f"{shown}{'?' if is_optional else ''}{f': {kind}' if kind else ''}{note}"


def _format_key(key: object) -> str:
    """Quoted if it can be read only in brackets."""
    text = shorten(str(key), 100)
    return text if python_name(text) == text else json.dumps(text, ensure_ascii=False)


def _join_truncated(parts: Iterable[str], separator: str = ", ") -> str:
    first = list(islice(parts, MAX_LISTED + 1))
    return separator.join(first[:MAX_LISTED] + ["..."] * (len(first) > MAX_LISTED))
