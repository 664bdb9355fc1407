"""Normalizes a JSON Schema: expands it into alternatives with no `$ref` or union left."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations, product
from typing import Any, NamedTuple
from urllib.parse import unquote

import jsonschema_rs

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
"""In a variant, `number` means the numbers that are not integers."""
_NUMERIC_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_SCALAR_KEYWORDS = ("enum", "const", "minLength", "maxLength", "pattern", "format", *_NUMERIC_KEYWORDS)
_VALUE_KEYWORDS = (
    *_SCALAR_KEYWORDS,
    *("type", "minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "required"),
    *("minProperties", "maxProperties", "dependentRequired", "$dynamicRef", "$recursiveRef"),
)
_SUBSCHEMA_KEYWORDS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems"),
    *("contains", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
)
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_ENUMERABLE_TYPES: dict[str, list[Any]] = {"null": [None], "boolean": [False, True]}
_is_valid = partial(jsonschema_rs.is_valid, validate_formats=True)
MAX_WORK, MAX_PAIRS = 200_000, 100_000
"""Limits on complexity: total work, and pairs of variants in one intersection."""
SCHEMA_ERRORS = (RecursionError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What a malformed or too complex schema raises."""


class SchemaBranch(NamedTuple):
    """One way to match a schema: have one of the types, and match all the parts, outermost first."""

    types: frozenset[str] = frozenset(TYPES)
    parts: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True, slots=True)
class TypedSchemaBranch:
    """An alternative, narrowed to one of its types."""

    type: str
    parts: tuple[dict[str, Any], ...]

    def get_all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        """The names in `properties` or `required`."""
        lists = (each for each in self.get_all(keyword) if isinstance(each, dict | list))
        return list(dict.fromkeys(name for each in lists for name in each))

    def declared(self, name: str) -> list[Any]:
        return [each[name] for each in self.get_all("properties") if name in each]

    def member(self, name: str | None) -> list[Any]:
        """The schemas for one of an object's values. `None` means any undeclared key."""
        return [schema for part in self.parts for schema in _member_schemas(part, name)]

    def item(self, index: int) -> list[Any]:
        rules = map(_item_schemas, self.parts)
        return [first[index] if index < len(first) else rest for first, rest in rules]

    @property
    def prefix_length(self) -> int:
        return max((len(_item_schemas(part)[0]) for part in self.parts), default=0)

    def allowed_values(self) -> list[Any] | None:
        """The allowed values, or None if they cannot be enumerated."""
        lists = [*([each] for each in self.get_all("const")), *self.get_all("enum")]
        listed = lists[0] if lists else _ENUMERABLE_TYPES.get(self.type)
        return None if listed is None else [value for value in listed if self.accepts(value)]

    def accepts(self, value: Any) -> bool:
        """Whether a value has the type, and passes the keywords that do not look inside it."""
        rules = ({key: part[key] for key in _SCALAR_KEYWORDS if key in part} for part in self.parts)
        return _type_of(value) == self.type and all(_is_valid(rule, value) for rule in rules if rule)


class SchemaDocument:
    """A whole schema, which its references point into."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._work = 0

    def variants(self, schemas: Sequence[Any]) -> list[TypedSchemaBranch]:
        return _variants(self.alternatives(schemas), TYPES)

    def alternatives(self, schemas: Sequence[Any]) -> list[SchemaBranch]:
        """Expand the intersection of `schemas`. A `oneOf` stays in the parts, since it also excludes values."""
        return reduce(self._intersect, map(self._expand, schemas), [SchemaBranch()])

    def _expand(self, schema: Any) -> list[SchemaBranch]:
        if not isinstance(schema, dict):
            return [] if schema is False else [SchemaBranch()]
        named = schema.get("type", TYPES)
        named = [named] if isinstance(named, str) else named
        kinds = frozenset(
            kind for kind in TYPES if kind in named or (kind == "integer" and "number" in named)
        )
        inherited = self.alternatives([self.resolve_ref(schema), *schema.get("allOf", ())])
        found = self._intersect([SchemaBranch(kinds, (schema,))], inherited)
        for union in (schema[keyword] for keyword in ("anyOf", "oneOf") if keyword in schema):
            found = self._intersect(found, [each for option in union for each in self._expand(option)])
        return found

    def _intersect(self, left: list[SchemaBranch], right: list[SchemaBranch]) -> list[SchemaBranch]:
        pairs = sum(len(each.types) for each in left) * sum(len(each.types) for each in right)
        self.count_work(MAX_WORK if pairs > MAX_PAIRS else 1 + pairs // len(TYPES) ** 2)
        return [
            SchemaBranch(a.types & b.types, a.parts + b.parts)
            for a, b in product(left, right)
            if a.types & b.types
        ]

    def count_work(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise ValueError("The schema is too complex.")

    def resolve_ref(self, schema: dict[str, Any]) -> Any:
        """Return the target of the schema's `$ref`, or None if it has no valid local one."""
        reference, found = schema.get("$ref", ""), self.root
        if reference != "#" and not reference.startswith("#/"):
            return None
        with contextlib.suppress(LookupError, TypeError, ValueError):
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
            return found
        return None

    def normalize(self, schema: Any, ancestors: tuple[int, ...] = ()) -> Any:
        """Drop annotations and inline references, so that two schemas can be compared."""
        self.count_work(1)
        if isinstance(schema, list):
            return [self.normalize(each, ancestors) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if id(schema) in ancestors:
            return ancestors.index(id(schema))
        ancestors = (*ancestors, id(schema))
        kept: dict[str, Any] = {}
        for key, value in schema.items():
            if key in _VALUE_KEYWORDS:
                kept[key] = _as_json_text(value, ordered=key == "const")
            elif key in _SUBSCHEMA_KEYWORDS:
                kept[key] = self.normalize(value, ancestors)
            elif key in _SUBSCHEMA_MAP_KEYWORDS:
                kept[key] = {name: self.normalize(each, ancestors) for name, each in value.items()}
            elif key == "$ref":
                target = self.resolve_ref(schema)
                kept[key] = value if target is None else self.normalize(target, ancestors)
        return kept

    def are_exclusive(self, options: list[Any], kind: str) -> bool:
        """Whether no value of a type can match two of the options, which makes a `oneOf` an `anyOf`."""
        each = [_variants(self._expand(option), [kind]) for option in options]
        return all(self._are_disjoint(*pair) for two in combinations(each, 2) for pair in product(*two))

    def _are_disjoint(self, one: TypedSchemaBranch, other: TypedSchemaBranch, *, deep: bool = True) -> bool:
        self.count_work(1)
        if one.type != other.type:
            return True
        for a, b in ((one, other), (other, one)):
            if (values := a.allowed_values()) is not None and not any(map(b.accepts, values)):
                return True
            for name in a.names("required") if deep and a.type == "object" else ():
                pairs = product(self.variants(a.member(name)), self.variants(b.member(name)))
                if all(self._are_disjoint(*pair, deep=False) for pair in pairs):
                    return True
        return False


def _variants(found: list[SchemaBranch], kinds: Sequence[str]) -> list[TypedSchemaBranch]:
    return [TypedSchemaBranch(kind, each.parts) for kind in kinds for each in found if kind in each.types]


def _type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return dict(zip((type(None), bool, int, float, str, list, dict), TYPES, strict=True))[type(value)]


def _member_schemas(part: dict[str, Any], name: str | None) -> list[Any]:
    patterns = part.get("patternProperties", {})
    if name is None and patterns:
        return []
    found = [schema for pattern, schema in patterns.items() if _is_valid({"pattern": pattern}, name)]
    found += [part["properties"][name]] if name in part.get("properties", ()) else []
    return found or [part.get("additionalProperties", True)]


def _item_schemas(part: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    items = part.get("items", True)
    if isinstance(items, list):  # a tuple, as drafts before 2020 write it
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items


def _as_json_text(value: Any, *, ordered: bool) -> Any:
    """As JSON text, because Python compares 1 and True as equal."""
    if isinstance(value, list) and not ordered:
        return sorted(json.dumps(each, sort_keys=True) for each in value)
    return json.dumps(value, sort_keys=True)
