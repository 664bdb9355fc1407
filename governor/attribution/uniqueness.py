"""Learns which lists never have a row twice, and which ids are never in two rows."""

from typing import Any

import orjson

from governor.attribution.baseline import FEW_RUNS, MIN_RUNS
from governor.attribution.columns import Column, is_id_path
from governor.attribution.invariants import InvariantCheck
from governor.util.formatting import pluralize

MAX_ROWS_COMPARED = 200
"""At each end of a list."""


def check_uniqueness(result: list[Column], check: InvariantCheck, summed: set[str]) -> None:
    """`summed` are the paths of rows that add up to a total. A repeat among them is meant, as two of one item."""
    by_path = {column.path: column for column in result}
    if any(_count_repeats(by_path[path].values) for path in summed if path in by_path):
        return
    for column in result:
        if (rows := by_path.get(f"{column.path}[]")) is None:
            continue
        # Equal records are seldom meant, but equal numbers or words often are.
        are_entities = bool(rows.records or rows.tables or (rows.texts and _are_ids(rows)))
        tables = [_ends(table) for table in column.tables if len(table) > 1]
        repeats = sum(map(_count_repeats, tables))
        if (tables or are_entities) and check.record(name := f"unique {rows.path}", not repeats):
            support = check.shared(name)
            if support.by_design(FEW_RUNS - 1) if are_entities else support.beyond_chance(2 * MIN_RUNS):
                check.report(
                    "duplicate", 0.8, column.path, f"{pluralize(repeats, 'row')} repeated", "unique", support
                )
        for key, field in rows.fields.items() if tables and not repeats else ():
            if is_id_path(key):
                _check_ids(f"{rows.path}.{field}", key, tables, check)


def _check_ids(path: str, key: str, tables: list[list[Any]], check: InvariantCheck) -> None:
    repeats = 0
    for table in tables:
        ids = [row[key] for row in table if type(row) is dict and type(row.get(key)) in (str, int)]
        repeats += len(ids) - len(set(ids))
    if check.record(name := f"unique {path}", not repeats):
        support = check.own(name)
        if support.by_design(FEW_RUNS) if key.lower() == "id" else support.beyond_chance(MIN_RUNS):
            check.report(
                "duplicate", 0.7, path, f"repeated in {pluralize(repeats, 'row')}", "unique", support
            )


def _count_repeats(rows: list[Any]) -> int:
    return len(rows) - len(set(map(orjson.dumps, rows)))


def _are_ids(column: Column) -> bool:
    texts = column.texts
    return is_id_path(column.key) or any(" " not in t and any(map(str.isdigit, t[:40])) for t in texts[:4])


def _ends(table: list[Any]) -> list[Any]:
    is_long = len(table) > 2 * MAX_ROWS_COMPARED
    return table[:MAX_ROWS_COMPARED] + table[-MAX_ROWS_COMPARED:] if is_long else table
