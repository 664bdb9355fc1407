"""An operator's requests to stop runs, passed between processes through the store."""

import json
import threading
import time
import weakref
from collections.abc import Mapping
from typing import Any

from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.stores.refresher import Refresher
from governor.util.drivers import Driver
from governor.util.threads import after_fork, start_daemon

SPACE = "stops"
POLL_SECONDS = 0.25
"""How often a thread reads the requests, while its process has a run."""
MAX_STALE_SECONDS = 0.5
"""A step refreshes an older copy first, so every process obeys a request once this has passed."""
RETENTION_SECONDS = 30 * 86400
"""How long a request stands for a run that waits and is resumed."""


def request_stop(store: Store, *, run_id: str | None, labels: Mapping[str, str], reason: str) -> None:
    """Stop one run, or all that have started and have these labels. Any step after this returns obeys it."""
    now = at = time.time()
    if run_id is not None and (run := store.summary(run_id)) is not None:
        at = max(now, run.started_at.timestamp())  # Its worker's clock may be ahead of this one.
    stored = store.get_all(SPACE)
    expired = [key for key, each in stored.items() if json.loads(each)["at"] < now - RETENTION_SECONDS]
    key = json.dumps([run_id, labels], sort_keys=True)
    request = json.dumps({"run": run_id, "labels": labels, "at": at, "reason": reason}).encode()
    store.put(SPACE, {**dict.fromkeys(expired), key: request}, RETENTION_SECONDS)
    time.sleep(MAX_STALE_SECONDS)


class StopRequests:
    """This process's copy of the requests."""

    def __init__(self, client: StoreClient, refresher: Refresher) -> None:
        self._client, self._refresher = client, refresher
        self._stored: Mapping[str, bytes] = {}
        self._by_run: dict[str | None, list[dict[str, Any]]] = {}
        self._read_at = float("-inf")
        self._reset()
        after_fork(self, StopRequests._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.open_runs = weakref.WeakSet[object]()
        self.is_polling = False

    def start_polling(self) -> None:
        """Keep the copy fresh while there are `open_runs`, so that the step after a long call need not wait for it."""
        with self._lock:
            if self._client.store.blocking and not self.is_polling:
                start_daemon("stops", self._poll)
                self.is_polling = True

    async def find_reason(
        self, driver: Driver, run_id: str, labels: Mapping[str, str], started: float
    ) -> str | None:
        """The reason of a request that applies to this run, if there is one."""
        if time.monotonic() - self._read_at >= MAX_STALE_SECONDS:
            await self._refresher.refresh(driver, SPACE, self._read)
        if not self._by_run:
            return None
        for request in (*self._by_run.get(run_id, ()), *self._by_run.get(None, ())):
            if request["labels"].items() <= labels.items() and started <= request["at"]:
                return str(request["reason"])
        return None

    def read_for_resume(self) -> None:
        """A run may have been stopped while it waited, however slow the store is. Blocks."""
        if time.monotonic() - self._read_at >= MAX_STALE_SECONDS:
            self._client.try_call(self._read)

    def _poll(self) -> None:
        try:
            time.sleep(POLL_SECONDS)
            while self.open_runs:
                self._client.try_call(self._read)
                time.sleep(POLL_SECONDS)
        finally:
            with self._lock:
                self.is_polling = False
        if self.open_runs:  # One has started just now.
            self.start_polling()

    def _read(self) -> None:
        began = time.monotonic()
        stored = self._client.store.get_all(SPACE)
        with self._lock:
            if began > self._read_at:
                self._index(stored)
                self._read_at = began

    def _index(self, stored: Mapping[str, bytes]) -> None:
        if stored != self._stored:
            by_run: dict[str | None, list[dict[str, Any]]] = {}
            for request in map(json.loads, stored.values()):
                by_run.setdefault(request["run"], []).append(request)
            self._stored, self._by_run = stored, by_run
