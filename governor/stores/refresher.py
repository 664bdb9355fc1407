"""Refreshes this process's copies of stored records on other threads, so that a slow store holds up no step."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

from governor.stores.client import StoreClient
from governor.util.drivers import Driver
from governor.util.threads import after_fork, start_daemon

MAX_WAIT_SECONDS = 0.25
QUICK_SECONDS, RECENT_REFRESHES = 0.02, 3
"""A store is slow if none of its recent refreshes was quick. One slow one may be due to a busy process."""


class Refresher:
    """A step waits for a refresh only while the store is quick. Otherwise it goes on with the copy it has."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._was_quick = deque([True], maxlen=RECENT_REFRESHES)
        self._has_warned = False
        self._reset()
        after_fork(self, Refresher._reset)

    def _reset(self) -> None:
        self._running: dict[Hashable, tuple[float, threading.Event]] = {}

    async def refresh(
        self, driver: Driver, key: Hashable, work: Callable[[], object], *, has_copy: bool = True
    ) -> None:
        """Call `work`, unless that of the same `key` is under way. Without a copy, even a slow store gets a moment."""
        if self._client.down:
            return
        if not self._client.store.blocking:
            self._client.try_call(work)
            return
        new = time.monotonic(), threading.Event()
        began, done = found = self._running.setdefault(key, new)
        if found is new:
            start_daemon("refresh", self._run, key, work)
        deadline = began + MAX_WAIT_SECONDS
        waits = (any(self._was_quick) or not has_copy) and time.monotonic() < deadline
        if waits and not await driver.blocking(lambda: done.wait(deadline - time.monotonic())):
            self._note_timeout()

    def _run(self, key: Hashable, work: Callable[[], object]) -> None:
        began, done = self._running[key]
        try:
            self._client.try_call(work)
        finally:
            self._was_quick.append(time.monotonic() - began < QUICK_SECONDS)
            del self._running[key]
            done.set()

    def _note_timeout(self) -> None:
        self._was_quick.clear()
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("governor").warning(
                "The store %s is slow. Steps do not wait for it, and may learn late of stop requests and tool health.",
                self._client.store,
            )
