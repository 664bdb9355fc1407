"""Backward compatibility of JSON Schemas. Any change that cannot be shown to be safe is reported."""

import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import product
from typing import Any, NamedTuple

from governor.contracts.schema_model import TYPES, SchemaDocument, TypedSchemaBranch
from governor.util.error_text import shorten

REMOVED, REQUIRED, NEW_DEFAULT = "is gone", "is newly required", "has another default"
MAX_CHANGES = 50
_SIZE_SUFFIXES = {"string": "Length", "array": "Items", "object": "Properties"}
_OPAQUE_KEYWORDS = {
    "": ("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    "string": ("pattern", "format"),
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": (
        *("propertyNames", "patternProperties", "unevaluatedProperties"),
        *("dependentRequired", "dependentSchemas", "dependencies"),
    ),
}
"""By type, keywords that are only compared for equality: adding or changing one is breaking."""


class BreakingChange(NamedTuple):
    message: str
    path: str = ""
    """Such as `.files[].name`."""


_Changes = Iterator[BreakingChange]


def breaking_changes(old: Any, new: Any) -> list[BreakingChange]:
    """List how arguments valid under `old` can fail `new`. Raises for a malformed or too complex schema."""
    before, after = SchemaDocument(old), SchemaDocument(new)
    # Arguments are an object with no keys but the declared ones, whether or not a schema says so.
    arguments = {"type": "object", "properties": {}}
    return _SchemaComparison(before, after).compare([old, arguments], [new, arguments])


class _SchemaComparison:
    def __init__(self, before: SchemaDocument, after: SchemaDocument) -> None:
        self._before, self._after = before, after
        self._cache: dict[object, list[BreakingChange]] = {}

    def compare(self, old: Sequence[Any], new: Sequence[Any]) -> list[BreakingChange]:
        """Each side is a list of schemas that all apply."""
        if all(schema is True for schema in new):
            return []
        key = (frozenset(map(id, old)), frozenset(map(id, new)))
        if key not in self._cache:
            # A recursive schema meets this pair again, and there it is assumed compatible.
            cache_size, self._cache[key] = len(self._cache), []
            changes = self._compare_unions(self._before.variants(old), self._after.variants(new))
            if found := list(dict.fromkeys(changes))[:MAX_CHANGES]:
                for later in [each for each in list(self._cache)[cache_size:] if not self._cache[each]]:
                    del self._cache[later]
            self._cache[key] = found
        return self._cache[key]

    def _compare_unions(self, olds: list[TypedSchemaBranch], news: list[TypedSchemaBranch]) -> _Changes:
        types, values = set(), []
        for old in olds:
            options, listed = [new for new in news if new.type == old.type], old.allowed_values()
            if listed is None and options:
                yield from min((list(self._compare_variants(old, new)) for new in options), key=len)
            elif not options and (listed is None or (listed and old.type in ("null", "boolean"))):
                types.add(old.type)
            else:
                values += [each for each in listed or () if not self._still_accepted(each, old, options)]
        if types:
            yield BreakingChange(f"no longer takes {_format_types(types)}")
        if values:
            yield BreakingChange(f"no longer takes {_format_values(*values)}")

    def _still_accepted(self, value: Any, old: TypedSchemaBranch, options: list[TypedSchemaBranch]) -> bool:
        only = TypedSchemaBranch(old.type, (*old.parts, {"const": value}))
        compare_value = self._compare_structure if isinstance(value, dict | list) else self._compare_opaque
        return any(new.accepts(value) and not any(compare_value(only, new)) for new in options)

    def _compare_variants(self, old: TypedSchemaBranch, new: TypedSchemaBranch) -> _Changes:
        if (values := new.allowed_values()) is None:
            yield from self._compare_structure(old, new)
        elif values:
            yield BreakingChange(f"now takes only {_format_values(*values)}")
        else:
            yield BreakingChange(f"no longer takes {old.type}")

    def _compare_structure(self, old: TypedSchemaBranch, new: TypedSchemaBranch) -> _Changes:
        self._after.count_work(1)
        yield from _compare_bounds(old, new)
        yield from self._compare_opaque(old, new, _OPAQUE_KEYWORDS.get(old.type, ()))
        if old.type == "object":
            yield from self._compare_properties(old, new)
        elif old.type == "array":
            fixed = max(old.prefix_length, new.prefix_length)
            for index in range(min([fixed + 1, *map(int, old.get_all("maxItems"))])):
                step = f"[{index}]" if index < fixed else "[]"
                yield from self._compare_child(step, old.item(index), new.item(index))

    def _compare_opaque(
        self, old: TypedSchemaBranch, new: TypedSchemaBranch, extra: Sequence[str] = ()
    ) -> _Changes:
        keywords = (*extra, *_OPAQUE_KEYWORDS[""], "oneOf", "$ref")
        for part, keyword in product(new.parts, keywords):
            if (
                keyword not in part
                or (keyword == "uniqueItems" and not part[keyword])
                or (keyword == "$ref" and self._after.resolve_ref(part) is not None)
                or (keyword == "oneOf" and self._after.are_exclusive(part[keyword], new.type))
            ):
                continue
            before = [self._before.normalize({keyword: each}) for each in old.get_all(keyword)]
            if self._after.normalize({keyword: part[keyword]}) not in before:
                suffix = f" {_format_values(part[keyword])}" if isinstance(part[keyword], str) else ""
                yield BreakingChange(f"has a {'changed' if before else 'new'} `{keyword}`{suffix}")

    def _compare_properties(self, old: TypedSchemaBranch, new: TypedSchemaBranch) -> _Changes:
        before, after, required = old.names("properties"), new.names("properties"), old.names("required")
        for name in before:
            if name not in after and new.get_all("properties"):
                yield BreakingChange(REMOVED, f".{name}")
                continue
            yield from self._compare_child(f".{name}", old.member(name), new.member(name))
            if name not in required:
                yield from self._compare_default(name, old.declared(name), new.declared(name))
        added = [name for name in new.names("required") if name not in required]
        yield from (BreakingChange(REQUIRED, f".{name}") for name in added)
        # A caller that was given a list of keys sent no others, so a new key cannot break it.
        limited = any(each not in (True, {}) for each in old.member(None)) or old.get_all("patternProperties")
        for name in (name for name in after if name not in before):
            if name in required or limited or not old.get_all("properties"):
                yield from self._compare_child(f".{name}", old.member(name), new.member(name))
        yield from self._compare_undeclared(old, new)

    def _compare_undeclared(self, old: TypedSchemaBranch, new: TypedSchemaBranch) -> _Changes:
        patterns = [set(each) for each in new.get_all("patternProperties") if each]
        same_patterns = patterns and patterns == [*map(set, old.get_all("patternProperties"))]
        before = old.get_all("additionalProperties") if same_patterns else old.member(None)
        after = new.get_all("additionalProperties")
        if False in after and self._before.variants(before):
            yield BreakingChange("no longer takes keys that are not declared")
        else:
            yield from self._compare_child(".*", before, after)

    def _compare_child(self, step: str, old: Sequence[Any], new: Sequence[Any]) -> _Changes:
        return (BreakingChange(each.message, step + each.path) for each in self.compare(old, new))

    def _compare_default(self, name: str, old: Sequence[Any], new: Sequence[Any]) -> _Changes:
        """A changed default changes the meaning of a call that omits the parameter."""
        was, now = _default_value(self._before, old), _default_value(self._after, new)
        if was is not None and now is not None and was != now:
            values = f"{_format_values(now)}, not {_format_values(was)}"
            yield BreakingChange(f"{NEW_DEFAULT}: {values}", f".{name}")


def _default_value(document: SchemaDocument, schemas: Sequence[Any]) -> Any:
    return next((each for variant in document.variants(schemas) for each in variant.get_all("default")), None)


def _compare_bounds(old: TypedSchemaBranch, new: TypedSchemaBranch) -> _Changes:
    if size := _SIZE_SUFFIXES.get(old.type):
        if (low := max(new.get_all(f"min{size}"), default=0)) > max(old.get_all(f"min{size}"), default=0):
            yield BreakingChange(f"now has `min{size}` {low}")
        high = min(new.get_all(f"max{size}"), default=math.inf)
        if high < min([math.inf, *old.get_all(f"max{size}")]):
            yield BreakingChange(f"now has `max{size}` {high}")
        return
    for sign in (1, -1):
        was = max((bound for bound, _ in _limits(old, sign)), default=(-math.inf, False))
        yield from (BreakingChange(f"now has {text}") for bound, text in _limits(new, sign) if bound > was)
    steps = [Decimal(str(step)) for step in old.get_all("multipleOf") + [1] * (old.type == "integer")]
    for step in new.get_all("multipleOf"):
        if all(each % Decimal(str(step)) for each in steps):
            yield BreakingChange(f"now has `multipleOf` {step}")


def _limits(variant: TypedSchemaBranch, sign: int) -> Iterator[tuple[tuple[float, bool], str]]:
    """Each lower bound, or with `sign` -1 each upper one, as a pair that is greater the tighter it is."""
    closed, strict = ("minimum", "exclusiveMinimum") if sign > 0 else ("maximum", "exclusiveMaximum")
    for part in variant.parts:
        for keyword in (closed, strict):
            if keyword in part and not isinstance(part[keyword], bool):
                # Draft 4 has a flag where later drafts have a bound.
                bound, excluded = sign * part[keyword], keyword == strict or part.get(strict) is True
                if variant.type == "integer":
                    bound, excluded = math.floor(bound) + 1 if excluded else math.ceil(bound), False
                yield (bound, excluded), f"`{keyword}` {part[keyword]}"


def _format_types(types: set[str]) -> str:
    if len(types) == len(TYPES):
        return "any value"
    if "number" in types:
        types = types - {"integer"} if "integer" in types else types - {"number"} | {"fractions"}
    return " or ".join(sorted(types))


def _format_values(*values: Any) -> str:
    return shorten(", ".join(dict.fromkeys(json.dumps(each, ensure_ascii=False) for each in values)), 200)
