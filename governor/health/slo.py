"""A tool's recent calls, checked against its `slo`."""

import math
from functools import partial

from pydantic import Field

from governor.health.repository import ToolRecordRepository
from governor.protocol.model import Slo
from governor.records import Record

MIN_CALLS, MAX_CALLS = 20, 200
SIGNIFICANCE = 0.01
"""The p-value below which bad calls count as a breach, in a one-sided binomial test."""
WARNING_INTERVAL_SECONDS = 300.0
MAX_SLOW_SHARE = 0.05


class SloWindow(Record):
    """A sliding window over a tool's last calls."""

    slow: str = ""
    """A 1 for each call that took longer than `p95_ms`, else a 0; the newest last."""
    failed: str = ""
    p95_ms: float | None = None
    breaches: dict[str, str] = Field(default_factory=dict)
    """A description for each `slo` key that is breached."""
    told_at: float | None = None
    """When the last warning was issued."""

    def with_call(self, slo: Slo, now: float, *, milliseconds: float, failed: bool) -> "SloWindow":
        p95 = None if slo.p95_ms is None else float(slo.p95_ms)
        slow = p95 is not None and milliseconds > p95
        slow_calls = _append(self.slow if p95 == self.p95_ms else "", slow)
        failures = _append(self.failed, failed)
        breaches = {}
        if p95 is not None and self._breached("p95_ms", slow_calls, MAX_SLOW_SHARE):
            breaches["p95_ms"] = f"{_tally(slow_calls)} took longer than its p95_ms of {p95:g}"
        rate = slo.max_failure_rate
        if rate is not None and self._breached("max_failure_rate", failures, float(rate)):
            breaches["max_failure_rate"] = f"{_tally(failures)} failed, and its max_failure_rate is {rate:g}"
        at_fault = (slow and "p95_ms" in breaches) or (failed and "max_failure_rate" in breaches)
        told_at = self.told_at if breaches else None
        if at_fault and (told_at is None or now - told_at >= WARNING_INTERVAL_SECONDS):
            told_at = now
        return SloWindow(slow=slow_calls, failed=failures, p95_ms=p95, breaches=breaches, told_at=told_at)

    def _breached(self, key: str, calls: str, allowed: float) -> bool:
        """A breach begins when the bad calls are statistically significant, and ends when their share is allowed."""
        bad, total = calls.count("1"), len(calls)
        if total < MIN_CALLS or bad <= allowed * total:
            return False
        probabilities = (
            math.comb(total, k) * allowed**k * (1 - allowed) ** (total - k) for k in range(bad, total + 1)
        )
        return key in self.breaches or sum(probabilities) < SIGNIFICANCE


window_repository = partial(ToolRecordRepository[SloWindow], SloWindow, "slo")


def _append(calls: str, bad: bool) -> str:
    return f"{calls}{bad:d}"[-MAX_CALLS:]


def _tally(calls: str) -> str:
    return f"{calls.count('1')} of its last {len(calls)} calls"
