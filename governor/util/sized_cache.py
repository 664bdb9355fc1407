"""A cache that is bounded in bytes."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from governor.util.threads import after_fork

K = TypeVar("K")
V = TypeVar("V")


class SizedCache(Generic[K, V]):
    """Drops the least recently used entries. It is thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.clear()
        after_fork(self, SizedCache.clear)

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self.size = 0

    def get(self, key: K) -> V | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: K, value: V, size: int) -> None:
        """A value that is larger than the whole cache is not kept."""
        with self._lock:
            if size <= self._max_bytes:
                self._remove(key)
                self._entries[key] = value, size
                self.size += size
            while self.size > self._max_bytes:
                self._remove(next(iter(self._entries)))

    def discard(self, key: K) -> None:
        with self._lock:
            self._remove(key)

    def _remove(self, key: K) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.size -= entry[1]
