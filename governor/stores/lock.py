"""Lets one caller at a time go on with a plan. It compares no clocks, so it works between machines."""

import contextlib
import os
import threading
import time

from governor.errors import StoreError
from governor.stores.client import StoreClient
from governor.util.threads import start_daemon

KEY = "holder"
BEAT_SECONDS = 0.5
LAPSE_SECONDS = 5.0
"""A holder that has given no sign for this long is taken for dead."""


class DistributedLock:
    """A key in a space that its holder keeps changing. Every method blocks, and may raise `StoreError`."""

    def __init__(self, link: StoreClient, space: str, ttl: float) -> None:
        self._link, self._space, self._ttl = link, space, ttl
        self._token = os.urandom(8).hex().encode()
        self._left = threading.Event()

    def take(self) -> bool:
        """False if another has it and is alive."""
        if not self._swap(None, self._token):
            seen, deadline = self._read(), time.monotonic() + LAPSE_SECONDS
            while (now := self._read()) is not None and now == seen and time.monotonic() < deadline:
                time.sleep(BEAT_SECONDS / 10)
            if now not in (None, seen) or not self._swap(now, self._token):
                return False
        start_daemon("plan", self._beat)
        return True

    def holds(self) -> bool:
        return self._is_ours(self._read())

    def leave(self) -> None:
        self._left.set()
        while self._is_ours(now := self._read()) and not self._swap(now, None):
            pass

    def _beat(self) -> None:
        while not self._left.wait(BEAT_SECONDS):
            with contextlib.suppress(StoreError):
                if self._is_ours(now := self._read()):
                    self._swap(now, self._token + os.urandom(8).hex().encode())

    def _is_ours(self, value: bytes | None) -> bool:
        return value is not None and value.startswith(self._token)

    def _read(self) -> bytes | None:
        return self._link.call(self._link.store.get, self._space, KEY)

    def _swap(self, old: bytes | None, new: bytes | None) -> bool:
        return self._link.call(self._link.store.swap, self._space, KEY, old, new, self._ttl)
