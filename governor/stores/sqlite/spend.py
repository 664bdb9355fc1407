"""Rows of spending on SQLite. Each function runs in its caller's transaction."""

from collections.abc import Iterable, Sequence
from datetime import date
from sqlite3 import Connection

from governor.stores import base
from governor.stores.base import SpendEntry, SpendKey, SpendTotals, StoredSpend
from governor.stores.common import day_from_number, day_number

_SUMS = ", ".join(f"{name} = {name} + ?" for name in SpendTotals._fields)
_ADD_TO_ROW = f"UPDATE spend SET {_SUMS} WHERE series = ? AND day = ? AND task = ? AND row = ?"
_COUNT_ROW = (
    "INSERT INTO spend_sizes VALUES (?, ?, ?, 1) "
    "ON CONFLICT (series, day, task) DO UPDATE SET size = size + 1 WHERE ? IS NULL OR size < ?"
)


def entry_day(entry: SpendEntry, now: float) -> int:
    return int(now // 86400) if entry.day is None else day_number(entry.day)


def add_to_rows(
    db: Connection, ledger: str, day: int, keys: Iterable[SpendKey], totals: Sequence[int]
) -> None:
    for series, row, overflow_row in keys:
        place = series, day, ledger
        if db.execute(_ADD_TO_ROW, (*totals, *place, row)).rowcount:
            continue
        if db.execute(_COUNT_ROW, (*place, overflow_row, base.MAX_BOUNDED_ROWS)).rowcount:
            db.execute("INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*place, row, *totals))
        elif overflow_row:
            add_to_rows(db, ledger, day, [SpendKey(series, overflow_row)], totals)


def read_rows(db: Connection, series: str, first: date, last: date) -> list[StoredSpend]:
    query = "SELECT * FROM spend WHERE series = ? AND day BETWEEN ? AND ?"
    return [
        StoredSpend(ledger, day_from_number(day), row, SpendTotals(*totals))
        for _, day, ledger, row, *totals in db.execute(query, (series, day_number(first), day_number(last)))
    ]
