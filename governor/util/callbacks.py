"""Calls an application's function from sync or from async code, whichever kind the function is."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

LOOP_WAIT_SECONDS = 1.0


async def call_async(work: Callable[[], Any], *, is_async: bool) -> Any:
    """A sync function is called in a thread, since it may block."""
    result = work() if is_async else await asyncio.to_thread(work)
    return await result if inspect.isawaitable(result) else result


def call_sync(work: Callable[[], Any], loop: asyncio.AbstractEventLoop | None) -> Any:
    """An async function is awaited on `loop`, to which its connections may belong, unless that is blocked."""
    if not inspect.isawaitable(result := work()):
        return result
    current = asyncio._get_running_loop()
    if loop is not None and loop is not current and loop.is_running():
        claimed, started = threading.Lock(), threading.Event()

        async def unless_given_up() -> Any:
            started.set()
            return await result if claimed.acquire(blocking=False) else None

        future = asyncio.run_coroutine_threadsafe(unless_given_up(), loop)
        # The loop's own thread may be waiting for this one.
        if started.wait(LOOP_WAIT_SECONDS) or not claimed.acquire(blocking=False):
            return future.result()
    if current is None:
        return _run_on_new_loop(result)
    with ThreadPoolExecutor(1, "governor-callback") as pool:  # A thread cannot run a second loop.
        return pool.submit(contextvars.copy_context().run, _run_on_new_loop, result).result()


def _run_on_new_loop(awaitable: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await awaitable

    # With a factory, the thread's own loop stays set.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(wait())
