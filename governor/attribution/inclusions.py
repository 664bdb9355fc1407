"""Learns which values of a call are always among others: arguments that the result echoes, and references."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from governor.attribution.baseline import FEW_RUNS, MIN_RUNS, Support
from governor.attribution.columns import Column, is_id_path
from governor.attribution.invariants import InvariantCheck

MAX_VALUE_LENGTH = 200
MAX_PATHS_PER_VALUE = 8
_WORD = re.compile(r"[^\W_]+")


class ValueSet(NamedTuple):
    column: Column
    values: set[Any]
    source: str
    """`result`, `argument`, or `words` for the parts of an argument such as `owner/name`."""


def value_set(column: Column) -> set[Any]:
    """A column's scalars, in a form that ignores letter case and whether an id is a text or a number."""
    texts = {text[:MAX_VALUE_LENGTH].casefold() for text in column.texts}
    numbers = map(str, column.numbers) if is_id_path(column.key) else column.numbers
    return texts.union(numbers, column.booleans)


def check_inclusions(arguments: list[Column], result: list[Column], check: InvariantCheck) -> None:
    sets = dict(_value_sets(arguments, result))
    for left, right in check.candidates("in", _find_candidates(sets)):
        if left not in sets or right not in sets or not sets[right].column.complete:
            continue
        inner, outer = sets[left], sets[right]
        absent = len(inner.values - outer.values)
        if not check.record(name := f"in {left}|{right}", not absent):
            continue
        count = f"{absent} of {len(inner.values)} values" if len(inner.values) > 1 else "the value"
        if inner.source == outer.source:
            if (support := check.own(name)).beyond_chance(MIN_RUNS):
                check.report("reference", 0.6, f"{left} in {right}", f"{count} not found", "found", support)
        elif (echo := _echo_support(name, inner, outer, check)) is not None:
            if not (inner.column.in_rows or outer.column.in_rows):
                seen = "does not match the call's argument"
            else:
                seen = (
                    f"{count} not among the arguments"
                    if inner.source == "result"
                    else f"lacks {count} that the call gave"
                )
            check.report("echo", 0.9, left if inner.source == "result" else right, seen, "matches", echo)


def _value_sets(arguments: list[Column], result: list[Column]) -> Iterator[tuple[str, ValueSet]]:
    for column in arguments:
        if values := value_set(column):
            yield f"argument({column.path})", ValueSet(column, values, "argument")
        if len(column.texts) == 1 and len(text := column.texts[0]) <= MAX_VALUE_LENGTH and " " not in text:
            words = _WORD.findall(text.casefold())
            if len(words) > 1:
                yield f"words({column.path})", ValueSet(column, set(words), "words")
    for column in result:
        if values := value_set(column):
            yield column.path, ValueSet(column, values, "result")


def _find_candidates(sets: dict[str, ValueSet]) -> Iterator[tuple[str, str]]:
    """An argument and a field of the same name, whether or not they match; then whatever matches now."""
    by_value: defaultdict[Any, list[str]] = defaultdict(list)
    arguments = {each.column.path: name for name, each in sets.items() if each.source == "argument"}
    for name, each in sets.items():
        if each.source == "result" and name in arguments:
            yield arguments[name], name
        for value in each.values:
            by_value[value].append(name)
    for left, inner in sets.items():
        for right in by_value[next(iter(inner.values))][:MAX_PATHS_PER_VALUE]:
            if left != right and inner.values <= sets[right].values and _is_meaningful(inner, sets[right]):
                yield left, right


def _is_meaningful(inner: ValueSet, outer: ValueSet) -> bool:
    """Small numbers and flags are often equal by chance, and so are numbers in different fields."""
    if "result" not in (inner.source, outer.source) or inner.source == "words":
        return False
    if outer.source == "words" and inner.column.in_rows:
        return False
    if inner.source == "result" and outer.source == "argument" and not inner.column.in_rows:
        return False  # The other direction covers it.
    is_echo = inner.source != outer.source
    return (is_echo and inner.column.key == outer.column.key) or any(
        len(value) > 1 if isinstance(value, str) else is_echo and abs(value) >= 10 for value in inner.values
    )


def _echo_support(name: str, inner: ValueSet, outer: ValueSet, check: InvariantCheck) -> Support | None:
    """The support for a broken echo, if that is enough. The more surely it is meant, the fewer runs it takes."""
    given, asked = (inner, outer) if inner.source == "result" else (outer, inner)
    key, support = asked.column.key, check.own(name)
    if asked.source == "words":
        is_enough = support.beyond_chance(FEW_RUNS + 1)
    elif given is inner and not given.values.isdisjoint(asked.values):
        is_enough = support.beyond_chance(2 * MIN_RUNS)  # A search may add near matches.
    elif is_id_path(key) and not given.column.in_rows:
        support = check.shared(name)
        is_enough = support.by_design(0 if key == given.column.key != "id" else FEW_RUNS - 1)
    else:
        is_enough = (
            support.by_design(FEW_RUNS) if key == given.column.key else support.beyond_chance(MIN_RUNS)
        )
    return support if is_enough else None
