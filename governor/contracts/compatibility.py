"""How the calls that fitted one JSON Schema could fail another. What cannot be shown safe is reported."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from governor.contracts.schema_model import TYPES, Document, Shape
from governor.util.messages import shorten

LOST, REQUIRED, DEFAULT = "is gone", "is newly required", "has another default"
MAX_FOUND = 50
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
_UNREAD = {
    "": ("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    "string": ("pattern", "format"),
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": (
        *("propertyNames", "patternProperties", "unevaluatedProperties"),
        *("dependentRequired", "dependentSchemas", "dependencies"),
    ),
}
"""By type, the keywords that may stay or go, but not come or change."""


class Narrowing(NamedTuple):
    what: str
    path: str = ""
    """Such as `.files[].name`."""


def narrowings(old: Any, new: Any) -> list[Narrowing]:
    """Raises `TooComplex`, and whatever a malformed schema causes."""
    before, after = Document(old), Document(new)
    # Arguments are an object with no keys but the declared ones, whether or not a schema says so.
    arguments = {"type": "object", "properties": {}}
    return _Comparison(before, after).of([old, arguments], [new, arguments])


class _Comparison:
    def __init__(self, before: Document, after: Document) -> None:
        self._before, self._after = before, after
        self._known: dict[object, list[Narrowing]] = {}

    def of(self, old: Sequence[Any], new: Sequence[Any]) -> list[Narrowing]:
        """Each side is a list of schemas that all apply."""
        if all(schema is True for schema in new):
            return []
        key = (frozenset(map(id, old)), frozenset(map(id, new)))
        if key not in self._known:
            # A recursive schema meets this pair again, and there it is taken to fit.
            since, self._known[key] = len(self._known), []
            each_once = dict.fromkeys(self._unions(self._before.shapes(old), self._after.shapes(new)))
            if found := list(each_once)[:MAX_FOUND]:
                for later in [each for each in list(self._known)[since:] if not self._known[each]]:
                    del self._known[later]
            self._known[key] = found
        return self._known[key]

    def _unions(self, olds: list[Shape], news: list[Shape]) -> Iterator[Narrowing]:
        types, values = set(), []
        for old in olds:
            options, listed = [new for new in news if new.type == old.type], old.values()
            if listed is None and options:
                yield from min((list(self._shapes(old, new)) for new in options), key=len)
            elif not options and (listed is None or (listed and old.type in ("null", "boolean"))):
                types.add(old.type)
            else:
                values += [each for each in listed or () if not self._taken(each, old, options)]
        if types:
            yield Narrowing(f"no longer takes {_worded(types)}")
        if values:
            yield Narrowing(f"no longer takes {_shown(*values)}")

    def _taken(self, value: Any, old: Shape, options: list[Shape]) -> bool:
        only = Shape(old.type, (*old.parts, {"const": value}))
        inside = self._structure if isinstance(value, dict | list) else self._unread
        return any(new.takes(value) and not any(inside(only, new)) for new in options)

    def _shapes(self, old: Shape, new: Shape) -> Iterator[Narrowing]:
        if (values := new.values()) is not None:
            yield Narrowing(f"now takes only {_shown(*values)}" if values else f"no longer takes {old.type}")
        else:
            yield from self._structure(old, new)

    def _structure(self, old: Shape, new: Shape) -> Iterator[Narrowing]:
        self._after.spend(1)
        yield from _bounds(old, new)
        yield from self._unread(old, new, _UNREAD.get(old.type, ()))
        if old.type == "object":
            yield from self._members(old, new)
        elif old.type == "array":
            fixed = max(old.fixed_items, new.fixed_items)
            for index in range(min([fixed + 1, *map(int, old.all("maxItems"))])):
                yield from self._inside(
                    f"[{index if index < fixed else ''}]", old.item(index), new.item(index)
                )

    def _unread(self, old: Shape, new: Shape, keywords: Sequence[str] = ()) -> Iterator[Narrowing]:
        for part in new.parts:
            for keyword in (each for each in (*keywords, *_UNREAD[""], "oneOf", "$ref") if each in part):
                value = part[keyword]
                if (
                    (keyword == "uniqueItems" and not value)
                    or (keyword == "$ref" and self._after.target(part) is not None)
                    or (keyword == "oneOf" and self._after.exclusive(value, new.type))
                ):
                    continue
                had = [self._before.rules({keyword: each}) for each in old.all(keyword)]
                if self._after.rules({keyword: value}) not in had:
                    shown = f" {_shown(value)}" if isinstance(value, str) else ""
                    yield Narrowing(f"has a {'changed' if had else 'new'} `{keyword}`{shown}")

    def _members(self, old: Shape, new: Shape) -> Iterator[Narrowing]:
        had, has, needed = old.names("properties"), new.names("properties"), old.names("required")
        for name in had:
            if name not in has and new.all("properties"):
                yield Narrowing(LOST, f".{name}")
                continue
            yield from self._inside(f".{name}", old.member(name), new.member(name))
            if name not in needed:
                yield from self._default(name, old.declared(name), new.declared(name))
        yield from (Narrowing(REQUIRED, f".{name}") for name in new.names("required") if name not in needed)
        # A caller that was given a list of keys sent no others, so a new key takes nothing from it.
        ruled = any(each not in (True, {}) for each in old.member(None)) or old.all("patternProperties")
        for name in (name for name in has if name not in had):
            if name in needed or ruled or not old.all("properties"):
                yield from self._inside(f".{name}", old.member(name), new.member(name))
        yield from self._others(old, new)

    def _others(self, old: Shape, new: Shape) -> Iterator[Narrowing]:
        """The keys that are not declared."""
        patterns = [each for each in new.all("patternProperties") if each]
        alike = bool(patterns) and [*map(set, patterns)] == [*map(set, old.all("patternProperties"))]
        had, has = (
            old.all("additionalProperties") if alike else old.member(None),
            new.all("additionalProperties"),
        )
        if False in has and self._before.shapes(had):
            yield Narrowing("no longer takes keys that are not declared")
        else:
            yield from self._inside(".*", had, has)

    def _inside(self, step: str, old: Sequence[Any], new: Sequence[Any]) -> Iterator[Narrowing]:
        return (Narrowing(each.what, step + each.path) for each in self.of(old, new))

    def _default(self, name: str, old: Sequence[Any], new: Sequence[Any]) -> Iterator[Narrowing]:
        """A call that leaves the parameter out would mean something else."""
        was, now = _default_in(self._before, old), _default_in(self._after, new)
        if was is not None and now is not None and was != now:
            yield Narrowing(f"{DEFAULT}: {_shown(now)}, not {_shown(was)}", f".{name}")


def _default_in(document: Document, schemas: Sequence[Any]) -> Any:
    return next((each for shape in document.shapes(schemas) for each in shape.all("default")), None)


def _bounds(old: Shape, new: Shape) -> Iterator[Narrowing]:
    if size := _SIZES.get(old.type):
        if (least := max(new.all(f"min{size}"), default=0)) > max(old.all(f"min{size}"), default=0):
            yield Narrowing(f"now has `min{size}` {least}")
        if (most := min(new.all(f"max{size}"), default=math.inf)) < min([math.inf, *old.all(f"max{size}")]):
            yield Narrowing(f"now has `max{size}` {most}")
        return
    for sign, keywords in ((1, ("minimum", "exclusiveMinimum")), (-1, ("maximum", "exclusiveMaximum"))):
        was = max((reach for reach, _ in _limits(old, sign, *keywords)), default=(-math.inf, False))
        yield from (
            Narrowing(f"now has {words}") for reach, words in _limits(new, sign, *keywords) if reach > was
        )
    steps = [Decimal(str(each)) for each in (*old.all("multipleOf"), *([1] if old.type == "integer" else []))]
    for step in new.all("multipleOf"):
        if all(each % Decimal(str(step)) for each in steps):
            yield Narrowing(f"now has `multipleOf` {step}")


def _limits(shape: Shape, sign: int, closed: str, strict: str) -> Iterator[tuple[tuple[float, bool], str]]:
    """Each lower bound, or with `sign` -1 each upper one, as a pair that is greater the tighter it is."""
    for part in shape.parts:
        for keyword in (closed, strict):
            if keyword in part and not isinstance(part[keyword], bool):
                # Draft 4 has a flag where later drafts have a bound.
                bound, excluded = sign * part[keyword], keyword == strict or part.get(strict) is True
                if shape.type == "integer":
                    bound, excluded = math.floor(bound) + 1 if excluded else math.ceil(bound), False
                yield (bound, excluded), f"`{keyword}` {part[keyword]}"


def _worded(types: set[str]) -> str:
    if len(types) == len(TYPES):
        return "any value"
    if "number" in types:
        types = types - {"integer"} if "integer" in types else types - {"number"} | {"fractions"}
    return " or ".join(sorted(types))


def _shown(*values: Any) -> str:
    return shorten(", ".join(dict.fromkeys(json.dumps(each, ensure_ascii=False) for each in values)), 200)
