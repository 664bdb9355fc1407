import asyncio
import errno
import socket
import ssl
import time
import urllib.error
import urllib.request
from datetime import timedelta
from email.utils import formatdate
from functools import partial
from types import SimpleNamespace

import aiohttp
import anyio
import httpx
import httpx2
import pytest
import requests
from langchain_core import exceptions as lc

from governor.errors import ProtocolError
from governor.failures.classify import classify_error, may_be_billed, retry_after, sdk_would_retry
from tests.support.openai_server import Reply


def raised(function, *args):
    with pytest.raises(Exception) as caught:
        function(*args)
    return caught.value


def with_urllib(url, timeout):
    with urllib.request.urlopen(url, b"{}", timeout) as response:
        response.read()


def with_library(library, url, timeout):
    library.post(url, json={}, timeout=timeout).raise_for_status()


def with_aiohttp(url, timeout):
    async def post():
        async with aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(timeout), raise_for_status=True
        ) as session:
            await (await session.post(url, json={})).read()

    asyncio.run(post())


@pytest.fixture(
    params=[with_urllib, with_aiohttp, *(partial(with_library, each) for each in (requests, httpx, httpx2))],
    ids=["urllib", "aiohttp", "requests", "httpx", "httpx2"],
)
def client(request):
    return request.param


@pytest.fixture
def refusing_url():
    with socket.socket() as bound:  # ours, and never listening
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


ANSWERS = pytest.mark.parametrize(
    ("reply", "code", "billed"),
    [
        (Reply(status=404), "EXECUTION_ERROR", False),
        (Reply(status=429), "RATE_LIMITED", False),
        (Reply(status=503), "NETWORK_ERROR", False),
        (Reply(status=504), "TIMEOUT", True),
        (Reply("Late.", delay=30), "TIMEOUT", True),
        (Reply("Lost.", drop=True), "NETWORK_ERROR", True),
        (Reply("Half.", cut=True), "NETWORK_ERROR", True),
    ],
    ids=["404", "429", "503", "504", "slow", "dropped", "cut"],
)


@ANSWERS
def test_an_http_clients_errors(client, openai_server, reply, code, billed):
    error = raised(client, openai_server([reply]).url, 0.1 if reply.delay else 30)
    assert (classify_error(error), may_be_billed(error)) == (code, billed)


@ANSWERS
@pytest.mark.parametrize("method", ["invoke", "stream"])
def test_a_chat_models_errors(drive, method, openai_server, reply, code, billed):
    model = openai_server([reply]).model(max_retries=0, timeout=0.2 if reply.delay else 30)
    error = raised(getattr(drive, method), model, "Go.")
    assert (classify_error(error), may_be_billed(error)) == (code, billed)


def test_a_refused_connection(client, refusing_url):
    error = raised(client, refusing_url, 30)
    assert (classify_error(error), may_be_billed(error)) == ("NETWORK_ERROR", False)


def test_a_chat_models_refused_connection(drive, openai_server, refusing_url):
    error = raised(drive.invoke, openai_server([]).model(base_url=refusing_url, max_retries=0), "Go.")
    assert (classify_error(error), may_be_billed(error), sdk_would_retry(error)) == (
        "NETWORK_ERROR",
        False,
        True,
    )


def test_retry_after_is_read_from_each_client(client, openai_server):
    server = openai_server([Reply(status=429, headers={"Retry-After": 7})])
    assert retry_after(raised(client, server.url, 30)) == 7


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"Retry-After": "0"}, 0),
        ({"Retry-After": "9", "retry-after-ms": "1500"}, 1.5),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *[({"Retry-After": nonsense}, None) for nonsense in ("soon", "-1", "nan", "inf", "")],
    ],
)
def test_the_forms_of_retry_after(openai_server, headers, seconds):
    model = openai_server([Reply(status=429, headers=headers)]).model(max_retries=0)
    assert retry_after(raised(model.invoke, "Go.")) == seconds


def test_retry_after_as_a_date(openai_server):
    server = openai_server(
        [Reply(status=503, headers={"Retry-After": formatdate(time.time() + 600, usegmt=True)})]
    )
    assert retry_after(raised(with_urllib, server.url, 30)) == pytest.approx(600, abs=60)


@pytest.mark.parametrize("hint", [3, "3", timedelta(seconds=3)])
def test_retry_after_as_an_attribute(hint):
    error = RuntimeError()
    error.retry_after = hint
    assert retry_after(error) == 3


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        *[(status, {}) for status in (400, 401, 403, 404, 408, 409, 422, 429, 500, 501, 529)],
        (400, {"x-should-retry": "true"}),
        (500, {"x-should-retry": "false"}),
        (429, {"retry-after-ms": 3_600_000}),
        (503, {"retry-after-ms": 121_000}),
    ],
)
def test_it_retries_what_the_openai_sdk_does(openai_server, status, headers):
    server = openai_server(lambda body: Reply(status=status, headers={"retry-after-ms": 1} | headers))
    error = raised(server.model(max_retries=1).invoke, "Go.")
    assert sdk_would_retry(error) is (len(server.requests) == 2)


def test_an_exhausted_quota_is_not_a_rate_limit(openai_server):
    model = openai_server([Reply(status=429, code="insufficient_quota")]).model(max_retries=0)
    error = raised(model.invoke, "Go.")
    assert (classify_error(error), sdk_would_retry(error), may_be_billed(error)) == (
        "EXECUTION_ERROR",
        False,
        False,
    )


@pytest.mark.parametrize(
    ("kind", "code", "retried", "billed"),
    [
        (lc.ModelAuthenticationError, "EXECUTION_ERROR", False, False),
        (lc.ContextOverflowError, "EXECUTION_ERROR", False, False),
        (lc.ModelRefusalError, "EXECUTION_ERROR", False, True),
        (lc.ModelRateLimitError, "RATE_LIMITED", True, False),
        (lc.ModelAPIError, "NETWORK_ERROR", True, True),
        (lc.ModelConnectionError, "NETWORK_ERROR", True, True),
        (lc.IncompleteStreamError, "NETWORK_ERROR", True, True),
        (lc.ModelTimeoutError, "TIMEOUT", True, True),
        (asyncio.CancelledError, "EXECUTION_ERROR", False, True),
        (ValueError, "EXECUTION_ERROR", False, True),
    ],
)
def test_errors_that_carry_no_response(kind, code, retried, billed):
    assert (classify_error(kind()), sdk_would_retry(kind()), may_be_billed(kind())) == (code, retried, billed)


class McpError(Exception):
    """Shaped like the MCP client's error."""

    def __init__(self, code, message):
        self.error = SimpleNamespace(code=code, message=message)


class Awkward(Exception):
    status = "failed"

    @property
    def response(self):
        raise RuntimeError("There is none.")


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (TimeoutError(), "TIMEOUT"),
        (ConnectionResetError(), "NETWORK_ERROR"),
        (socket.gaierror(), "NETWORK_ERROR"),
        (ssl.SSLEOFError(), "NETWORK_ERROR"),
        (OSError(errno.ENETUNREACH, "no route"), "NETWORK_ERROR"),
        (urllib.error.URLError(TimeoutError()), "TIMEOUT"),
        (anyio.ClosedResourceError(), "NETWORK_ERROR"),
        (ExceptionGroup("", [ExceptionGroup("", [anyio.BrokenResourceError()])]), "NETWORK_ERROR"),
        (McpError(-32000, "Connection closed"), "NETWORK_ERROR"),
        (McpError(408, "Timed out"), "TIMEOUT"),
        (McpError(-32000, "No such file"), "EXECUTION_ERROR"),
        (ExceptionGroup("", [KeyError()]), "EXECUTION_ERROR"),
        (FileNotFoundError(), "EXECUTION_ERROR"),
        (PermissionError(), "EXECUTION_ERROR"),
        (urllib.error.URLError(FileNotFoundError()), "EXECUTION_ERROR"),
        (requests.exceptions.MissingSchema(), "EXECUTION_ERROR"),
        (ProtocolError(), "EXECUTION_ERROR"),
        (Awkward(), "EXECUTION_ERROR"),
    ],
)
def test_other_errors(error, code):
    assert (classify_error(error), retry_after(error)) == (code, None)


def test_a_cause_counts_even_in_a_cycle_but_an_error_being_handled_does_not():
    wrapper, bug = RuntimeError(), KeyError()
    wrapper.__cause__ = bug.__context__ = TimeoutError()
    wrapper.__cause__.__cause__ = wrapper
    assert (classify_error(wrapper), classify_error(bug)) == ("TIMEOUT", "EXECUTION_ERROR")


def test_a_group_may_be_billed_if_any_part_may():
    assert may_be_billed(ExceptionGroup("", [ConnectionRefusedError(), TimeoutError()]))
    assert not may_be_billed(ExceptionGroup("", [ConnectionRefusedError()]))
