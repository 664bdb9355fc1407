"""Finds the load above which a tool fails or slows down."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median
from typing import NamedTuple

CALLS_KEPT = 5000
FEWEST_CALLS = 10
"""On each side of a threshold."""
SURE = 4.0
"""Standard errors between the two sides. It is high since many thresholds are tried."""
TIMES_WORSE = 3
LEAST_SHARE, LEAST_SHARE_OVER_A_RATE = 0.1, 0.5
"""Of the calls above a threshold, those that went badly. A service that limits a rate does so strictly."""
FEWEST_SPELLS = 3
"""Of trouble. A single one may be an outage that happened to come at a busy time."""
SLOWER, LEAST_DELAY = 3, 0.05
"""A slow call takes this many times as long as those under the least load, and this many seconds more."""
PERIODS = (1, 60)


class Timed(NamedTuple):
    started: float
    seconds: float
    failed: bool


class Strain(NamedTuple):
    sureness: float
    level: int
    period: int | None
    """The seconds that `level` calls are spread over, or `None` for calls at once."""
    symptom: str
    above: tuple[int, int]
    """Of the calls above the level, how many had the symptom, and how many there were."""
    within: tuple[int, int]


def strain_in(timed: Sequence[Timed]) -> Strain | None:
    """The load that best parts the bad calls from the good, if any does."""
    calls = sorted(timed)
    found: list[Strain] = []
    for period in (None, *PERIODS):
        levels = list(loads(calls, period))
        found += _partings(
            [(level, call.failed) for level, call in zip(levels, calls, strict=True)], period, "failed"
        )
        good = [(level, call.seconds) for level, call in zip(levels, calls, strict=True) if not call.failed]
        if period is None and good:
            usual = median(
                seconds for _, seconds in sorted(good, key=lambda each: each[0])[: 2 * FEWEST_CALLS]
            )
            slow = max(SLOWER * usual, usual + LEAST_DELAY)
            found += _partings([(level, seconds > slow) for level, seconds in good], period, "were slow")
    return max(found, key=lambda each: each.sureness, default=None)


def loads(calls: Sequence[Timed], period: int | None = None) -> Iterator[int]:
    """The load that each call met, itself included.

    Calls that failed are no load. Otherwise the retries in an outage would pass for its cause.
    """
    ends: list[float] = []
    for call in calls:
        while ends and ends[0] <= call.started:
            heapq.heappop(ends)
        yield len(ends) + 1
        if not call.failed:
            heapq.heappush(ends, call.started + (period or call.seconds))


def _partings(calls: list[tuple[int, bool]], period: int | None, symptom: str) -> Iterator[Strain]:
    if sum(is_bad for is_bad, _ in groupby(is_bad for _, is_bad in calls)) < FEWEST_SPELLS:
        return
    least = LEAST_SHARE if period is None else LEAST_SHARE_OVER_A_RATE
    made, bad = Counter(level for level, _ in calls), Counter(level for level, is_bad in calls if is_bad)
    all_bad, low, low_bad = bad.total(), 0, 0
    for level in sorted(made):
        low, low_bad = low + made[level], low_bad + bad[level]
        high, high_bad = len(calls) - low, all_bad - low_bad
        if min(low, high) < FEWEST_CALLS or high_bad < FEWEST_CALLS / 2:
            continue
        above, within, share = high_bad / high, low_bad / low, all_bad / len(calls)
        if above >= max(least, TIMES_WORSE * within):
            sureness = (above - within) / math.sqrt(share * (1 - share) * (1 / low + 1 / high))
            if sureness >= SURE:
                yield Strain(sureness, level, period, symptom, (high_bad, high), (low_bad, low))
