"""This process's holds in the store. A thread renews their leases, and retries settlements that failed."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from governor.errors import StoreError
from governor.stores.base import Balance, Claim
from governor.stores.client import StoreClient
from governor.telemetry.logs import log
from governor.util.drivers import Driver
from governor.util.threads import after_fork, at_exit, start_daemon

LEASE_SECONDS = 30.0
RENEWALS_PER_LEASE = 5
RETRY_SECONDS = 1.0
MAX_UNSETTLED = 1000
"""Beyond this, a request for a hold that failed is not followed by a release in case it took effect."""


class SharedHold:
    """One call's hold on some of a task's shared caps or slots."""

    def __init__(self, leases: "Leases", task: str, *, fail_closed: bool) -> None:
        """Unless `fail_closed`, a store that is known to be down is not asked."""
        self._leases, self._client, self._fail_closed = leases, leases.client, fail_closed
        self.task, self.id = task, os.urandom(12).hex()
        self.charges: Mapping[str, int] = {}

    async def take(self, driver: Driver, claims: Sequence[Claim]) -> list[Balance] | None:
        """Returns `None` if the hold is granted, else the balances. Raises `StoreError`."""
        leases, client, store = self._leases, self._client, self._client.store
        if client.down and not self._fail_closed:
            raise StoreError(f"The store {store} is down.")
        leases.add(self)  # Until the reply comes, it may have been granted.
        try:
            balances = await client.acall(driver, store.hold, self.task, self.id, claims, leases.seconds)
        except StoreError:
            leases.release_later(self)
            raise
        if balances is not None:
            leases.remove(self)
        return balances

    async def settle(self, driver: Driver, charges: Mapping[str, int]) -> None:
        """End the hold with `charges` by claim key: now, or else as soon as the store is back."""
        if self._leases.mark_unsettled(self, charges):
            await self._client.atry_call(driver, self.send_settlement)

    def send_settlement(self) -> None:
        self._client.store.settle(self.task, self.id, self.charges)
        self._leases.remove(self)


class Leases:
    def __init__(self, client: StoreClient) -> None:
        self.client = client
        self.seconds = LEASE_SECONDS
        self._reset()
        after_fork(self, Leases._reset)
        at_exit(self, Leases.close)  # It outlives a Governor that is dropped with unsettled holds.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[SharedHold, float] = {}
        """When each was last renewed."""
        self._unsettled: dict[SharedHold, float] = {}
        """When each ended."""
        self._has_thread = False

    def add(self, hold: SharedHold) -> None:
        with self._lock:
            self._open[hold] = time.monotonic()
            if not self._has_thread:
                start_daemon("leases", self._maintain)
                self._has_thread = True

    def mark_unsettled(self, hold: SharedHold, charges: Mapping[str, int]) -> bool:
        """Returns whether the hold was open."""
        with self._lock:
            if self._open.pop(hold, None) is None:
                return False
            hold.charges, self._unsettled[hold] = charges, time.monotonic()
            return True

    def release_later(self, hold: SharedHold) -> None:
        if len(self._unsettled) < MAX_UNSETTLED:
            self.mark_unsettled(hold, {})
        else:
            self.remove(hold)

    def remove(self, hold: SharedHold) -> None:
        with self._lock:
            self._open.pop(hold, None)
            self._unsettled.pop(hold, None)

    def close(self) -> None:
        """Settle the holds that have ended, or leave them to expire."""
        self._settle(ended_before=float("inf"))
        with self._lock:
            unsettled, self._unsettled = self._unsettled, {}
        if unpaid := sum(bool(hold.charges) for hold in unsettled):
            log.error("%d holds could not be settled. Each is charged in full when its lease ends.", unpaid)

    def _maintain(self) -> None:
        while True:
            time.sleep(min(self.seconds / RENEWALS_PER_LEASE, RETRY_SECONDS))
            with self._lock:
                if not self._open and not self._unsettled:
                    self._has_thread = False
                    return
            self._renew()
            self._settle(ended_before=time.monotonic() - RETRY_SECONDS)

    def _renew(self) -> None:
        now, by_task = time.monotonic(), defaultdict(list)
        with self._lock:
            for hold, renewed_at in self._open.items():
                if now - renewed_at >= self.seconds / RENEWALS_PER_LEASE:
                    by_task[hold.task].append(hold)
        with contextlib.suppress(StoreError):
            for task, holds in by_task.items():
                self.client.call(self.client.store.renew, task, [hold.id for hold in holds], self.seconds)
                with self._lock:
                    self._open.update((hold, now) for hold in holds if hold in self._open)

    def _settle(self, ended_before: float) -> None:
        with self._lock:
            due = [hold for hold, ended_at in self._unsettled.items() if ended_at < ended_before]
        with contextlib.suppress(StoreError):
            for hold in due:
                self.client.call(hold.send_settlement)
