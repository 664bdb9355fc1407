"""An attempt's hold on its budget: in the run's ledger and, for shared caps, in the store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from governor.budget.caps import Cap, Line, format_units
from governor.budget.leases import SharedHold
from governor.errors import StoreError
from governor.failures.fault import Fault
from governor.stores.base import Balance, Claim
from governor.stores.keys import make_key
from governor.util.drivers import Poller

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.run import Run

AMPLE_TOKENS = 4096
"""A call waits for those in flight rather than have its output clamped below this on their account."""


class BudgetHold:
    """Holds a call's worst case on all its caps, or on none."""

    _shared: Sequence[Cap] = ()
    _in_store: SharedHold | None = None
    amounts: Mapping[str, int] = {}
    """What is held, by unit."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._run, self._caps = attempt, attempt.run, attempt.policy.caps
        self._own = topped_up(self._run, self._caps.own)

    def include_shared(self) -> None:
        """Raises `LABEL_MISSING`."""
        if self._caps.shared:
            self._shared = [replace(cap, key=self._shared_key(cap)) for cap in self._caps.shared]
            self._in_store = SharedHold(self._attempt.engine.leases, self._attempt.rulebook.task)

    def drop_shared(self) -> None:
        self._shared, self._in_store = [], None

    async def take(self, lines: Mapping[str, Line], most: int, least: int, advice: str = "") -> int:
        """Hold for as much output as is affordable, from `least` to `most` tokens, and return that number."""
        tokens, patience, waited_out = most, None, False
        while (short := await self._try(lines, tokens)) is not None:

            def within(cap: Cap, balance: Balance, held: int) -> int:
                return min(most, lines[cap.unit].tokens_within(cap.limit - balance.spent - held))

            at_best = {
                cap: within(cap, left, min(left.held, self._certain(cap))) for cap, left in short.items()
            }
            for_now = {cap: within(cap, left, left.held) for cap, left in short.items()}
            best, now = min(at_best.values()), min(for_now.values())
            if now >= (least if waited_out else max(least, min(best, AMPLE_TOKENS))):
                tokens = min(now, tokens - 1)
            elif best < least or waited_out:
                options = at_best if best < least else for_now
                cap = min(options, key=options.__getitem__)
                raise self._refusal(cap, short[cap], lines[cap.unit], least, most, advice)
            else:
                patience = patience or Poller(self._attempt.driver, self._attempt.max_wait)
                waited_out, tokens = not await patience.wait(), most
        if self._caps.per_call is not None:
            self._run.fixed_holds.add(self)
        return tokens

    async def settle(self, amounts: Mapping[str, int]) -> None:
        """End the hold, and charge `amounts` by unit."""
        self._run.ledger.settle(self._attempt.id, self._caps.pool, amounts)
        try:
            if self._in_store is not None:
                charges = {cap.key: amounts[cap.unit] for cap in self._shared if cap.unit in amounts}
                await self._in_store.end(self._attempt.driver, charges)
        finally:
            self._run.fixed_holds.discard(self)
        if amounts:
            self._warn_if_low()

    async def _try(self, lines: Mapping[str, Line], tokens: int) -> dict[Cap, Balance] | None:
        amounts = {unit: line.at(tokens) for unit, line in lines.items()}
        attempt, ledger, pool = self._attempt, self._run.ledger, self._caps.pool
        if (balances := ledger.hold(attempt.id, pool, amounts, self._own)) is not None:
            return dict(zip(self._own, balances, strict=True))
        if self._in_store is not None:
            claims = [Claim(cap.key, amounts[cap.unit], cap.limit, cap.window) for cap in self._shared]
            try:
                balances = await self._in_store.take(
                    attempt.driver, claims, insist=attempt.rulebook.fails_closed
                )
            except StoreError:
                ledger.settle(attempt.id, pool, {})
                raise
            if balances is not None:
                ledger.settle(attempt.id, pool, {})
                return dict(zip(self._shared, balances, strict=True))
        self.amounts = amounts
        return None

    def _certain(self, cap: Cap) -> int:
        """What the run's tools in flight are sure to spend of a cap."""
        holds = self._run.fixed_holds.copy()
        return sum(each.amounts[cap.unit] for each in holds if cap in each._own or cap in each._shared)

    def _shared_key(self, cap: Cap) -> str:
        owner = shared_owner(self._attempt, cap.per or "")
        return make_key(cap.per or "", owner, cap.window or "", cap.unit)

    def _refusal(self, cap: Cap, balance: Balance, line: Line, least: int, most: int, advice: str) -> Fault:
        call, unit = self._attempt.call, cap.unit
        where = cap.setting
        if cap.per is not None:
            where += f" for this {cap.per}" + (f" and {cap.window}" if cap.window else "")
        message = (
            f"{call.name} may cost {format_units(unit, line.at(least))}, and {where} has "
            f"{format_units(unit, cap.limit - balance.spent - balance.held)} left of {format_units(unit, cap.limit)}"
        )
        if balance.held:
            message += f", with {format_units(unit, balance.held)} held by calls in flight"
        if balance.resets_at is not None:
            message += f", until {balance.resets_at:%Y-%m-%d %H:%M} UTC"
        code = "BUDGET_EXCEEDED_LLM" if call.kind == "model" else "BUDGET_EXCEEDED_TOOL"
        # A person adds to one run's budget, never to what others share.
        need = max(cap.limit, line.at(min(most, AMPLE_TOKENS)) + balance.spent + balance.held - cap.limit)
        shortfall = (unit, max(need, line.at(least))) if cap.per is None else None
        return Fault(code, message + advice, resource=call.name, shortfall=shortfall, setting=cap.setting)

    def _warn_if_low(self) -> None:
        run, share = self._run, self._attempt.rulebook.protocol.budget.warn_at
        for cap in self._own:
            used = run.ledger.used(cap.key)
            if (
                used
                and used >= share * cap.limit
                and (key := f"warned {cap.key} {cap.limit}") not in run.tally
            ):
                with run.lock:
                    run.tally[key] += 1
                    if run.tally[key] == 1:
                        spent, limit = format_units(cap.unit, used), format_units(cap.unit, cap.limit)
                        message = f"{spent} of {limit} is spent ({cap.setting})"
                        self._attempt.notices.append(Fault("BUDGET_LOW", message, resource=cap.setting))


def topped_up(run: Run, caps: Sequence[Cap]) -> Sequence[Cap]:
    """The caps with what a person has added to them."""
    if not run.rulebook.asks:
        return caps
    return [replace(cap, limit=cap.limit + run.tally[f"added {cap.unit}"]) for cap in caps]


def shared_owner(attempt: Attempt, per: str) -> str:
    """Whose balance a shared cap charges."""
    if per == "task":
        return attempt.rulebook.task
    owner = attempt.invocation.opening.thread if per == "thread" else attempt.run.labels.get(per)
    if not owner:
        mend = "invoke with a thread_id" if per == "thread" else f"give it one with gov.run({per}=...)"
        raise Fault("LABEL_MISSING", f"budget.shared has a cap per {per}, and this run has no {per}: {mend}")
    return owner
