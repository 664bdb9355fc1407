"""Guards that hold a call's worst-case cost before it runs, and charge its real cost after."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from governor.adapter.calls import ModelCall
from governor.budget.balances import describe_balance
from governor.budget.caps import Cap, merge_caps
from governor.budget.holds import AMPLE_TOKENS, BudgetHold, Demand, LinearCost, OverBudget
from governor.budget.leases import SharedHold
from governor.budget.reserves import Reserve
from governor.budget.shared_holds import SharedCapsHold
from governor.budget.spend import Payer, UnheldCharge
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.engine.recovery.wrap_up import is_last
from governor.engine.run import Run
from governor.errors import StoreError
from governor.events import ThresholdEvent
from governor.failures.fault import Fault
from governor.stores.base import MILLION, UNKNOWN_LIMIT, Crossing
from governor.telemetry.step_record import NO_CHARGE, Charge
from governor.util.drivers import Driver
from governor.util.error_text import quoted
from governor.util.units import format_units


def caps_with_top_ups(run: Run, caps: Sequence[Cap]) -> Sequence[Cap]:
    """The caps with what a person has added to them."""
    if not run.protocol.asks_human:
        return caps
    return [replace(cap, limit=cap.limit + run.counters[f"added {cap.unit}"]) for cap in caps]


def _owner(attempt: Attempt, cap: Cap) -> str:
    """Whose balance a shared cap charges."""
    per = cap.per or ""
    if per == "task":
        return cap.ledger
    owner = attempt.invocation.info.thread if per == "thread" else attempt.run.labels.get(per)
    if not owner:
        fix = "invoke with a thread_id" if per == "thread" else f"give it one with gov.run({per}=...)"
        raise Fault("LABEL_MISSING", f"budget.shared has a cap per {per}, and this run has no {per}: {fix}")
    return owner


def _cap_for_run(attempt: Attempt, cap: Cap) -> Cap:
    labels = attempt.run.labels
    cap = cap.for_owner(_owner(attempt, cap), labels)
    if cap.limit == UNKNOWN_LIMIT and (table := cap.by_label) is not None:
        found = f"the {table.by} {quoted(labels[table.by])}" if labels.get(table.by) else f"no {table.by}"
        raise Fault(
            "LABEL_MISSING",
            f"budget.shared has a limit by {table.by}, and this run has {found}: give it one of "
            f"{', '.join(table.values)} with gov.run({table.by}=...), or give the limit a default",
        )
    return cap


def shared_caps_for_run(attempt: Attempt, caps: Sequence[Cap]) -> list[Cap]:
    """With the keys and limits that its run's labels choose."""
    return merge_caps(_cap_for_run(attempt, cap) for cap in caps)


def _payer(attempt: Attempt) -> Payer:
    run, call = attempt.run, attempt.request.call if attempt.request else attempt.call
    model = (call.model or call.name) if isinstance(call, ModelCall) else None
    return Payer(run.task, model, tuple(run.labels.items()), run.protocol.kept_labels)


def _describe(cap: Cap) -> str:
    if cap.per is None:
        return cap.setting
    return f"{cap.setting} for this {cap.per}" + (f" and {cap.window}" if cap.window else "")


def _emit_threshold(run: Run, ledger: str, crossing: Crossing) -> None:
    balance = describe_balance(ledger, crossing.balance)
    run.emit(ThresholdEvent, cap=balance.total, share=crossing.millionths / MILLION, balance=balance)


class RequireLabels(Guard):
    """A run that lacks the label of a shared cap is refused at its first step."""

    id, setting = "Labelled", "budget.shared"

    async def admit(self, attempt: Attempt) -> None:
        for cap in () if attempt.call.closes_history else attempt.run.protocol.shared_caps:
            if cap.by_label is None or cap.by_label.default is not None:
                _owner(attempt, cap)
            else:
                _cap_for_run(attempt, cap)


class BudgetGuard(Guard):
    """What the budgets of tools and of models share."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.caps, self.budget = policy.caps, policy.protocol.config.budget
        self._is_local = not (self.caps.shared or policy.protocol.reserves_last_call)
        self._warn_at = round(self.budget.warn_at * MILLION)

    def new_hold(self, attempt: Attempt) -> BudgetHold:
        caps = caps_with_top_ups(attempt.run, self.caps.per_run)
        return BudgetHold(attempt.run.ledger, attempt.id, self.caps.pool, caps, fixed=self.kind != "model")

    def try_take(self, hold: BudgetHold, demand: Demand) -> bool:
        """Whether the run's own ledger was all that had to be asked, and has granted the whole demand."""
        return self._is_local and hold.try_take(demand)

    async def take_hold(
        self, attempt: Attempt, driver: Driver, hold: BudgetHold, demand: Demand, advice: str = ""
    ) -> int:
        run = attempt.run
        if self.caps.shared:
            caps = shared_caps_for_run(attempt, self.caps.shared)
            new_hold = functools.partial(
                SharedHold,
                run.engine.leases,
                fail_closed=run.protocol.fails_closed,
                on_crossing=functools.partial(_emit_threshold, run),
            )
            hold.shared = SharedCapsHold(caps, _payer(attempt), new_hold)
        if run.protocol.reserves_last_call:
            own = {} if is_last(attempt) else run.reserve
            demand = demand._replace(reserve=Reserve(run.id, own, run.engine.reserves))
        while True:
            try:
                tokens = await hold.take(driver, demand)
                if (
                    demand.reserve is not None
                    and run.reserve
                    and run.status == "running"
                    and not run.sandboxed
                ):
                    run.engine.reserves.keep(run.id, hold.shared_caps, demand.reserve.own)
                return tokens
            except OverBudget as over:
                raise self._refusal(over, demand, advice) from over
            except StoreError as error:
                handle_store_error(attempt, "budget.shared", error)
                hold.shared = None

    async def settle_hold(
        self, attempt: Attempt, driver: Driver, hold: BudgetHold, amounts: Mapping[str, int]
    ) -> None:
        run, estimated = attempt.run, attempt.charge.estimated
        if amounts and not (hold.shared and hold.shared.granted):
            charge = UnheldCharge(_payer(attempt), amounts, estimated, run.engine.clock.now())
            run.engine.spend.charges.append(charge)
        await hold.settle(driver, amounts, estimated=estimated)
        if amounts:
            for cap in hold.caps:
                self._warn_if_low(attempt, cap, run.ledger.used(cap.key), cap.limit)
            for cap, balance in hold.balances.items():
                self._warn_if_low(attempt, cap, balance.spent, balance.limit)

    def _warn_if_low(self, attempt: Attempt, cap: Cap, spent: int, limit: int) -> None:
        if not spent or spent * MILLION < self._warn_at * limit:
            return
        run, key = attempt.run, f"warned {cap.ledger}{cap.key} {limit}"
        with run.lock:
            if run.counters[key]:
                return
            run.counters[key] = 1
        message = (
            f"{format_units(cap.unit, spent)} of {format_units(cap.unit, limit)} is spent ({_describe(cap)})"
        )
        attempt.warnings.append(Fault("BUDGET_LOW", message, resource=cap.setting, keeps_result=True))

    def _refusal(self, over: OverBudget, demand: Demand, advice: str) -> Fault:
        cap, balance, unit, cost = over.cap, over.balance, over.cap.unit, demand.costs[over.cap.unit]
        least, left = cost.at(demand.minimum), balance.limit - balance.spent - balance.held
        message = (
            f"{self.name} may cost {format_units(unit, least)}, and {_describe(cap)} has "
            f"{format_units(unit, left)} left of {format_units(unit, balance.limit)}"
        )
        if reserve := demand.reserve_on(cap, balance.limit):
            message += f", beside {format_units(unit, reserve)} that is reserved for wrap_up"
        if balance.held:
            message += f", with {format_units(unit, balance.held)} held by calls in flight"
        if balance.resets_at is not None:
            message += f", until {balance.resets_at:%Y-%m-%d %H:%M} UTC"
        code = "BUDGET_EXCEEDED_LLM" if self.kind == "model" else "BUDGET_EXCEEDED_TOOL"
        top_up = max(cap.limit, cost.at(min(demand.maximum, AMPLE_TOKENS)) - left, least)
        # A person adds to one run's budget, never to what others share.
        shortfall = (unit, top_up) if cap.per is None else None
        fault = Fault(code, message + advice, resource=self.name, shortfall=shortfall, setting=cap.setting)
        if cost.fixed:
            reply = cost.at(min(2 * demand.minimum, demand.maximum)) - cost.fixed
            fault.affordable_input = max(left - reply, 0) / cost.fixed
        return fault


class ToolBudget(BudgetGuard):
    id = "ToolSpending"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.caps.per_call is not None

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._price = self.caps.per_call or 0
        self._costs, self._charge = {"usd": LinearCost(self._price)}, Charge(usd=self._price)

    async def admit(self, attempt: Attempt) -> None:
        if self.kind == "retriever" and any(
            (each.call.kind, each.call.name) == ("tool", self.name) for each in attempt.ancestors
        ):
            return  # The tool that presents it to a model has paid this price.
        hold = attempt.guard_state[self] = self.new_hold(attempt)
        if not self.try_take(hold, demand := Demand(self._costs, 0, 0, 0)):
            await self.take_hold(attempt, attempt.driver, hold, demand._replace(max_wait=attempt.max_wait))

    async def settle(self, attempt: Attempt) -> None:
        if (hold := attempt.guard_state.get(self)) is None:
            return
        is_charged = self._price and attempt.took_effect
        attempt.set_charge(self._charge if is_charged else NO_CHARGE)
        await self.settle_hold(attempt, attempt.driver, hold, {"usd": self._price} if is_charged else {})
