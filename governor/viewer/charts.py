"""The bars of trends and of latencies, and the scale of a chart."""

import math
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.queries.terms import LATENCY_BANDS
from governor.util.formatting import format_duration, local_time
from governor.viewer.address import Address

MAX_INTERVALS = 30
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_WIDTHS = (_MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR, _DAY)


class HistogramBar(NamedTuple):
    runs_count: int
    interval: str
    runs: Address


class TrendAxis(NamedTuple):
    """Equal intervals that cover a period. The first and the last also take whatever lies beyond them."""

    start: int
    width: int
    intervals: int

    @classmethod
    def of(cls, finder: RunFinder, wanted: RunFilter) -> "TrendAxis":
        """A period without a start begins with its first run."""
        end = (wanted.until or datetime.now(UTC)).timestamp()
        if wanted.since:
            start = wanted.since.timestamp()
        else:
            oldest = next(finder.entries(wanted, order="oldest"), None)
            start = min(oldest.started_at if oldest else end, end - 15 * _MINUTE)
        least = (end - start) / MAX_INTERVALS
        width = next((each for each in _WIDTHS if each >= least), math.ceil(least / _DAY) * _DAY)
        first = int(start // width * width)
        return cls(first, width, max(1, math.ceil((end - first) / width)))

    @property
    def edges(self) -> list[int]:
        """The times between intervals."""
        return [self.start + self.width * number for number in range(1, self.intervals)]

    @property
    def description(self) -> str:
        return f"Each bar of a trend is {format_duration(self.width)}, from {local_time(_time(self.start))}."

    def bars(self, counts: list[int], runs: Address) -> list[HistogramBar]:
        edges = [*map(_time, self.edges)]
        periods = pairwise([runs.get("since"), *edges, runs.get("until")])
        return [
            HistogramBar(count, f"from {local_time(start)}", runs.changed(since=since, until=until))
            for count, start, (since, until) in zip(counts, [_time(self.start), *edges], periods, strict=True)
        ]


def latency_bars(tool: str, counts: Mapping[int, int], runs: Address) -> list[HistogramBar]:
    """A bar for each band of latency, the fastest first."""
    return [
        HistogramBar(counts.get(band, 0), describe_band(band), runs.changed(latency=f"{band}:{tool}"))
        for band in LATENCY_BANDS
    ]


def describe_band(band: int) -> str:
    """Such as `200 to 500 ms`."""
    unit, size = ("s", 1000) if band >= 1000 else ("ms", 1)
    end = next((each for each in LATENCY_BANDS if each > band), None)
    return f"{band // size} {unit} or more" if end is None else f"{band // size} to {end // size:,} {unit}"


def round_up(highest: Decimal) -> Decimal:
    """A round top for an axis, whose half is round too."""
    power = Decimal(10) ** highest.adjusted()
    return next(top for factor in (1, 2, 3, 4, 6, 8, 10) if (top := factor * power) >= highest)


def _time(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)
