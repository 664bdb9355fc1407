"""A tool's recent calls, judged against its `slo`."""

from __future__ import annotations

import math

from pydantic import Field

from governor.health.repository import Repository
from governor.protocol.model import Slo
from governor.records import Record
from governor.stores.base import Store

MIN_CALLS, MAX_CALLS = 20, 200
CHANCE = 0.01
"""A tool that just meets its objective shows so many bad calls less often than this."""
REMIND_SECONDS = 300.0
SLOW_SHARE = 0.05


class SloWindow(Record):
    slow: str = ""
    """A 1 for each call that took longer than `p95_ms`, else a 0; the newest last."""
    failed: str = ""
    p95_ms: float | None = None
    breaches: dict[str, str] = Field(default_factory=dict)
    """By the key that is breached, in words."""
    told_at: float | None = None

    def after(self, slo: Slo, now: float, *, milliseconds: float, failed: bool) -> SloWindow:
        p95 = None if slo.p95_ms is None else float(slo.p95_ms)
        slow = p95 is not None and milliseconds > p95
        slows, failures = _with(self.slow if p95 == self.p95_ms else "", slow), _with(self.failed, failed)
        breaches = {}
        if p95 is not None and self._breached("p95_ms", slows, SLOW_SHARE):
            breaches["p95_ms"] = f"{_count(slows)} took longer than its p95_ms of {p95:g}"
        rate = slo.max_failure_rate
        if rate is not None and self._breached("max_failure_rate", failures, float(rate)):
            breaches["max_failure_rate"] = f"{_count(failures)} failed, and its max_failure_rate is {rate:g}"
        at_fault = (slow and "p95_ms" in breaches) or (failed and "max_failure_rate" in breaches)
        told_at = self.told_at if breaches else None
        if at_fault and (told_at is None or now - told_at >= REMIND_SECONDS):
            told_at = now
        return SloWindow(slow=slows, failed=failures, p95_ms=p95, breaches=breaches, told_at=told_at)

    def _breached(self, key: str, calls: str, allowed: float) -> bool:
        """A breach begins when chance no longer explains the bad calls, and ends when they are few enough."""
        bad, total = calls.count("1"), len(calls)
        if total < MIN_CALLS or bad <= allowed * total:
            return False
        odds = (
            math.comb(total, k) * allowed**k * (1 - allowed) ** (total - k) for k in range(bad, total + 1)
        )
        return key in self.breaches or sum(odds) < CHANCE


def windows_of(store: Store, task: str, ttl: float | None = None) -> Repository[SloWindow]:
    return Repository(store, task, SloWindow, "slo", ttl)


def _with(calls: str, bad: bool) -> str:
    return f"{calls}{bad:d}"[-MAX_CALLS:]


def _count(calls: str) -> str:
    return f"{calls.count('1')} of its last {len(calls)} calls"
