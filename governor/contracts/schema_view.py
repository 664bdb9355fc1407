"""Lenient questions about a JSON Schema: its types, keys and children. What is not explicit allows anything."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from typing import Any

from governor.contracts.schema_model import SCHEMA_ERRORS, SchemaDocument
from governor.util.threads import cached_property


class SchemaView:
    def __init__(self, *schemas: Any, root: Any = None) -> None:
        """A view of the union of `schemas`. References are resolved in `root`, by default the first."""
        self._root = schemas[0] if root is None else root
        self._schemas = schemas

    @cached_property
    def options(self) -> list[dict[str, Any]]:
        """For each alternative, the outermost part that describes the value."""
        by_identity = {id(each): each for schema in self._schemas for each in self._options_of(schema)}
        return list(by_identity.values())

    def _options_of(self, schema: Any) -> list[dict[str, Any]]:
        if not _delegates(schema):
            return [schema if isinstance(schema, dict) else {}]
        with suppress(*SCHEMA_ERRORS):
            if alternatives := SchemaDocument(self._root).alternatives([schema]):
                return [next(filterfalse(_delegates, each.parts), {}) for each in alternatives]
        return [{}]

    @cached_property
    def types(self) -> tuple[str, ...]:
        """Empty for any type."""
        named = [_types(option) for option in self.options]
        return tuple(dict.fromkeys(name for each in named for name in each)) if all(named) else ()

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(key for option in self.options for key in _properties(option)))

    @cached_property
    def required(self) -> tuple[str, ...]:
        first, *others = (_as_list(option.get("required")) for option in self.options)
        return tuple(key for key in first if all(key in other for other in others))

    def get_all(self, keyword: str) -> list[Any]:
        schemas = (*self._schemas, *self.options)
        return [each[keyword] for each in schemas if isinstance(each, dict) and keyword in each]

    def allows_key(self, key: str) -> bool:
        """An object that lists its properties has no others, unless it says so."""
        return any(_allows_key(option, key) for option in self.options)

    def child(self, key: str) -> "SchemaView":
        parts = [_child_schema(option, key) for option in self.options if _allows_key(option, key)]
        return SchemaView(*parts or [True], root=self._root)

    def accepts_any(self, types: Iterable[str]) -> bool:
        """Whether a value of one of these types could be valid. A number may turn out to be whole."""
        actual = {each.replace("integer", "number") for each in types}
        expected = {each.replace("integer", "number") for each in self.types}
        return not actual or not expected or not actual.isdisjoint(expected)


ANY_VALUE = SchemaView(True)


def has_plain_ref(schema: dict[str, Any]) -> bool:
    """Whether the schema has a local `$ref` with no escape or array index in it."""
    return bool(re.fullmatch(r"#(/(?!\d+(/|$))[^/~%]*)*", str(schema.get("$ref"))))


def _delegates(schema: Any) -> bool:
    """Whether the schema leaves the description of the value to one reference or union."""
    if not isinstance(schema, dict) or not schema.keys().isdisjoint(("type", "properties", "allOf")):
        return False
    return has_plain_ref(schema) + ("anyOf" in schema) + ("oneOf" in schema) == 1


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _types(option: dict[str, Any]) -> list[str]:
    named = option.get("type")
    return [named] if isinstance(named, str) else [each for each in _as_list(named) if isinstance(each, str)]


def _properties(option: dict[str, Any]) -> dict[str, Any]:
    found = option.get("properties")
    return found if isinstance(found, dict) else {}


def _allows_key(option: dict[str, Any], key: str) -> bool:
    types = _types(option)
    if key in _properties(option) or ("array" in types and key.removeprefix("-").isdecimal()):
        return True
    if types and "object" not in types:
        return False
    open_keywords = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if")
    return "properties" not in option or any(option.get(each, False) is not False for each in open_keywords)


def _child_schema(option: dict[str, Any], key: str) -> Any:
    if key in _properties(option):
        return option["properties"][key]
    if "prefixItems" in option or "patternProperties" in option:
        return True
    return option.get("items" if "array" in _types(option) else "additionalProperties", True)
