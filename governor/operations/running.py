"""What an operation's body can learn of the attempt that it runs in."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from governor.failures.classify import retry_after

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt

GRACE = 0.05
"""A body gives up this much later than the step path does, so that the path names the failure."""

_ATTEMPT: ContextVar[Attempt] = ContextVar("governor_operation_attempt")


class Running:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        self._token = _ATTEMPT.set(self._attempt)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _ATTEMPT.reset(self._token)
        # Told to come back in an hour, a caller would rather hear so now.
        if error is not None and (retry_after(error) or 0) > self._attempt.max_wait:
            self._attempt.unrepeatable = True


def seconds_allowed() -> float | None:
    """The time that the attempt has left, by the operation's timeout, the protocol's or the run's."""
    attempt = _ATTEMPT.get(None)
    return None if attempt is None else attempt.seconds_allowed


def protocol_domains() -> tuple[str, ...] | None:
    attempt = _ATTEMPT.get(None)
    return None if attempt is None else attempt.policy.entry.constraints.allowed_domains
