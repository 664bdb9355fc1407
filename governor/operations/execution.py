"""Where an operation's body runs, and what it can read of its attempt."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar, cast

from governor.adapter import StepHandle
from governor.engine.attempt import Attempt
from governor.failures.classify import retry_after

T = TypeVar("T")

GRACE_SECONDS = 0.05
"""Seconds. A body times out this much later than the pipeline does, so that the pipeline names the failure."""

_ATTEMPT: ContextVar[Attempt] = ContextVar("governor_operation_attempt")


class OperationContext:
    """Makes an attempt known to the body that runs inside this block."""

    def __init__(self, step: StepHandle) -> None:
        self._attempt = cast(Attempt, step)

    def __enter__(self) -> None:
        self._token = _ATTEMPT.set(self._attempt)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _ATTEMPT.reset(self._token)
        # A caller that is told to retry in an hour is better served by the failure now.
        if error is not None and (retry_after(error) or 0) > self._attempt.max_wait:
            self._attempt.retry.forbidden = True


async def on_own_thread(work: Callable[[], T]) -> T:
    """The loop's own pool has few threads, and a call's timeout would run out while it waited for one."""
    thread = ThreadPoolExecutor(1, "governor-operation")
    try:
        return await asyncio.wrap_future(thread.submit(copy_context().run, work))
    finally:
        thread.shutdown(wait=False)


def seconds_allowed() -> float | None:
    """The time that the attempt has left, by the operation's timeout, the protocol's or the run's."""
    attempt = _ATTEMPT.get(None)
    return None if attempt is None else attempt.timer.remaining


def protocol_domains() -> tuple[str, ...] | None:
    attempt = _ATTEMPT.get(None)
    return None if attempt is None else attempt.policy.constraints.allowed_domains
