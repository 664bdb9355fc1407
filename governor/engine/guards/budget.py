"""Guards that hold a call's worst-case cost before it runs, and charge its real cost after."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from governor.budget.caps import Cap
from governor.budget.holds import AMPLE_TOKENS, BudgetHold, Demand, LinearCost, OverBudget
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.engine.run import Run
from governor.errors import StoreError
from governor.failures.fault import Fault
from governor.stores.keys import make_key
from governor.telemetry.step_record import Charge
from governor.util.drivers import Driver
from governor.util.units import format_units


def caps_with_top_ups(run: Run, caps: Sequence[Cap]) -> Sequence[Cap]:
    """The caps with what a person has added to them."""
    if not run.protocol.asks_human:
        return caps
    return [replace(cap, limit=cap.limit + run.counters[f"added {cap.unit}"]) for cap in caps]


def _owner(attempt: Attempt, per: str) -> str:
    """Whose balance a shared cap charges."""
    if per == "task":
        return attempt.run.task
    owner = attempt.invocation.info.thread if per == "thread" else attempt.run.labels.get(per)
    if not owner:
        fix = "invoke with a thread_id" if per == "thread" else f"give it one with gov.run({per}=...)"
        raise Fault("LABEL_MISSING", f"budget.shared has a cap per {per}, and this run has no {per}: {fix}")
    return owner


def _with_balance_key(attempt: Attempt, cap: Cap) -> Cap:
    per = cap.per or ""
    return replace(cap, key=make_key(per, _owner(attempt, per), cap.window or "", cap.unit))


class RequireLabels(Guard):
    """A run that lacks the label of a shared cap is refused at its first step."""

    id, setting = "Labelled", "budget.shared"

    async def admit(self, attempt: Attempt) -> None:
        for cap in () if attempt.call.closes_history else attempt.run.protocol.config.budget.shared:
            _owner(attempt, cap.per)


class BudgetGuard(Guard):
    """What the budgets of tools and of models share."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.caps, self.budget = policy.caps, policy.protocol.config.budget

    def new_hold(self, attempt: Attempt) -> BudgetHold:
        caps = caps_with_top_ups(attempt.run, self.caps.per_run)
        return BudgetHold(attempt.run.ledger, attempt.id, self.caps.pool, caps, fixed=self.kind == "tool")

    async def take_hold(
        self, attempt: Attempt, driver: Driver, hold: BudgetHold, demand: Demand, advice: str = ""
    ) -> int:
        if self.caps.shared:
            hold.shared_caps = [_with_balance_key(attempt, cap) for cap in self.caps.shared]
            hold.shared_hold = attempt.run.new_shared_hold()
        while True:
            try:
                return await hold.take(driver, demand)
            except OverBudget as over:
                raise self._refusal(over, demand, advice) from over
            except StoreError as error:
                handle_store_error(attempt, "budget.shared", error)
                hold.shared_caps, hold.shared_hold = (), None

    async def settle_hold(
        self, attempt: Attempt, driver: Driver, hold: BudgetHold, amounts: Mapping[str, int]
    ) -> None:
        await hold.settle(driver, amounts)
        run = attempt.run
        for cap in hold.caps if amounts else ():
            used = run.ledger.used(cap.key)
            if used and used >= self.budget.warn_at * cap.limit:
                with run.lock:
                    if not run.counters[key := f"warned {cap.key} {cap.limit}"]:
                        run.counters[key] = 1
                        spent, limit = format_units(cap.unit, used), format_units(cap.unit, cap.limit)
                        message = f"{spent} of {limit} is spent ({cap.setting})"
                        attempt.warnings.append(Fault("BUDGET_LOW", message, resource=cap.setting))

    def _refusal(self, over: OverBudget, demand: Demand, advice: str) -> Fault:
        cap, balance, unit, cost = over.cap, over.balance, over.cap.unit, demand.costs[over.cap.unit]
        least, left, where = cost.at(demand.minimum), cap.limit - balance.spent - balance.held, cap.setting
        if cap.per is not None:
            where += f" for this {cap.per}" + (f" and {cap.window}" if cap.window else "")
        message = (
            f"{self.name} may cost {format_units(unit, least)}, and {where} has "
            f"{format_units(unit, left)} left of {format_units(unit, cap.limit)}"
        )
        if balance.held:
            message += f", with {format_units(unit, balance.held)} held by calls in flight"
        if balance.resets_at is not None:
            message += f", until {balance.resets_at:%Y-%m-%d %H:%M} UTC"
        code = "BUDGET_EXCEEDED_LLM" if self.kind == "model" else "BUDGET_EXCEEDED_TOOL"
        top_up = max(cap.limit, cost.at(min(demand.maximum, AMPLE_TOKENS)) - left, least)
        # A person adds to one run's budget, never to what others share.
        shortfall = (unit, top_up) if cap.per is None else None
        return Fault(code, message + advice, resource=self.name, shortfall=shortfall, setting=cap.setting)


class ToolBudget(BudgetGuard):
    id = "ToolSpending"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.caps.per_call is not None

    async def admit(self, attempt: Attempt) -> None:
        hold = attempt.guard_state[self] = self.new_hold(attempt)
        demand = Demand({"usd": LinearCost(self.caps.per_call or 0)}, 0, 0, attempt.max_wait)
        await self.take_hold(attempt, attempt.driver, hold, demand)

    async def settle(self, attempt: Attempt) -> None:
        price = (self.caps.per_call or 0) if attempt.took_effect else 0
        attempt.set_charge(Charge(usd=price))
        await self.settle_hold(
            attempt, attempt.driver, attempt.guard_state[self], {"usd": price} if price else {}
        )
