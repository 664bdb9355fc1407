"""The mock is the reference for the other tests here, so it is checked against the clients with no Governor."""

from decimal import Decimal

import httpx
import pytest

from tests.support.providers.clients import CLIENTS, call
from tests.support.providers.clients.base import BEDROCK_MODEL, user
from tests.support.providers.generation import filler
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow  # The first use of a client imports its library.

CHAT_CLIENTS = [name for name, client in CLIENTS.items() if not client.embeds]
# LangChain's models, one for each wire format, read tool calls and usage into one shape.
FORMATS = [name for name, client in CLIENTS.items() if client.wrappable]
TOOL = {"name": "weather", "description": "A forecast.", "parameters": {"type": "object", "properties": {}}}
WEATHER = ("weather", {"city": "Lisbon " * 40})


@pytest.mark.parametrize(
    ("name", "mode"), [(name, mode) for name in CHAT_CLIENTS for mode in CLIENTS[name].modes()]
)
def test_a_reply_ends_at_the_limit(provider, name, mode):
    provider.default = Reply(tokens=100)
    client = CLIENTS[name](provider, max_tokens=30)

    if not client.accepts_truncation:
        with pytest.raises(Exception, match="max_output_tokens"):
            call(client, mode)
    else:
        assert call(client, mode).text == filler(30)

    assert [(request.output_tokens, request.truncated) for request in provider.requests] == [(30, True)]


def read(model, streamed):
    if not streamed:
        return model.invoke("Is it raining? " * 100)
    first, *rest = model.stream("Is it raining? " * 100)
    return first + rest


@pytest.mark.parametrize("streamed", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("name", FORMATS)
class TestEachFormat:
    def test_a_tool_call_and_its_usage_are_read(self, provider, name, streamed):
        provider.default = Reply(tool=WEATHER, reasoning=7)
        fields = {"stream_usage": True} if name == "ChatOpenAI" else {}
        model = CLIENTS[name](provider).build(**fields)

        message = read(model.bind_tools([TOOL]), streamed)

        assert [(call["name"], call["args"]) for call in message.tool_calls] == [WEATHER]
        assert message.usage_metadata["total_tokens"] == provider.tokens

    def test_the_limit_cuts_off_a_tool_call(self, provider, name, streamed):
        provider.default = Reply(tool=WEATHER)

        message = read(CLIENTS[name](provider, max_tokens=20).build().bind_tools([TOOL]), streamed)

        assert WEATHER[1] not in [call["args"] for call in message.tool_calls]
        assert [(request.output_tokens, request.truncated) for request in provider.requests] == [(20, True)]

    def test_an_error_status_is_raised_and_not_billed(self, provider, name, streamed):
        provider.default = Reply(status=429)

        with pytest.raises(Exception, match="Too Many Requests"):
            read(CLIENTS[name](provider).build(), streamed)

        assert provider.usd == 0


@pytest.mark.parametrize("name", ["ChatOpenAI", "ChatAnthropic", "Gemini SDK", "boto3, Converse", "ollama"])
def test_an_error_inside_a_stream_is_raised_and_billed(provider, name):
    provider.default = Reply(stream_error=503)

    with pytest.raises(Exception, match="Service Unavailable"):
        CLIENTS[name](provider).stream()

    assert provider.requests[0].output_tokens == 20


@pytest.mark.parametrize("mode", ["invoke", "stream"])
@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(hang=True), httpx.ReadTimeout),
        (Reply(drop=True), httpx.RemoteProtocolError),
        (Reply(cut=True), httpx.RemoteProtocolError),
        (Reply(status=504, billed=True), httpx.HTTPStatusError),
    ],
    ids=["hang", "drop", "cut", "gateway"],
)
def test_a_billed_failure(provider, reply, error, mode):
    provider.script(reply)

    with pytest.raises(error):
        call(CLIENTS["httpx"](provider, timeout=0.5 if reply.hang else 30), mode)

    assert provider.requests[0].output_tokens == 20


def test_the_bill_has_a_rate_for_each_kind_of_token(provider):
    cached = {"cache_read": 500, "cache_write": 200, "cache_write_1h": 100}
    provider.script(Reply(tokens=50, model="claude-haiku-4-5", fee=Decimal("0.01"), gzip=True, **cached))

    [message] = CLIENTS["Anthropic SDK"](provider).invoke("four" * 999).data

    assert (message["model"], message["usage"]["input_tokens"]) == ("claude-haiku-4-5-20251001", 200)
    assert provider.tokens == 1050
    assert provider.usd == Decimal("0.01") + Decimal(200 + 50 + 250 + 200 + 250) / 1_000_000


def thinking(budget):
    return {
        "model": "claude-sonnet-4-6",
        "max_tokens": 2000,
        "thinking": {"type": "enabled", "budget_tokens": budget},
    }


@pytest.mark.parametrize(
    ("path", "valid", "change"),
    [
        ("/v1/chat/completions", {"model": "gpt-4o", "max_tokens": 16_384}, {"max_tokens": 16_385}),
        ("/v1/chat/completions", {"model": "gpt-4o", "max_tokens": 50}, {"model": "gpt-5"}),
        (
            "/openai/deployments/support-chat/chat/completions",
            {"max_tokens": 50},
            {"max_completion_tokens": 50},
        ),
        ("/v1/responses", {"model": "gpt-4o", "max_output_tokens": 16}, {"max_output_tokens": 15}),
        ("/v1/messages", thinking(1024), thinking(1023)),
        ("/v1/messages", thinking(1999), thinking(2000)),
        ("/mistral/v1/chat/completions", {"model": "mistral-large-2411"}, {"max_completion_tokens": 50}),
        (
            "/mistral/v1/chat/completions",
            {"model": "mistral-large-2411", "stream": True},
            {"stream_options": {"include_usage": True}},
        ),
    ],
)
def test_an_invalid_request_is_rejected(provider, path, valid, change):
    bodies = [{"messages": user("Hello")} | body for body in (valid, valid | change)]

    accepted, rejected = [httpx.post(provider.url + path, json=body) for body in bodies]

    assert accepted.is_success
    assert rejected.status_code == (422 if "mistral" in path else 400)
    assert provider.usd == provider.requests[0].usd


def test_a_body_that_changed_after_signing_is_rejected(provider):
    CLIENTS["boto3, Converse"](provider, max_tokens=500).invoke()
    [signed] = provider.requests
    url = f"{provider.url}/model/{BEDROCK_MODEL}/converse"

    statuses = [
        httpx.post(url, content=body, headers=signed.headers).status_code
        for body in (signed.raw, signed.raw.replace(b"500", b"100"))
    ]

    assert statuses == [200, 403]
