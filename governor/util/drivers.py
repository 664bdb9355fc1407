"""Code is written once, as a coroutine that takes a driver. The driver runs it with or without an event loop."""

import asyncio
import contextvars
import functools
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from governor.clock import Clock
from governor.util.timeouts import call_with_timeout

T = TypeVar("T")


@dataclass(slots=True)
class Outcome:
    """A value or an error. Errors are returned as data, since a coroutine would rewrite a `StopIteration`."""

    value: Any = None
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Executable(Protocol):
    def run(self) -> Any: ...
    def arun(self) -> Awaitable[Any]: ...


class Driver:
    """The sync driver. It works in the calling thread and never suspends, so `run_sync` needs no event loop."""

    def __reduce__(self) -> str:
        """Drivers are compared by identity, also in a function that cloudpickle has carried to another process."""
        return "SYNC" if self is SYNC else "ASYNC"

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, clock: Clock, seconds: float) -> None:
        clock.sleep(seconds)

    async def blocking(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call a function that may block, such as one that uses the store."""
        return work(*args, **kwargs)

    async def execute(self, call: Executable, timeout: float | None) -> Outcome | None:
        """Returns `None` on a timeout."""
        if timeout is None:
            return capture(call.run)
        return call_with_timeout(functools.partial(capture, call.run), timeout)


class AsyncDriver(Driver):
    async def sleep(self, clock: Clock, seconds: float) -> None:
        await clock.asleep(seconds)

    async def blocking(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        job = functools.partial(contextvars.copy_context().run, work, *args, **kwargs)
        future = asyncio.get_running_loop().run_in_executor(_thread_pool(os.getpid()), job)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # Clean-up must come after the work, or a hold could be released before it is taken.
            await asyncio.wait([future])
            raise

    async def execute(self, call: Executable, timeout: float | None) -> Outcome | None:
        if timeout is None:
            return await _acapture(call)
        # A separate task, because a call that ignores cancellation must not outlast the deadline.
        task = asyncio.ensure_future(_acapture(call))
        try:
            done, _ = await asyncio.wait([task], timeout=timeout)
        finally:
            task.cancel()
        return task.result() if done else None


SYNC, ASYNC = Driver(), AsyncDriver()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that uses only the sync driver."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    raise RuntimeError("a coroutine suspended without an event loop")


class Poller:
    """Sleeps with backoff until a deadline. It uses real time, whichever clock the protocol runs on."""

    def __init__(self, driver: Driver, seconds: float) -> None:
        self._driver = driver
        self._deadline = driver.monotonic() + seconds
        self._interval = 0.002

    async def wait(self) -> bool:
        """Sleep for one interval, or return false if the deadline has passed."""
        left = self._deadline - self._driver.monotonic()
        if left <= 0:
            return False
        await self._driver.sleep(Clock(), min(self._interval, left))
        self._interval = min(self._interval * 1.5, 0.05)
        return True


def capture(work: Callable[[], Any]) -> Outcome:
    """Call `work`, and return its value or its exception."""
    try:
        return Outcome(work())
    except BaseException as error:
        return Outcome(error=error)


async def _acapture(call: Executable) -> Outcome:
    try:
        return Outcome(await call.arun())
    except BaseException as error:
        return Outcome(error=error)


@functools.lru_cache(maxsize=1)
def _thread_pool(pid: int) -> ThreadPoolExecutor:
    """Separate from the loop's own pool, which sync tools can fill. Keyed by process, to survive a fork."""
    return ThreadPoolExecutor(16, thread_name_prefix="governor-store")
