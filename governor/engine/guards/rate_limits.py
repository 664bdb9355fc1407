"""Guards on when a call may run. They hold across runs and processes, through the store."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.budget.leases import SharedHold
from governor.engine.guards.base import Guard
from governor.errors import StoreError
from governor.failures.fault import Fault
from governor.stores.base import Claim
from governor.stores.keys import make_key
from governor.util.drivers import Poller

if TYPE_CHECKING:
    from governor.engine.policy import Policy


class Concurrency(Guard):
    id = "Concurrency"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.entry.constraints.max_concurrent is not None

    async def admit(self) -> None:
        attempt, call, limit = self.attempt, self.call, self.limits.max_concurrent or 0
        self._hold = SharedHold(attempt.engine.leases, attempt.rulebook.task)
        claim = Claim(make_key("slots", call.kind, call.name), 1, limit, spends=False)
        own = sum(above.policy is attempt.policy for above in attempt.ancestors)
        patience = Poller(attempt.driver, attempt.max_wait if own < limit else 0)
        try:
            while (
                await self._hold.take(attempt.driver, [claim], insist=attempt.rulebook.fails_closed)
                is not None
            ):
                if not await patience.wait():
                    message = (
                        f"{call.name} already has its max_concurrent of {limit} calls running. Try it later"
                    )
                    raise Fault("RATE_LIMITED", message)
        except StoreError as error:
            self.store_down("max_concurrent", error)

    async def settle(self) -> None:
        await self._hold.end(self.attempt.driver, {})


class RateLimit(Guard):
    id = "RateLimit"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.entry.constraints.rate_limit is not None

    async def admit(self) -> None:
        attempt, call, rate = self.attempt, self.call, self.limits.rate_limit
        assert rate is not None
        engine, shadow = attempt.engine, attempt.rulebook.shadow
        longest = self.limits.max_wait_seconds if shadow else attempt.max_wait
        turn = (attempt.rulebook.task, make_key(call.kind, call.name), engine.leases.new_id())
        try:
            wait = await engine.link.acall(
                attempt.driver,
                engine.store.take_turn,
                *turn,
                calls=rate.calls,
                period=rate.period,
                max_wait=longest,
            )
        except StoreError as error:
            self.store_down("rate_limit", error)
            return
        if wait > longest:
            message = f"{call.name} has a rate_limit of {rate.calls} per {rate.period:g} seconds"
            raise Fault(
                "RATE_LIMITED", f"{message}. Its next turn is in {wait:.1f} seconds", retry_after=wait
            )
        if wait > 0 and not shadow:
            await attempt.sleep(wait)


class ShadowTimeout(Guard):
    """In shadow mode no call is cut short, so an overrun is found afterwards."""

    id = "ShadowTimeout"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.rulebook.shadow and policy.entry.constraints.timeout_seconds is not None

    def verify(self) -> None:
        if self.attempt.seconds_executing > (self.limits.timeout_seconds or 0):
            raise self.attempt.overdue()
