"""Keeps this process's holds in the store alive, and ends the ones whose settlement did not get through."""

import contextlib
import os
import threading
from collections import defaultdict
from collections.abc import Mapping

from governor.errors import StoreError
from governor.forks import after_fork
from governor.stores.base import Store

LEASE_SECONDS = 30.0


class Leases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.seconds = LEASE_SECONDS
        self._reset()
        after_fork(self, Leases._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, str] = {}
        self._owed: dict[str, tuple[str, Mapping[str, int]]] = {}
        self._thread: threading.Thread | None = None

    @staticmethod
    def new_id() -> str:
        return os.urandom(12).hex()

    def keep(self, task: str, hold_id: str) -> None:
        with self._lock:
            self._open[hold_id] = task
            self._start()

    def end(self, task: str, hold_id: str, amounts: Mapping[str, int]) -> None:
        """Settle now, or else as soon as the store is back. Blocks, and raises `StoreError`."""
        try:
            self._store.settle(task, hold_id, amounts)
        except StoreError:
            self.end_later(task, hold_id, amounts)
            raise
        with self._lock:
            self._open.pop(hold_id, None)
            self._owed.pop(hold_id, None)

    def end_later(self, task: str, hold_id: str, amounts: Mapping[str, int]) -> None:
        with self._lock:
            self._open.pop(hold_id, None)
            self._owed[hold_id] = task, amounts
            self._start()

    def settle_owed(self) -> None:
        with contextlib.suppress(StoreError):
            for hold_id, (task, amounts) in self._owed.copy().items():
                self.end(task, hold_id, amounts)

    def _start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._tend, name="governor-leases", daemon=True)
            self._thread.start()

    def _tend(self) -> None:
        while True:
            threading.Event().wait(min(self.seconds / 5, 1.0))
            by_task = defaultdict(list)
            with self._lock:
                if not self._open and not self._owed:
                    self._thread = None
                    return
                for hold_id, task in self._open.items():
                    by_task[task].append(hold_id)
            self.settle_owed()
            with contextlib.suppress(StoreError):
                for task, hold_ids in by_task.items():
                    self._store.renew(task, hold_ids, self.seconds)
