"""Store access with outage detection. It stays off the event loop, and fails open or closed as the caller needs."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from governor.errors import StoreError
from governor.stores.base import Store
from governor.util.drivers import SYNC, Driver, run_sync
from governor.util.threads import after_fork, start_daemon

T = TypeVar("T")

UNRESPONSIVE_SECONDS = 0.5
"""A store that took longer than this to fail is not called: callers wait this long for it to recover."""
PROBE_SECONDS = 0.2
MAX_PROBE_IDLE_SECONDS = 30.0
"""A store that nobody has needed for this long is probed no more."""
LOG_INTERVAL_SECONDS = 60.0
"""Failures that are closer than this are reported as one."""


@dataclass
class _Outage:
    reason: str = ""
    unresponsive: bool = False
    needed_at: float = field(default_factory=time.monotonic)
    over: threading.Event = field(default_factory=threading.Event)


class StoreClient:
    """Once the store has failed, a thread probes it, so that no step has to wait to learn that it still does."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.on_change: Callable[[str | None], None] = lambda reason: None
        """Called with the reason when an outage starts, and with `None` once the store takes writes again."""
        self._failed_at = float("-inf")
        self._reported_down, self._quiet_until = False, float("-inf")
        self._reset()
        after_fork(self, StoreClient._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._report_lock = threading.RLock()
        """Keeps the calls to `on_change` in order."""
        self._outage: _Outage | None = None
        self._probe_thread: threading.Thread | None = None
        self._closing = threading.Event()
        """Stops the probe threads. `close` replaces it, since a closed client can be used again."""

    def close(self) -> None:
        """Also ends the probing, which would open the store again."""
        with self._lock:
            closing, self._closing, thread = self._closing, threading.Event(), self._probe_thread
        closing.set()
        if (outage := self._outage) is not None:
            self._end_outage(outage)
        if thread is not None and thread is not threading.current_thread():
            thread.join(UNRESPONSIVE_SECONDS)
        self.store.close()

    @property
    def down(self) -> bool:
        if (outage := self._outage) is not None:
            outage.needed_at = time.monotonic()
        return outage is not None

    async def acall(self, driver: Driver, work: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Work that a limit depends on. Raises `StoreError`."""
        job = functools.partial(work, *args, **kwargs)
        return await (driver if self.store.blocking else SYNC).blocking(
            self._call_when_responsive, job, time.monotonic()
        )

    async def atry_call(self, driver: Driver, work: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        """Work that a run can do without. Returns `None` while the store is down."""
        if self.down:
            return None
        try:
            return await self.acall(driver, work, *args, **kwargs)
        except StoreError:
            return None

    def call(self, work: Callable[..., T], *args: Any) -> T:
        return run_sync(self.acall(SYNC, work, *args))

    def try_call(self, work: Callable[..., T], *args: Any) -> T | None:
        return run_sync(self.atry_call(SYNC, work, *args))

    def probe(self) -> None:
        """A write, since a store that is full or read-only still answers reads."""
        self.store.put("probe", {"": b""}, 1)

    def _call_when_responsive(self, job: Callable[[], T], asked_at: float) -> T:
        if (outage := self._outage) is not None:
            outage.needed_at = now = time.monotonic()
            if outage.unresponsive and not outage.over.wait(asked_at + UNRESPONSIVE_SECONDS - now):
                raise StoreError(outage.reason)
        return self._try(job)

    def _try(self, job: Callable[[], T]) -> T:
        outage, began = self._outage, time.monotonic()
        try:
            result = job()
        except StoreError as error:
            self._note_failure(str(error), began)
            raise
        if outage is not None:
            self._end_outage(outage)
        return result

    def _note_failure(self, reason: str, began: float) -> None:
        now = time.monotonic()
        self._report_failure(reason, began)
        with self._lock:
            is_new, self._failed_at = began - self._failed_at > LOG_INTERVAL_SECONDS, now
            if self._outage is None:
                self._outage = _Outage()
                self._probe_thread = start_daemon("probe", self._probe, self._outage, self._closing)
            self._outage.reason, self._outage.unresponsive = reason, now - began > UNRESPONSIVE_SECONDS
        if is_new:
            logging.getLogger("governor").warning(
                "%s Until it works, records wait in memory, and shared limits do as on_store_error says.",
                reason,
            )

    def _end_outage(self, outage: _Outage) -> None:
        with self._lock:
            if self._outage is outage:
                self._outage = None
        outage.over.set()

    def _probe(self, outage: _Outage, closing: threading.Event) -> None:
        while not outage.over.is_set() and time.monotonic() - outage.needed_at < MAX_PROBE_IDLE_SECONDS:
            began = time.monotonic()
            try:
                self.probe()
                break
            except StoreError as error:
                if not closing.is_set():
                    self._note_failure(str(error), began)
                outage.over.wait(0 if outage.unresponsive else PROBE_SECONDS)
        self._end_outage(outage)
        if not closing.is_set():
            self._report_recovery()

    def _report_failure(self, reason: str, began: float) -> None:
        """A request that began before a recovery says nothing new. One after a long silence does."""
        with self._report_lock:
            is_new = began > self._quiet_until
            if is_new or self._reported_down:
                self._reported_down, self._quiet_until = True, time.monotonic() + LOG_INTERVAL_SECONDS
            if is_new:
                self.on_change(reason)

    def _report_recovery(self) -> None:
        """A read can end an outage, so a store that is full would otherwise be reported up and down in turn."""
        with contextlib.suppress(StoreError):
            self.probe()
            with self._report_lock:
                if self._reported_down and self._outage is None:
                    self._reported_down, self._quiet_until = False, time.monotonic()
                    self.on_change(None)
