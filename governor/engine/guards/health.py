"""Guards against tools that have gone bad: down, changed, failing or slow."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from governor.adapter.calls import ModelCall
from governor.budget.leases import SharedHold
from governor.engine.guards.base import Guard
from governor.errors import StoreError
from governor.failures.classify import blames_caller
from governor.failures.fault import Fault
from governor.health.circuit_breaker import Breaker
from governor.health.probes import PROBING
from governor.health.slo import SloWindow
from governor.stores.base import Claim
from governor.stores.keys import make_key

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.policy import Policy

OWN_FAILURES = ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED", "EXECUTION_ERROR", "OUTPUT_INVALID")
MAX_REASONS = 5


def is_governed_tool(policy: Policy) -> bool:
    return policy.kind == "tool" and policy.rulebook.limits


def tool_failed(attempt: Attempt) -> bool | None:
    """`None` where the attempt says nothing about the tool: it did not run or end, or its caller was at fault."""
    if not attempt.executed or attempt.would_refuse or attempt.status not in ("ok", "failed"):
        return None
    if attempt.error is not None and (blames_caller(attempt.error) or attempt.call.own_violation()):
        return None
    # In shadow mode a breach of the protocol's is only a notice.
    faults = [attempt.fault] if attempt.fault else attempt.notices if attempt.rulebook.shadow else []
    if any(fault.code in OWN_FAILURES for fault in faults):
        return True
    return False if attempt.status == "ok" and attempt.error is None else None


def unavailable(tool: str, reason: str, retry_after: float | None = None) -> Fault:
    when = "later" if retry_after is None else f"in {retry_after:.3g} seconds"
    message = f"{tool} is unavailable: {reason}. Go on without it, or try it {when}"
    return Fault("TOOL_UNAVAILABLE", message, retry_after=retry_after)


class Probed(Guard):
    id = "Probed"

    applies = staticmethod(is_governed_tool)

    async def admit(self) -> None:
        health, name = self.attempt.engine.health, self.call.name
        if not PROBING.get():
            # An observed call is admitted by a sync callback, perhaps on the loop that a probe needs.
            await health.look(lambda: () if self.call.observed else (name,), self.attempt.driver)
            if not health.all_well and (reason := health.probe_failure(name)):
                raise unavailable(name, reason)

    async def settle(self) -> None:
        health = self.attempt.engine.health
        if not health.all_well and (failed := tool_failed(self.attempt)) is not None:
            await health.called(self.call.name, self.attempt.driver, failed=failed)


class Pinned(Guard):
    id = "Pinned"

    applies = staticmethod(is_governed_tool)

    async def admit(self) -> None:
        attempt, call = self.attempt, self.call
        drift = await attempt.engine.health.drift(
            call.name, call.definition, attempt.driver, served=call.served
        )
        if drift is not None:
            reasons, mend = (
                "; ".join(drift.reasons[:MAX_REASONS]),
                drift.mend(attempt.rulebook.task, call.name),
            )
            raise Fault("TOOL_DRIFTED", f"{call.name} has changed: {reasons}. Go on without it. {mend}")


class CircuitBreaker(Guard):
    """The trial call takes a slot, which is freed when the call ends or its process dies."""

    id = "CircuitBreaker"

    _slot: SharedHold | None = None
    _trial = False

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" and policy.entry.circuit_breaker is not None

    async def admit(self) -> None:
        attempt, name = self.attempt, self.call.name
        try:
            if PROBING.get() or (breaker := await self._awaiting_trial()) is None:
                return
            self._slot = SharedHold(attempt.engine.leases, attempt.rulebook.task)
            claim = Claim(make_key("trial", name), 1, 1, spends=False)
            if await self._slot.take(attempt.driver, [claim], insist=attempt.rulebook.fails_closed):
                raise unavailable(name, f"{breaker.reason}, and another call is trying it")
            # Another trial may have ended between the two requests.
            self._trial = await self._awaiting_trial() is not None
        except StoreError as error:
            self.store_down("its circuit_breaker", error)

    async def _awaiting_trial(self) -> Breaker | None:
        """`None` if the breaker is closed. Refuses the call if it is too early for a trial."""
        attempt, engine, name = self.attempt, self.attempt.engine, self.call.name
        if engine.link.down and not attempt.rulebook.fails_closed:
            raise StoreError(f"The store {engine.store} is down.")
        breaker = await engine.link.acall(attempt.driver, engine.health.breakers.get, name)
        engine.health.note_breaker(name, breaker)
        if breaker is None or breaker.open_until is None:
            return None
        if wait := breaker.wait(engine.clock.now()):
            raise unavailable(name, breaker.reason, wait)
        return breaker

    async def settle(self) -> None:
        try:
            if (failed := tool_failed(self.attempt)) is not None and not PROBING.get():
                await self.attempt.engine.link.atry_call(self.attempt.driver, self._count, failed)
        finally:
            if self._slot is not None:
                await self._slot.end(self.attempt.driver, {})

    def _count(self, failed: bool) -> None:
        engine, settings = self.attempt.engine, self.entry.circuit_breaker
        assert settings is not None
        _, now = engine.health.breakers.change(
            self.call.name,
            lambda was: (was or Breaker()).after(
                settings, engine.clock.now(), failed=failed, trial=self._trial
            ),
        )
        engine.health.note_breaker(self.call.name, now)


class ServiceLevel(Guard):
    """It comes after the guards that wait, so that it times the tool alone."""

    id = "ServiceLevel"

    _ended: float | None = None

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" and policy.entry.slo is not None

    async def admit(self) -> None:
        self._began = self.attempt.engine.clock.now()

    def verify(self) -> None:
        self._ended = self.attempt.engine.clock.now()

    async def settle(self) -> None:
        attempt, engine, slo = self.attempt, self.attempt.engine, self.entry.slo
        if slo is None or (failed := tool_failed(attempt)) is None:
            return
        now = self._ended or engine.clock.now()

        def counting(was: SloWindow | None) -> SloWindow:
            return (was or SloWindow()).after(
                slo, now, milliseconds=(now - self._began) * 1000, failed=failed
            )

        change = functools.partial(engine.health.windows.change, self.call.name, counting)
        was, window = await engine.link.atry_call(attempt.driver, change) or (None, None)
        if was and window and window.told_at not in (None, was.told_at):
            message = f"{self.call.name} is outside its slo: {'; '.join(window.breaches.values())}"
            attempt.notices.append(Fault("SLO_BREACHED", message))


class Withholding(Guard):
    """Leaves the tools that are down out of a model's request."""

    id = "Withholding"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model" and policy.rulebook.enforces

    async def admit(self) -> None:
        call, health = self.call, self.attempt.engine.health
        if isinstance(call, ModelCall) and not PROBING.get():
            await health.look(call.offered, self.attempt.driver)
            call.withheld = (
                ()
                if health.all_well
                else [name for name in call.offered() if health.withholds(name, self.attempt.rulebook)]
            )
