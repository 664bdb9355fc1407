"""Bodies pass through as they come, and a stream is charged for what is known of it."""

import gc
import json
import threading
import tracemalloc
from decimal import Decimal

import httpx
import pytest
import requests
import urllib3

from governor import RunStopped
from tests.adapters.http.builders import (
    CHAT,
    HI,
    capped,
    chat_model,
    in_node,
    model_steps,
    sdk,
    spent,
    tenant_cap,
)
from tests.core.engine.pipeline.builders import failures
from tests.support.providers.clients import CLIENTS, call
from tests.support.providers.reply import Reply
from tests.support.redis import wait_until

BODY = {"model": "gpt-4o", "messages": HI, "stream": True}


def open_stream(provider, **options):
    return sdk(provider).chat.completions.create(**BODY | options)


def test_chunks_arrive_before_the_body_has_ended(provider):
    provider.default = Reply(tokens=200, pause=(rest := threading.Event()))
    with (gov := capped()).run():
        chunks = iter(open_stream(provider))
        assert next(chunks).choices
        rest.set()
        assert all(chunk.choices for chunk in chunks)  # The usage that Governor asked for is not passed on.
    assert spent(gov).usd == provider.usd


def test_usage_that_the_client_asks_for_is_passed_on(provider):
    with capped().run():
        *_, last = open_stream(provider, stream_options={"include_usage": True})
    assert last.usage.total_tokens == provider.tokens


@pytest.mark.parametrize("name", [CHAT, "requests", "aiohttp"])
def test_a_compressed_body_is_read(provider, name):
    provider.default, client = Reply(gzip=True), CLIENTS[name]
    for mode in client.modes():
        with (gov := capped()).run():
            assert call(client(provider), mode).text
        assert spent(gov).usd == provider.requests[-1].usd


def test_a_large_body_is_read_without_being_kept():
    def body():
        yield b'{"object": "list", "data": ['
        for _ in range(300):
            yield b'{"embedding": [' + b"0.0123456," * 10_000 + b"0]},"
        yield b'{}], "model": "text-embedding-3-small", "usage": {"prompt_tokens": 300, "total_tokens": 300}}'

    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, content=body())))
    request = {"model": "text-embedding-3-small", "input": ["word"] * 300}
    with (
        (gov := capped()).run(),
        client.stream("POST", "http://127.0.0.1/v1/embeddings", json=request) as response,
    ):
        tracemalloc.start()
        size, peak = sum(map(len, response.iter_bytes())), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < size / 4
    assert (spent(gov).tokens, model_steps(gov)[0].cost.estimated) == (300, False)


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_events_are_found_however_the_bytes_are_split(size, newline):
    text = {"choices": [{"index": 0, "delta": {"content": "預算"}, "finish_reason": "stop"}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2}}
    lines = [
        f"data: {json.dumps(text, ensure_ascii=False)}",
        f"data:{json.dumps(usage)}",
        ": ping",
        "data: [DONE]",
    ]
    data = "".join(line + 2 * newline for line in lines).encode()
    chunks = (data[at : at + size] for at in range(0, len(data), size))
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, content=chunks)))
    with (gov := capped()).run():
        seen = client.post("http://127.0.0.1/v1/chat/completions", json=BODY).text
    assert list(filter(None, seen.splitlines())) == [lines[0], *lines[2:]]
    assert spent(gov).tokens == 11


def closed(provider):
    with open_stream(provider) as stream:
        next(stream), next(stream)


def dropped(provider):
    stream = open_stream(provider)
    next(stream), next(stream)


def anthropic_closed(provider):
    client = CLIENTS["Anthropic SDK"](provider).sync_sdk
    with client.messages.stream(model="claude-sonnet-4-6", max_tokens=60_000, messages=HI) as stream:
        next(iter(stream.text_stream))


def requests_dropped(provider):
    next(requests.post(f"{provider.url}/v1/chat/completions", json=BODY, stream=True).iter_lines())


def langchain_dropped(provider):
    chunks = chat_model(provider).stream("Hi")
    next(chunks), next(chunks)


@pytest.mark.parametrize("abandon", [closed, dropped, anthropic_closed, requests_dropped, langchain_dropped])
@pytest.mark.parametrize("where", ["node", "block"])
def test_an_abandoned_stream_is_charged_for_what_was_seen(provider, abandon, where):
    provider.default, gov = Reply(tokens=40, pause=threading.Event()), tenant_cap()
    if where == "node":
        in_node(gov, lambda: abandon(provider)).invoke({})
    else:
        with gov.run():
            abandon(provider)
    [step] = model_steps(gov)
    assert (step.status, step.cost.estimated) == ("cancelled", True)
    assert 0 < step.cost.usd == spent(gov).usd < Decimal("0.002")


@pytest.mark.parametrize("name", [CHAT, "Gemini SDK"])
async def test_an_abandoned_async_stream_is_charged_for_what_was_seen(provider, name):
    provider.default, gov = Reply(tokens=40, pause=threading.Event()), tenant_cap()
    client = CLIENTS[name](provider)
    async with gov.run():
        async for _ in await client.send(client.async_sdk, "Hi", True):
            break
    await client.aclose()
    [step] = model_steps(gov)
    assert step.cost.estimated and 0 < step.cost.usd < Decimal("0.002")


def test_a_stream_that_is_read_after_its_run_is_charged_in_full(provider):
    provider.default = Reply(tokens=500)
    with (gov := tenant_cap()).run() as run:
        stream = open_stream(provider)
    list(stream)
    assert run.report.spent.usd == provider.usd
    wait_until(lambda: spent(gov).usd == provider.usd, "the stored total")


def test_a_stream_that_is_never_read_gives_its_hold_back(provider):
    with (gov := capped()).run() as run:
        open_stream(provider)
    gc.collect()
    wait_until(lambda: run.report.steps, "its step")
    assert 0 < run.report.spent.usd < Decimal("0.002")
    gov.close()


@pytest.mark.timeout(25)  # less than the wait for a hold
def test_the_reader_of_a_stream_can_make_other_calls(provider):
    with (gov := capped()).run():
        for _ in open_stream(provider, model="gpt-5"):
            sdk(provider).chat.completions.create(model="gpt-5", messages=HI)
    assert spent(gov).usd == provider.usd


@pytest.mark.parametrize("name", [CHAT, "Anthropic SDK", "boto3, Converse"])
def test_an_error_inside_a_stream_gets_its_code_and_is_charged_for_what_was_seen(provider, name):
    provider.default = Reply(tokens=40, stream_error=503)
    with pytest.raises(Exception) as raised, (gov := capped()).run():
        CLIENTS[name](provider).stream()
    assert not isinstance(raised.value, RunStopped)
    assert failures(gov) == [("NETWORK_ERROR", "raise")]
    assert model_steps(gov)[0].cost.estimated and 0 < spent(gov).usd < Decimal("0.002")


def test_reading_on_after_the_run_has_ended_is_warned_of(provider):
    provider.default = Reply(tokens=200, pause=(rest := threading.Event()))
    with capped().run():
        next(stream := open_stream(provider))
    rest.set()
    with pytest.warns(UserWarning, match="read in part"):
        assert list(stream)


def test_a_response_that_cannot_be_read_reaches_its_client_and_is_charged_at_its_hold():
    garbled = httpx.Response(
        200, content=bytes(64), headers={"content-type": "application/vnd.amazon.eventstream"}
    )
    client = httpx.Client(transport=httpx.MockTransport(lambda request: garbled))
    with (gov := capped()).run():
        response = client.post("http://127.0.0.1/v1/chat/completions", json=BODY | {"max_tokens": 500})
    assert (response.content, model_steps(gov)[0].cost.output_tokens) == (bytes(64), 500)


@pytest.mark.slow
@pytest.mark.timeout(25)  # less than the wait for a hold
async def test_streams_that_are_dropped_do_not_block_the_next(provider):
    provider.default, client = Reply(tokens=40, pause=threading.Event()), CLIENTS[CHAT](provider)
    async with (gov := capped(total=0.15)).run():
        for _ in range(4):
            async for _ in await client.send(client.async_sdk, "Hi", True):
                break
    await client.aclose()
    assert len(provider.requests) == 4 and spent(gov).usd < Decimal("0.01")


@pytest.mark.slow
@pytest.mark.timeout(25)
def test_several_streams_can_be_opened_before_any_is_read(provider):
    with (gov := capped(total=0.15)).run():
        assert all(map(list, [open_stream(provider) for _ in range(3)]))
    assert spent(gov).usd == provider.usd


def test_retries_inside_urllib3_are_warned_of(provider):
    session = requests.Session()
    session.mount(
        "http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(3, allowed_methods=None))
    )
    with pytest.warns(UserWarning, match="allowed_methods"), capped().run():
        session.post(f"{provider.url}/v1/chat/completions", json=BODY)
