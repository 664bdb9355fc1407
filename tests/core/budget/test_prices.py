import math
import random
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data import providers
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.budget.catalog import provider_of
from governor.budget.prices import PriceTable
from governor.budget.usage import Usage, extract_usage
from governor.clock import Clock
from governor.protocol.model import Rates

NOON = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)
TIERS = [None, "default", "flex", "priority", "fast", "batch"]
USAGES = [
    Usage(1, 1),
    Usage(9_001, 777, cache_read=4_003, cache_write=1_501, cache_write_1h=307, reasoning=211, web_searches=2),
    Usage(1_100_003, 5_003, cache_read=70_001, reasoning=13),
    Usage(503, 211, input_audio=101, output_audio=53),
]


class SetClock(Clock):
    def __init__(self, when):
        self.when = when

    def now(self):
        return self.when.timestamp()


@pytest.fixture(scope="module")
def clock():
    return SetClock(NOON)


@pytest.fixture(scope="module")
def table(clock):
    """Each entry of the bundled table that is priced by the token, with our price for it."""
    prices = PriceTable({}, clock)
    found = [
        (seller, entry, prices.find(seller.id, entry.id))
        for seller in providers
        for entry in seller.models
        if entry.get_prices(NOON).input_mtok is not None and seller.find_model(entry.id) is entry
    ]
    assert len(found) > 2000
    assert [(seller.id, entry.id) for seller, entry, price in found if price is None] == []
    return found


def their_cost(seller, entry, usage, when):
    counts = genai_prices.Usage(
        input_tokens=usage.input,
        output_tokens=usage.output,
        cache_read_tokens=usage.cache_read,
        cache_write_tokens=usage.cache_write,
        cache_write_1h_tokens=usage.cache_write_1h,
        output_reasoning_tokens=usage.reasoning,
        input_audio_tokens=usage.input_audio,
        output_audio_tokens=usage.output_audio,
        web_searches=usage.web_searches,
        storage_searches=usage.storage_searches,
        input_image_tokens=usage.input_image,
        input_video_tokens=usage.input_video,
        output_image_tokens=usage.output_image,
        output_video_tokens=usage.output_video,
        cache_audio_read_tokens=usage.cache_audio_read,
        cache_image_read_tokens=usage.cache_image_read,
        output_citation_tokens=usage.output_citation,
    )
    context = (
        {"service_tier": usage.tier, "speed": usage.tier, "processing": usage.tier} if usage.tier else None
    )
    price = entry.calc_price(counts, seller, genai_request_timestamp=when, price_context=context)
    return math.ceil(price.total_price * 10**9)


@pytest.mark.slow
def test_every_model_costs_what_genai_prices_says(table, clock):
    times = [NOON, NOON + timedelta(hours=8), NOON + timedelta(hours=14), NOON - timedelta(days=500)]
    for seller, entry, price in table:
        for clock.when in times if isinstance(entry.prices, list) else [NOON]:
            listed = entry.get_prices(clock.when).input_mtok
            edges = [Usage(step.start + n, 9) for step in getattr(listed, "tiers", []) for n in (0, 1)]
            for tier in TIERS if entry.price_variants else [None]:
                for usage in (replace(each, tier=tier) for each in USAGES + edges):
                    expected = their_cost(seller, entry, usage, clock.when)
                    assert price.cost(usage) == expected, (seller.id, entry.id, usage, clock.when)


def random_usage(rng):
    """A usage whose details add up, made from the kinds of token that do not overlap."""
    scale = rng.choice([10, 5_000, 200_000])

    def some(n):
        return [rng.choice([0, rng.randrange(scale)]) for _ in range(n)]

    _, read, write, write_1h, audio, audio_read, image, image_read, video = inputs = some(9)
    _, reasoning, audio_out, image_out, video_out, citation = outputs = some(6)
    return Usage(
        sum(inputs),
        sum(outputs),
        cache_read=read + audio_read + image_read,
        cache_write=write + write_1h,
        cache_write_1h=write_1h,
        input_audio=audio + audio_read,
        cache_audio_read=audio_read,
        input_image=image + image_read,
        cache_image_read=image_read,
        input_video=video,
        reasoning=reasoning,
        output_audio=audio_out,
        output_image=image_out,
        output_video=video_out,
        output_citation=citation,
        web_searches=rng.randrange(3),
        storage_searches=rng.randrange(3),
        tier=rng.choice(TIERS),
    )


@pytest.mark.slow
def test_a_random_usage_costs_what_genai_prices_says_and_no_more_than_its_bound(table, clock):
    rng, clock.when = random.Random(0), NOON
    for seller, entry, price in table:
        for _ in range(20 if len(vars(entry.get_prices(NOON))) > 3 else 1):
            usage = random_usage(rng)
            assert price.cost(usage) == their_cost(seller, entry, usage, NOON), (seller.id, entry.id, usage)
            billed_as = frozenset(name for name, count in vars(usage).items() if count)
            searches = usage.web_searches + usage.storage_searches
            fixed, per_token = price.upper_bound(usage.input, usage.tier, billed_as, searches)
            assert price.cost(usage) <= fixed - (-usage.output * per_token // 1000)


def test_a_bound_has_only_the_rates_that_the_call_may_be_billed_at():
    claude = PriceTable({}).find("anthropic", "claude-haiku-4-5")
    named = [(), ("cache_write",), ("cache_write_1h",)]
    assert [claude.upper_bound(100, None, frozenset(each))[0] for each in named] == [
        100_000,
        125_000,
        200_000,
    ]
    assert claude.upper_bound(0, web_searches=3)[0] == claude.cost(Usage(0, 0, web_searches=3)) == 30_000_000
    painter = PriceTable({}).find("google_genai", "gemini-2.5-flash-image")
    assert painter.upper_bound(0)[1] == 2_500_000
    assert painter.upper_bound(0, billed_as=frozenset({"output_image"}))[1] == 30_000_000


@pytest.fixture(scope="module")
def unusual(table):
    """The prices that have more to them than an input, an output and a cache read rate."""
    plain = {"input_mtok", "output_mtok", "cache_read_mtok"}
    return [
        price
        for _, entry, price in table
        if isinstance(entry.prices, list) or entry.price_variants or vars(entry.prices).keys() - plain
    ]


counts = st.integers(-5, 2_000) | st.integers(0, 2_000_000)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    usage=st.builds(Usage, *[counts] * 6, tier=st.sampled_from(TIERS)),
    spare=st.just(0) | st.integers(0, 500_000),
    held_at=st.integers(0, 24 * 60),
    took=st.integers(0, 60),
)
def test_no_text_call_costs_more_than_the_worst_case(unusual, clock, usage, spare, held_at, took):
    for price in unusual:
        clock.when = NOON + timedelta(minutes=held_at)
        first, second = price.upper_bound(usage.input + spare, usage.tier, frozenset({"cache_write_1h"}))
        clock.when += timedelta(minutes=took)
        bound = first - (-max(usage.output, 0) * second // 1000)
        assert 0 <= price.cost(usage) <= bound
        assert price.cost(replace(usage, tier=None)) <= bound


def test_an_override_prices_each_part_and_its_worst_case_is_tight():
    rates = Rates(input=Decimal(2), output=Decimal(8), cache_read=Decimal("0.5"), cache_write=Decimal(3))
    price = PriceTable({"mine": rates}).find(None, "mine")
    assert price.cost(Usage(100, 10, cache_read=40, cache_write=20, reasoning=5)) == 240_000
    assert price.upper_bound(100) == (300_000, 8_000_000)
    assert price.input_cost(100) == 200_000


def test_an_override_keeps_what_it_cannot_set():
    prices = PriceTable(
        dict.fromkeys(["Mine", "gemini-2.5-flash"], Rates(input=Decimal(2), output=Decimal(8)))
    )
    mine, gemini = prices.find(None, "mine"), prices.find("google", "gemini-2.5-flash")
    listed, search = PriceTable({}).find("google", "gemini-2.5-flash"), Usage(0, 0, web_searches=1)
    assert (mine.name, mine.overridden, listed.overridden) == ("mine", True, False)
    assert mine.cost(Usage(10, 0, cache_write=10, cache_write_1h=10)) == 40_000
    assert mine.cost(search) == 10_000_000 < gemini.cost(search) == listed.cost(search)
    assert mine.context_window is None
    assert gemini.context_window == listed.context_window > 1_000_000


def test_a_part_of_a_nano_dollar_is_rounded_up_and_a_missing_cache_rate_is_the_input_rate():
    price = PriceTable({"mine": Rates(input=Decimal("0.0001"), output=Decimal(0))}).find(None, "mine")
    assert [price.cost(Usage(n, 5, cache_read=n)) for n in (0, 1, 10, 11)] == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("key", "provider", "model", "applies"),
    [
        ("GPT-4o", "openai", "gpt-4O", True),
        ("gpt-4o", "openai", "gpt-4o-2024-08-06", True),
        ("gpt-4o", None, "openai:gpt-4o", True),
        ("openai:gpt-4o", "openai", "gpt-4o-2024-08-06", True),
        ("openai:gpt-4o", "scriptedmodel", "openai:gpt-4o", True),
        ("gpt-4", "openai", "gpt-4-0613", True),
        ("claude-sonnet-4-5", "anthropic", "claude-sonnet-4-5-20250929", True),
        ("gemini-2.5-pro", "google_genai", "models/gemini-2.5-pro", True),
        ("qwen3:8b", "ollama", "qwen3:8b", True),
        (
            "amazon.nova-pro-v1:0",
            "aws",
            "arn:aws:bedrock:us-east-1::foundation-model/amazon.nova-pro-v1:0",
            True,
        ),
        ("azure:gpt-4o", "openai", "gpt-4o", False),
        ("gpt-4o", "openai", "gpt-4o-mini", False),
        ("gpt-4o", "openai", "gpt-4o-mini-2024-07-18", False),
        ("claude-sonnet-4", "anthropic", "claude-sonnet-4-5", False),
    ],
)
def test_which_names_an_override_covers(key, provider, model, applies):
    price = PriceTable({key: Rates(input=Decimal(777), output=Decimal(1))}).find(provider, model)
    assert (price.input_cost(1) == 777_000) is applies


def test_the_most_exact_override_wins():
    names = ["gpt-4o", "openai:gpt-4o", "gpt-4o-2024-05-13"]
    prices = PriceTable({name: Rates(input=Decimal(n), output=Decimal(0)) for n, name in enumerate(names)})
    asked = [("azure", "gpt-4o"), ("openai", "gpt-4o"), ("openai", "gpt-4o-2024-05-13")]
    assert [prices.find(*each).input_cost(1) for each in asked] == [0, 1000, 2000]


@pytest.mark.parametrize(
    ("provider", "model", "seller", "name"),
    [
        ("openai", "gpt-4o-2024-08-06", "openai", "gpt-4o"),
        (None, "openai:gpt-4o", "openai", "gpt-4o"),
        ("scriptedmodel", "gpt-4o-mini", "openai", "gpt-4o-mini"),
        ("azure", "gpt-4o", "azure", "gpt-4o"),
        ("openai", "claude-sonnet-4-5", "anthropic", "claude-sonnet-4-5"),
        ("openai", "anthropic/claude-sonnet-4.5", "openrouter", "anthropic/claude-sonnet-4.5"),
        ("google_genai", "models/gemini-2.5-pro", "google", "gemini-2.5-pro"),
        ("google_vertexai", "gemini-2.5-flash", "google", "gemini-2.5-flash"),
        ("amazon_bedrock", "amazon.nova-pro-v1:0", "aws", "amazon.nova-pro-v1:0"),
        (None, "bedrock_converse:amazon.nova-pro-v1:0", "aws", "amazon.nova-pro-v1:0"),
    ],
)
def test_langchains_names_find_the_right_entry(provider, model, seller, name):
    theirs = genai_prices.calc_price(genai_prices.Usage(input_tokens=1000), name, provider_id=seller)
    assert PriceTable({}).find(provider, model).input_cost(1000) == theirs.total_price * 10**9


SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"


@pytest.mark.parametrize(
    ("provider", "model", "name"),
    [
        ("openai", "gpt-4o-2024-08-06", "gpt-4o"),
        ("openai", "openai/gpt-4o", "openai/gpt-4o"),
        ("openai", "azure/gpt-4o", "gpt-4o"),
        ("openai", f"bedrock/us.{SONNET}", f"regional.{SONNET}"),
        ("openrouter", "gpt-4o", "gpt-4o"),
        ("google", "google/gemini-2.5-flash", "gemini-2.5-flash"),
        ("google", "publishers/google/models/gemini-2.5-flash", "gemini-2.5-flash"),
        ("google", "claude-sonnet-4-5@20250929", "claude-sonnet-4-5"),
        ("amazon_bedrock", f"global.{SONNET}", f"global.{SONNET}"),
        ("aws", f"arn:aws:bedrock:us-east-1::foundation-model/{SONNET}", f"regional.{SONNET}"),
        ("aws", "claude-3-5-haiku-20241022", "regional.anthropic.claude-3-5-haiku-20241022-v1:0"),
        ("aws", "claude-sonnet-4-5", "claude-sonnet-4-5"),
    ],
)
def test_the_names_in_raw_requests_find_the_right_entry(provider, model, name):
    assert PriceTable({}).find(provider, model).name == name


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://api.openai.com/v1/responses", "openai"),
        ("https://mine.openai.azure.com/openai/deployments/a/embeddings?api-version=1", "azure"),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com/model/a/converse", "aws"),
        ("https://generativelanguage.googleapis.com/v1beta/models/a:generateContent?key=k", "google"),
        ("https://router.huggingface.co/together/v1/chat/completions", "huggingface_together"),
        ("http://localhost:11434/v1/chat/completions", "ollama"),
        ("http://localhost:8000/v1/chat/completions", None),
    ],
)
def test_an_address_names_its_provider(url, provider):
    assert provider_of(url) == provider


def test_an_open_model_has_its_hosts_price():
    hosts = {"groq": "https://api.groq.com/openai/v1", "openrouter": "https://openrouter.ai/api/v1"}
    usage, model, costs = genai_prices.Usage(input_tokens=1000), "openai/gpt-oss-120b", set()
    for seller, url in hosts.items():
        costs.add(cost := PriceTable({}).find(provider_of(url), model).input_cost(1000))
        assert cost == genai_prices.calc_price(usage, model, provider_id=seller).total_price * 10**9
    assert len(costs) == 2


@pytest.mark.parametrize(
    ("counts", "usage"),
    [
        ({"prompt_tokens": 3.0, "completion_tokens": 2}, Usage(3, 2)),
        ({"prompt_tokens": 0, "completion_tokens": 0}, None),
        ({"prompt_tokens": -1, "completion_tokens": 2}, None),
        (None, None),
    ],
)
def test_usage_is_extracted_for_a_model_that_is_not_listed(counts, usage):
    assert extract_usage({"model": "mine", "usage": counts}, "openai", "chat") == usage


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("scriptedmodel", "scripted"),
        ("openai", "smol"),
        ("openai", ""),
        ("ollama", "deepseek-r1"),  # run locally, not at its maker's price
        ("ollama", "mistral:mistral-small-latest"),
        ("aws", "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"),
        ("openai", "whisper-1"),  # priced by the hour
        ("cerebras", "qwen-3-coder-480b"),  # listed without a price
    ],
)
def test_an_unknown_price_is_none(provider, model):
    assert PriceTable({}).find(provider, model) is None


def test_a_free_model_costs_nothing():
    assert PriceTable({}).find("google_genai", "gemma-3").upper_bound(1000) == (0, 0)


def test_the_table_is_not_imported_for_an_overridden_model():
    code = (
        "import sys; from governor.budget.prices import PriceTable; from governor.protocol.model import Rates;"
        "assert PriceTable({'m': Rates(input=1, output=1)}).find('openai', 'm').input_cost(1) == 1000;"
        "assert 'genai_prices' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
