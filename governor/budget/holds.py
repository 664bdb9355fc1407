"""A run's ledger, and the holds that calls take on it and, for shared caps, on the store's."""

import asyncio
import gc
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from governor.budget.caps import Cap
from governor.budget.reserves import Reserve
from governor.budget.shared_holds import SharedCapsHold
from governor.errors import StoreError
from governor.records import Spent
from governor.stores.base import Balance
from governor.util.drivers import Driver, Poller
from governor.util.units import from_units, to_units

UNLIMITED = 1 << 62
AMPLE_TOKENS = 4096
"""A call waits for those in flight rather than have its output clamped below this because of their holds."""
LARGE_SHARE, SMALL_SHARE = 2, 16
"""Of a cap that calls compete for, one at a time may hold a half for its output, and each other a sixteenth."""
OWN_STREAM_WAIT_SECONDS = 1.0


class LinearCost(NamedTuple):
    """A call's cost in one unit: a fixed part, and thousandths of the unit for each token of output."""

    fixed: int
    per_token: int = 0

    def at(self, tokens: int) -> int:
        return self.fixed - (-tokens * self.per_token // 1000)

    def tokens_within(self, room: int) -> int:
        """The most output that `room` pays for; negative if it does not cover the fixed part."""
        if room < self.fixed:
            return -1
        return (room - self.fixed) * 1000 // self.per_token if self.per_token else UNLIMITED


Costs = Mapping[str, LinearCost]
"""By unit."""


class Demand(NamedTuple):
    """What a call asks to have held."""

    costs: Costs
    minimum: int
    maximum: int
    """With `minimum`, the range of output tokens that it can be made with."""
    max_wait: float
    ample: int = AMPLE_TOKENS
    """Output that is almost always enough for it. It gets less only if the budget has no more."""
    streams: bool = False
    """Its reader may make other calls meanwhile, so it leaves room for them."""
    reserve: Reserve | None = None

    def reserve_on(self, cap: Cap, limit: int) -> int:
        return 0 if self.reserve is None else self.reserve.on(cap, limit)

    def share_of(self, cap: Cap, unspent: int, parts: int) -> int:
        output = LinearCost(0, self.costs[cap.unit].per_token)
        return max(self.minimum, self.ample, output.tokens_within(unspent // parts))


class OverBudget(Exception):
    def __init__(self, cap: Cap, balance: Balance, *, timed_out: bool) -> None:
        self.cap, self.balance, self.timed_out = cap, balance, timed_out


class Ledger:
    """Amounts are kept by unit (`usd`), and by unit and pool (`usd llm`). Those are the keys of its caps.

    A run lives in one process at a time, so its caps need no store.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._spent: dict[str, int] = defaultdict(int)
        self._held: dict[str, int] = defaultdict(int)
        self._holds: dict[str, tuple[str, Mapping[str, int]]] = {}
        self.fixed_holds: dict[str, tuple[Sequence[Cap], Mapping[str, int]]] = {}
        """The caps and amounts of the holds that will be spent in full, as a tool's are."""
        self.stream_readers: dict[str, object] = {}
        """By hold, the task or thread that opened each stream."""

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
            self.stream_readers.pop(hold_id, None)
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


class BudgetHold:
    """Holds a call's worst case on all its caps, or on none."""

    amounts: Mapping[str, int] = {}
    """What is held, by unit."""
    shared: SharedCapsHold | None = None

    def __init__(self, ledger: Ledger, hold_id: str, pool: str, caps: Sequence[Cap], *, fixed: bool) -> None:
        """A `fixed` hold will be spent in full, so other calls do not wait for it to be released."""
        self._ledger, self._id, self._pool, self._fixed = ledger, hold_id, pool, fixed
        self.caps = caps
        self._unspent: dict[Cap, int] = {}
        """As last seen, for the caps of which it takes only a share."""
        self._parts = LARGE_SHARE

    @property
    def shared_caps(self) -> Sequence[Cap]:
        return () if self.shared is None else self.shared.caps

    @property
    def balances(self) -> Mapping[Cap, Balance]:
        """Those of its shared caps: as they were found at admission, and once it is settled, after that."""
        return {} if self.shared is None else self.shared.balances

    def try_take(self, demand: Demand) -> bool:
        """Hold for the whole demand if that fits now, as it usually does. It ignores shared caps and reserves."""
        amounts = {unit: cost.at(demand.maximum) for unit, cost in demand.costs.items()}
        if self._ledger.hold(self._id, self._pool, amounts, self.caps) is not None:
            return False
        self.amounts = amounts
        self._note_taken(demand)
        return True

    async def take(self, driver: Driver, demand: Demand) -> int:
        """Hold for the most output that is affordable and fair, and return it. Raises `OverBudget`."""
        self._unspent = {cap: self._unspent.get(cap, cap.limit) for cap in self.shared_caps}
        trying, minimum = self._share(demand, self._parts), demand.minimum
        poller, settled, timed_out = None, 0, False
        while (balances := await self._try(driver, demand, trying)) is not None:
            self._unspent |= {
                cap: each.limit - each.spent for cap, each in balances.items() if cap in self._unspent
            }
            share = self._share(demand, self._parts)
            fixed = {cap: min(each.held, self._ledger.fixed_holds_on(cap)) for cap, each in balances.items()}
            after_waiting = _affordable(demand.costs, balances, fixed)
            at_once = _affordable(demand.costs, balances, {cap: each.held for cap, each in balances.items()})
            best, now = min(share, *after_waiting.values()), min(share, *at_once.values())
            if now >= (minimum if timed_out else max(minimum, min(best, demand.ample))):
                if demand.streams and now < share:
                    now = self._leaving_room(demand, now)
                trying = min(now, max(trying - 1, minimum))
            elif best < minimum or timed_out:
                options = after_waiting if best < minimum else at_once
                cap = min(options, key=options.__getitem__)
                raise OverBudget(cap, balances[cap], timed_out=timed_out)
            else:
                # A model call keeps its place for as long as the run's other calls keep ending.
                if poller is None or (settled != self._ledger.used("tokens") and not self._fixed):
                    poller, settled = self._start_waiting(driver, demand), self._ledger.used("tokens")
                if not self._reads_a_stream():  # Others are queuing too, so it takes a share of this cap.
                    self._unspent = {cap: cap.limit for cap in balances} | self._unspent
                    self._parts = SMALL_SHARE
                timed_out, trying = not await poller.wait(), self._share(demand, self._parts)
        self._note_taken(demand)
        return trying

    def _note_taken(self, demand: Demand) -> None:
        if self._fixed:
            self._ledger.fixed_holds[self._id] = (*self.caps, *self.shared_caps), self.amounts
        elif demand.streams:
            self._ledger.stream_readers[self._id] = _current_reader()

    def _share(self, demand: Demand, parts: int) -> int:
        return min(
            [demand.maximum, *(demand.share_of(cap, left, parts) for cap, left in self._unspent.items())]
        )

    def _reads_a_stream(self) -> bool:
        """Whether the caller has a stream open, which cannot end while it waits here."""
        return _current_reader() in self._ledger.stream_readers.copy().values()

    def _leaving_room(self, demand: Demand, affordable: int) -> int:
        """For a stream that could take all that is left."""
        if self._reads_a_stream():
            return max(demand.minimum, affordable // 2)
        return (
            affordable - affordable // 10
            if affordable > 2 * max(demand.minimum, demand.ample)
            else affordable
        )

    def _start_waiting(self, driver: Driver, demand: Demand) -> Poller:
        if not self._reads_a_stream():
            return Poller(driver, demand.max_wait)
        gc.collect()  # An SDK's stream refers to itself, so one that was dropped is closed only by this.
        return Poller(driver, min(demand.max_wait, OWN_STREAM_WAIT_SECONDS))

    async def settle(self, driver: Driver, amounts: Mapping[str, int], *, estimated: bool = False) -> None:
        """End the hold, and charge `amounts` by unit."""
        self._ledger.settle(self._id, self._pool, amounts)
        try:
            if self.shared is not None:
                await self.shared.settle(driver, amounts, estimated=estimated)
        finally:
            self._ledger.fixed_holds.pop(self._id, None)

    async def _try(self, driver: Driver, demand: Demand, tokens: int) -> dict[Cap, Balance] | None:
        """`None` if the hold is granted, else the balances of the caps that refused it, with the reserve as spent."""
        amounts = {unit: cost.at(tokens) for unit, cost in demand.costs.items()}
        caps = self.caps
        if demand.reserve:
            caps = [replace(cap, limit=cap.limit - demand.reserve_on(cap, cap.limit)) for cap in caps]
        if (balances := self._ledger.hold(self._id, self._pool, amounts, caps)) is not None:
            found = zip(self.caps, balances, strict=True)
            return _less_reserve({cap: replace(each, limit=cap.limit) for cap, each in found}, demand)
        if self.shared is not None:
            large = [
                cap
                for cap in self.shared.caps
                if self._parts == LARGE_SHARE
                and tokens > demand.share_of(cap, self._unspent[cap], SMALL_SHARE)
            ]
            try:
                refusal = await self.shared.take(driver, amounts, large, demand.reserve)
            except StoreError:
                self._ledger.settle(self._id, self._pool, {})
                raise
            if refusal is not None:
                self._ledger.settle(self._id, self._pool, {})
                if refusal.large_share_taken:
                    self._parts = SMALL_SHARE
                return _less_reserve(refusal.balances, demand)
        self.amounts = amounts
        return None


def _less_reserve(balances: Mapping[Cap, Balance], demand: Demand) -> dict[Cap, Balance]:
    return {
        cap: replace(each, spent=each.spent + demand.reserve_on(cap, each.limit))
        for cap, each in balances.items()
    }


def _current_reader() -> object:
    return asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()


def _affordable(costs: Costs, balances: Mapping[Cap, Balance], held: Mapping[Cap, int]) -> dict[Cap, int]:
    """By cap, the output that fits beside what is spent and `held`."""
    return {
        cap: costs[cap.unit].tokens_within(each.limit - each.spent - held[cap])
        for cap, each in balances.items()
    }
