"""A call's hold on its budget: in the run's ledger and, for shared caps, in the store."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from governor.budget.caps import Cap
from governor.budget.leases import SharedHold
from governor.budget.ledger import Ledger
from governor.errors import StoreError
from governor.stores.base import Balance, Claim
from governor.util.drivers import Driver, Poller

UNLIMITED = 1 << 62
AMPLE_TOKENS = 4096
"""A call waits for those in flight rather than have its output clamped below this because of their holds."""
SHARES = 10
"""Calls that compete for a cap each hold for output worth at most one part in this many."""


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

    def share_of(self, cap: Cap, spent: int) -> int:
        output = LinearCost(0, self.costs[cap.unit].per_token)
        return max(self.minimum, self.ample, output.tokens_within((cap.limit - spent) // SHARES))


class OverBudget(Exception):
    def __init__(self, cap: Cap, balance: Balance, *, timed_out: bool) -> None:
        self.cap, self.balance, self.timed_out = cap, balance, timed_out


class BudgetHold:
    """Holds a call's worst case on all its caps, or on none."""

    amounts: Mapping[str, int] = {}
    """What is held, by unit."""
    shared_caps: Sequence[Cap] = ()
    shared_hold: SharedHold | None = None

    def __init__(self, ledger: Ledger, hold_id: str, pool: str, caps: Sequence[Cap], *, fixed: bool) -> None:
        """A `fixed` hold will be spent in full, so other calls do not wait for it to be released."""
        self._ledger, self._id, self._pool, self._fixed = ledger, hold_id, pool, fixed
        self.caps = caps

    async def take(self, driver: Driver, demand: Demand) -> int:
        """Hold for the most output that is affordable and fair, and return it. Raises `OverBudget`."""
        costs, minimum = demand.costs, demand.minimum
        trying = maximum = min([demand.maximum, *(demand.share_of(cap, 0) for cap in self.shared_caps)])
        poller, settled, timed_out = None, 0, False
        while (balances := await self._try(driver, costs, trying)) is not None:
            for cap, balance in balances.items():
                if cap.per is not None:
                    maximum = min(maximum, demand.share_of(cap, balance.spent))
            fixed = {cap: min(each.held, self._ledger.fixed_holds_on(cap)) for cap, each in balances.items()}
            after_waiting = _affordable(costs, balances, fixed)
            at_once = _affordable(costs, balances, {cap: each.held for cap, each in balances.items()})
            best, now = min(maximum, *after_waiting.values()), min(maximum, *at_once.values())
            if now >= (minimum if timed_out else max(minimum, min(best, demand.ample))):
                leaves_room = demand.streams and max(minimum, demand.ample) < now // 2 and now < maximum
                trying = min(now - now // SHARES if leaves_room else now, max(trying - 1, minimum))
            elif best < minimum or timed_out:
                options = after_waiting if best < minimum else at_once
                cap = min(options, key=options.__getitem__)
                raise OverBudget(cap, balances[cap], timed_out=timed_out)
            else:
                # A model call keeps its place for as long as the run's other calls keep ending.
                if poller is None or (settled != self._ledger.used("tokens") and not self._fixed):
                    poller, settled = Poller(driver, demand.max_wait), self._ledger.used("tokens")
                timed_out, shares = not await poller.wait(), (demand.share_of(cap, 0) for cap in balances)
                trying = maximum = min(maximum, *shares)
        if self._fixed:
            self._ledger.fixed_holds[self._id] = (*self.caps, *self.shared_caps), self.amounts
        return trying

    async def settle(self, driver: Driver, amounts: Mapping[str, int]) -> None:
        """End the hold, and charge `amounts` by unit."""
        self._ledger.settle(self._id, self._pool, amounts)
        try:
            if self.shared_hold is not None:
                charges = {cap.key: amounts[cap.unit] for cap in self.shared_caps if cap.unit in amounts}
                await self.shared_hold.settle(driver, charges)
        finally:
            self._ledger.fixed_holds.pop(self._id, None)

    async def _try(self, driver: Driver, costs: Costs, tokens: int) -> dict[Cap, Balance] | None:
        """`None` if the hold is granted, else the balances of the caps that refused it."""
        amounts = {unit: cost.at(tokens) for unit, cost in costs.items()}
        if (balances := self._ledger.hold(self._id, self._pool, amounts, self.caps)) is not None:
            return dict(zip(self.caps, balances, strict=True))
        if self.shared_hold is not None:
            claims = [Claim(cap.key, amounts[cap.unit], cap.limit, cap.window) for cap in self.shared_caps]
            try:
                balances = await self.shared_hold.take(driver, claims)
            except StoreError:
                self._ledger.settle(self._id, self._pool, {})
                raise
            if balances is not None:
                self._ledger.settle(self._id, self._pool, {})
                return dict(zip(self.shared_caps, balances, strict=True))
        self.amounts = amounts
        return None


def _affordable(costs: Costs, balances: Mapping[Cap, Balance], held: Mapping[Cap, int]) -> dict[Cap, int]:
    """By cap, the output that fits beside what is spent and `held`."""
    return {
        cap: costs[cap.unit].tokens_within(cap.limit - each.spent - held[cap])
        for cap, each in balances.items()
    }
