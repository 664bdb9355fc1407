"""Spending over time, as `governor spend` reports it, and the shared caps."""

import math
import shlex
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import NamedTuple

from governor.budget.spend_report import (
    BUILT_IN_COLUMNS,
    LABEL_PREFIX,
    Period,
    SpendQuery,
    SpendRow,
    spend_report,
)
from governor.util.formatting import format_usd
from governor.viewer.address import Address, label_text
from governor.viewer.charts import round_up
from governor.viewer.frame import RECENT_PERIODS, Frame, Values
from governor.viewer.pages.caps import cap_rows

PAGE_SIZE = 20
SERIES = 6
"""The chart gives a colour to this many values, and one more to all the others."""
MAX_BARS = 62
COSTLIEST_RUNS = 5
_DAY = timedelta(days=1)


class ChartSegment(NamedTuple):
    series: int
    amount: Decimal
    below: Decimal
    runs: Address | None


class ChartBar(NamedTuple):
    days: Period
    segments: list[ChartSegment]
    runs: Address


def content(frame: Frame) -> Values:
    address, today = frame.address, datetime.now(UTC).date()
    period, by = _period(frame, today), address.get("by") or "task"
    label = next(
        iter(frame.wanted.labels.items()), None
    )  # Spending is kept by at most one label beside `by`.
    frame.runs = _during(frame.runs.changed(label=label and label_text(*label)), period)
    query = SpendQuery(period, [by], label, frame.wanted.task)
    report = spend_report(frame.store, query)
    unit = address.choice("unit", "usd" if report.total.usd else "tokens", "usd", "tokens", "credits")
    rows = sorted(report.rows, key=lambda row: -getattr(row.amounts, unit))
    series = [row.group[0] for row in rows[:SERIES]]
    daily = spend_report(frame.store, replace(query, by=[by, "day"])).rows
    bars = _bars(daily, period, series, unit, frame.runs, by)
    highest = max((part.below + part.amount for bar in bars for part in bar.segments), default=Decimal(1))
    shown, paging = frame.paged(rows, PAGE_SIZE)
    caps, cap_paging = frame.paged(cap_rows(frame), PAGE_SIZE, "cap_page")
    covered = frame.runs.run_filter()
    costliest = frame.finder.page(covered, COSTLIEST_RUNS, order="costliest").runs
    periods = _periods(address, today)
    return {
        "period": period,
        "periods": periods,
        "period_name": next(
            (name for name, each in periods.items() if set(each.query) == set(address.changed().query)),
            frame.period_name,
        ),
        "command": _command(query),
        "by": by,
        "groupings": {
            "task": "task",
            "model": "model",
            **{_column(name): name for name in frame.label_names()},
        },
        "report": report,
        "rows": [(row, _runs_of(frame.runs, by, row.group[0])) for row in shown],
        "paging": paging,
        "unit": unit,
        "series": series,
        "bars": bars,
        "top": round_up(highest),
        "run_count": frame.finder.count(covered),
        "costliest": [run.summary for run in costliest if run.summary.spent.usd],
        "caps": caps,
        "cap_paging": cap_paging,
        "format_amount": _format_amount,
    }


def _period(frame: Frame, today: date) -> Period:
    """The UTC days that the address touches, with the command's defaults."""
    since, until = frame.wanted.since, frame.wanted.until
    if since is None and until is None:
        return Period.month_of(today)
    last = (until - timedelta.resolution).astimezone(UTC).date() if until else today
    first = since.astimezone(UTC).date() if since else last.replace(day=1)
    return Period(first, max(first, last))


def _periods(address: Address, today: date) -> dict[str, Address]:
    return {
        **{RECENT_PERIODS[since]: address.changed(since=since, until=None) for since in ("7d", "30d")},
        "This month": address.changed(since=None, until=None),
        "Last month": _during(address, Period.month_of(today.replace(day=1) - _DAY)),
    }


def _during(address: Address, days: Period) -> Address:
    since, until = (datetime.combine(day, time(), UTC) for day in (days.first, days.last + _DAY))
    return address.changed(since=since, until=until)


def _column(label: str) -> str:
    return LABEL_PREFIX + label if label in BUILT_IN_COLUMNS or label.startswith(LABEL_PREFIX) else label


def _runs_of(runs: Address, by: str, value: str | None) -> Address | None:
    """No filter selects the runs that lack a value."""
    if value is None:
        return None
    if by == "day":
        return _during(runs, Period(date.fromisoformat(value), date.fromisoformat(value)))
    if by in BUILT_IN_COLUMNS:
        return runs.changed(**{by: value})
    return runs.with_label(by.removeprefix(LABEL_PREFIX), value)


def _bars(
    daily: list[SpendRow], period: Period, series: list[str | None], unit: str, runs: Address, by: str
) -> list[ChartBar]:
    """A bar for each day, or in a long period for several."""
    length = (period.last - period.first).days + 1
    width = math.ceil(length / MAX_BARS)
    sums: defaultdict[tuple[int, int], Decimal] = defaultdict(Decimal)
    for (value, day), amounts in daily:
        place = (date.fromisoformat(day or "") - period.first).days // width
        sums[place, series.index(value) if value in series else SERIES] += getattr(amounts, unit)
    bars = []
    for place, offset in enumerate(range(0, length, width)):
        days = Period(period.first + offset * _DAY, period.first + (min(offset + width, length) - 1) * _DAY)
        bar, below = ChartBar(days, [], _during(runs, days)), Decimal(0)
        for number, value in (*enumerate(series), (SERIES, None)):
            if (amount := sums[place, number]) > 0:  # A refund can leave less than nothing.
                bar.segments.append(ChartSegment(number, amount, below, _runs_of(bar.runs, by, value)))
                below += amount
        bars.append(bar)
    return bars


def _command(query: SpendQuery) -> str:
    words = [
        "governor",
        "spend",
        "--by",
        *query.by,
        "--since",
        str(query.period.first),
        "--until",
        str(query.period.last),
    ]
    words += ["--label", "=".join(query.label)] if query.label else []
    return shlex.join(words + (["--task", query.task] if query.task else []))


def _format_amount(amount: Decimal | int, unit: str) -> str:
    return format_usd(Decimal(amount)) if unit == "usd" else f"{Decimal(amount).normalize():,f}"
