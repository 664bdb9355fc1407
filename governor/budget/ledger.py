"""One run's ledger. A run lives in one process at a time, so its caps need no store."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence

from governor.budget.caps import Cap
from governor.records import Spent
from governor.stores.base import Balance
from governor.util.units import from_units, to_units


class Ledger:
    """Amounts are kept by unit (`usd`), and by unit and pool (`usd llm`). Those are the keys of its caps."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spent: dict[str, int] = defaultdict(int)
        self._held: dict[str, int] = defaultdict(int)
        self._holds: dict[str, tuple[str, Mapping[str, int]]] = {}
        self.fixed_holds: dict[str, tuple[Sequence[Cap], Mapping[str, int]]] = {}
        """The caps and amounts of the holds that will be spent in full, as a tool's are."""

    def hold(
        self, hold_id: str, pool: str, amounts: Mapping[str, int], caps: Sequence[Cap]
    ) -> list[Balance] | None:
        """Hold `amounts`, by unit, if they fit all the caps, and return `None`; else each cap's balance."""
        spent, held = self._spent, self._held
        with self._lock:
            for cap in caps:
                if spent[cap.key] + held[cap.key] + amounts[cap.unit] > cap.limit:
                    return [Balance(each.key, each.limit, spent[each.key], held[each.key]) for each in caps]
            self._holds[hold_id] = pool, amounts
            _add(held, pool, amounts, 1)
        return None

    def settle(self, hold_id: str, pool: str, amounts: Mapping[str, int]) -> None:
        with self._lock:
            if hold_id in self._holds:
                _add(self._held, *self._holds.pop(hold_id), -1)
            _add(self._spent, pool, amounts, 1)

    def fixed_holds_on(self, cap: Cap) -> int:
        return sum(amounts[cap.unit] for caps, amounts in self.fixed_holds.copy().values() if cap in caps)

    def used(self, key: str) -> int:
        return self._spent.get(key, 0)

    def spent(self) -> Spent:
        with self._lock:
            totals = dict(self._spent)
        pools: dict[str, dict[str, object]] = {"": {}}
        for key, units in totals.items():
            unit, _, pool = key.partition(" ")
            if units:
                pools.setdefault(pool, {})[unit] = units if unit == "tokens" else from_units(unit, units)
        return Spent.model_validate({**pools.pop(""), "pools": pools})

    def dump(self) -> dict[str, int]:
        """What a resumed run should count as spent. A call in flight now may have been billed by then."""
        with self._lock:
            return {key: self._spent[key] + self._held[key] for key in {*self._spent, *self._held}}

    def restore(self, totals: Mapping[str, int]) -> None:
        self._spent = defaultdict(int, totals)

    def restore_from(self, spent: Spent) -> None:
        for pool, amounts in spent.pools.items():
            _add(self._spent, pool, {unit: to_units(unit, amount) for unit, amount in amounts}, 1)


def _add(totals: dict[str, int], pool: str, amounts: Mapping[str, int], sign: int) -> None:
    for unit, units in amounts.items():
        totals[unit] += sign * units
        totals[f"{unit} {pool}"] += sign * units
