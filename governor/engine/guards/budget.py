"""Guards that hold a call's worst-case cost before it runs, and charge its real cost after."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING
from typing import cast

from governor.adapter.calls import ModelCall
from governor.budget.caps import Cap
from governor.budget.estimates import BYTES_PER_TOKEN, Prompt
from governor.budget.holds import AMPLE_TOKENS, BudgetHold, Costs, LinearCost, OverBudget
from governor.budget.prices import Price, Usage
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, handle_store_error
from governor.engine.policy import Policy
from governor.engine.run import Run
from governor.errors import StoreError
from governor.failures.classify import may_be_billed
from governor.failures.fault import Fault
from governor.stores.keys import make_key
from governor.telemetry.step_record import Charge
from governor.util.units import format_units, to_units

DEFAULT_MAX_OUTPUT_TOKENS = 4096
"""The output assumed of a model whose limit is set nowhere."""
HOW_TO_CLAMP = "Set max_tokens on the model, or use gov.wrap(model), so that its output can be limited"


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
        self, attempt: Attempt, hold: BudgetHold, costs: Costs, tokens: range, advice: str = ""
    ) -> int:
        if self.caps.shared:
            hold.shared_caps = [_with_balance_key(attempt, cap) for cap in self.caps.shared]
            hold.shared_hold = attempt.run.new_shared_hold()
        while True:
            try:
                return await hold.take(attempt.driver, costs, tokens, attempt.max_wait)
            except OverBudget as over:
                raise self._refusal(over, costs[over.cap.unit], tokens, advice) from None
            except StoreError as error:
                handle_store_error(attempt, "budget.shared", error)
                hold.shared_caps, hold.shared_hold = (), None

    async def settle_hold(self, attempt: Attempt, hold: BudgetHold, amounts: Mapping[str, int]) -> None:
        await hold.settle(attempt.driver, amounts)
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

    def _refusal(self, over: OverBudget, cost: LinearCost, tokens: range, advice: str) -> Fault:
        cap, balance, unit, least = over.cap, over.balance, over.cap.unit, cost.at(tokens.start)
        left, where = cap.limit - balance.spent - balance.held, cap.setting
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
        top_up = max(cap.limit, cost.at(min(tokens.stop - 1, AMPLE_TOKENS)) - left, least)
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
        await self.take_hold(attempt, hold, {"usd": LinearCost(self.caps.per_call or 0)}, range(1))

    async def settle(self, attempt: Attempt) -> None:
        price = (self.caps.per_call or 0) if attempt.took_effect else 0
        attempt.set_charge(Charge(usd=price))
        await self.settle_hold(attempt, attempt.guard_state[self], {"usd": price} if price else {})


@dataclass(slots=True)
class ModelHold:
    """What a model call was held for."""

    hold: BudgetHold
    prompt: Prompt
    price: Price | None
    output_tokens: int
    input_tokens: int | None = None
    """`None` where there is no budget."""


class ModelBudget(BudgetGuard):
    id = "ModelSpending"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.pool = self.budget.allocations.llm
        self.units = self.caps.units | ({"usd"} if self.pool.max_per_call is not None else set())

    async def admit(self, attempt: Attempt) -> None:
        call, pool, prompt = cast(ModelCall, attempt.call), self.pool, cast(Prompt, attempt.prompt)
        limits = list(filter(None, (call.max_tokens, pool.max_output_tokens if call.clampable else None)))
        model_limit = call.model_max_output_tokens
        maximum = min(limits, default=pool.max_output_tokens or model_limit or DEFAULT_MAX_OUTPUT_TOKENS)
        maximum = maximum if call.max_tokens else min(maximum, model_limit or maximum)
        price = self._find_price(attempt, call.model or pool.model)
        held = attempt.guard_state[self] = ModelHold(self.new_hold(attempt), prompt, price, maximum)
        call.clamp = None
        if self.units:
            held.input_tokens = prompt.bound if self.budget.estimate == "bound" else prompt.typical
            held.output_tokens = await self._hold_worst_case(attempt, call, held, held.input_tokens)
        if attempt.run.protocol.enforces and call.clampable:
            call.needs_usage, unclamped = bool(self.units), call.max_tokens or model_limit
            if (self.units or limits) and (unclamped is None or held.output_tokens < unclamped):
                call.clamp = held.output_tokens

    async def _hold_worst_case(
        self, attempt: Attempt, call: ModelCall, held: ModelHold, input_tokens: int
    ) -> int:
        """Returns the output tokens that are paid for."""
        pool, price, maximum = self.pool, held.price, held.output_tokens
        unbounded = not call.clampable and call.max_tokens is None
        advice = f". {HOW_TO_CLAMP}" if unbounded else ""
        minimum = min(pool.min_output_tokens, maximum) if call.clampable else maximum
        costs = {"tokens": LinearCost(input_tokens, 1000 * call.choices)}
        if price is not None:
            fixed, per_token = price.upper_bound(input_tokens, call.tier)
            costs["usd"] = LinearCost(fixed, per_token * call.choices)
        elif "usd" in self.units:
            raise Fault("PRICE_UNKNOWN", _no_price_message(call.model or pool.model or self.name))
        if self.budget.credits is not None:
            fixed, per_token = self._credits(input_tokens, 0), self._credits(0, 1000)
            costs["credits"] = LinearCost(fixed, per_token * call.choices)
        if pool.max_per_call is not None and price is not None:
            limit = to_units("usd", pool.max_per_call)
            cost = LinearCost(price.input_cost(held.prompt.typical), costs["usd"].per_token)
            if (maximum := min(maximum, cost.tokens_within(limit))) < minimum:
                raise Fault(
                    "BUDGET_EXCEEDED_LLM",
                    f"{self.name} may cost {format_units('usd', cost.at(minimum))}, "
                    f"and max_per_call is {format_units('usd', limit)}{advice}",
                    resource=self.name,
                    setting="budget.allocations.llm.max_per_call",
                )
        tokens = range(int(minimum), int(maximum) + 1)  # A caller's max_tokens may be a float.
        granted = await self.take_hold(attempt, held.hold, costs, tokens, advice)
        if unbounded and attempt.run.protocol.enforces:
            attempt.run.engine.warn_once(
                f"{self.name} has no max_tokens, and cannot be clamped where it is called. "
                f"It is held at {maximum} output tokens, and could exceed the budget by what it writes beyond "
                f"that. {HOW_TO_CLAMP}."
            )
        return granted

    async def settle(self, attempt: Attempt) -> None:
        call, reply = cast(ModelCall, attempt.call), attempt.reply
        held: ModelHold = attempt.guard_state[self]
        self._warn_if_truncated(attempt, call, held)
        billed = attempt.executed and (attempt.error is None or may_be_billed(attempt.error))
        if not billed or (reply is not None and reply.free):
            await self.settle_hold(attempt, held.hold, {})
            return
        reported = reply.usage if reply else None
        usage = reported or _estimate_usage(attempt, call, held)
        amounts = {"tokens": usage.input + usage.output}
        if (price := held.price or self._find_price(attempt, reply.model if reply else None)) is not None:
            amounts["usd"] = price.cost(usage)
        else:
            attempt.marks.append("unpriced")
        if self.budget.credits is not None:
            amounts["credits"] = self._credits(usage.input, usage.output)
        if reported is not None:
            held.prompt.set_actual_tokens(usage.input + usage.reasoning)
        else:
            amounts |= held.hold.amounts
            if reply is not None and held.input_tokens is not None and attempt.run.protocol.enforces:
                attempt.run.engine.warn_once(
                    f"{self.name} reported no usage, so it is charged at its hold. "
                    "If it streams, set stream_usage=True on the model, or use gov.wrap(model)."
                )
        reserved = held.hold.amounts
        over = any(amounts.get(unit, 0) > reserved[unit] for unit in self.caps.units if unit in reserved)
        usd, credits = amounts.get("usd", 0), amounts.get("credits", 0)
        attempt.set_charge(
            Charge(usd, amounts["tokens"], credits, usage.input, usage.output, reported is None, over)
        )
        await self.settle_hold(attempt, held.hold, amounts)

    def _warn_if_truncated(self, attempt: Attempt, call: ModelCall, held: ModelHold) -> None:
        if (reply := attempt.reply) is None:
            return
        if attempt.run.protocol.shadow:
            limited = call.clampable and (held.input_tokens, self.pool.max_output_tokens) != (None, None)
            truncated = limited and reply.usage is not None and reply.usage.output > held.output_tokens
        else:
            truncated = call.clamp is not None and reply.truncated
        if truncated:
            message = (
                f"The reply of {self.name} was cut at {held.output_tokens} tokens to keep within the budget"
            )
            fix = "Raise the budget or max_output_tokens, or set max_tokens on the model"
            attempt.warnings.append(Fault("OUTPUT_CLAMPED", f"{message}. {fix}"))

    def _credits(self, input_tokens: int, output_tokens: int) -> int:
        rates = self.budget.credits
        assert rates is not None
        exact = (rates.per_1k_input * input_tokens + rates.per_1k_output * output_tokens) / 1000
        return to_units("credits", exact, ROUND_CEILING)

    def _find_price(self, attempt: Attempt, model: str | None) -> Price | None:
        call, default = cast(ModelCall, attempt.call), self.pool.provider
        provider = call.provider or default if call.model else default or call.provider
        return attempt.run.protocol.prices.find(provider, model or self.name)


def _estimate_usage(attempt: Attempt, call: ModelCall, held: ModelHold) -> Usage:
    if held.input_tokens is not None:
        return Usage(held.input_tokens, held.output_tokens * call.choices, tier=call.tier)
    return Usage(held.prompt.typical, -(-attempt.output.size // BYTES_PER_TOKEN) if attempt.output else 0)


def _no_price_message(model: str) -> str:
    return (
        f"The budget is in USD, and no price is known for {model}. "
        f"Add its USD per million tokens to the protocol:\n"
        f"budget:\n  prices:\n    {json.dumps(model)}: {{input: 1.00, output: 4.00}}\n"
        "Or budget in max_tokens or credits, which need no prices"
    )
