"""Runs the application's own checks on a tool: apart from any run, within a timeout, and one at a time."""

import asyncio
import contextvars
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from typing import Any

from governor.clock import Clock
from governor.util.drivers import SYNC, Driver, Outcome, Poller
from governor.util.threads import after_fork, start_daemon

PROBING = contextvars.ContextVar("governor_probing", default=False)
"""A probe may call the governed tool that it is about, and must reach it while it is down."""
_GRACE_SECONDS = 0.1
"""An async probe is cancelled just after its timeout, so that the failure always has the same message."""


@dataclass(frozen=True, slots=True)
class ProbeSchedule:
    every: float
    timeout: float


class Probe:
    """A function, sync or async, that is called again before a tool is used once its last result is old."""

    def __init__(self, check: Callable[[], Any], schedule: ProbeSchedule, clock: Clock) -> None:
        self.check, self.schedule, self._clock = check, schedule, clock
        self.due_at = -math.inf
        self.failures: dict[str, str | None] = {}
        """By tool, why the latest result means that it is down, if it does."""
        self._reset()
        after_fork(self, Probe._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def on_result(self, outcome: Outcome) -> None:
        """Act on a result, in the probe's own thread."""
        raise NotImplementedError

    def start_if_due(self, driver: Driver) -> threading.Thread | None:
        """The thread to wait for. It is no caller's own, so that a cancelled caller leaves no result unhandled."""
        with self._lock:
            if self._thread is None and self._clock.now() >= self.due_at:
                loop = None if driver is SYNC else asyncio.get_running_loop()
                self._thread = _start_thread(lambda: self._run(loop))
            return self._thread

    def _run(self, loop: asyncio.AbstractEventLoop | None) -> None:
        try:
            result: Future[Outcome] = Future()
            # A function that hangs cannot be ended, so it gets a thread that can be left running.
            _start_thread(lambda: result.set_result(self._call_check(loop)))
            timed_out = Outcome(error=TimeoutError(f"no answer within {self.schedule.timeout:g} seconds"))
            outcome = result.result() if wait([result], self.schedule.timeout).done else timed_out
            # The caller's event loop has closed, which says nothing about the tool.
            if not isinstance(outcome.error, CancelledError):
                self.on_result(outcome)
                self.due_at = self._clock.now() + self.schedule.every
        finally:
            with self._lock:
                self._thread = None

    def _call_check(self, loop: asyncio.AbstractEventLoop | None) -> Outcome:
        PROBING.set(True)
        try:
            if not inspect.isawaitable(value := self.check()):
                return Outcome(value)
            # A session belongs to the event loop that opened it, which is the caller's.
            timed = self._timed(value)
            return asyncio.run_coroutine_threadsafe(timed, loop).result() if loop else asyncio.run(timed)
        except BaseException as error:
            return Outcome(error=error)

    async def _timed(self, awaitable: Awaitable[Any]) -> Outcome:
        async with asyncio.timeout(self.schedule.timeout + _GRACE_SECONDS):
            return Outcome(await awaitable)


async def run_due_probes(probes: Collection[Probe], driver: Driver) -> None:
    """Run those that are due, side by side, and wait for them."""
    threads = [thread for probe in probes if (thread := probe.start_if_due(driver))]
    poller = Poller(driver, math.inf)
    while any(thread.is_alive() for thread in threads):
        await poller.wait()


def _start_thread(check: Callable[[], None]) -> threading.Thread:
    return start_daemon("tool-probe", contextvars.Context().run, check)
