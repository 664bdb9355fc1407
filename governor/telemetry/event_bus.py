"""Delivers events to the log, the listeners and the application's callbacks."""

import asyncio
import contextlib
import inspect
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context
from typing import Any

from governor.errors import ProtocolError
from governor.events import EVENT_NAMES, Event
from governor.telemetry import logs
from governor.telemetry.logs import log
from governor.telemetry.recorder import StepListener
from governor.util.error_text import nearest, quoted
from governor.util.threads import after_fork, at_exit, start_daemon

Callback = Callable[[Any], object]

MAX_QUEUED = 10_000
"""For each callback."""
CLOSE_SECONDS = 10.0
"""The longest that closing waits for all callbacks."""


class EventBus:
    def __init__(self, listeners: Sequence[StepListener]) -> None:
        self._listeners = listeners
        self._subscribers: list[Subscriber] = []
        self._lock = threading.Lock()
        at_exit(self, EventBus.close)

    def subscribe(self, name: str, callback: Callback) -> None:
        """A callback with several names gets its events in one order. Raises `ProtocolError`."""
        if name not in EVENT_NAMES:
            close = nearest(str(name), EVENT_NAMES)
            hint = f" Did you mean {quoted(close)}?" if close else ""
            raise ProtocolError(f"There is no event {quoted(name)}.{hint} Events: {', '.join(EVENT_NAMES)}.")
        try:
            with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
                inspect.signature(callback).bind(None)
        except TypeError as error:
            raise ProtocolError(f"gov.on needs a function that takes the event: {error}.") from None
        with self._lock:
            subscriber = next((each for each in self._subscribers if each.callback == callback), None)
            if subscriber is None:
                self._subscribers.append(subscriber := Subscriber(callback, self))
            subscriber.names.add(name)

    def subscriptions(self) -> list[tuple[Callback, frozenset[str]]]:
        """Each callback, with the names of its events."""
        with self._lock:
            return [(each.callback, frozenset(each.names)) for each in self._subscribers]

    def emit(self, event: Event) -> None:
        """It may be called from any thread, and waits for no callback."""
        for subscriber in self._subscribers:
            if event.name in subscriber.names:
                subscriber.put(event.model_copy(deep=True))
        for listener in self._listeners:
            listener.event_emitted(event)
        logs.event_emitted(event)

    def close(self) -> None:
        """Wait for the queued events to be delivered, and drop those that take too long."""
        deadline = time.monotonic() + CLOSE_SECONDS
        for subscriber in self._subscribers:
            subscriber.drain(deadline)


class Subscriber:
    """One callback. It has its own queue, thread and event loop, so that it can delay only itself."""

    def __init__(self, callback: Callback, bus: EventBus) -> None:
        self._bus = bus  # Kept alive while events are queued, so that the exit still waits for them.
        self.callback, self._title = callback, getattr(callback, "__qualname__", type(callback).__name__)
        self.names: set[str] = set()
        self._reset()
        after_fork(self, Subscriber._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[Event] = deque()
        self._worker: threading.Thread | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._overflowed = self._abandoned = False

    def put(self, event: Event) -> None:
        with self._lock:
            if len(self._queue) < MAX_QUEUED:
                self._queue.append(event)
                self._abandoned = False
                self._worker = self._worker or start_daemon("events", Context().run, self._work)
                return
            first, self._overflowed = not self._overflowed, True
        if first:
            log.error("The callback %s is %d events behind. New ones are dropped.", self._title, MAX_QUEUED)

    def drain(self, deadline: float) -> None:
        # A callback may itself close the Governor, and the exit does so again.
        if (worker := self._worker) is None or worker is threading.current_thread() or self._abandoned:
            return
        worker.join(max(0.0, deadline - time.monotonic()))
        with self._lock:
            if self._worker is not worker:
                return
            dropped, self._queue, self._abandoned = len(self._queue), deque(), True
        log.error("The callback %s did not finish in time. %d events were dropped.", self._title, dropped)

    def _work(self) -> None:
        while (event := self._next()) is not None:
            try:
                if inspect.isawaitable(result := self.callback(event)):
                    self._event_loop().run_until_complete(result)
            except BaseException:  # Even SystemExit or a cancellation must not end the thread.
                log.exception("The callback %s failed on the event %s.", self._title, event.name)

    def _next(self) -> Event | None:
        with self._lock:
            if self._queue:
                return self._queue.popleft()
            self._worker, self._overflowed = None, False
            return None

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """Always the same one, since an async client's connections belong to the loop that opened them."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(_ExitSafeExecutor(thread_name_prefix="governor-events"))
            weakref.finalize(self, self._loop.close).atexit = False
        return self._loop


class _ExitSafeExecutor(ThreadPoolExecutor):
    """A pool takes no work once the interpreter exits, but a loop needs one even to look up a host."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if threading.main_thread().is_alive():
            return super().submit(fn, *args, **kwargs)
        done: Future[Any] = Future()
        done.set_result(fn(*args, **kwargs))
        return done
