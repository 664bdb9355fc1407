"""What a model call costs: the protocol's own prices, else the table bundled with genai-prices."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import product
from operator import itemgetter
from typing import TYPE_CHECKING

from governor.clock import Clock

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, TieredPrices

    from governor.protocol.model import Rates

# Rates are whole multiples of a unit fine enough for any listed price, so only a total is ever rounded.
_USD = 10**36
_NANO = _USD // 10**9
_PICO = _USD // 10**12

_PROVIDER_PREFIX = re.compile(r"([a-z_-]+):(.+)")
_DATE_SUFFIX = re.compile(r"[-@](20\d\d-?)?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])$")
_FREE = re.compile(r"\bfree\b|included in the subscription", re.IGNORECASE)

# A price list uses genai-prices' keys. A schedule returns the list that applies at a time and service tier.
_PriceList = Mapping[str, "Decimal | TieredPrices | None"]
_PriceSchedule = Callable[[datetime, str | None], _PriceList]
_FALLBACKS = {
    "input_mtok": None,
    "cache_read_mtok": "input_mtok",
    "cache_write_mtok": "input_mtok",
    "cache_write_1h_mtok": "cache_write_mtok",
    "input_audio_mtok": "input_mtok",
    "output_mtok": None,
    "output_reasoning_mtok": "output_mtok",
    "output_audio_mtok": "output_mtok",
    "requests_kcount": None,
    "web_searches_kcount": None,
}
"""Each key that is billed, and the key whose price applies if a list lacks it. Without one, it is free."""
_text_input_rates = itemgetter("input_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")
_text_output_rates = itemgetter("output_mtok", "output_reasoning_mtok")


@dataclass
class Usage:
    """What one call used. The token details are parts of `input` and `output`."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0
    cache_write_1h: int = 0  # a part of cache_write
    input_audio: int = 0
    output_audio: int = 0
    web_searches: int = 0
    tier: str | None = None


class Price:
    """One model's prices, which may vary with time, input length and service tier."""

    def __init__(self, schedule: _PriceSchedule, clock: Clock) -> None:
        self._schedule = schedule
        self._clock = clock
        self._bands_at = lru_cache(maxsize=32)(self._load_bands)
        self._max_rates_at = lru_cache(maxsize=8)(self._max_rates)

    def cost(self, usage: Usage) -> int:
        """Nano-dollars, rounded up. Each token detail is capped at what remains of its total."""
        text_in, text_out = max(usage.input, 0), max(usage.output, 0)
        bands = self._bands_at(self._minute(), usage.tier)
        rates = bands[-1] if len(bands) == 1 else next(bands[above] for above in bands if above < text_in)
        written, text_in = _split_off(max(usage.cache_write, usage.cache_write_1h), text_in)
        written_1h, written = _split_off(usage.cache_write_1h, written)
        audio_in, text_in = _split_off(usage.input_audio, text_in)
        read, text_in = _split_off(usage.cache_read, text_in)
        audio_out, text_out = _split_off(usage.output_audio, text_out)
        reasoning, text_out = _split_off(usage.reasoning, text_out)
        total = (
            rates["requests_kcount"]
            + rates["input_mtok"] * text_in
            + rates["cache_read_mtok"] * read
            + rates["cache_write_mtok"] * written
            + rates["cache_write_1h_mtok"] * written_1h
            + rates["input_audio_mtok"] * audio_in
            + rates["output_mtok"] * text_out
            + rates["output_reasoning_mtok"] * reasoning
            + rates["output_audio_mtok"] * audio_out
            + rates["web_searches_kcount"] * max(usage.web_searches, 0)
        )
        return -(-total // _NANO)

    def upper_bound(self, input_tokens: int, tier: str | None = None) -> tuple[int, int]:
        """Upper bounds on the cost of this text input (nano-dollars) and of one output token (pico-dollars).

        They cover a price rise within the next hour, and a call that is served at the standard tier instead.
        """
        tokens, input_cost, output_rate = max(input_tokens, 0), 0, 0
        for above, request, token_in, token_out in self._max_rates_at(self._minute(), tier):
            if above < tokens:
                input_cost = max(input_cost, request + token_in * tokens)
                output_rate = max(output_rate, token_out)
        return -(-input_cost // _NANO), -(-output_rate // _PICO)

    def input_cost(self, input_tokens: int) -> int:
        """Nano-dollars for this much input at the plain rate, with the request fee if there is one."""
        return self.cost(Usage(input_tokens, 0))

    def _max_rates(self, minute: int, tier: str | None) -> set[tuple[int, int, int, int]]:
        """For each band that may apply: its threshold, request fee, and highest input and output rates."""
        return {
            (above, rates["requests_kcount"], max(_text_input_rates(rates)), max(_text_output_rates(rates)))
            for when, service_tier in product((minute, minute + 60), (tier, None))
            for above, rates in self._bands_at(when, service_tier).items()
        }

    def _minute(self) -> int:
        return int(self._clock.now() // 60)

    def _load_bands(self, minute: int, tier: str | None) -> dict[int, dict[str, int]]:
        """The rates at this minute for calls with more input tokens than each threshold, highest first."""
        price_list = self._schedule(datetime.fromtimestamp(0, UTC) + timedelta(minutes=minute), tier)
        starts = {step.start for price in price_list.values() for step in getattr(price, "tiers", ())}
        thresholds = sorted({-1, *starts}, reverse=True)
        return {above: {key: _rate(price_list, key, above) for key in _FALLBACKS} for above in thresholds}


def _split_off(part: int, total: int) -> tuple[int, int]:
    """Returns `part`, clamped to between 0 and `total`, and the remainder."""
    if part <= 0:
        return 0, total
    return (part, total - part) if part < total else (total, 0)


def _rate(price_list: _PriceList, key: str, above: int) -> int:
    """The price of one token, request or search, in a call with more than `above` input tokens."""
    price = price_list.get(key)
    if price is None:
        return _rate(price_list, fallback, above) if (fallback := _FALLBACKS[key]) else 0
    if not isinstance(price, Decimal):
        price = next((step.price for step in reversed(price.tiers) if step.start <= above), price.base)
    return math.ceil(Fraction(price) * _USD / (10**6 if key.endswith("_mtok") else 10**3))


class PriceTable:
    """Finds a model's price. It never uses the network."""

    def __init__(self, overrides: Mapping[str, Rates], clock: Clock | None = None) -> None:
        self._overrides = {name.strip().lower(): rates for name, rates in overrides.items()}
        self._clock = clock or Clock()
        self.find = lru_cache(maxsize=1024)(self._find)

    def _find(self, provider: str | None, model: str) -> Price | None:
        """The price of `model`, or None if it is unknown. `provider` is LangChain's `ls_provider`."""
        provider, model = (provider or "").lower(), model.strip().lower()
        schedule = self._override_schedule(provider, model) or _bundled_schedule(provider, model)
        return Price(schedule, self._clock) if schedule else None

    def _override_schedule(self, provider: str, model: str) -> _PriceSchedule | None:
        names = [f"{provider}:{model}", model]
        if prefixed := _PROVIDER_PREFIX.fullmatch(model):
            names.append(prefixed[2])
        names += [name.replace("models/", "", 1) for name in names]  # as Google's API writes them
        names += [_DATE_SUFFIX.sub("", name) for name in names]
        rates = next((self._overrides[name] for name in names if name in self._overrides), None)
        if rates is None:
            return None
        price_list = {
            "input_mtok": rates.input,
            "output_mtok": rates.output,
            "cache_read_mtok": rates.cache_read,
            "cache_write_mtok": rates.cache_write,
        }
        return lambda when, tier: price_list


def _bundled_schedule(provider: str, model: str) -> _PriceSchedule | None:
    from genai_prices.data import providers

    if (prefixed := _PROVIDER_PREFIX.fullmatch(model)) and _find_provider(prefixed[1]):
        provider, model = prefixed.groups()
    model = model.removeprefix("models/")
    named = _find_provider(provider)
    candidates = [named] if named else []
    # OpenAI's client is also used for other providers' endpoints, so there the model's name may identify one.
    if provider == "openai" or not (named or provider == "ollama"):
        candidates += [each for each in providers if each.model_match and each.model_match.is_match(model)]
        candidates += [each for each in providers if each.id == "openrouter" and "/" in model]
    for candidate in candidates:
        if entry := candidate.find_model(model, all_providers=providers):
            return _schedule_of(entry, tiered=any(entry is own for own in candidate.models))
    return None


def _find_provider(provider: str) -> Provider | None:
    from genai_prices.data import providers
    from genai_prices.data_snapshot import find_provider_by_id

    # In a name such as azure_openai or anthropic-bedrock, it is the cloud that bills.
    cloud = next((name for name in ("azure", "bedrock", "vertex") if name in provider), None)
    return find_provider_by_id(providers, cloud or provider)


def _schedule_of(entry: ModelInfo, *, tiered: bool) -> _PriceSchedule | None:
    def schedule(when: datetime, tier: str | None) -> _PriceList:
        # Providers have three names for a service tier. A reseller does not offer the maker's tiers.
        context = dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier and tiered else None
        return vars(entry.get_prices(when, context))

    keys = [key for key, price in schedule(datetime.now(UTC), None).items() if price is not None]
    free = not keys and _FREE.search(f"{entry.id} {entry.name} {entry.price_comments}")
    return schedule if free or any(key.endswith("_mtok") for key in keys) else None
