"""Finds providers and models in the table bundled with genai-prices, which is imported on first use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider, TieredPrices

PROVIDER_PREFIX = re.compile(r"([a-z_-]+):(.+)")
_FREE = re.compile(r"\bfree\b|included in the subscription", re.IGNORECASE)
_OLLAMA_URL = re.compile(r"https?://[^/]+:11434(/|$)")

# A price list uses genai-prices' keys. A schedule returns the list that applies at a time and service tier.
PriceList = Mapping[str, "Decimal | TieredPrices | None"]
PriceSchedule = Callable[[datetime, str | None], PriceList]


class CatalogEntry(NamedTuple):
    name: str
    schedule: PriceSchedule
    context_window: int | None


def provider_of(url: str) -> str | None:
    """genai-prices' id of the provider at this API address, `ollama` for Ollama's port, or else `None`."""
    return _provider_at(url.partition("?")[0])  # A query may hold an API key, which must not be cached.


@lru_cache(maxsize=256)
def _provider_at(url: str) -> str | None:
    from genai_prices.data import providers

    if _OLLAMA_URL.match(url):
        return "ollama"
    return next((each.id for each in providers if re.match(each.api_pattern, url)), None)


def find_entry(provider: str, model: str) -> CatalogEntry | None:
    """The entry of a model that is priced by the token. Both names are in lower case."""
    from genai_prices.data import providers

    for seller, name in _candidates(provider, model):
        if info := seller.find_model(name, all_providers=providers):
            return _entry_of(info, tiered=any(info is own for own in seller.models))
    return None


def _candidates(provider: str, model: str) -> Iterator[tuple[Provider, str]]:
    """Who may sell the model and under what name, the likeliest first."""
    from genai_prices.data import providers

    if provider.startswith("ollama"):
        return
    if (prefixed := PROVIDER_PREFIX.fullmatch(model)) and _find_provider(prefixed[1]):
        provider, model = prefixed.groups()
    if model.startswith(("arn:", "models/", "publishers/", "projects/")):
        model = model.rpartition("/")[2]
    named = _find_provider(provider)
    if named:
        yield named, model
    if named and named.id == "aws" and model.startswith("claude"):  # as a reply names it
        yield named, f"anthropic.{model}"
        yield from _candidates("anthropic", model)
    if named and named.id == "openrouter" and "/" not in model:  # It accepts a name without its maker.
        yield from _candidates("openai", model)
    prefix, _, rest = model.partition("/")
    # These clients are also used for other providers' endpoints, so there the model's name may identify one.
    if provider in ("openai", "anthropic") or not named:
        yield from (
            (each, model) for each in providers if each.model_match and each.model_match.is_match(model)
        )
        yield from ((each, model) for each in providers if each.id == "openrouter" and rest)
        if rest and _find_provider(prefix):  # a gateway's route, such as azure/gpt-4o
            yield from _candidates(prefix, rest)
    elif rest and _find_provider(prefix) is named:
        yield named, rest


def _find_provider(provider: str) -> Provider | None:
    from genai_prices.data import providers
    from genai_prices.data_snapshot import find_provider_by_id

    # In a name such as azure_openai or anthropic-bedrock, it is the cloud that bills.
    cloud = next((name for name in ("azure", "bedrock", "vertex") if name in provider), None)
    return find_provider_by_id(providers, cloud or provider)


def _entry_of(info: ModelInfo, *, tiered: bool) -> CatalogEntry | None:
    def schedule(when: datetime, tier: str | None) -> PriceList:
        # Providers have three names for a service tier. A reseller does not offer the maker's tiers.
        context = dict.fromkeys(("service_tier", "speed", "processing"), tier) if tier and tiered else None
        return vars(info.get_prices(when, context))

    keys = [key for key, price in schedule(datetime.now(UTC), None).items() if price is not None]
    free = not keys and _FREE.search(f"{info.id} {info.name} {info.price_comments}")
    priced = free or any(key.endswith("_mtok") for key in keys)
    return CatalogEntry(info.id, schedule, info.context_window) if priced else None
