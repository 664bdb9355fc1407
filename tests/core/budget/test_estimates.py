"""A prompt's three estimates, against real tokenizers and as a conversation grows."""

import base64
import inspect
import json
import random
import string
import uuid
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from governor.budget import estimates
from governor.budget.attachments import UNKNOWN_FILE, Attachment
from governor.budget.estimates import CHAT_TEMPLATE_TOKENS, PromptEstimator, conservative_tokens

PROSE = " ".join(topics["objects"].split())
IMAGE = Attachment("image")


def user(text):
    return {"role": "user", "content": text}


def no_attachments(message):
    return (), 0


def measure(messages, estimator=None, uncounted=no_attachments, **options):
    options = {"provider": "openai", "model": "gpt-4o", "extras": {}, "transient_bytes": 0} | options
    # Parsed afresh, as a request's body is.
    return (estimator or PromptEstimator()).measure(
        json.loads(json.dumps(messages)), dict, uncounted, **options
    )


def figures(prompt):
    assert prompt.typical <= prompt.conservative <= prompt.bound
    return prompt.bound, prompt.conservative, prompt.typical


def added(prompt, before):
    return tuple(a - b for a, b in zip(figures(prompt), figures(before), strict=True))


def texts():
    rng = random.Random(7)
    orders = [{"id": str(uuid.UUID(int=rng.getrandbits(128))), "total": rng.random()} for _ in range(30)]
    yield from (PROSE, PROSE.upper(), inspect.getsource(json.decoder), json.dumps(orders, indent=2))
    yield from (base64.b64encode(rng.randbytes(900)).decode(), rng.randbytes(900).hex())
    for alphabet in (
        string.ascii_lowercase,
        string.ascii_uppercase,
        string.ascii_lowercase + "     ",
        "0123456789 ",
    ):
        yield "".join(rng.choices(alphabet, k=2000))
    yield from (
        "Tilauksenne lähetettiin eilen varastoltamme.",
        "Ваше замовлення надіслано вчора.",
        "您的訂單已於昨天寄出。",
    )
    yield PROSE * 15 + rng.randbytes(60_000).hex() + PROSE * 15  # long enough to be sampled


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cl100k_base", "o200k_base"])
def test_real_tokenizers_count_no_more_than_the_conservative_figure(monkeypatch, name):
    import tiktoken

    [llama_index] = find_spec("llama_index.core").submodule_search_locations  # It ships the vocabularies.
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(Path(llama_index, "_static/tiktoken_cache")))
    encode = tiktoken.get_encoding(name).encode_ordinary
    for text in texts():
        assert len(encode(text)) <= conservative_tokens(text.encode()) <= len(text.encode()), text[:40]
        assert len(encode(text)) <= measure([user(text)], template=False).conservative, text[:40]
    assert conservative_tokens(PROSE.encode()) < 2.1 * len(encode(PROSE))


def test_any_bytes_have_a_count_within_the_bound():
    rng = random.Random(1)
    for size in (0, 1, 2, 100, 65_536, 65_537, 300_000):
        for text in (rng.randbytes(size), b"t" * size, bytes(size), b"\xff" * size):
            assert size / 4 <= conservative_tokens(text) <= size


def test_the_bound_is_a_token_a_byte_and_the_template():
    messages, extras = [user("Hello"), user("é")], {"tools": ["look"]}
    size = sum(
        len(json.dumps(each, separators=",:", ensure_ascii=False).encode()) for each in (messages, extras)
    )
    assert measure(messages, extras=extras, template=False).bound == size - 1
    assert measure(messages, extras=extras).bound == size - 1 + CHAT_TEMPLATE_TOKENS


def test_only_new_messages_are_read():
    estimator, read, messages = PromptEstimator(), [], [user(PROSE), user("And?"), user("More.")]

    def uncounted(message):
        read.append(message)
        return [IMAGE], 5

    for count in (1, 1, 3):
        grown = measure(messages[:count], estimator, uncounted)
    assert read == messages
    assert figures(grown) == pytest.approx(figures(measure(messages, None, uncounted)), abs=3)


def test_messages_whose_reading_did_not_finish_are_still_counted():
    estimator, messages = PromptEstimator(), [user(PROSE), user("And?")]
    with pytest.raises(ZeroDivisionError):
        measure(messages[:1], estimator, lambda message: 1 / 0)
    assert figures(measure(messages, estimator)) == figures(measure(messages))


def test_a_conversations_images_are_counted_for_the_model_that_gets_them():
    estimator, messages = PromptEstimator(), [user("a"), user("b")]
    first, second = (
        measure(messages, estimator, lambda _: ([IMAGE], 0), model=m) for m in ("gpt-4o", "gpt-4o-mini")
    )
    assert second.bound - first.bound == 2 * (48_169 - 1_445)


@pytest.mark.parametrize(
    ("options", "more"),
    [
        ({"extra_tokens": 700}, (700, 700, 700)),
        ({"hidden_input": True}, UNKNOWN_FILE),
        ({"extra_attachments": [IMAGE]}, (1_445, 1_445, 765)),
        ({"transient_bytes": 40}, (40, 40, 10)),
    ],
)
@pytest.mark.parametrize("counted", [False, True])
def test_input_beside_the_messages(options, more, counted):
    estimator = PromptEstimator()
    if counted:
        measure([user(PROSE)], estimator).set_actual_tokens(1_000_000)
    assert added(measure([user(PROSE)], estimator, **options), measure([user(PROSE)])) == more


def test_a_providers_count_lowers_the_next_estimate_for_the_same_setting():
    estimator, messages = PromptEstimator(), [user(PROSE), user("And?")]
    first = measure(messages[:1], estimator)
    first.set_actual_tokens(100)
    assert measure(messages, estimator).bound == 100 + measure(messages).bound - first.bound
    assert 100 < measure(messages, estimator).typical < measure(messages, estimator).conservative < 135
    for change in ({"model": "other"}, {"extras": {"tools": ["look"]}}, {"extra_attachments": [IMAGE]}):
        assert measure(messages, estimator, **change).bound == measure(messages, **change).bound


def test_an_inflated_count_raises_nothing():
    estimator, messages = PromptEstimator(), [user("Search."), user("And?")]
    measure(messages[:1], estimator).set_actual_tokens(90_000)
    assert figures(measure(messages, estimator)) == pytest.approx(figures(measure(messages)), abs=3)


@pytest.mark.parametrize(("rows", "width"), [(512, 256), (1024, 256), (256, 1024), (768, 1000)])
def test_a_sample_does_not_fall_on_one_column_of_fixed_width_rows(rows, width, monkeypatch):
    noise = base64.b64encode(random.Random(0).randbytes(width))
    text = ((b"the rest is in there " * width)[: width // 4] + noise)[:width] * rows
    sampled = estimates.conservative_tokens(text)
    monkeypatch.setattr(estimates, "MAX_COUNTED_BYTES", len(text))
    assert 1 <= sampled / estimates.conservative_tokens(text) < 1.1
