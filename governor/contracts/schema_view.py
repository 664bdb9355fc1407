"""Lenient questions about a JSON Schema: its types, keys and children. What is not explicit allows anything."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any


class SchemaView:
    def __init__(self, *schemas: Any, root: Any = None) -> None:
        """A view of the union of `schemas`. References are resolved in `root`, by default the first."""
        self._root = schemas[0] if root is None else root
        self._schemas = schemas

    @cached_property
    def options(self) -> list[dict[str, Any]]:
        """Each alternative, with references followed."""
        pending, seen = list(self._schemas)[::-1], set()
        options: list[dict[str, Any]] = []
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict):
                options.append({})
            elif id(schema) not in seen:
                seen.add(id(schema))
                inner = list(self._alternatives(schema))
                pending += inner[::-1]
                options += [] if inner else [schema]
        return options or [{}]

    def _alternatives(self, schema: dict[str, Any]) -> Iterator[Any]:
        if "type" in schema or "properties" in schema:
            return
        if isinstance(pointer := schema.get("$ref"), str):
            yield follow_ref(self._root, pointer) if pointer.startswith("#") else None
        for keyword in ("anyOf", "oneOf"):
            yield from _as_list(schema.get(keyword))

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

    def child(self, key: str) -> SchemaView:
        parts = [_child_schema(option, key) for option in self.options if _allows_key(option, key)]
        return SchemaView(*parts or [True], root=self._root)

    def accepts_any(self, types: Iterable[str]) -> bool:
        """Whether a value of one of these types could be valid. A number may turn out to be whole."""
        actual = {each.replace("integer", "number") for each in types}
        expected = {each.replace("integer", "number") for each in self.types}
        return not actual or not expected or not actual.isdisjoint(expected)


ANY_VALUE = SchemaView(True)


def follow_ref(root: Any, reference: str) -> Any:
    """Return the subschema that a local `$ref` names by plain keys, or None."""
    for name in reference.split("/")[1:]:
        root = root.get(name) if isinstance(root, dict) else None
    return root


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
    if key in _properties(option) or ("array" in types and key.isdecimal()):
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
