"""Finds the load above which a tool fails or slows down, with a two-proportion z-test."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import median
from typing import NamedTuple

MAX_TIMED_CALLS = 5000
MIN_CALLS_PER_SIDE = 10
MIN_Z_SCORE = 4.0
"""High, because many thresholds are tested."""
MIN_RISK_RATIO = 3
MIN_BAD_SHARE, MIN_BAD_SHARE_FOR_RATE = 0.1, 0.5
"""Of the calls above a threshold. A service enforces a rate limit strictly, so that needs a larger share."""
MIN_EPISODES = 3
"""Separate streaks of bad calls. A single one may be an outage that coincided with a busy time."""
SLOW_FACTOR, MIN_SLOWDOWN_SECONDS = 3, 0.05
"""A call is slow if it exceeds the time under the lightest load by both of these."""
RATE_UNITS: dict[int | None, str] = {1: "second", 60: "minute"}


class TimedCall(NamedTuple):
    started: float
    seconds: float
    failed: bool


class LoadLimit(NamedTuple):
    """A load threshold, and the evidence for it."""

    z_score: float
    level: int
    period: int | None
    """The window in seconds of a rate limit, or `None` for a concurrency limit."""
    symptom: str
    above: tuple[int, int]
    """(Calls with the symptom, all calls) above `level`. `within` is the same at or below it."""
    within: tuple[int, int]


def find_load_limit(timed_calls: Sequence[TimedCall]) -> LoadLimit | None:
    """The threshold that best separates bad calls from good ones, if any is significant."""
    calls = sorted(timed_calls)
    found: list[LoadLimit] = []
    for period in (None, *RATE_UNITS):
        loaded = list(zip(load_levels(calls, period), calls, strict=True))
        found += _candidate_thresholds([(level, call.failed) for level, call in loaded], period, "failed")
        good = [(level, call.seconds) for level, call in loaded if not call.failed]
        if period is None and good:
            least_loaded = sorted(good, key=lambda each: each[0])[: 2 * MIN_CALLS_PER_SIDE]
            usual = median(seconds for _, seconds in least_loaded)
            slow = max(SLOW_FACTOR * usual, usual + MIN_SLOWDOWN_SECONDS)
            were_slow = [(level, seconds > slow) for level, seconds in good]
            found += _candidate_thresholds(were_slow, period, "were slow")
    return max(found, key=lambda each: each.z_score, default=None)


def load_levels(calls: Sequence[TimedCall], period: int | None = None) -> Iterator[int]:
    """The load at the start of each call, itself included.

    Failed calls add no load. Otherwise the retries during an outage would look like its cause.
    """
    ends: list[float] = []
    for call in calls:
        while ends and ends[0] <= call.started:
            heapq.heappop(ends)
        yield len(ends) + 1
        if not call.failed:
            heapq.heappush(ends, call.started + (period or call.seconds))


def _candidate_thresholds(
    calls: list[tuple[int, bool]], period: int | None, symptom: str
) -> Iterator[LoadLimit]:
    if sum(is_bad for is_bad, _ in groupby(is_bad for _, is_bad in calls)) < MIN_EPISODES:
        return
    min_share = MIN_BAD_SHARE if period is None else MIN_BAD_SHARE_FOR_RATE
    totals, bad = Counter(level for level, _ in calls), Counter(level for level, is_bad in calls if is_bad)
    all_bad, low, low_bad = bad.total(), 0, 0
    for level in sorted(totals):
        low, low_bad = low + totals[level], low_bad + bad[level]
        high, high_bad = len(calls) - low, all_bad - low_bad
        if min(low, high) < MIN_CALLS_PER_SIDE or high_bad < MIN_CALLS_PER_SIDE / 2:
            continue
        above, within, share = high_bad / high, low_bad / low, all_bad / len(calls)
        if above >= max(min_share, MIN_RISK_RATIO * within):
            z_score = (above - within) / math.sqrt(share * (1 - share) * (1 / low + 1 / high))
            if z_score >= MIN_Z_SCORE:
                yield LoadLimit(z_score, level, period, symptom, (high_bad, high), (low_bad, low))
