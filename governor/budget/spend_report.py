"""Sums the stored rows of spending by label, model, task or day."""

import calendar
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import NamedTuple, Self

from governor.budget.spend import RowName, series_name
from governor.errors import GovernorError
from governor.stores.base import SpendTotals, Store, StoredSpend
from governor.util.units import from_units

BUILT_IN_COLUMNS = ("model", "task", "day")
LABEL_PREFIX = "label:"
"""Marks a label that has the name of another column."""
MAX_LABELS = 2


class Period(NamedTuple):
    """UTC days, with both ends included."""

    first: date
    last: date

    @classmethod
    def month_of(cls, day: date) -> Self:
        return cls(day.replace(day=1), day.replace(day=calendar.monthrange(day.year, day.month)[1]))


@dataclass(frozen=True)
class SpendQuery:
    period: Period
    by: Sequence[str] = ()
    """The columns to group by: any of `BUILT_IN_COLUMNS`, and labels."""
    label: tuple[str, str] | None = None
    """Only spending with this label and value."""
    task: str | None = None
    ledger: str | None = None


class SpendAmounts(NamedTuple):
    usd: Decimal
    estimated_usd: Decimal
    adjusted_usd: Decimal
    """This and `estimated_usd` are parts of `usd`."""
    tokens: int
    credits: Decimal
    calls: int

    @classmethod
    def of(cls, totals: SpendTotals) -> Self:
        usd, estimated, adjusted = (from_units("usd", units) for units in totals[:3])
        return cls(
            usd, estimated, adjusted, totals.tokens, from_units("credits", totals.credits), totals.calls
        )


class SpendRow(NamedTuple):
    group: tuple[str | None, ...]
    """Its value in each column of `SpendQuery.by`, if it has one."""
    amounts: SpendAmounts


@dataclass(frozen=True)
class SpendReport:
    rows: list[SpendRow]
    """By day if that is a column, and then the most expensive first."""
    total: SpendAmounts
    overflowed: list[str]
    """The labels that had too many values on some day, so that part of their spending has no value."""
    unpaired: list[str]
    """The query's two labels, if some calls had both and were not kept under both together."""


def spend_report(store: Store, query: SpendQuery) -> SpendReport:
    """Its time depends on the rows of the labels that it names, not on the number of calls.

    Raises `GovernorError` for too many labels, and `StoreError`.
    """
    names = _labels(query)
    # Read first, so that calls which end meanwhile are not taken for unpaired ones.
    with_both = _calls_with(store, query, names) if len(names) > 1 else 0
    sums: dict[tuple[str | None, ...], SpendTotals] = defaultdict(SpendTotals)
    overflowed: set[str] = set()
    total, paired = SpendTotals(), 0
    for stored, name, labels in _rows_by_labels(store, query, names):
        paired += stored.totals.calls if len(labels) > 1 else 0
        overflowed.update(label for label, value in labels.items() if value is None)
        if query.label is not None and labels[query.label[0]] != query.label[1]:
            continue
        built_in = {"model": name.model, "task": name.task, "day": stored.day.isoformat()}
        group = tuple(
            built_in[each] if each in built_in else labels.get(_label_of(each)) for each in query.by
        )
        sums[group], total = sums[group].plus(stored.totals), total.plus(stored.totals)
    rows = [SpendRow(group, SpendAmounts.of(totals)) for group, totals in sums.items()]
    rows.sort(key=lambda row: (-row.amounts.usd, [value or "" for value in row.group]))
    if "day" in query.by:
        rows.sort(key=lambda row: row.group[query.by.index("day")] or "")
    return SpendReport(rows, SpendAmounts.of(total), sorted(overflowed), names if paired < with_both else [])


def _label_of(column: str) -> str:
    return column.removeprefix(LABEL_PREFIX)


def _labels(query: SpendQuery) -> list[str]:
    """The one that it filters by comes first."""
    required = [] if query.label is None else [query.label[0]]
    grouped = (_label_of(column) for column in query.by if column not in BUILT_IN_COLUMNS)
    labels = list(dict.fromkeys((*required, *grouped)))
    if len(labels) > MAX_LABELS:
        raise GovernorError(f"A report can use {MAX_LABELS} labels, not {', '.join(labels)}. Leave one out.")
    return labels


def _calls_with(store: Store, query: SpendQuery, labels: list[str]) -> int:
    return sum(
        stored.totals.calls for stored, name in _series(store, query, []) if set(labels) <= set(name.finer)
    )


def _rows_by_labels(
    store: Store, query: SpendQuery, labels: list[str]
) -> Iterator[tuple[StoredSpend, RowName, dict[str, str | None]]]:
    """Each call once, from the series that has as many of the labels, in order, as it was kept under."""
    for count in range(0 if query.label is None else 1, len(labels) + 1):
        names = sorted(labels[:count])
        for stored, name in _series(store, query, names):
            if count == len(labels) or labels[count] not in name.finer:
                yield stored, name, dict(zip(names, name.values, strict=True))


def _series(store: Store, query: SpendQuery, labels: list[str]) -> Iterator[tuple[StoredSpend, RowName]]:
    """Its rows in the query's period, ledger and task."""
    for stored in store.read_spend(series_name(labels), *query.period):
        name = RowName(*json.loads(stored.row))
        in_ledger = name.counted if query.ledger is None else stored.ledger == query.ledger
        if in_ledger and query.task in (None, name.task):
            yield stored, name
