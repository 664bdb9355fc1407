"""Circuit breaker and probe state, shared by all processes of a task. A healthy tool has no record."""

from functools import partial
from typing import Self

from governor.health.repository import ToolRecordRepository
from governor.protocol.model import CircuitBreaker
from governor.records import Record


class BreakerState(Record):
    """The state of one tool's or model's circuit breaker."""

    failures: int = 0
    """Consecutive failures."""
    open_until: float | None = None
    """When a trial call may be made. The breaker stays open until one succeeds."""

    @property
    def reason(self) -> str:
        return f"its circuit breaker is open after {self.failures} failures in a row"

    def seconds_until_trial(self, now: float) -> float:
        return 0.0 if self.open_until is None else max(self.open_until - now, 0.0)

    def with_call(self, settings: CircuitBreaker, now: float, *, failed: bool, trial: bool) -> Self | None:
        if self.open_until is not None and not trial:
            return self  # The call began before the breaker opened.
        if not failed:
            return None
        opens = trial or self.failures + 1 >= settings.failures
        open_until = now + settings.reset_seconds if opens else None
        return self.model_copy(update={"failures": self.failures + 1, "open_until": open_until})


class FailedProbe(Record):
    reason: str
    until: float
    """Until this time, a process with no probe of its own trusts this result."""


breaker_repository = partial(ToolRecordRepository[BreakerState], BreakerState, "breakers")
model_breaker_repository = partial(ToolRecordRepository[BreakerState], BreakerState, "model breakers")
failed_probe_repository = partial(ToolRecordRepository[FailedProbe], FailedProbe, "probes")
