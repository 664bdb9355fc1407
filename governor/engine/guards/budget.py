"""Guards that hold a call's worst case before it runs, and charge its real cost after."""

from __future__ import annotations

import json
from collections.abc import Mapping
from decimal import ROUND_CEILING
from functools import lru_cache
from typing import TYPE_CHECKING

from governor.adapter.calls import ModelCall
from governor.budget.caps import Line, format_units, from_units, to_units
from governor.budget.estimates import BYTES_A_TOKEN
from governor.budget.holds import BudgetHold, shared_owner
from governor.budget.prices import Price, Usage
from governor.engine.guards.base import Guard
from governor.errors import StoreError
from governor.failures.classify import may_be_billed
from governor.failures.fault import Fault
from governor.records import Cost

if TYPE_CHECKING:
    from governor.engine.policy import Policy

UNKNOWN_MOST_TOKENS = 4096
"""The output assumed of a model whose limit is set nowhere."""
UNCLAMPED = "Set max_tokens on the model, or use gov.wrap(model), so that its output can be limited"


class Labelled(Guard):
    """A run that lacks the label of a shared cap is refused at its first step."""

    id = "Labelled"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return bool(policy.rulebook.protocol.budget.shared)

    async def admit(self) -> None:
        for cap in self.attempt.rulebook.protocol.budget.shared:
            if not self.call.closes_history:
                shared_owner(self.attempt, cap.per)


class _Spending(Guard):
    hold: BudgetHold

    async def take(self, lines: Mapping[str, Line], most: int, least: int, advice: str = "") -> int:
        self.hold.include_shared()
        try:
            return await self.hold.take(lines, most, least, advice)
        except StoreError as error:
            self.store_down("budget.shared", error)
            self.hold.drop_shared()
            return await self.hold.take(lines, most, least, advice)


class ToolSpending(_Spending):
    id = "ToolSpending"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.caps.per_call is not None

    async def admit(self) -> None:
        self.hold = BudgetHold(self.attempt)
        await self.take({"usd": Line(self.attempt.policy.caps.per_call or 0)}, 0, 0)

    async def settle(self) -> None:
        price = (self.attempt.policy.caps.per_call or 0) if self.attempt.took_effect else 0
        self.attempt.cost = _cost_of(price)
        await self.hold.settle({"usd": price} if price else {})


@lru_cache(maxsize=256)
def _cost_of(price: int) -> Cost:
    return Cost(usd=from_units("usd", price))


class ModelSpending(_Spending):
    id = "ModelSpending"

    call: ModelCall
    _input: int | None = None
    """The tokens that were held for, with `_output`. `None` without a budget."""
    _output = 0

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model"

    async def admit(self) -> None:
        call, rulebook = self.call, self.attempt.rulebook
        self._budget = budget = rulebook.protocol.budget
        self._prompt = prompt = call.prompt(self.run)
        self.hold, pool = BudgetHold(self.attempt), budget.allocations.llm
        self._price = self._find_price(call.model or pool.model)
        units = self.attempt.policy.caps.units | ({"usd"} if pool.max_per_call is not None else set())
        asked = [
            limit for limit in (call.max_tokens, pool.max_output_tokens if call.clampable else None) if limit
        ]
        natural = call.max_tokens or call.most_tokens
        most = min(asked) if asked else pool.max_output_tokens or call.most_tokens or UNKNOWN_MOST_TOKENS
        most = most if call.max_tokens else min(most, call.most_tokens or most)
        self._output, call.clamp = most, None
        if units:
            tokens_in = prompt.bound if budget.estimate == "bound" else prompt.typical
            self._input = tokens_in
            self._output = await self._hold(units, tokens_in, most)
        if rulebook.enforces and call.clampable:
            call.wants_usage = bool(units)
            if (units or asked) and (natural is None or self._output < natural):
                call.clamp = self._output

    async def _hold(self, units: set[str], tokens_in: int, most: int) -> int:
        call, pool = self.call, self._budget.allocations.llm
        unbounded = not call.clampable and call.max_tokens is None
        advice = f". {UNCLAMPED}" if unbounded else ""
        least = min(pool.min_output_tokens, most) if call.clampable else most
        lines = {"tokens": Line(tokens_in, 1000 * call.choices)}
        if "usd" in units and self._price is None:
            raise Fault("PRICE_UNKNOWN", self._no_price())
        if self._price is not None:
            fixed, per_token = self._price.worst(tokens_in, call.tier)
            lines["usd"] = Line(fixed, per_token * call.choices)
        if self._budget.credits is not None:
            lines["credits"] = Line(self._credits(tokens_in, 0), self._credits(0, 1000) * call.choices)
        if pool.max_per_call is not None and self._price is not None:
            limit = to_units("usd", pool.max_per_call)
            line = Line(self._price.usual(self._prompt.typical), lines["usd"].per_token)
            most = min(most, line.tokens_within(limit))
            if most < least:
                message = f"{call.name} may cost {format_units('usd', line.at(least))}, and max_per_call is"
                raise Fault(
                    "BUDGET_EXCEEDED_LLM",
                    f"{message} {format_units('usd', limit)}{advice}",
                    resource=call.name,
                    setting="budget.allocations.llm.max_per_call",
                )
        granted = await self.take(lines, most, least, advice)
        if unbounded and self.attempt.rulebook.enforces:
            self.attempt.engine.warn_once(
                f"{call.name} has no max_tokens, and cannot be clamped where it is called. It is held at {most} output "
                f"tokens, and could pass the budget by what it writes beyond that. {UNCLAMPED}."
            )
        return granted

    def _note_if_cut(self) -> None:
        call, reply = self.call, self.attempt.reply
        if reply is None:
            return
        if self.attempt.rulebook.shadow:
            limited = self._input is not None or self._budget.allocations.llm.max_output_tokens is not None
            cut = limited and call.clampable and reply.usage is not None and reply.usage.output > self._output
        else:
            cut = call.clamp is not None and reply.cut_short
        if cut:
            message = f"The reply of {call.name} was cut at {self._output} tokens to keep within the budget"
            mend = "Raise the budget or max_output_tokens, or set max_tokens on the model"
            self.attempt.notices.append(Fault("OUTPUT_CLAMPED", f"{message}. {mend}"))

    async def settle(self) -> None:
        attempt, reply = self.attempt, self.attempt.reply
        self._note_if_cut()
        billed = attempt.executed and (attempt.error is None or may_be_billed(attempt.error))
        if not billed or (reply is not None and reply.free):
            await self.hold.settle({})
            return
        usage = reply.usage if reply else None
        estimated = usage is None
        if usage is not None:
            self._prompt.counted(usage.input + usage.reasoning)
        else:
            usage = self._guess()
        amounts = self._amounts(usage, reply.model if reply else None)
        if estimated:
            amounts |= self.hold.amounts
            if reply is not None and self._input is not None and attempt.rulebook.enforces:
                attempt.engine.warn_once(
                    f"{self.call.name} reported no usage, so it is charged at its hold. "
                    "If it streams, set stream_usage=True on the model, or use gov.wrap(model)."
                )
        capped = attempt.policy.caps.units
        attempt.cost = Cost(
            usd=from_units("usd", amounts.get("usd", 0)),
            tokens=amounts["tokens"],
            credits=from_units("credits", amounts.get("credits", 0)),
            input_tokens=usage.input,
            output_tokens=usage.output,
            estimated=estimated,
            over_hold=any(
                amounts.get(unit, 0) > held for unit, held in self.hold.amounts.items() if unit in capped
            ),
        )
        await self.hold.settle(amounts)

    def _guess(self) -> Usage:
        if self._input is not None:
            return Usage(self._input, self._output * self.call.choices, tier=self.call.tier)
        output = self.attempt.output
        return Usage(self._prompt.typical, -(-output.size // BYTES_A_TOKEN) if output else 0)

    def _amounts(self, usage: Usage, answered_by: str | None) -> dict[str, int]:
        amounts = {"tokens": usage.input + usage.output}
        if (price := self._price or self._find_price(answered_by)) is not None:
            amounts["usd"] = price.cost(usage)
        else:
            self.attempt.marks.append("unpriced")
        if self._budget.credits is not None:
            amounts["credits"] = self._credits(usage.input, usage.output)
        return amounts

    def _credits(self, tokens_in: int, tokens_out: int) -> int:
        rates = self._budget.credits
        assert rates is not None
        exact = (rates.per_1k_input * tokens_in + rates.per_1k_output * tokens_out) / 1000
        return to_units("credits", exact, ROUND_CEILING)

    def _find_price(self, model: str | None) -> Price | None:
        pool = self._budget.allocations.llm
        provider = self.call.provider if self.call.model else pool.provider or self.call.provider
        prices = self.attempt.rulebook.prices
        return prices.find(provider or pool.provider, model or self.call.name)

    def _no_price(self) -> str:
        name = self.call.model or self._budget.allocations.llm.model or self.call.name
        return (
            f"The budget is in USD, and no price is known for {name}. "
            f"Add its USD per million tokens to the protocol:\n"
            f"budget:\n  prices:\n    {json.dumps(name)}: {{input: 1.00, output: 4.00}}\n"
            "Or budget in max_tokens or credits, which need no prices"
        )
