"""Guards on when a call may run. They hold across runs and processes, through the store."""

import os

from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, handle_store_error
from governor.errors import StoreError
from governor.failures.fault import Fault
from governor.stores.base import Claim
from governor.stores.keys import make_key
from governor.util.drivers import Poller


class ConcurrencyLimit(Guard):
    id, setting = "Concurrency", "{entry}.constraints.max_concurrent"

    async def admit(self, attempt: Attempt) -> None:
        run, limit = attempt.run, self.constraints.max_concurrent or 0
        slot = attempt.guard_state[self] = run.new_shared_hold()
        claim = Claim(make_key("slots", self.kind, self.name), 1, limit, spends=False)
        held_by_ancestors = sum(each.policy is attempt.policy for each in attempt.ancestors)
        poller = Poller(attempt.driver, attempt.max_wait if held_by_ancestors < limit else 0)
        try:
            while await slot.take(attempt.driver, [claim]) is not None:
                if not await poller.wait():
                    message = (
                        f"{self.name} already has its max_concurrent of {limit} calls running. Try it later"
                    )
                    raise Fault("RATE_LIMITED", message)
        except StoreError as error:
            handle_store_error(attempt, "max_concurrent", error)

    async def settle(self, attempt: Attempt) -> None:
        await attempt.guard_state[self].settle(attempt.driver, {})


class RateLimitGuard(Guard):
    id, setting = "RateLimit", "{entry}.constraints.rate_limit"

    async def admit(self, attempt: Attempt) -> None:
        run, rate = attempt.run, self.constraints.rate_limit
        assert rate is not None
        engine, shadow = run.engine, run.protocol.shadow
        max_wait = self.constraints.max_wait_seconds if shadow else attempt.max_wait
        slot = (run.task, make_key(self.kind, self.name), os.urandom(12).hex())
        try:
            wait = await engine.client.acall(
                attempt.driver,
                engine.store.reserve_rate_slot,
                *slot,
                calls=rate.calls,
                period=rate.period,
                max_wait=max_wait,
            )
        except StoreError as error:
            handle_store_error(attempt, "rate_limit", error)
            return
        if wait > max_wait:
            message = f"{self.name} has a rate_limit of {rate.calls} per {rate.period:g} seconds"
            raise Fault(
                "RATE_LIMITED", f"{message}. Its next slot is in {wait:.1f} seconds", retry_after=wait
            )
        if wait > 0 and not shadow:
            await attempt.sleep(wait)
