"""What an operation's body can learn of the attempt that it runs in, and how it refuses a call."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from governor.failures.classify import retry_after

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt

_ATTEMPT: ContextVar[Attempt | None] = ContextVar("governor_operation_attempt", default=None)


class Refused(Exception):
    """The call asks for what the operation's settings do not allow."""

    recorded_code = "TOOL_CALL_INVALID"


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


def seconds_allowed(default: float | None) -> float | None:
    """The time that this attempt has left, which a protocol may have changed from `default`."""
    attempt = _ATTEMPT.get()
    return default if attempt is None else attempt.seconds_allowed
