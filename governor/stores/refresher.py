"""Refreshes this process's copies of stored records on other threads, so that a slow store holds up no step."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from governor.stores.client import StoreClient
from governor.util.drivers import Driver
from governor.util.threads import after_fork, start_daemon

MAX_WAIT_SECONDS, MAX_BUSY_WAIT_SECONDS = 0.25, 2.0
"""The second applies while this process is busy, since that delays the thread, and not the store."""
BUSY_CPU_SHARE = 0.25
QUICK_SECONDS, RECENT_REFRESHES = 0.02, 3
"""A store is slow if none of its recent refreshes was quick."""


@dataclass(slots=True)
class _Refresh:
    began: float = field(default_factory=time.monotonic)
    cpu: float = field(default_factory=time.process_time)
    done: threading.Event = field(default_factory=threading.Event)
    is_late: bool = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def was_busy(self) -> bool:
        return time.process_time() - self.cpu > BUSY_CPU_SHARE * self.seconds

    def wait(self) -> bool:
        """Whether it has ended in time."""
        if self.done.wait(MAX_WAIT_SECONDS - self.seconds):
            return True
        while self.was_busy and self.seconds < MAX_BUSY_WAIT_SECONDS and not self.is_late:
            if self.done.wait(QUICK_SECONDS):
                return True
        self.is_late = True
        return False


class Refresher:
    """A step waits for a refresh only while the store is quick. Otherwise it goes on with the copy it has."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._was_quick = deque([True], maxlen=RECENT_REFRESHES)
        self._has_warned = False
        self._reset()
        after_fork(self, Refresher._reset)

    def _reset(self) -> None:
        self._running: dict[Hashable, _Refresh] = {}

    async def refresh(
        self, driver: Driver, key: Hashable, work: Callable[[], object], *, has_copy: bool = True
    ) -> None:
        """Call `work`, unless that of the same `key` is under way. Without a copy, even a slow store gets a moment."""
        if self._client.down:
            return
        if not self._client.store.blocking:
            self._client.try_call(work)
            return
        if (found := self._running.setdefault(key, new := _Refresh())) is new:
            start_daemon("refresh", self._run, key, work)
        waits = (any(self._was_quick) or not has_copy) and not found.is_late
        if waits and not await driver.blocking(found.wait):
            self._note_timeout()

    def _run(self, key: Hashable, work: Callable[[], object]) -> None:
        refresh = self._running[key]
        try:
            self._client.try_call(work)
        finally:
            if (was_quick := refresh.seconds < QUICK_SECONDS) or not refresh.was_busy:
                self._was_quick.append(was_quick)
            del self._running[key]
            refresh.done.set()

    def _note_timeout(self) -> None:
        self._was_quick.clear()
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("governor").warning(
                "The store %s is slow. Steps do not wait for it, and may learn late of stop requests and tool health.",
                self._client.store,
            )
