"""Leaves out the parts of a value that a JSON Schema does not look at, since the validator copies all it is given."""

from collections.abc import Callable
from typing import Any

_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema"}
_OF_KEYS = {"type", "required", "properties", "minProperties", "maxProperties", "additionalProperties"}
_EMPTY: dict[type, Any] = {str: "", list: [], dict: {}}


def pruner(schema: Any) -> Callable[[Any], Any]:
    """A function of a value, whose result matches `schema` only if the value does."""
    keywords = schema.keys() - _ANNOTATIONS if isinstance(schema, dict) else set()
    if not keywords:
        return _nothing
    if keywords == {"type"}:
        return lambda value: _EMPTY.get(type(value), value)
    if not keywords <= _OF_KEYS:
        return lambda value: value
    named = {name: pruner(each) for name, each in schema.get("properties", {}).items()}
    other = pruner(schema.get("additionalProperties"))

    def prune(value: Any) -> Any:
        if type(value) is not dict:
            return value
        return {key: named.get(key, other)(item) for key, item in value.items()}

    return prune


def _nothing(value: Any) -> None:
    return None
