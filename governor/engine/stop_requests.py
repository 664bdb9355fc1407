"""An operator's requests to stop runs, passed between processes through the store."""

import json
import threading
import time
from collections.abc import Mapping
from typing import Any

from governor.errors import StoreError
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.util.drivers import Driver
from governor.util.threads import after_fork

SPACE = "stops"
POLL_SECONDS = 0.25
"""A step reads the requests if its process has not for this long, so a request binds once this has passed."""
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
    time.sleep(POLL_SECONDS)


class StopRequests:
    """This process's copy of the requests."""

    def __init__(self, client: StoreClient) -> None:
        self._client = client
        self._stored: Mapping[str, bytes] = {}
        self._by_run: dict[str | None, list[dict[str, Any]]] = {}
        self._read_at = -POLL_SECONDS
        self._reset()
        after_fork(self, StopRequests._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()

    async def find_reason(
        self, driver: Driver, run_id: str, labels: Mapping[str, str], started: float
    ) -> str | None:
        """The reason of a request that applies to this run, if there is one."""
        now = time.monotonic()
        if now - self._read_at >= POLL_SECONDS:
            await self._client.atry_call(driver, self._read, now)
        for request in (*self._by_run.get(run_id, ()), *self._by_run.get(None, ())):
            if request["labels"].items() <= labels.items() and started <= request["at"]:
                return str(request["reason"])
        return None

    def _read(self, asked_at: float) -> None:
        with self._lock:
            if asked_at - self._read_at >= POLL_SECONDS:
                began = time.monotonic()
                try:
                    self._index(self._client.store.get_all(SPACE))
                except StoreError:
                    began = time.monotonic()  # so that those who wait for the lock do not each try again
                    raise
                finally:
                    self._read_at = began

    def _index(self, stored: Mapping[str, bytes]) -> None:
        if stored != self._stored:
            by_run: dict[str | None, list[dict[str, Any]]] = {}
            for request in map(json.loads, stored.values()):
                by_run.setdefault(request["run"], []).append(request)
            self._stored, self._by_run = stored, by_run
