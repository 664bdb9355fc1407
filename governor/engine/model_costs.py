"""What one model call can cost, and what it did cost, in each unit."""

import re
from dataclasses import replace
from decimal import ROUND_CEILING, Decimal
from functools import lru_cache
from statistics import mean
from typing import Any

from governor.adapter.calls import ModelCall, Reply
from governor.budget.estimates import BYTES_PER_TOKEN, Prompt, conservative_tokens
from governor.budget.history import ModelHistory
from governor.budget.holds import LinearCost
from governor.budget.output_limits import max_output_tokens
from governor.budget.prices import Price, PriceTable, Usage
from governor.failures.classify import is_gateway_timeout, may_be_billed
from governor.protocol.model import Budget, Rates
from governor.util.units import to_units

DEFAULT_MAX_OUTPUT_TOKENS = 4096
"""The output assumed of a model whose limit is set nowhere, and whose requests cannot be seen."""
UNLIMITED_OUTPUT_TOKENS = 400_000
"""More than any model writes in one reply."""
USUAL_OUTPUT_TOKENS = 256
"""Assumed of a model that has not replied yet."""
_UNKNOWN_DEPLOYMENT = PriceTable({"": Rates.model_construct(input=Decimal(5), output=Decimal(30))})
"""Assumed of an Azure deployment, which is never free, until a reply names its model. Few are dearer."""


class ModelCosts:
    def __init__(
        self, prices: PriceTable, budget: Budget, call: ModelCall, owner: ModelCall, history: ModelHistory
    ) -> None:
        """`owner` is the call that a request was sent for, or else `call` itself."""
        self._prices, self._budget, self._call, self._history = prices, budget, call, history
        pool = budget.allocations.llm
        names = [name for name in (call.model, call.is_request and owner.name) if name]
        provider = owner.provider or pool.provider if names else pool.provider or owner.provider
        self._providers = [call.billed_by, provider] if call.billed_by else [provider]
        self._asked = self._find(*names or [pool.model or call.name])
        served = list(filter(None, map(self._price_of_reply, tuple(history.served))))
        self._possible = [self._asked, *served] if self._asked else served
        if not (self._possible or history.served or owner.needs_price) and call.provider == "azure":
            self._possible = list(filter(None, [_UNKNOWN_DEPLOYMENT.find(None, "")]))
        self.price = self._possible[-1] if self._possible else None
        self.model_limit = self._model_limit()
        """The most that the model writes if the call sets no limit."""

    def _find(self, *names: str) -> Price | None:
        first = None
        for name in names:
            for provider in self._providers:
                if (price := self._prices.find(provider, name)) is not None and price.overridden:
                    return price
                first = first or price
        return first

    def _price_of_reply(self, model: str) -> Price | None:
        asked, name = self._asked, self._call.model or ""
        # The name that was asked for may say more, as `us.anthropic.claude-...` and `...:free` do.
        if asked is not None and (name in ("", model) or _is_part_of(model, name)):
            return asked
        price = self._find(model)
        return asked if price is None or (asked and asked.overridden and not price.overridden) else price

    def _model_limit(self) -> int | None:
        call = self._call
        if not (call.is_request and call.clampable):
            return call.model_max_output_tokens
        served = tuple(self._history.served)
        asked = call.model_max_output_tokens or max_output_tokens(call.name)
        limits = [*map(max_output_tokens, served), *([asked] if asked or not served else [])]
        window = self.price and self.price.context_window
        return max(limit or window or UNLIMITED_OUTPUT_TOKENS for limit in limits)

    def max_output_tokens(self) -> int:
        """The longest reply that the call, the protocol and the model allow."""
        call, allowed = self._call, self._budget.allocations.llm.max_output_tokens
        if call.embeds:
            return 0
        if call.max_tokens is not None:  # It may be a float, or 0 in a request that only fills a cache.
            return int(min(call.max_tokens, allowed) if allowed and call.clampable else call.max_tokens)
        usual = max(DEFAULT_MAX_OUTPUT_TOKENS, 2 * max(self._history.outputs, default=0))
        return min(filter(None, (allowed, self.model_limit)), default=usual)

    def linear(self, input_tokens: int) -> dict[str, LinearCost]:
        """By unit, the most that the call costs with this much input. An unknown price is 0."""
        call, fixed, per_token = self._call, 0, 0
        for price in self._possible:
            bound = price.upper_bound(input_tokens, call.tier, call.billed_as, call.web_searches)
            fixed, per_token = max(fixed, bound[0]), max(per_token, bound[1])
        costs = {"tokens": LinearCost(input_tokens, 1000), "usd": LinearCost(fixed, per_token)}
        if self._budget.credits is not None:
            costs["credits"] = LinearCost(self._credits(input_tokens, 0), self._credits(0, 1000))
        overrun = max(self._history.overruns, default=0)
        if not overrun and call.choices == 1:
            return costs
        return {
            unit: LinearCost(each.at(overrun), each.per_token * call.choices) for unit, each in costs.items()
        }

    def amounts(self, usage: Usage, model: str | None) -> dict[str, int]:
        """By unit, the cost of `usage` of the model that the reply names. With no price, `usd` is left out."""
        if model and (model != self._call.model or not self._asked) and model not in self._history.served:
            self._history.served.append(model)
        amounts = {"tokens": usage.input + usage.output}
        if (price := self._price_of_reply(model) if model else self.price) is not None:
            amounts["usd"] = price.cost(usage)
        if self._budget.credits is not None:
            amounts["credits"] = self._credits(usage.input, usage.output)
        return amounts

    def estimate(
        self, prompt: Prompt, held: Usage | None, reply: Reply | None, error: BaseException | None
    ) -> Usage:
        """The usage of a call that reported none, or only part. `held` is its worst case, if it has a hold."""
        call, setting = self._call, self._budget.unknown_cost
        typical, most = held is None or setting == "typical", held.output if held else UNLIMITED_OUTPUT_TOKENS
        if reply is not None and not reply.pending:
            seen = reply.output or b""
            output = -(-len(seen) // BYTES_PER_TOKEN) if typical else conservative_tokens(seen)
            read = min(prompt.conservative, held.input) if held and not typical else prompt.typical
            usage = reply.usage or Usage(read, 0, tier=call.tier)
            return replace(
                usage, output=max(usage.output, most if held and reply.truncated else min(output, most))
            )
        # Gateway timeouts come in outages, which must not use up a cap that outlasts the run.
        is_outage = (
            setting == "auto" and self._budget.shared and error is not None and is_gateway_timeout(error)
        )
        if held is None or typical or is_outage:
            usual = round(mean(tuple(self._history.outputs) or [USUAL_OUTPUT_TOKENS if held else 0]))
            return Usage(prompt.typical, min(usual * call.choices, most), tier=call.tier)
        return held

    def _credits(self, input_tokens: int, output_tokens: int) -> int:
        rates = self._budget.credits
        assert rates is not None
        exact = (rates.per_1k_input * input_tokens + rates.per_1k_output * output_tokens) / 1000
        return to_units("credits", exact, ROUND_CEILING)


@lru_cache(maxsize=256)
def _is_part_of(model: str, name: str) -> bool:
    return re.search(rf"(^|[./]){re.escape(model)}($|:|-v\d)", name) is not None


def cost_inputs(
    call: ModelCall, prompt: Prompt, reply: Reply | None, error: BaseException | None, *, joined: bool
) -> dict[str, Any]:
    """What a hold and a charge came from. `joined` means that `call` is the request of another call."""
    inputs = {
        "bound": prompt.bound,
        "conservative": prompt.conservative,
        "typical": prompt.typical,
        "max_tokens": call.max_tokens,
        "most_tokens": call.model_max_output_tokens,
        "clampable": call.clampable,
        "choices": call.choices,
        "asked_tier": call.tier,
        "asked_model": call.model,
        "free": reply and reply.free,
        "unbilled": error is not None and not may_be_billed(error),
        "unsent": call.sends_request and (reply is None or reply.free),
        **(vars(reply.usage) if reply and reply.usage and reply.output is None else {}),
    }
    if not call.is_request:
        return inputs
    return inputs | {
        "request": "joined" if joined else "direct",
        "embedding": int(call.embeds),
        "streams": call.streams,
        "billed_by": call.billed_by,
        "billed_as": " ".join(sorted(call.billed_as)),
        "min_tokens": call.min_tokens,
        "held_searches": call.web_searches,
    }
