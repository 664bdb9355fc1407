"""An operator's orders to stop runs, passed between processes through the store."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from governor.errors import StoreError
from governor.stores.base import Store
from governor.stores.client import StoreClient
from governor.util.drivers import Driver
from governor.util.threads import after_fork

if TYPE_CHECKING:
    from governor.engine.run import Run

SPACE = "stops"
FRESH_SECONDS = 0.25
"""A step reads the orders if its process has not for this long, so an order binds once this has passed."""
KEPT_SECONDS = 30 * 86400
"""How long an order stands for a run that waits and is resumed."""


def request_stop(store: Store, *, run_id: str | None, labels: Mapping[str, str], reason: str) -> None:
    """Stop one run, or all that have begun and have these labels. Any step after this returns heeds it."""
    now = at = time.time()
    if run_id is not None and (run := store.summary(run_id)) is not None:
        at = max(now, run.started_at.timestamp())  # Its worker's clock may be ahead of this one.
    old = [key for key, order in store.get_all(SPACE).items() if json.loads(order)["at"] < now - KEPT_SECONDS]
    key = json.dumps([run_id, labels], sort_keys=True)
    order = json.dumps({"run": run_id, "labels": labels, "at": at, "reason": reason}).encode()
    store.put(SPACE, {**dict.fromkeys(old), key: order}, KEPT_SECONDS)
    time.sleep(FRESH_SECONDS)


class Stops:
    def __init__(self, link: StoreClient) -> None:
        self._link = link
        self._stored: Mapping[str, bytes] = {}
        self._by_run: dict[str | None, list[dict[str, Any]]] = {}
        self._read_at = -FRESH_SECONDS
        self._reset()
        after_fork(self, Stops._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()

    @property
    def none(self) -> bool:
        """Whether it is known that there is no order."""
        return not self._by_run and time.monotonic() - self._read_at < FRESH_SECONDS

    async def reason_for(self, run: Run, driver: Driver) -> str | None:
        now = time.monotonic()
        if now - self._read_at >= FRESH_SECONDS:
            await self._link.atry_call(driver, self._read, now)
        for order in (*self._by_run.get(run.id, ()), *self._by_run.get(None, ())):
            if order["labels"].items() <= run.labels.items() and run.started_at.timestamp() <= order["at"]:
                return str(order["reason"])
        return None

    def _read(self, asked_at: float) -> None:
        with self._lock:
            if asked_at - self._read_at >= FRESH_SECONDS:
                began = time.monotonic()
                try:
                    self._take(self._link.store.get_all(SPACE))
                except StoreError:
                    began = time.monotonic()  # so that those who queued behind us do not each wait again
                    raise
                finally:
                    self._read_at = began

    def _take(self, stored: Mapping[str, bytes]) -> None:
        if stored != self._stored:
            by_run: dict[str | None, list[dict[str, Any]]] = {}
            for order in map(json.loads, stored.values()):
                by_run.setdefault(order["run"], []).append(order)
            self._stored, self._by_run = stored, by_run
