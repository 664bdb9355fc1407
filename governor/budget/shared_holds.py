"""A call's holds on its shared caps: one in each ledger, and all or none."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from governor.budget.caps import Cap, millionths
from governor.budget.leases import SharedHold
from governor.budget.reserves import Reserve
from governor.budget.spend import Payer, spend_keys, spend_totals
from governor.errors import StoreError
from governor.stores.base import Balance, Claim, SpendEntry
from governor.stores.keys import make_key
from governor.util.drivers import Driver


class SharedRefusal(NamedTuple):
    balances: dict[Cap, Balance]
    """Those of the ledger that refused."""
    large_share_taken: bool


class SharedCapsHold:
    """Ledgers can be on different nodes of a Cluster, so they are asked in turn, and a refusal releases the others."""

    def __init__(self, caps: Sequence[Cap], payer: Payer, new_hold: Callable[[str], SharedHold]) -> None:
        """`new_hold` makes a hold in the ledger of that name."""
        self.caps, self._payer, self._new_hold = caps, payer, new_hold
        self._holds = {ledger: new_hold(ledger) for ledger in sorted({cap.ledger for cap in caps})}
        """By ledger, in the order in which they are asked."""
        self.granted = False
        """If so, the ledgers record the call's spending."""
        self.balances: dict[Cap, Balance] = {}

    async def take(
        self,
        driver: Driver,
        amounts: Mapping[str, int],
        large_share_of: Collection[Cap],
        reserve: Reserve | None = None,
    ) -> SharedRefusal | None:
        """Hold `amounts`, by unit, and the one large share of some caps. Raises `StoreError`."""
        taken: list[SharedHold] = []
        for ledger, hold in list(self._holds.items()):
            caps = [cap for cap in self.caps if cap.ledger == ledger]
            claims = [_claim(cap, amounts[cap.unit]) for cap in caps]
            claims += [_large_share_claim(cap) for cap in caps if cap in large_share_of]
            # Each ledger has the call in its own rows, and a report over all ledgers counts it in the first.
            keys = spend_keys(self._payer, counted=ledger == self.caps[0].ledger)
            try:
                refused = await hold.take(
                    driver, claims, SpendEntry(keys, spend_totals(amounts, estimated=True))
                )
            except StoreError:
                await self._release(driver, taken)
                raise
            balances = dict(zip(caps, hold.balances, strict=False))
            self.balances |= balances
            if refused is None and reserve is not None and not _leaves(reserve, balances, amounts):
                refused, taken = hold.balances, [*taken, hold]
            if refused is not None:
                await self._release(driver, taken)
                self._holds = {ledger: hold} | self._holds  # A call that waits then polls only this ledger.
                return SharedRefusal(balances, any(slot.held for slot in refused[len(caps) :]))
            taken.append(hold)
        self.granted = True
        return None

    async def settle(self, driver: Driver, amounts: Mapping[str, int], *, estimated: bool) -> None:
        """End the holds, and charge `amounts` by unit."""
        amounts = amounts if self.granted else {}
        totals = spend_totals(amounts, estimated=estimated) if amounts else None
        # All are ended before any is sent, so that a cancellation leaves none open.
        ended = [
            hold for hold in self._holds.values() if hold.end(self._charges(hold.ledger, amounts), totals)
        ]
        for hold in ended:
            await hold.try_settlement(driver)
            by_key = {balance.key: balance for balance in hold.balances}
            self.balances |= {
                cap: by_key[cap.key] for cap in self.caps if cap.ledger == hold.ledger and cap.key in by_key
            }

    def _charges(self, ledger: str, amounts: Mapping[str, int]) -> dict[str, int]:
        return {
            cap.key: amounts[cap.unit] for cap in self.caps if cap.ledger == ledger and cap.unit in amounts
        }

    async def _release(self, driver: Driver, holds: Sequence[SharedHold]) -> None:
        for hold in holds:
            self._holds[hold.ledger] = self._new_hold(hold.ledger)  # An ended hold cannot be taken again.
            await hold.settle(driver, {})


def _leaves(reserve: Reserve, balances: Mapping[Cap, Balance], amounts: Mapping[str, int]) -> bool:
    return all(
        each.spent + each.held + amounts[cap.unit] + reserve.on(cap, each.limit) <= each.limit
        for cap, each in balances.items()
    )


def _claim(cap: Cap, amount: int) -> Claim:
    return Claim(cap.key, amount, cap.limit, cap.window, thresholds=tuple(sorted(map(millionths, cap.at))))


def _large_share_claim(cap: Cap) -> Claim:
    return Claim(make_key("large share", cap.key), 1, 1, cap.window, spends=False)
