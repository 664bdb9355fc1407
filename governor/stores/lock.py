"""A distributed lock with a heartbeat. It compares no clocks, so it works between machines."""

import contextlib
import os
import threading
import time

from governor.errors import StoreError
from governor.stores.client import StoreClient
from governor.util.threads import start_daemon

LOCK_KEY = "holder"
HEARTBEAT_SECONDS = 0.5
EXPIRY_SECONDS = 5.0
"""A lock with no heartbeat for this long can be taken over."""


class DistributedLock:
    """A key in a space that its holder keeps changing. Every method blocks, and may raise `StoreError`."""

    def __init__(self, client: StoreClient, space: str, ttl: float | None) -> None:
        self._client, self._space, self.ttl = client, space, ttl
        self._token = os.urandom(8).hex().encode()
        self._released = threading.Event()

    def acquire(self) -> bool:
        """Returns false if a live process holds it."""
        if not self._swap(None, self._token):
            seen, deadline = self._read(), time.monotonic() + EXPIRY_SECONDS
            while (now := self._read()) is not None and now == seen and time.monotonic() < deadline:
                time.sleep(HEARTBEAT_SECONDS / 10)
            if now not in (None, seen) or not self._swap(now, self._token):
                return False
        start_daemon("lock", self._heartbeat)
        return True

    def is_held(self) -> bool:
        return self._is_ours(self._read())

    def release(self) -> None:
        self._released.set()
        while self._is_ours(now := self._read()) and not self._swap(now, None):
            pass

    def _heartbeat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(StoreError):
                if self._is_ours(now := self._read()):
                    self._swap(now, self._token + os.urandom(8).hex().encode())

    def _is_ours(self, value: bytes | None) -> bool:
        return value is not None and value.startswith(self._token)

    def _read(self) -> bytes | None:
        return self._client.call(self._client.store.get, self._space, LOCK_KEY)

    def _swap(self, old: bytes | None, new: bytes | None) -> bool:
        return self._client.call(self._client.store.swap, self._space, LOCK_KEY, old, new, self.ttl)
