"""This process's holds in the store. A thread renews them, and repeats a settlement that did not get through."""

from __future__ import annotations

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
RENEWALS = 5
"""How often a hold is renewed in the time of one lease."""
RETRY_SECONDS = 1.0
MOST_OWED = 1000
"""With more ends than this waiting, a request that failed is not followed by a release, in case it took effect."""


class SharedHold:
    """One call's hold on some of a task's caps."""

    def __init__(self, leases: Leases, task: str) -> None:
        self._leases, self._link = leases, leases.link
        self.task, self.id = task, leases.new_id()
        self.amounts: Mapping[str, int] = {}
        """What it is to be settled at."""

    async def take(self, driver: Driver, claims: Sequence[Claim], *, insist: bool) -> list[Balance] | None:
        """`None` if granted, else the balances. Raises `StoreError`; at once if it is down, unless `insist`."""
        leases, link = self._leases, self._link
        if link.down and not insist:
            raise StoreError(f"The store {link.store} is down.")
        leases.keep(self)  # Until the reply comes, it may have been granted.
        try:
            balances = await link.acall(driver, link.store.hold, self.task, self.id, claims, leases.seconds)
        except StoreError:
            leases.doubt(self)
            raise
        if balances is not None:
            leases.forget(self)
        return balances

    async def end(self, driver: Driver, amounts: Mapping[str, int]) -> None:
        """Charge `amounts` by claim key: now, or else as soon as the store is back."""
        if self._leases.owe(self, amounts):
            await self._link.atry_call(driver, self.settle)

    def settle(self) -> None:
        self._link.store.settle(self.task, self.id, self.amounts)
        self._leases.forget(self)


class Leases:
    def __init__(self, link: StoreClient) -> None:
        self.link = link
        self.seconds = LEASE_SECONDS
        self._reset()
        after_fork(self, Leases._reset)
        at_exit(self, Leases.close)  # It outlives a Governor that is dropped while it owes.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[SharedHold, float] = {}
        """By when each was last renewed."""
        self._owed: dict[SharedHold, float] = {}
        """By when each ended."""
        self._tended = False

    @staticmethod
    def new_id() -> str:
        return os.urandom(12).hex()

    def keep(self, hold: SharedHold) -> None:
        with self._lock:
            self._open[hold] = time.monotonic()
            if not self._tended:
                start_daemon("leases", self._tend)
                self._tended = True

    def owe(self, hold: SharedHold, amounts: Mapping[str, int]) -> bool:
        """Whether the hold was open."""
        with self._lock:
            if self._open.pop(hold, None) is None:
                return False
            hold.amounts, self._owed[hold] = amounts, time.monotonic()
            return True

    def doubt(self, hold: SharedHold) -> None:
        if len(self._owed) < MOST_OWED:
            self.owe(hold, {})
        else:
            self.forget(hold)

    def forget(self, hold: SharedHold) -> None:
        with self._lock:
            self._open.pop(hold, None)
            self._owed.pop(hold, None)

    def close(self) -> None:
        """Settle what is owed, or leave it to expire."""
        self._settle(ended_before=float("inf"))
        with self._lock:
            owed, self._owed = self._owed, {}
        if unpaid := sum(bool(hold.amounts) for hold in owed):
            log.error("%d holds could not be settled. Each is charged in full when its lease ends.", unpaid)

    def _tend(self) -> None:
        while True:
            time.sleep(min(self.seconds / RENEWALS, RETRY_SECONDS))
            with self._lock:
                if not self._open and not self._owed:
                    self._tended = False
                    return
            self._renew()
            self._settle(ended_before=time.monotonic() - RETRY_SECONDS)

    def _renew(self) -> None:
        now, by_task = time.monotonic(), defaultdict(list)
        with self._lock:
            for hold, renewed_at in self._open.items():
                if now - renewed_at >= self.seconds / RENEWALS:
                    by_task[hold.task].append(hold)
        with contextlib.suppress(StoreError):
            for task, holds in by_task.items():
                self.link.call(self.link.store.renew, task, [hold.id for hold in holds], self.seconds)
                with self._lock:
                    self._open.update((hold, now) for hold in holds if hold in self._open)

    def _settle(self, ended_before: float) -> None:
        with self._lock:
            due = [hold for hold, ended_at in self._owed.items() if ended_at < ended_before]
        with contextlib.suppress(StoreError):
            for hold in due:
                self.link.call(hold.settle)
