"""The step path is one coroutine. These drivers run it with and without an event loop."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from governor.clock import Clock

if TYPE_CHECKING:
    from governor.adapter.calls import Call
    from governor.engine.attempt import Attempt

T = TypeVar("T")


@dataclass(slots=True)
class Outcome:
    """A value or an error. Errors travel as data, since a coroutine would rewrite a `StopIteration`."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Driver:
    """Runs the path in the calling thread. Nothing here suspends, so `finish` needs no event loop."""

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, clock: Clock, seconds: float) -> None:
        clock.sleep(seconds)

    async def blocking(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return work(*args, **kwargs)

    async def execute(self, call: Call, timeout: float | None) -> Outcome | None:
        """`None` if the time ran out."""
        if timeout is None:
            return _caught(call.run)
        # A thread cannot be killed, so one that overruns is left behind and must not hold up the exit.
        future: Future[Outcome] = Future()
        context = contextvars.copy_context()
        threading.Thread(
            target=lambda: future.set_result(context.run(_caught, call.run)), daemon=True
        ).start()
        return future.result() if wait([future], timeout).done else None


class AsyncDriver(Driver):
    async def sleep(self, clock: Clock, seconds: float) -> None:
        await clock.asleep(seconds)

    async def blocking(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        job = functools.partial(contextvars.copy_context().run, work, *args, **kwargs)
        future = asyncio.get_running_loop().run_in_executor(_pool(os.getpid()), job)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # Clean-up must come after the work, or a release could overtake its hold.
            await asyncio.wait([future])
            raise

    async def execute(self, call: Call, timeout: float | None) -> Outcome | None:
        if timeout is None:
            return await _acaught(call)
        # A task of its own, because a call that ignores cancellation must not outlast the deadline.
        task = asyncio.ensure_future(_acaught(call))
        try:
            done, _ = await asyncio.wait([task], timeout=timeout)
        finally:
            task.cancel()
        return task.result() if done else None


SYNC, ASYNC = Driver(), AsyncDriver()


def run_sync(path: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that uses only the sync driver."""
    try:
        path.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("the step path suspended without an event loop")


@types.coroutine
def hand_over(attempt: Attempt) -> Generator[Any, Outcome | None, Outcome | None]:
    """Suspend the path until its `Handover` brings the attempt's outcome, or `None` if the time ran out."""
    return (yield _Ready(attempt))


class Handover:
    """Runs a path in halves, for a call that the adapter executes itself: a stream, or an observed call."""

    def __init__(self, path: Coroutine[Any, Any, Outcome]) -> None:
        self._path = path
        self.attempt: Attempt | None = None
        """The attempt to execute now; `None` once the path has ended with `outcome`."""
        self.outcome = Outcome()

    async def advance(self, driver: Driver, executed: Outcome | None = None) -> Attempt | None:
        if self.attempt is not None:
            self.attempt.driver = driver
        self.attempt = None
        await self._relay(executed)
        return self.attempt

    @types.coroutine
    def _relay(self, sent: Any) -> Generator[Any, Any, None]:
        resume: Callable[[Any], Any] = self._path.send
        while True:
            try:
                awaited = resume(sent)
            except StopIteration as done:
                self.outcome = done.value
                return
            if isinstance(awaited, _Ready):
                self.attempt = awaited.attempt
                return
            try:
                resume, sent = self._path.send, (yield awaited)
            except BaseException as error:
                resume, sent = self._path.throw, error


class Poller:
    """Waits for calls in flight. They take real time, whatever clock the protocol runs on."""

    def __init__(self, driver: Driver, seconds: float) -> None:
        self._driver = driver
        self._deadline = driver.monotonic() + seconds
        self._pause = 0.002

    async def wait(self) -> bool:
        """Pause a little, or return false if the time is up."""
        left = self._deadline - self._driver.monotonic()
        if left <= 0:
            return False
        await self._driver.sleep(Clock(), min(self._pause, left))
        self._pause = min(self._pause * 1.5, 0.05)
        return True


@dataclass(slots=True)
class _Ready:
    attempt: Attempt


@functools.lru_cache(maxsize=1)
def _pool(pid: int) -> ThreadPoolExecutor:
    """Apart from the loop's own pool, which sync tools can fill. One for each process, to survive a fork."""
    return ThreadPoolExecutor(16, thread_name_prefix="governor-store")


def _caught(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(work())
    except BaseException as error:
        return Outcome(error=error)


async def _acaught(call: Call) -> Outcome:
    try:
        return Outcome(await call.arun())
    except BaseException as error:
        return Outcome(error=error)
