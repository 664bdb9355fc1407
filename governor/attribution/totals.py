"""Learns which numbers in a result always add up: a total and its parts, or a count and its rows."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from governor.attribution.baseline import FEW_RUNS
from governor.attribution.columns import Column, is_id_path, parent_path
from governor.attribution.invariants import InvariantCheck
from governor.attribution.sampling import count_rows

NEEDED_RUNS = 8
MAX_OPERANDS = 6
"""How many numeric fields of one record are combined."""


class Term(NamedTuple):
    """A number that is read or computed from a result."""

    value: float
    paths: frozenset[str]
    computed: bool
    trivial: bool = False
    """It has a part that changes nothing, so an equality proves nothing about that part."""


def check_totals(result: list[Column], check: InvariantCheck) -> set[str]:
    """Returns the paths of the rows that add up to a total, as they did before."""
    confirmed: set[str] = set()
    numeric = [column for column in result if column.numbers or column.tables]
    if len(numeric) < 2 and not any(column.in_rows for column in numeric):
        return confirmed
    terms = dict(_terms(numeric))
    equal = list(_find_equal(terms))
    explained = {name for pair in equal for name in pair if not terms[name].computed}
    for left, right in check.candidates("sum", equal):
        if left not in terms or right not in terms:
            continue
        found, expected = terms[left].value, terms[right].value
        held = math.isclose(found, expected, rel_tol=1e-5, abs_tol=0.015)
        # A total that other parts add up to, as with a first discount, is not wrong.
        is_broken = check.record(name := f"sum {left}|{right}", held) and left not in explained
        if held and right.startswith("sum(") and check.shared(name).by_design(FEW_RUNS - 1):
            confirmed.update(map(parent_path, terms[right].paths))
        # A list that is as long as any before, and shorter than its total, is likely to be one full page.
        is_page = (
            is_broken
            and found > expected
            and right.startswith("count(")
            and check.is_longest(*terms[right].paths)
        )
        if is_broken and not is_page and (support := check.own(name)).beyond_chance(NEEDED_RUNS):
            gap = abs(found - expected) / max(abs(found), abs(expected))
            check.report("total", 0.75, f"{left} = {right}", f"{100 * gap:.3g}% apart", "equal", support)
    return confirmed


def _terms(result: list[Column]) -> Iterator[tuple[str, Term]]:
    siblings: defaultdict[str, list[Column]] = defaultdict(list)
    for column in result:
        path, paths = column.path, frozenset([column.path])
        if len(column.tables) == 1 and not column.in_rows:
            yield f"count({path})", Term(count_rows(column.tables[0]), paths, computed=True)
        if column.complete and len(column.numbers) == len(column.values) and not is_id_path(column.key):
            yield _total_of(path, column), Term(sum(column.numbers), paths, computed=column.in_rows)
            if column.in_rows:
                yield f"first({path})", Term(column.numbers[0], paths, computed=False)
            siblings[parent_path(path)].append(column)
    for columns in siblings.values():
        yield from _combinations(columns[:MAX_OPERANDS])


def _combinations(columns: list[Column]) -> Iterator[tuple[str, Term]]:
    totals = {column.path: sum(column.numbers) for column in columns}
    for size in range(2, min(4, len(columns))):
        for paths in combinations(totals, size):
            parts = [totals[path] for path in paths]
            term = Term(sum(parts), frozenset(paths), computed=True, trivial=0 in parts)
            yield _total_of(" + ".join(paths), columns[0]), term
    for a, b in combinations(columns, 2):
        product = sum(map(operator.mul, a.numbers, b.numbers))
        term = Term(product, frozenset([a.path, b.path]), computed=True)
        yield _total_of(f"{a.path} * {b.path}", a), term


def _total_of(expression: str, column: Column) -> str:
    return f"sum({expression})" if column.in_rows else expression


def _find_equal(terms: dict[str, Term]) -> Iterator[tuple[str, str]]:
    by_value: defaultdict[float, list[str]] = defaultdict(list)
    for name, term in terms.items():
        if abs(term.value) > 1 and not term.trivial:
            by_value[round(term.value, 2)].append(name)
    for names in by_value.values():
        for left, right in combinations(
            sorted(names, key=lambda name: terms[name].computed)[:MAX_OPERANDS], 2
        ):
            if terms[right].computed and terms[left].paths.isdisjoint(terms[right].paths):
                yield left, right
