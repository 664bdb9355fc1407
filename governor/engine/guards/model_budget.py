"""Holds a model call's worst case, clamps its output to that, and charges what it cost."""

import json
from dataclasses import dataclass
from typing import cast

from governor.adapter.calls import ModelCall, Reply
from governor.budget.estimates import Prompt
from governor.budget.history import ModelHistory
from governor.budget.holds import AMPLE_TOKENS, BudgetHold, Demand, OverBudget
from governor.budget.prices import Usage
from governor.engine.attempt import Attempt, SentRequest
from governor.engine.guards.budget import BudgetGuard
from governor.engine.guards.model_switch import note_balances, recheck_model
from governor.engine.model_costs import ModelCosts
from governor.engine.policy import Policy
from governor.engine.recovery.wrap_up import is_inside_tool
from governor.failures.classify import may_be_billed
from governor.failures.fault import Fault
from governor.telemetry.step_record import Charge
from governor.util.drivers import Driver
from governor.util.units import format_units, to_units

SHORT_REPLY_TOKENS = 64
"""The least that the default `min_output_tokens` falls to, for a model whose replies have all been short."""
LAST_CALL_INPUT_TOKENS = 350
"""What the last call of `wrap_up` adds to the messages: the template, its note, and the start of new results."""
HOW_TO_CLAMP = "Set max_tokens on the model, or use gov.wrap(model), so that its output can be limited"


@dataclass(slots=True)
class ModelHold:
    """What a model call, or its request, was held for."""

    hold: BudgetHold
    call: ModelCall
    prompt: Prompt
    costs: ModelCosts
    history: ModelHistory
    output_tokens: int
    demand: Demand | None = None
    """`None` where there is no budget, or nothing is held yet."""
    input_tokens: int = 0
    reserved_output: int = 0
    """The reply that it leaves room for in the last call of `wrap_up`."""
    settled: bool = False


class ModelBudget(BudgetGuard):
    id = "ModelSpending"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.pool = self.budget.allocations.llm
        self._last_reply = 2 * self.pool.min_output_tokens
        self.units = self.caps.units | ({"usd"} if self.pool.max_per_call is not None else set())

    # Holding

    async def admit(self, attempt: Attempt) -> None:
        call = cast(ModelCall, attempt.call)
        held = self._new_state(attempt, call, cast(Prompt, attempt.prompt))
        if not call.sends_request or held.history.requests_unseen:
            await self._hold(attempt, attempt.driver, held)

    async def admit_request(self, attempt: Attempt, driver: Driver, request: SentRequest) -> None:
        """The request's hold replaces the call's, unless only the call could be clamped."""
        own: ModelHold = attempt.guard_state[self]
        if own.call.clamp is not None and not request.call.clampable and not own.settled:
            return
        await self.release(attempt, driver)
        if request.call.model in (None, own.call.model):
            request.call.model_max_output_tokens = own.call.model_max_output_tokens
        held = self._new_state(attempt, request.call, request.prompt)
        await self._hold(attempt, driver, held)
        if held.settled:  # The call timed out while its request waited.
            await held.hold.settle(driver, {})

    def _new_state(self, attempt: Attempt, call: ModelCall, prompt: Prompt) -> ModelHold:
        run, owner = attempt.run, cast(ModelCall, attempt.call)
        history = run.engine.model_history(call.address, call.name)
        costs = ModelCosts(run.protocol.prices, self.budget, call, owner, history)
        call.clamp, call.needs_usage = None, False
        held = ModelHold(self.new_hold(attempt), call, prompt, costs, history, costs.max_output_tokens())
        attempt.guard_state[self] = held
        return held

    async def _hold(self, attempt: Attempt, driver: Driver, held: ModelHold) -> None:
        call, enforces = held.call, attempt.run.protocol.enforces
        if self.units:
            if held.costs.price is None and "usd" in self.units and cast(ModelCall, attempt.call).needs_price:
                raise Fault("PRICE_UNKNOWN", _no_price_message(call.model or self.pool.model or self.name))
            if attempt.run.protocol.reserves_last_call:
                self._set_reserve(attempt, held)
            try:
                held.output_tokens = await self._hold_worst_case(attempt, driver, held)
            except Fault:  # A cheaper model may be affordable.
                recheck_model(attempt, held.hold.balances)
                raise
            if held.hold.balances:
                recheck_model(attempt, held.hold.balances)
            if enforces and not (call.clampable or call.max_tokens or call.embeds):
                attempt.run.engine.warn_once(
                    f"{self.name} has no max_tokens, and cannot be clamped where it is called. It is held at "
                    f"{held.output_tokens} output tokens, and could exceed the budget by what it writes beyond "
                    f"that. {HOW_TO_CLAMP}."
                )
        # A request hides the usage from its client again, so it can ask even where no cap needs it.
        call.needs_usage = enforces and call.clampable and (call.is_request or bool(self.units))
        if enforces and call.clampable:
            unclamped = held.costs.model_limit if call.max_tokens is None else call.max_tokens
            limited = self.units or self.pool.max_output_tokens
            if limited and (unclamped is None or held.output_tokens < unclamped):
                call.clamp = held.output_tokens

    def _set_reserve(self, attempt: Attempt, held: ModelHold) -> None:
        """Enough for the last call of `wrap_up`, if that comes next in this conversation."""
        if attempt.call.observed or is_inside_tool(attempt) or attempt.run.stored.wrap_up:
            return
        has_extras = cast(ModelCall, attempt.call).last_call_has_extras
        fresh = held.prompt.with_extras if has_extras else cast(Prompt, attempt.prompt).messages
        sent = {"strict": fresh.bound, "bound": fresh.conservative}.get(self.budget.estimate, fresh.typical)
        costs = held.costs.linear(sent + LAST_CALL_INPUT_TOKENS)
        output = held.output_tokens
        if held.call.clampable:
            output = min(output, max(self._last_reply, held.call.min_tokens))
        held.reserved_output = output
        attempt.run.reserve = {unit: cost.at(output) for unit, cost in costs.items()}

    async def _hold_worst_case(self, attempt: Attempt, driver: Driver, held: ModelHold) -> int:
        """Returns the output tokens that are paid for."""
        call, prompt, setting = held.call, held.prompt, self.budget.estimate
        advice = "" if call.clampable or call.max_tokens or call.embeds else f". {HOW_TO_CLAMP}"
        held.input_tokens = prompt.typical if setting == "typical" else prompt.bound
        held.demand = demand = self._demand(attempt, held, advice)
        if self.try_take(held.hold, demand):
            return demand.maximum
        if setting != "bound" or prompt.conservative == prompt.bound:
            return await self.take_hold(attempt, driver, held.hold, demand, advice)
        # The bound is given up only where the call would otherwise be refused, or lose half its output.
        closer = held.costs.linear(prompt.conservative)
        gain = max(closer[unit].tokens_within(demand.costs[unit].fixed) for unit in self.units)
        if cast(ModelCall, attempt.call).is_last:  # Its reply was reserved by the conservative count.
            gain = max(gain, self._last_reply)
        minimum = max(demand.minimum, min(demand.maximum, AMPLE_TOKENS // 2, gain))
        try:
            return await self.take_hold(attempt, driver, held.hold, demand._replace(minimum=minimum))
        except Fault as fault:
            if not isinstance(over := fault.__cause__, OverBudget):
                raise
            max_wait = 0 if over.timed_out else demand.max_wait
        held.input_tokens, held.demand = prompt.conservative, demand._replace(costs=closer, max_wait=max_wait)
        return await self.take_hold(attempt, driver, held.hold, held.demand, advice)

    def _demand(self, attempt: Attempt, held: ModelHold, advice: str) -> Demand:
        call, pool, maximum = held.call, self.pool, held.output_tokens
        longest, least = max(held.history.outputs, default=0), -(-pool.min_output_tokens // call.choices)
        if longest and call.is_request and "min_output_tokens" not in pool.model_fields_set:
            least = min(least, max(2 * longest, SHORT_REPLY_TOKENS))
        # A stream that is cut cannot be taken back, so it gives way to a last call that has more room.
        least = max(least, call.min_tokens, held.reserved_output if call.streams else 0)
        minimum = min(least, maximum) if call.clampable else maximum
        costs, price = held.costs.linear(held.input_tokens), held.costs.price
        if pool.max_per_call is not None and price is not None:
            limit = to_units("usd", pool.max_per_call)
            cost = costs["usd"]._replace(fixed=price.input_cost(held.prompt.typical))
            if (maximum := min(maximum, cost.tokens_within(limit))) < minimum:
                raise Fault(
                    "BUDGET_EXCEEDED_LLM",
                    f"{self.name} may cost {format_units('usd', cost.at(minimum))}, "
                    f"and max_per_call is {format_units('usd', limit)}{advice}",
                    resource=self.name,
                    setting="budget.allocations.llm.max_per_call",
                )
        return Demand(costs, minimum, maximum, attempt.max_wait, max(AMPLE_TOKENS, 2 * longest), call.streams)

    # Charging

    async def settle(self, attempt: Attempt) -> None:
        held: ModelHold = attempt.guard_state[self]
        request, reply, error = attempt.request, attempt.reply, attempt.error
        if (
            request is not None and request.admitted and not held.settled
        ):  # Its client left the response unfinished.
            request.error = error = error or (TimeoutError() if attempt.fault else GeneratorExit())
            request.reply = request.call.reply_in(error)
        reply = request.reply if request else reply
        if attempt.executed and (request.admitted if request else self._was_sent(attempt, held)):
            await self.charge(attempt, attempt.driver, reply, error)
        else:
            await self.release(attempt, attempt.driver)
        if reply is not None:
            await self._check_truncation(attempt, held, reply)

    def _was_sent(self, attempt: Attempt, held: ModelHold) -> bool:
        """For a call in which no request was seen."""
        if not held.call.sends_request or held.history.requests_unseen or held.settled:
            return True
        if attempt.reply is None or attempt.reply.free:
            return False
        held.history.requests_unseen = True
        if self.units:
            attempt.run.engine.warn_once(
                f"{self.name} answered without a request that Governor could see, so that call had no hold. "
                "Later calls are held. To have them all held, give the model a client with a standard transport."
            )
        return True

    async def release(self, attempt: Attempt, driver: Driver) -> None:
        """End the hold with no charge."""
        if (held := self._claim(attempt)) is not None:
            await held.hold.settle(driver, {})

    async def charge(
        self, attempt: Attempt, driver: Driver, reply: Reply | None, error: BaseException | None
    ) -> None:
        """Only the first call has an effect."""
        if (held := self._claim(attempt)) is None:
            return
        if reply.free if reply else error is not None and not may_be_billed(error):
            await held.hold.settle(driver, {})
            return
        call, reserved = held.call, held.hold.amounts
        reported = reply.usage if reply and reply.output is None else None
        worst = None
        if reserved:
            worst = Usage(held.input_tokens, held.output_tokens * call.choices, tier=call.tier)
        usage = reported or held.costs.estimate(held.prompt, worst, reply, error)
        if reported:
            held.prompt.set_actual_tokens(usage.input + usage.reasoning)
        elif reply and error is None and reserved and not call.embeds and attempt.run.protocol.enforces:
            attempt.run.engine.warn_once(
                f"{self.name} reported no usage, so its charge is an estimate. If it streams, set "
                "stream_usage=True on the model, or have its server report usage."
            )
        if reply is not None and error is None:
            was_cut = reply.truncated and call.clamp is not None
            held.history.overruns.append(reply.unlimited_output)
            held.history.outputs.append(usage.output // call.choices * (2 if was_cut else 1))
        amounts = held.costs.amounts(usage, reply.model if reply else None)
        if usage is worst:
            amounts = {unit: reserved[unit] for unit in amounts}
        if "usd" not in amounts:
            attempt.marks.append("unpriced")
            if "usd" in self.units and not cast(ModelCall, attempt.call).needs_price:
                message = _no_price_message(held.call.model or self.name)
                attempt.run.engine.warn_once(f"{message}. Until then, its calls count as 0 USD.")
        over = any(amounts.get(unit, 0) > reserved.get(unit, 0) for unit in self.caps.units if reserved)
        usd, credits = amounts.get("usd", 0), amounts.get("credits", 0)
        attempt.set_charge(
            Charge(usd, amounts["tokens"], credits, usage.input, usage.output, not reported, over)
        )
        await self.settle_hold(attempt, driver, held.hold, amounts)
        if held.hold.balances:
            note_balances(attempt, held.hold.balances)

    def _claim(self, attempt: Attempt) -> ModelHold | None:
        """A request may end on one thread while its call times out on another."""
        held: ModelHold = attempt.guard_state[self]
        with attempt.run.lock:
            was_settled, held.settled = held.settled, True
        return None if was_settled else held

    # A reply that the clamp cut

    async def _check_truncation(self, attempt: Attempt, held: ModelHold, reply: Reply) -> None:
        call, own = held.call, cast(ModelCall, attempt.call)
        if attempt.run.protocol.shadow:
            limited = call.clampable and (held.demand or self.pool.max_output_tokens)
            truncated = limited and reply.usage is not None and reply.usage.output > held.output_tokens
        else:
            truncated = reply.truncated and (call.clamp, own.clamp) != (None, None)
        if not truncated:
            return
        cut, has_room, refusal = (
            f"The reply of {self.name} was cut at {held.output_tokens} tokens",
            False,
            None,
        )
        try:
            has_room = await self._affords_longer_reply(attempt, held)
        except Fault as error:
            refusal = error
        if has_room:
            fix = "Its next call is given more"
            fault = Fault("OUTPUT_CLAMPED", f"{cut}, its share of a cap")
            fault.retry_at_once = own.repeatable and not own.observed
        else:
            fix = "Raise the budget or max_output_tokens, or set max_tokens on the model"
            fault = Fault("BUDGET_EXCEEDED_LLM", f"{cut} to keep within the budget", resource=self.name)
            fault.setting, fault.shortfall = "budget", refusal.shortfall if refusal else None
        if fault.retry_at_once:
            attempt.fail(fault)
            return
        attempt.warnings.append(Fault("OUTPUT_CLAMPED", f"{fault.message}. {fix}"))
        # Clients repair the JSON of a call that was cut off, so it can look complete.
        if attempt.reply and attempt.reply.calls_tools and attempt.error is None and reply.truncated:
            fault.message += f", in the middle of a tool call, which was not made. {fix}"
            attempt.reject_result(fault)
        elif refusal is not None and own.repeatable and held.output_tokens < held.reserved_output:
            attempt.reject_result(fault)  # The last call has room for a longer answer.
        elif refusal is not None and attempt.parent is not None and own.is_request:
            attempt.parent.note_cut_reply(attempt.id, fault)
        elif refusal is not None and own.is_request and (block := attempt.invocation.block):
            block._cut_reply = attempt.id, fault

    async def _affords_longer_reply(self, attempt: Attempt, held: ModelHold) -> bool:
        """False if a limit other than the caps cut it. Raises the refusal if they cannot pay for twice as much."""
        demand = held.demand
        if demand is None or demand.maximum <= held.output_tokens or not attempt.run.protocol.enforces:
            return False
        probe, wanted = self.new_hold(attempt), min(demand.maximum, 2 * held.output_tokens)
        try:
            demand = demand._replace(minimum=wanted, maximum=wanted, max_wait=0)
            return await self.take_hold(attempt, attempt.driver, probe, demand) == wanted
        finally:
            await probe.settle(attempt.driver, {})


def _no_price_message(model: str) -> str:
    return (
        f"The budget is in USD, and no price is known for {model}. "
        f"Add its USD per million tokens to the protocol:\n"
        f"budget:\n  prices:\n    {json.dumps(model)}: {{input: 1.00, output: 4.00}}\n"
        "Or budget in max_tokens or credits, which need no prices"
    )
