"""What the list pages share: the period, the filters and paging."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeVar, get_args

from governor.queries.finder import RunFinder
from governor.queries.terms import SUSPECT
from governor.records import RunStatus
from governor.stores.base import Store
from governor.viewer.address import PERIOD, RUN_FILTERS, Address, label_text
from governor.viewer.charts import describe_band

T = TypeVar("T")
Values = dict[str, Any]

RECENT_PERIODS = {
    "1h": "Last hour",
    "1d": "Last 24 hours",
    "7d": "Last 7 days",
    "30d": "Last 30 days",
}
_MAX_SUGGESTIONS = 20
_FILTER_NAMES = {
    "failed_tool": "failed tool",
    "latency": "slowest call",
    "problem": "has a problem",
    "suspect": "has a suspect",
}


class ListPage(NamedTuple):
    path: str
    name: str
    """Its title, and in lower case that of its template."""
    filters: tuple[str, ...]
    """The parts of the address that it filters by."""
    content: Callable[["Frame"], Values]


class FilterChip(NamedTuple):
    name: str
    value: str
    without: Address
    applies: bool


class Paging(NamedTuple):
    number: int
    size: int
    total: int

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    @property
    def end(self) -> int:
        return min(self.offset + self.size, self.total)


class Frame:
    """One request for a list page. Raises `GovernorError` for a bad address, and `StoreError`."""

    def __init__(self, store: Store, page: ListPage, address: Address) -> None:
        self.store, self.page, self.address = store, page, address
        self.runs = address.to("/", page.filters)
        """The list of the runs that this page covers. The link of a count narrows it."""
        self.wanted = self.runs.run_filter()
        self.finder = RunFinder(store)

    @property
    def period_name(self) -> str:
        since, until = map(self.address.get, PERIOD)
        return (
            "Custom period" if until else RECENT_PERIODS.get(since, "Custom period") if since else "All time"
        )

    @property
    def period_text(self) -> str:
        since, until = self.wanted.since, self.wanted.until
        if since is None:
            return f"Runs that started before {_exact(until)}" if until else "All retained runs"
        return f"Runs that started from {_exact(since)} to {_exact(until) if until else 'now'}"

    def chips(self) -> list[FilterChip]:
        address = self.address
        chips = [
            FilterChip(name, value, address.with_label(name, None), name in self.runs.labels)
            for name, value in address.labels.items()
        ]
        for name in (each for each in RUN_FILTERS if each not in (*PERIOD, "label", "step")):
            if value := address.get(name):
                without = address.changed(**{name: None})
                if name == "cause":
                    value = f"{'Suspect' if value == SUSPECT else value} at {address.get('step') or ''}"
                    without = without.changed(step=None)
                elif name == "latency" and (latency := self.wanted.latency):
                    value = f"{latency.tool}, {describe_band(latency.band)}"
                chips.append(
                    FilterChip(_FILTER_NAMES.get(name, name), value, without, name in self.page.filters)
                )
        return chips + [
            FilterChip(name, value, address.changed(**{name: None}), applies=False)
            for name, value in address.unknown.items()
        ]

    def filter_choices(self) -> dict[str, list[str]]:
        """The fields of the filter menu, each with its values."""
        fixed = {"status": list(get_args(RunStatus)), "feedback": ["good", "bad"], "suspect": ["yes", "no"]}
        names = ("task", "status", "failure", "tool", "model", "feedback", "suspect")
        return {
            name: fixed.get(name) or self.finder.values(name) for name in names if name in self.page.filters
        }

    def label_names(self) -> list[str]:
        return self.finder.values("label name")

    def label_suggestions(self) -> list[str]:
        return [
            label_text(name, value)
            for name in self.label_names()[:_MAX_SUGGESTIONS]
            for value in self.finder.values("label", name, limit=_MAX_SUGGESTIONS)
        ]

    def paging(self, total: int, size: int, name: str = "page") -> Paging:
        """A page that does not exist is the first."""
        text = self.address.get(name) or ""
        number = int(text) if text.isdecimal() and len(text) < 10 else 1
        return Paging(number if 1 <= number <= math.ceil(total / size) else 1, size, total)

    def paged(self, rows: Sequence[T], size: int, name: str = "page") -> tuple[Sequence[T], Paging]:
        paging = self.paging(len(rows), size, name)
        return rows[paging.offset : paging.end], paging


def _exact(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}"
