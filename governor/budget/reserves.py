"""What calls leave of a cap, so that each run can still pay for the last call of `wrap_up`."""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from governor.budget.caps import Cap
from governor.util.threads import after_fork

FLEET_RUNS, FLEET_SHARE = 16, 20
"""Other processes' runs are unknown, so a shared cap keeps enough for 16 like this one, up to a twentieth of it."""


class SharedReserves:
    """The reserves that this process's runs have on shared caps. They are not held: calls only leave them."""

    def __init__(self) -> None:
        self._reset()
        after_fork(self, SharedReserves._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._by_run: dict[str, dict[tuple[str, str], int]] = {}
        self._totals: dict[tuple[str, str], int] = {}
        """Both are by ledger and key."""

    def of_others(self, run_id: str, cap: Cap) -> int:
        balance = cap.ledger, cap.key
        with self._lock:
            return self._totals.get(balance, 0) - self._by_run.get(run_id, {}).get(balance, 0)

    def keep(self, run_id: str, caps: Sequence[Cap], amounts: Mapping[str, int]) -> None:
        with self._lock:
            own = self._by_run.setdefault(run_id, {})
            for cap in caps:
                balance, amount = (cap.ledger, cap.key), amounts.get(cap.unit, 0)
                self._add(balance, amount - own.get(balance, 0))
                own[balance] = amount

    def drop(self, run_id: str) -> None:
        with self._lock:
            for balance, amount in self._by_run.pop(run_id, {}).items():
                self._add(balance, -amount)

    def _add(self, balance: tuple[str, str], amount: int) -> None:
        if total := self._totals.pop(balance, 0) + amount:
            self._totals[balance] = total


class Reserve(NamedTuple):
    """What one call must leave."""

    run_id: str
    own: Mapping[str, int]
    """By unit, for its run's last call. That call itself has none."""
    shared: SharedReserves

    def on(self, cap: Cap, limit: int) -> int:
        own = self.own.get(cap.unit, 0)
        if cap.per is None:
            return 0 if cap.key.startswith("usd tool.") else own
        return max(own + self.shared.of_others(self.run_id, cap), min(FLEET_RUNS * own, limit // FLEET_SHARE))
