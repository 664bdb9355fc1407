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
from typing import TYPE_CHECKING, NamedTuple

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


class _RateBand(NamedTuple):
    """Unit prices for a call with more than `above` input tokens."""

    above: int
    input: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    input_audio: int
    output: int
    reasoning: int
    output_audio: int
    request: int
    web_search: int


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
        band = self._band(text_in, usage.tier)
        written, text_in = _split_off(max(usage.cache_write, usage.cache_write_1h), text_in)
        written_1h, written = _split_off(usage.cache_write_1h, written)
        audio_in, text_in = _split_off(usage.input_audio, text_in)
        read, text_in = _split_off(usage.cache_read, text_in)
        audio_out, text_out = _split_off(usage.output_audio, text_out)
        reasoning, text_out = _split_off(usage.reasoning, text_out)
        total = (
            band.request
            + band.input * text_in
            + band.cache_read * read
            + band.cache_write * written
            + band.cache_write_1h * written_1h
            + band.input_audio * audio_in
            + band.output * text_out
            + band.reasoning * reasoning
            + band.output_audio * audio_out
            + band.web_search * max(usage.web_searches, 0)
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

    def _band(self, tokens: int, tier: str | None) -> _RateBand:
        bands = self._bands_at(self._minute(), tier)
        return bands[0] if len(bands) == 1 else next(band for band in bands if band.above < tokens)

    def _max_rates(self, minute: int, tier: str | None) -> set[tuple[int, int, int, int]]:
        """For each band that may apply: its threshold, request fee, and highest input and output rates."""
        return {
            (
                band.above,
                band.request,
                max(band.input, band.cache_read, band.cache_write, band.cache_write_1h),
                max(band.output, band.reasoning),
            )
            for service_tier in (tier, None)
            for band in self._bands_at(minute, service_tier) + self._bands_at(minute + 60, service_tier)
        }

    def _minute(self) -> int:
        return int(self._clock.now() // 60)

    def _load_bands(self, minute: int, tier: str | None) -> list[_RateBand]:
        """The bands that apply at this minute, highest threshold first."""
        price_list = self._schedule(datetime.fromtimestamp(0, UTC) + timedelta(minutes=minute), tier)
        starts = {step.start for price in price_list.values() for step in getattr(price, "tiers", ())}
        return [_band_above(above, price_list) for above in sorted({-1, *starts}, reverse=True)]


def _split_off(part: int, total: int) -> tuple[int, int]:
    """Returns `part`, clamped to between 0 and `total`, and the remainder."""
    if part <= 0:
        return 0, total
    return (part, total - part) if part < total else (total, 0)


def _band_above(above: int, price_list: _PriceList) -> _RateBand:
    def rate(key: str, default: int = 0) -> int:
        price = price_list.get(key)
        if price is None:
            return default
        if not isinstance(price, Decimal):
            price = next((step.price for step in reversed(price.tiers) if step.start <= above), price.base)
        return math.ceil(Fraction(price) * _USD / (10**6 if key.endswith("_mtok") else 10**3))

    text_in, text_out = rate("input_mtok"), rate("output_mtok")
    cache_write = rate("cache_write_mtok", text_in)
    return _RateBand(
        above=above,
        input=text_in,
        cache_read=rate("cache_read_mtok", text_in),
        cache_write=cache_write,
        cache_write_1h=rate("cache_write_1h_mtok", cache_write),
        input_audio=rate("input_audio_mtok", text_in),
        output=text_out,
        reasoning=rate("output_reasoning_mtok", text_out),
        output_audio=rate("output_audio_mtok", text_out),
        request=rate("requests_kcount"),
        web_search=rate("web_searches_kcount"),
    )


class PriceTable:
    """Finds a model's price. It never uses the network."""

    def __init__(self, overrides: Mapping[str, Rates], clock: Clock | None = None) -> None:
        self._overrides = {name.strip().lower(): rates for name, rates in overrides.items()}
        self._clock = clock or Clock()
        self._cached_find = lru_cache(maxsize=1024)(self._find)

    def find(self, provider: str | None, model: str) -> Price | None:
        """The price of `model`, or None if it is unknown. `provider` is LangChain's `ls_provider`."""
        return self._cached_find(provider, model)

    def _find(self, provider: str | None, model: str) -> Price | None:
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
