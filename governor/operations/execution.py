"""Where an operation's body runs, and what it can learn of its attempt."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, TypeVar

from governor.failures.classify import retry_after

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt

T = TypeVar("T")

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


async def on_own_thread(work: Callable[[], T]) -> T:
    """The loop's own pool has a few threads, and a call's timeout would run out while it waited for one."""
    thread = ThreadPoolExecutor(1, "governor-operation")
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, work))
    finally:
        thread.shutdown(wait=False)


def seconds_allowed() -> float | None:
    """The time that the attempt has left, by the operation's timeout, the protocol's or the run's."""
    attempt = _ATTEMPT.get(None)
    return None if attempt is None else attempt.seconds_allowed


def protocol_domains() -> tuple[str, ...] | None:
    attempt = _ATTEMPT.get(None)
    return None if attempt is None else attempt.policy.entry.constraints.allowed_domains
