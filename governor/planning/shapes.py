"""What a JSON Schema says of a value that is not there yet. Where it is not plain, anything may fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from governor.contracts.data import Violation


class Shape:
    def __init__(self, *schemas: Any, root: Any = None) -> None:
        """A value that fits any one of `schemas`."""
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
            target = self._root if pointer.startswith("#") else None
            for name in pointer.split("/")[1:]:
                target = target.get(name) if isinstance(target, dict) else None
            yield target
        for keyword in ("anyOf", "oneOf"):
            yield from _listed(schema.get(keyword))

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
        first, *others = (_listed(option.get("required")) for option in self.options)
        return tuple(key for key in first if all(key in other for other in others))

    def says(self, keyword: str) -> list[Any]:
        return [
            each[keyword]
            for each in (*self._schemas, *self.options)
            if isinstance(each, dict) and keyword in each
        ]

    def has(self, key: str) -> bool:
        """An object that lists its properties has no others, unless it says so."""
        return any(_may_have(option, key) for option in self.options)

    def part(self, key: str) -> Shape:
        parts = [_part(option, key) for option in self.options if _may_have(option, key)]
        return Shape(*parts or [True], root=self._root)

    def takes(self, types: Iterable[str]) -> bool:
        """Whether a value of one of these types could fit. A number may turn out to be whole."""
        given, wanted = ({each.replace("integer", "number") for each in side} for side in (types, self.types))
        return not given or not wanted or not given.isdisjoint(wanted)


@dataclass(frozen=True)
class Signature:
    """What the checks and the planner know of an operation."""

    description: str
    input: Shape
    output: Shape
    faults: Callable[[Mapping[str, Any]], Iterable[Violation]]
    """What the operation itself would find wrong with these arguments."""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _types(option: dict[str, Any]) -> list[str]:
    named = option.get("type")
    return [named] if isinstance(named, str) else [each for each in _listed(named) if isinstance(each, str)]


def _properties(option: dict[str, Any]) -> dict[str, Any]:
    found = option.get("properties")
    return found if isinstance(found, dict) else {}


def _may_have(option: dict[str, Any], key: str) -> bool:
    types = _types(option)
    if key in _properties(option) or ("array" in types and key.isdecimal()):
        return True
    if types and "object" not in types:
        return False
    more = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if")
    return "properties" not in option or any(option.get(each, False) is not False for each in more)


def _part(option: dict[str, Any], key: str) -> Any:
    if key in _properties(option):
        return option["properties"][key]
    if "prefixItems" in option or "patternProperties" in option:
        return True
    return option.get("items" if "array" in _types(option) else "additionalProperties", True)
