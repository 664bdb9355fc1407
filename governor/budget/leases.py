"""This process's holds in the store. A thread renews their leases, and retries settlements that failed."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from governor.errors import StoreError
from governor.stores.base import Balance, Claim, Crossing, LedgerReply, SpendEntry, SpendTotals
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
    """One call's hold on some of a ledger's caps or slots."""

    def __init__(
        self,
        leases: "Leases",
        ledger: str,
        *,
        fail_closed: bool,
        on_crossing: Callable[[str, Crossing], None] | None = None,
    ) -> None:
        """Unless `fail_closed`, a store that is known to be down is not asked.

        `on_crossing` is given the ledger and each threshold that this hold finds, on any thread.
        """
        self._leases, self._client, self._fail_closed = leases, leases.client, fail_closed
        self.ledger, self.id = ledger, os.urandom(12).hex()
        self.charges: Mapping[str, int] = {}
        self.totals: SpendTotals | None = None
        self.balances: Sequence[Balance] = ()
        """As of the store's last reply."""
        self._on_crossing = on_crossing
        self._reported: dict[object, Crossing] = {}

    async def take(
        self, driver: Driver, claims: Sequence[Claim], spend: SpendEntry | None = None
    ) -> Sequence[Balance] | None:
        """Returns `None` if the hold is granted, else the balances. Raises `StoreError`."""
        leases, client = self._leases, self._client
        if client.down and not self._fail_closed:
            raise StoreError(f"The store {client.store} is down.")
        leases.add(self)  # Until the reply comes, it may have been granted.
        try:
            if await client.acall(driver, self._send_hold, claims, spend):
                return None
        except StoreError:
            leases.release_later(self)
            raise
        leases.remove(self)
        return self.balances

    async def settle(self, driver: Driver, charges: Mapping[str, int]) -> None:
        """End the hold with `charges` by claim key: now, or else as soon as the store is back."""
        if self.end(charges):
            await self.try_settlement(driver)

    def end(self, charges: Mapping[str, int], totals: SpendTotals | None = None) -> bool:
        """Leave its settlement to `try_settlement`, or else to the thread. Returns whether it was open."""
        return self._leases.mark_unsettled(self, charges, totals)

    async def try_settlement(self, driver: Driver) -> None:
        await self._client.atry_call(driver, self.send_settlement)

    def send_settlement(self) -> None:
        self._receive(self._client.store.settle(self.ledger, self.id, self.charges, self.totals))
        self._leases.remove(self)

    def _send_hold(self, claims: Sequence[Claim], spend: SpendEntry | None) -> bool:
        return self._receive(
            self._client.store.hold(self.ledger, self.id, claims, self._leases.seconds, spend)
        )

    def _receive(self, reply: LedgerReply) -> bool:
        """On the thread that got the reply, so that a cancelled caller loses no threshold."""
        self.balances = reply.balances
        for crossing in reply.crossings:
            threshold = crossing.millionths, crossing.balance.key, crossing.balance.resets_at
            # Atomic, since the thread that retries settlements may get the same crossing.
            if self._reported.setdefault(threshold, crossing) is crossing and self._on_crossing:
                self._on_crossing(self.ledger, crossing)
        return reply.ok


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

    def mark_unsettled(
        self, hold: SharedHold, charges: Mapping[str, int], totals: SpendTotals | None
    ) -> bool:
        """Returns whether the hold was open."""
        with self._lock:
            if self._open.pop(hold, None) is None:
                return False
            hold.charges, hold.totals, self._unsettled[hold] = charges, totals, time.monotonic()
            return True

    def release_later(self, hold: SharedHold) -> None:
        if len(self._unsettled) < MAX_UNSETTLED:
            self.mark_unsettled(hold, {}, None)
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
        now, by_ledger = time.monotonic(), defaultdict(list)
        with self._lock:
            for hold, renewed_at in self._open.items():
                if now - renewed_at >= self.seconds / RENEWALS_PER_LEASE:
                    by_ledger[hold.ledger].append(hold)
        with contextlib.suppress(StoreError):
            for ledger, holds in by_ledger.items():
                self.client.call(self.client.store.renew, ledger, [hold.id for hold in holds], self.seconds)
                with self._lock:
                    self._open.update((hold, now) for hold in holds if hold in self._open)

    def _settle(self, ended_before: float) -> None:
        with self._lock:
            due = [hold for hold, ended_at in self._unsettled.items() if ended_at < ended_before]
        with contextlib.suppress(StoreError):
            for hold in due:
                self.client.call(hold.send_settlement)
