"""A JSON Schema, read as the shapes of value that it allows: one type each, with no `$ref` or union left."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
"""In a shape, `number` stands for the numbers that are not integers."""
NUMERIC = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
SCALAR = ("enum", "const", "minLength", "maxLength", "pattern", "format", *NUMERIC)
_VALUES = (
    *SCALAR,
    *("type", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "required"),
    *("minProperties", "maxProperties", "dependentRequired", "$dynamicRef", "$recursiveRef"),
)
_SCHEMAS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems"),
    *("contains", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_FINITE: dict[str, list[Any]] = {"null": [None], "boolean": [False, True]}
MAX_WORK, MAX_PAIRS = 200_000, 100_000
"""Past these, a schema is too complex: steps in all, and pairs of shapes in one intersection."""


class TooComplex(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Shape:
    type: str
    parts: tuple[dict[str, Any], ...] = ()
    """Schemas that all apply."""

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        """What `properties` or `required` names."""
        lists = (each for each in self.all(keyword) if isinstance(each, dict | list))
        return list(dict.fromkeys(name for each in lists for name in each))

    def declared(self, name: str) -> list[Any]:
        return [each[name] for each in self.all("properties") if name in each]

    def member(self, name: str | None) -> list[Any]:
        """The schemas for one of an object's values. `None` stands for any that is not declared."""
        return [schema for part in self.parts for schema in _member(part, name)]

    def item(self, index: int) -> list[Any]:
        rules = map(_items, self.parts)
        return [first[index] if index < len(first) else rest for first, rest in rules]

    @property
    def fixed_items(self) -> int:
        return max((len(_items(part)[0]) for part in self.parts), default=0)

    def values(self) -> list[Any] | None:
        """The values that it allows, where they can be listed."""
        lists = [*([each] for each in self.all("const")), *self.all("enum")]
        listed = lists[0] if lists else _FINITE.get(self.type)
        return None if listed is None else [value for value in listed if self.takes(value)]

    def takes(self, value: Any) -> bool:
        """Whether a value has the type, and passes the keywords that do not look inside it."""
        rules = ({key: part[key] for key in SCALAR if key in part} for part in self.parts)
        return type_of(value) == self.type and all(_passes(rule, value) for rule in rules if rule)


class Document:
    """A whole schema, which its references point into."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._work = 0

    def shapes(self, schemas: Sequence[Any]) -> list[Shape]:
        """What all of `schemas` allow. A `oneOf` stays among the parts, since it also rules values out."""
        found = [Shape(kind) for kind in TYPES]
        for schema in schemas:
            found = self._both(found, self._shapes(schema))
        return found

    def _shapes(self, schema: Any) -> list[Shape]:
        if not isinstance(schema, dict):
            return [] if schema is False else self.shapes(())
        named = schema.get("type", TYPES)
        named = [named] if isinstance(named, str) else named
        kinds = [kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)]
        found = [Shape(kind, (schema,)) for kind in kinds]
        found = self._both(found, self.shapes([self.target(schema), *schema.get("allOf", ())]))
        for union in (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema):
            found = self._both(found, [shape for option in union for shape in self._shapes(option)])
        return found

    def _both(self, ones: list[Shape], others: list[Shape]) -> list[Shape]:
        pairs = len(ones) * len(others)
        self.spend(MAX_WORK if pairs > MAX_PAIRS else 1 + pairs // len(TYPES) ** 2)
        return [Shape(a.type, a.parts + b.parts) for a, b in product(ones, others) if a.type == b.type]

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise TooComplex

    def target(self, schema: dict[str, Any]) -> Any:
        """What a schema's `$ref` points at; `None` if it has none, or one that is no path in this document."""
        reference, found = schema.get("$ref", ""), self.root
        if reference != "#" and not reference.startswith("#/"):
            return None
        with contextlib.suppress(LookupError, TypeError, ValueError):
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
            return found
        return None

    def rules(self, schema: Any, within: tuple[int, ...] = ()) -> Any:
        """A schema without its wording and with its references followed, to tell whether two are the same."""
        self.spend(1)
        if isinstance(schema, list):
            return [self.rules(each, within) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if id(schema) in within:
            return within.index(id(schema))
        within = (*within, id(schema))
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            if key in _VALUES:
                kept[key] = _spelt(value, ordered=key == "const")
            elif key in _SCHEMAS:
                kept[key] = self.rules(value, within)
            elif key in _SCHEMAS_BY_NAME:
                kept[key] = {name: self.rules(each, within) for name, each in value.items()}
            elif key == "$ref":
                kept[key] = value if (to := self.target(schema)) is None else self.rules(to, within)
        return kept

    def exclusive(self, options: list[Any], kind: str) -> bool:
        """Whether no value of a type can fit two of the options, which makes a `oneOf` an `anyOf`."""
        each = [[shape for shape in self._shapes(option) if shape.type == kind] for option in options]
        return all(self._apart(*pair) for two in combinations(each, 2) for pair in product(*two))

    def _apart(self, one: Shape, other: Shape, *, deep: bool = True) -> bool:
        self.spend(1)
        if one.type != other.type:
            return True
        for a, b in ((one, other), (other, one)):
            if (values := a.values()) is not None and not any(map(b.takes, values)):
                return True
            for name in a.names("required") if deep and a.type == "object" else ():
                pairs = product(self.shapes(a.member(name)), self.shapes(b.member(name)))
                if all(self._apart(*pair, deep=False) for pair in pairs):
                    return True
        return False


def type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return dict(zip((type(None), bool, int, float, str, list, dict), TYPES, strict=True))[type(value)]


def _member(part: dict[str, Any], name: str | None) -> list[Any]:
    patterns = part.get("patternProperties", {})
    if name is None and patterns:
        return []
    found = [schema for pattern, schema in patterns.items() if _passes({"pattern": pattern}, name)]
    found += [part["properties"][name]] if name in part.get("properties", ()) else []
    return found or [part.get("additionalProperties", True)]


def _items(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    items = part.get("items", True)
    if isinstance(items, list):  # a tuple, as drafts before 2020 write it
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items


def _passes(rule: dict[str, Any], value: Any) -> bool:
    return jsonschema_rs.is_valid(rule, value, validate_formats=True)


def _spelt(value: Any, *, ordered: bool) -> Any:
    """As JSON text, because to Python 1 is true."""
    if isinstance(value, list) and not ordered:
        return sorted(json.dumps(each, sort_keys=True) for each in value)
    return json.dumps(value, sort_keys=True)
