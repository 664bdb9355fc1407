"""The exceptions of each provider's real client get the same code for the same event."""

import json
import socket
from types import SimpleNamespace

import pytest

from governor.failures.classify import (
    classify_error,
    is_client_error,
    is_gateway_timeout,
    may_be_billed,
    retry_after,
    sdk_would_retry,
)
from governor_http.formats.base import ProviderError
from tests.support.providers.clients import CLIENTS, call
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow  # The first use of each client imports it.

MAIN = (
    *(
        "ChatOpenAI",
        "ChatOpenAI, Responses",
        "ChatAnthropic",
        "ChatGoogleGenerativeAI",
        "ChatBedrockConverse",
    ),
    *("ChatBedrock", "ChatOllama", "ChatMistralAI"),
)
NAMES = [name for name in CLIENTS if name in MAIN or "SDK" in name or "boto3" in name or name == "ollama"]
RETRY_INFO = {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [{}, {"retryDelay": "3.5s"}]}}


def errors(provider, name, reply, modes=("invoke", "astream"), **options):
    provider.default = reply
    for mode in [mode for mode in modes if mode in CLIENTS[name].modes()] or CLIENTS[name].modes()[:1]:
        with pytest.raises(Exception) as caught:
            call(CLIENTS[name](provider, **options), mode)
        yield caught.value


def verdicts(*args, **options):
    return {(classify_error(error), may_be_billed(error)) for error in errors(*args, **options)}


@pytest.mark.parametrize("name", NAMES)
def test_a_status_or_a_lost_connection(provider, name):
    for reply, verdict in [
        (Reply(status=400), ("EXECUTION_ERROR", False)),
        (Reply(status=403), ("EXECUTION_ERROR", False)),
        (Reply(status=429), ("RATE_LIMITED", False)),
        (Reply(status=503), ("NETWORK_ERROR", False)),
        (Reply(status=504), ("TIMEOUT", True)),
        (Reply(drop=True), ("NETWORK_ERROR", True)),
        (Reply(cut=True), ("NETWORK_ERROR", True)),
    ]:
        assert verdicts(provider, name, reply) == {verdict}, reply


@pytest.mark.parametrize("name", NAMES)
def test_a_refused_connection_is_not_billed(provider, name):
    with socket.socket() as bound:  # ours, and never listening
        bound.bind(("127.0.0.1", 0))
        nowhere = SimpleNamespace(url=f"http://127.0.0.1:{bound.getsockname()[1]}")
        assert verdicts(nowhere, name, None) == {("NETWORK_ERROR", False)}


@pytest.mark.parametrize("name", [name for name in MAIN if name != "ChatMistralAI"])  # It ignores the event.
@pytest.mark.parametrize(
    ("status", "code"), [(429, "RATE_LIMITED"), (500, "NETWORK_ERROR"), (503, "NETWORK_ERROR")]
)
def test_an_error_inside_a_stream_may_be_billed(provider, name, status, code):
    code = "NETWORK_ERROR" if name == "ChatOllama" else code  # Its event has only a message.
    assert verdicts(provider, name, Reply(stream_error=status), ("stream", "astream")) == {(code, True)}


def test_an_overloaded_event_is_not_one_that_the_sdk_retries(provider):
    [error] = errors(provider, "Anthropic SDK", Reply(stream_error=529), ["stream"])
    assert (classify_error(error), sdk_would_retry(error)) == ("NETWORK_ERROR", False)


@pytest.mark.parametrize(
    ("name", "error", "code"),
    [
        ("ChatOpenAI", {"code": 429, "message": "Busy."}, "RATE_LIMITED"),  # as OpenRouter sends them
        ("ChatOpenAI", {"code": 502, "message": "Down."}, "NETWORK_ERROR"),
        ("ChatOpenAI", {"code": 403, "message": "Flagged."}, "EXECUTION_ERROR"),
        ("ChatOpenAI, Responses", {"code": "server_error", "message": "Down."}, "NETWORK_ERROR"),
        ("ChatOpenAI, Responses", {"code": "rate_limit_exceeded", "message": "Busy."}, "RATE_LIMITED"),
    ],
)
def test_an_error_inside_a_body(provider, name, error, code):
    assert verdicts(provider, name, Reply(extra={"error": error}), ["invoke"]) == {(code, True)}


def test_geminis_retry_delay(provider):
    found = errors(provider, "ChatGoogleGenerativeAI", Reply(status=429, error=RETRY_INFO))
    assert list(map(retry_after, found)) == [3.5, 3.5]


def test_bedrocks_headers_and_error_codes(provider):
    throttled = Reply(status=400, headers={"x-amzn-ErrorType": "ThrottlingException", "Retry-After": 4})
    [error] = errors(provider, "ChatBedrockConverse", throttled, ["invoke"])
    assert (classify_error(error), retry_after(error), is_client_error(error)) == ("RATE_LIMITED", 4, False)
    late = Reply(status=408, headers={"x-amzn-ErrorType": "ModelTimeoutException"})
    assert verdicts(provider, "ChatBedrockConverse", late) == {("TIMEOUT", True)}


@pytest.mark.parametrize(
    "name", ["ChatBedrockConverse", "ChatGoogleGenerativeAI", "ChatOllama", "ChatMistralAI"]
)
def test_a_read_timeout_may_be_billed(provider, name):
    assert verdicts(provider, name, Reply(hang=True), ["invoke"], timeout=1) == {("TIMEOUT", True)}


def test_a_request_that_botocore_will_not_send_is_not_billed(provider):
    with pytest.raises(Exception, match="Parameter validation") as caught:
        CLIENTS["ChatBedrockConverse"](provider).chat.client.converse(modelId=1)
    assert not may_be_billed(caught.value)


@pytest.mark.parametrize(
    "encode", [lambda body: body, json.dumps, lambda body: [body]], ids=["parsed", "text", "list"]
)
def test_the_body_of_a_provider_error(encode):
    quota = ProviderError(429, encode({"error": {"type": "insufficient_quota"}}))
    assert (classify_error(quota), may_be_billed(quota), sdk_would_retry(quota)) == (
        "EXECUTION_ERROR",
        False,
        False,
    )
    busy = ProviderError(429, encode(RETRY_INFO))
    assert (classify_error(busy), retry_after(busy)) == ("RATE_LIMITED", 3.5)


@pytest.mark.parametrize(
    "body", ["<html>", b"\xff", None, [], [[]], 7, {"error": "x"}, {"error": {"code": [], "details": 1}}]
)
@pytest.mark.parametrize(("status", "code"), [(502, "NETWORK_ERROR"), (504, "TIMEOUT"), (524, "TIMEOUT")])
def test_any_other_body_leaves_the_status_to_decide(body, status, code):
    error = ProviderError(status, body, {"retry-after": "2"})
    assert (classify_error(error), retry_after(error)) == (code, 2)
    assert is_gateway_timeout(error) is may_be_billed(error) is (code == "TIMEOUT")


@pytest.mark.parametrize(
    "error", [ValueError("bad key: server_error: x"), ValueError({"code": 503}), KeyError("api_error:")]
)
def test_an_applications_own_error_is_not_taken_for_a_providers(error):
    assert classify_error(error) == "EXECUTION_ERROR"
