"""What a model call costs: the protocol's own prices, else the table bundled with genai-prices."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache, partial
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from governor.budget.catalog import PROVIDER_PREFIX, CatalogEntry, PriceList, PriceSchedule, find_entry
from governor.budget.usage import Usage as Usage
from governor.clock import Clock

if TYPE_CHECKING:
    from governor.protocol.model import Rates

# Rates are whole multiples of a unit fine enough for any listed price, so only a total is ever rounded.
_USD = 10**36
_NANO = _USD // 10**9
_PICO = _USD // 10**12

_DATE_SUFFIX = re.compile(r"[-@](20\d\d-?)?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])$")

# The fields of `Usage` that may have rates of their own, each after the fields that are parts of it.
_INPUT_DETAILS = (
    *("cache_write_1h", "cache_write", "cache_audio_read", "cache_image_read"),
    *("input_audio", "input_image", "input_video", "cache_read"),
)
_OUTPUT_DETAILS = ("output_audio", "output_image", "output_video", "output_citation", "reasoning")
_PARTS = {
    "cache_write": ("cache_write_1h",),
    "input_audio": ("cache_audio_read",),
    "input_image": ("cache_image_read",),
    "cache_read": ("cache_audio_read", "cache_image_read"),
}
_ALWAYS_BILLED = frozenset({"cache_read", "reasoning"})
_USUAL_SEARCH_FEES = {"web_searches_kcount": Decimal(10), "storage_searches_kcount": Decimal("2.5")}
"""For a model that only the protocol prices."""


class _TokenRates(NamedTuple):
    """The rates of input or of output. A detail with no rate is billed as what it is a part of."""

    plain: int
    details: dict[str, int]

    def cost(self, tokens: int, usage: Usage) -> int:
        total = 0
        billed: dict[str, int] = {}
        for name, rate in self.details.items():
            if (count := getattr(usage, name)) > 0:
                for part in _PARTS.get(name, ()):
                    count -= billed.get(part, 0)
                billed[name] = count = max(min(count, tokens), 0)
                total += rate * count
                tokens -= count
        return total + self.plain * tokens

    def highest(self, names: frozenset[str]) -> int:
        return max([self.plain, *(rate for name, rate in self.details.items() if name in names)])


class _Band(NamedTuple):
    """The rates of calls with more input tokens than `above`."""

    above: int
    request: int
    input: _TokenRates
    output: _TokenRates


class Price:
    """One model's prices, which may vary with time, input length and service tier."""

    def __init__(
        self,
        name: str,
        schedule: PriceSchedule,
        clock: Clock,
        entry: Callable[[], CatalogEntry | None],
        *,
        overridden: bool = False,
    ) -> None:
        self.name = name
        """The id of the bundled entry or the key in `budget.prices`, whichever matched."""
        self.overridden = overridden
        """Whether the rates are from `budget.prices`."""
        self._schedule = schedule
        self._clock = clock
        self._entry = cache(entry)  # Lazy, since an overridden model seldom needs the table.
        self._bands_at = lru_cache(maxsize=32)(self._load_bands)
        self._search_fees_at = lru_cache(maxsize=8)(self._load_search_fees)
        self._max_rates_at = lru_cache(maxsize=16)(self._max_rates)

    @property
    def context_window(self) -> int | None:
        """The most input tokens that the model takes, if the bundled table says."""
        return entry.context_window if (entry := self._entry()) else None

    def cost(self, usage: Usage) -> int:
        """Nano-dollars, rounded up. Each token detail is capped at what remains of its total."""
        tokens, minute = max(usage.input, 0), self._minute()
        bands = self._bands_at(minute, usage.tier)
        band = bands[0] if len(bands) == 1 else next(each for each in bands if each.above < tokens)
        total = band.request + band.input.cost(tokens, usage) + band.output.cost(max(usage.output, 0), usage)
        if usage.web_searches or usage.storage_searches:
            web, storage = self._search_fees_at(minute, usage.tier)
            total += web * max(usage.web_searches, 0) + storage * max(usage.storage_searches, 0)
        return -(-total // _NANO)

    def upper_bound(
        self,
        input_tokens: int,
        tier: str | None = None,
        billed_as: frozenset[str] = frozenset({"cache_write"}),
        web_searches: int = 0,
    ) -> tuple[int, int]:
        """Upper bounds on the cost of the input and searches (nano-dollars) and of an output token (pico-dollars).

        `billed_as` names the fields of `Usage` that the call may have, beside cache reads and reasoning.
        The bounds cover a price rise within the next hour, and a call that is served at the standard tier instead.
        """
        tokens, minute, fixed, output_rate = max(input_tokens, 0), self._minute(), 0, 0
        for above, request, token_in, token_out in self._max_rates_at(minute, tier, billed_as):
            if above < tokens:
                fixed = max(fixed, request + token_in * tokens)
                output_rate = max(output_rate, token_out)
        if web_searches > 0:
            fixed += web_searches * max(
                max(self._search_fees_at(*each)) for each in _conditions(minute, tier)
            )
        return -(-fixed // _NANO), -(-output_rate // _PICO)

    def input_cost(self, input_tokens: int) -> int:
        """Nano-dollars for this much input at the plain rate, with the request fee if there is one."""
        return self.cost(Usage(input_tokens, 0))

    def _max_rates(
        self, minute: int, tier: str | None, billed_as: frozenset[str]
    ) -> set[tuple[int, int, int, int]]:
        """For each band that may apply: its threshold, request fee, and highest input and output rates."""
        names = _ALWAYS_BILLED | billed_as
        if "cache_write_1h" in names:
            names |= {"cache_write"}
        names = names.union(*(_PARTS[name] for name in names & {"input_audio", "input_image"}))
        return {
            (band.above, band.request, band.input.highest(names), band.output.highest(names))
            for each in _conditions(minute, tier)
            for band in self._bands_at(*each)
        }

    def _minute(self) -> int:
        return int(self._clock.now() // 60)

    def _load_bands(self, minute: int, tier: str | None) -> list[_Band]:
        """The bands at this minute, highest first."""
        prices = self._schedule(_time_at(minute), tier)
        starts = {step.start for price in prices.values() for step in getattr(price, "tiers", ())}
        return [
            _Band(
                above,
                _rate(prices, "requests_kcount", above),
                _token_rates(prices, "input_mtok", _INPUT_DETAILS, above),
                _token_rates(prices, "output_mtok", _OUTPUT_DETAILS, above),
            )
            for above in sorted({-1, *starts}, reverse=True)
        ]

    def _load_search_fees(self, minute: int, tier: str | None) -> tuple[int, int]:
        """The fees of a web search and of a storage search, which `budget.prices` does not override."""
        prices = entry.schedule(_time_at(minute), tier) if (entry := self._entry()) else _USUAL_SEARCH_FEES
        return _rate(prices, "web_searches_kcount", -1), _rate(prices, "storage_searches_kcount", -1)


def _time_at(minute: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(minutes=minute)


def _conditions(minute: int, tier: str | None) -> Iterable[tuple[int, str | None]]:
    """The times and tiers at which a call that starts now may be billed."""
    return product((minute, minute + 60), (tier, None))


def _token_rates(prices: PriceList, plain: str, details: Iterable[str], above: int) -> _TokenRates:
    keys = {name: "output_reasoning_mtok" if name == "reasoning" else f"{name}_mtok" for name in details}
    listed = {name: _rate(prices, key, above) for name, key in keys.items() if prices.get(key) is not None}
    return _TokenRates(_rate(prices, plain, above), listed)


def _rate(prices: PriceList, key: str, above: int) -> int:
    """The price of one token, request or search, in a call with more than `above` input tokens."""
    price = prices.get(key)
    if price is None:
        return 0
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
        """The price of `model`, or None if it is unknown. `provider` is LangChain's name or genai-prices' id."""
        provider, model = (provider or "").lower(), model.strip().lower()
        if (name := self._override_name(provider, model)) is not None:
            schedule, lookup = _schedule_of(self._overrides[name]), partial(find_entry, provider, model)
            return Price(name, schedule, self._clock, lookup, overridden=True)
        entry = find_entry(provider, model)
        return Price(entry.name, entry.schedule, self._clock, lambda: entry) if entry else None

    def _override_name(self, provider: str, model: str) -> str | None:
        names = [f"{provider}:{model}", model]
        if prefixed := PROVIDER_PREFIX.fullmatch(model):
            names.append(prefixed[2])
        if model.startswith("arn:"):
            names.append(model.rpartition("/")[2])
        names += [name.replace("models/", "", 1) for name in names]  # as Google's API writes them
        names += [_DATE_SUFFIX.sub("", name) for name in names]
        return next((name for name in names if name in self._overrides), None)


def _schedule_of(rates: Rates) -> PriceSchedule:
    prices = {
        "input_mtok": rates.input,
        "output_mtok": rates.output,
        "cache_read_mtok": rates.cache_read,
        "cache_write_mtok": rates.cache_write,
        # Wherever a cache can last an hour, writing to it costs twice the input rate.
        "cache_write_1h_mtok": max(2 * rates.input, rates.cache_write or Decimal(0)),
    }
    return lambda when, tier: prices
