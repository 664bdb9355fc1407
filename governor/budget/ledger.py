"""One run's ledger. A run lives in one process at a time, so its caps need no store."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence

from governor.budget.caps import from_units, to_units
from governor.records import Amounts, Spent
from governor.stores.base import Balance, Claim


class Ledger:
    """Amounts are kept by unit (`usd`), and by unit and pool (`usd llm`)."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spent: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._holds: dict[str, Mapping[str, int]] = {}
        self.certain: Counter[str] = Counter()
        """What is held at a fixed price, by claim key. It will be spent, so waiting for it is no use."""

    def hold(self, hold_id: str, claims: Sequence[Claim], amounts: Mapping[str, int]) -> list[Balance] | None:
        """Hold `amounts` if all the claims fit, and return `None`; else return each claim's balance."""
        with self._lock:
            if any(
                self._spent[each.key] + self._held[each.key] + each.amount > each.limit for each in claims
            ):
                return [
                    Balance(each.key, each.limit, self._spent[each.key], self._held[each.key])
                    for each in claims
                ]
            self._holds[hold_id] = amounts
            self._held.update(amounts)
            return None

    def settle(self, hold_id: str, amounts: Mapping[str, int]) -> None:
        with self._lock:
            self._held.subtract(self._holds.pop(hold_id, {}))
            self._spent.update(amounts)

    def used(self, key: str) -> int:
        return self._spent[key]

    def spent(self) -> Spent:
        with self._lock:
            totals = dict(self._spent)
        pools: dict[str, dict[str, object]] = {"": {}}
        for key, units in totals.items():
            unit, _, pool = key.partition(" ")
            pools.setdefault(pool, {})[unit] = units if unit == "tokens" else from_units(unit, units)
        whole = pools.pop("")
        return Spent.model_validate(
            {**whole, "pools": {name: Amounts.model_validate(p) for name, p in pools.items()}}
        )

    def dump(self) -> dict[str, int]:
        """What a successor should count as spent. A call in flight now may have been billed by then."""
        with self._lock:
            return dict(self._spent + self._held)

    def restore(self, totals: Mapping[str, int]) -> None:
        self._spent = Counter(totals)

    def restore_from(self, spent: Spent) -> None:
        for pool, amounts in (("", spent), *spent.pools.items()):
            for unit in ("usd", "tokens", "credits"):
                self._spent[f"{unit} {pool}".rstrip()] = to_units(unit, getattr(amounts, unit))


def by_pool(pool: str, amounts: Mapping[str, int]) -> dict[str, int]:
    """Amounts by unit, under the ledger's keys for the whole run and for `pool`."""
    return {key: units for unit, units in amounts.items() for key in (unit, f"{unit} {pool}")}
