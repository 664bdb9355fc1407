"""Every request goes to a loopback server that the test starts, and no name is looked up outside it."""

import asyncio
import base64
import gzip
import html
import json
import socket
import ssl
import subprocess
import threading
import time
import tracemalloc
from contextlib import ExitStack, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
from langchain.agents import create_agent

from governor import Governor, ProtocolError, testing
from governor.operations import http_get
from governor.operations.builtin.http import get as get_module
from governor.telemetry.redaction import Redactor
from governor.util.serialization import canonical_json

JSON = {"Content-Type": "application/json"}


class Site(ThreadingHTTPServer):
    """Gives its replies in turn, and then the last again. One is (status, headers, body), or writes itself."""

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), Handler)
        self.replies, self.seen, self.hung_up = list(replies), [], threading.Event()
        self.url = self.at("127.0.0.1")

    def at(self, host, scheme="http"):
        return f"{scheme}://{host}:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.seen.append(self)
        reply = site.replies[min(len(site.seen), len(site.replies)) - 1]
        with suppress(OSError):
            if callable(reply):
                reply(self.wfile.write)
            else:
                status, headers, body = reply
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)
            return
        site.hung_up.set()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(*replies, tls=None):
            site = stack.enter_context(Site(*replies))
            site.socket = tls.wrap_socket(site.socket, server_side=True) if tls else site.socket
            threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(site.shutdown)
            return site

        yield serve


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    """A resolver that knows names under .test as this machine, and reads numbers as the system's does."""
    real, names = socket.getaddrinfo, []

    def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
        name = host.decode() if isinstance(host, bytes) else host
        if name.endswith(".test"):
            names.append(name)
            time.sleep(0.6 if name == "slow.test" else 0)
            name = "127.0.0.1"
        return real(name, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names


def get(**settings):
    return http_get(**{"allow_private": ["127.0.0.1"], "backoff_seconds": 0, **settings})


def ok(body=b"fine", **headers):
    return 200, {name.replace("_", "-"): value for name, value in headers.items()}, body


def to(location):
    return 302, {"Location": location}, b""


@pytest.mark.parametrize(
    ("reply", "data"),
    [
        ((200, JSON, b'{"usd": 1.1}'), {"usd": 1.1}),
        (ok(b'\xef\xbb\xbf["\xc3\xa9"]', content_type="Application/Geo+JSON; charset=utf-8"), ["é"]),
        (ok(b"caf\xe9", content_type="text/plain; charset=ISO-8859-1"), "café"),
        (ok(b"\xef\xbb\xbfa,b", content_type="text/csv"), "a,b"),
        (ok(b"12", content_type="text/plain"), "12"),
        (ok(gzip.compress(b"one ") + gzip.compress(b"two"), content_encoding="gzip"), "one two"),
        ((204, JSON, b""), ""),
    ],
)
def test_the_body_is_the_data(serve, call, reply, data):
    assert call(get(), url=serve(reply).url) == {"status": "success", "data": data}


@pytest.mark.parametrize(
    ("reply", "code", "words"),
    [
        ((200, JSON, b"<html>"), "OUTPUT_INVALID", "says that it is JSON"),
        (ok(b"\x89PNG\r\n\x1a\n\0\0", content_type="image/png"), "OUTPUT_INVALID", "image/png"),
        (
            ok(gzip.compress(b"cut short")[:-9], content_encoding="gzip"),
            "OUTPUT_INVALID",
            "cannot be decompressed",
        ),
        (ok(content_encoding="gzip, gzip"), "OUTPUT_INVALID", "only gzip"),
        (ok(content_length="100"), "NETWORK_ERROR", "complete message"),
        ((404, {}, b"No such\n ticker"), "EXECUTION_ERROR", "404 Not Found: No such ticker"),
        ((503, {}, b""), "NETWORK_ERROR", "503 Service Unavailable"),
        ((304, {}, b""), "EXECUTION_ERROR", "304"),
        (to("/again"), "OUTPUT_INVALID", "More than 10 redirects"),
        (to("file:///notes.txt"), "TOOL_CALL_INVALID", "starts with http"),
        (to("http://127.0.0.1:port/"), "OUTPUT_INVALID", "not a URL"),
    ],
)
def test_a_bad_answer_has_a_code(serve, failure, reply, code, words):
    said = failure(get(retries=0), url=serve(reply).url + "/?key=hunter2")
    assert said.startswith(code)
    assert words in said
    assert "hunter2" not in said


def test_params_join_the_query_as_it_was_written(serve):
    site = serve(ok())
    get()(url=f" {site.url}/café menu?sig=a%2Cb+c&x ", params={"q": "a&b=c", "n": [1, 2], "all": True})
    assert site.seen[0].path == "/caf%C3%A9%20menu?sig=a%2Cb+c&x&q=a%26b%3Dc&n=1&n=2&all=true"


def test_a_bad_call_sends_nothing(serve):
    site = serve(ok())
    port = site.server_port
    for args in (
        {"url": ""},
        {"url": f"127.0.0.1:{port}"},
        {"url": f"ftp://127.0.0.1:{port}"},
        {"url": f"http://127.0.0.1:{port + 2**16}"},
        {"url": f"http://me:hunter2@127.0.0.1:{port}"},
        {"url": f"{site.url}/a\r\nb"},
        {"url": f"{site.url}/\ud800"},
        {"url": site.url, "headers": {"Host": "other.test"}},
        {"url": site.url, "headers": {"X-Key": "hunter2\r\nX-More: 1"}},
        {"url": site.url, "headers": {"X-Key: hunter2": ""}},
        {"url": site.url, "method": "POST"},
    ):
        answer = get()(**args)
        assert (answer["code"], "hunter2" in answer["error_message"]) == ("TOOL_CALL_INVALID", False), answer
    assert site.seen == []


# Allowed destinations


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "shop.test", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]"]
)
def test_this_machine_is_refused_however_it_is_spelt(serve, failure, host):
    site = serve(ok())
    assert "is at a loopback address" in failure(http_get(), url=site.at(host))
    assert site.seen == []


def test_the_address_that_was_checked_is_the_one_used(serve, call, looked_up):
    site = serve(ok())
    assert call(http_get(allow_private=True), url=site.at("shop.test"))["data"] == "fine"
    assert looked_up == ["shop.test"]
    assert site.seen[0].headers.get_all("Host") == [f"shop.test:{site.server_port}"]


def test_every_address_is_checked_and_each_is_tried(serve, monkeypatch):
    async def two(host):
        return ["127.0.0.2", "127.0.0.1"]

    site = serve(ok())
    monkeypatch.setattr(get_module, "_resolve", two)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.2", site.server_port))
        assert get(allow_private="127.0.0.2")(url=site.at("shop.test"))["code"] == "TOOL_CALL_INVALID"
        assert get(allow_private=True, retries=0)(url=site.at("shop.test"))["data"] == "fine"


def test_an_unknown_host_is_a_network_error():
    answer = get()(url="http://nowhere.invalid/")
    assert answer["code"] == "NETWORK_ERROR"
    assert "Cannot find the host nowhere.invalid" in answer["error_message"]


def test_a_certificate_is_checked_against_the_name(serve, monkeypatch):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    subject = ["-subj", "/CN=shop.test", "-addext", "subjectAltName=DNS:shop.test"]
    subprocess.run(["openssl", *request.split(), *subject], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    site = serve(ok(), tls=tls)
    assert "certificate" in get(retries=0)(url=site.at("shop.test", "https"))["error_message"]
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    assert get()(url=site.at("shop.test", "https"))["data"] == "fine"
    assert "mismatch" in get(retries=0)(url=site.at("other.test", "https"))["error_message"]


@pytest.mark.parametrize(
    ("own", "protocols"), [(["shop.test"], None), (None, ["shop.test"]), (["shop.test"], ["*"])]
)
def test_allowed_domains_are_checked_on_each_redirect(serve, failure, governor, looked_up, own, protocols):
    other = serve(ok())
    site = serve(to("/next"), to(other.at("other.test")))
    with governor({"tools": {"http_get": {"constraints": {"allowed_domains": protocols}}}}).run():
        said = failure(get(allowed_domains=own), url=site.at("shop.test"))
    assert "A redirect to `http://other.test" in said
    assert "outside the allowed_domains (shop.test)" in said
    assert (len(site.seen), other.seen, "other.test" in looked_up) == (2, [], False)


def test_a_redirect_is_checked_against_allow_private_too(serve):
    with socket.socket() as other:
        other.bind(("127.0.0.2", 0))
        site = serve(to(f"http://127.0.0.2:{other.getsockname()[1]}/"))
        assert "is at a loopback address" in get()(url=site.url)["error_message"]


def test_only_a_proxy_that_is_given_is_used(serve, monkeypatch):
    site, proxy = serve(ok(b"direct")), serve(ok(b"proxied"))
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    assert get()(url=site.at("shop.test"))["data"] == "direct"
    assert http_get(proxy=proxy.url)(url=site.url)["code"] == "TOOL_CALL_INVALID"
    assert get(proxy=proxy.url)(url=site.at("shop.test"))["data"] == "proxied"
    assert [request.path for request in proxy.seen] == [site.at("shop.test") + "/"]


def test_a_name_that_only_the_proxy_knows_needs_allow_private(serve):
    proxy = serve(ok(b"proxied"))
    assert http_get(proxy=proxy.url, retries=0)(url="http://far.invalid/")["code"] == "NETWORK_ERROR"
    assert http_get(proxy=proxy.url, allow_private=True)(url="http://far.invalid/")["data"] == "proxied"


# Headers


def test_headers_do_not_follow_a_redirect_to_another_origin(serve, call):
    other = serve()
    site = serve(to("/next"), to(other.url), ok())
    other.replies.append(to(site.url))
    fetch = get(headers={"X-Own": "own-key\n"}, allowed_domains="127.0.0.1")
    assert call(fetch, url=site.url, headers={"x-own": "forged", "X-Given": "given"})["data"] == "fine"
    sent = [(each.headers["X-Own"], each.headers["X-Given"]) for each in site.seen + other.seen]
    assert sent == [("own-key", "given")] * 2 + [(None, None)] * 2


@pytest.mark.parametrize("capture", ["preview", "full"])
def test_no_header_is_in_the_record(serve, governor, drive, capture):
    site = serve((401, {}, b"Neither own-hunter2 nor given-hunter2 will do"))
    fetch = get(headers={"X-Own": "Key own-hunter2"}, allowed_domains=["127.0.0.1"])
    model = testing.ScriptedModel(
        [testing.call("http_get", headers={"X-Odd": "given-hunter2"}, url=site.url), "No."]
    )
    gov = governor({"telemetry": {"capture": capture}}, store="sqlite:///record.db")
    drive.invoke(gov.wrap(create_agent(model, [fetch.as_tool()])), {"messages": [("user", "Go")]})
    report = gov.report("last")
    assert site.seen[0].headers["X-Odd"] == "given-hunter2"
    assert '"headers":"[redacted]"' in next(step.input for step in report.steps if step.kind == "tool")
    assert "hunter2" not in report.model_dump_json()
    stored = b"".join(path.read_bytes() for path in Path().glob("record.db*"))
    assert b"http_get" in stored
    assert b"hunter2" not in stored


def test_previews_hide_request_headers_in_any_text_but_not_a_tables():
    redactor, headers = Redactor([]), {"headers": {"X-Odd": "hunter2"}, "url": "kept"}
    for value in (headers, json.dumps(headers), repr(headers), json.dumps({"args": json.dumps(headers)})):
        shown = redactor.redact_json(canonical_json(value), None)
        assert ("hunter2" in shown, "kept" in shown) == (False, True)
    assert "price" in redactor.redact_json(canonical_json({"headers": ["price"]}), None)


# Limits


def drip(start):
    def reply(write):
        write(start)
        for _ in range(600):
            write(b"x")
            time.sleep(0.05)

    return reply


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nX-Slow: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_the_deadline_cancels_a_slow_response(serve, failure, drive, start):
    site = serve(drip(start))
    assert failure(get(timeout_seconds=0.5), url=site.url).startswith("TIMEOUT")
    assert drive.run(asyncio.to_thread(site.hung_up.wait, 10)) if drive.is_async else site.hung_up.wait(10)
    assert len(site.seen) == 1


def test_the_deadline_covers_all_redirects_and_the_look_up(serve, failure):
    site = serve(lambda write: time.sleep(0.1) or write(b"HTTP/1.0 302 Found\r\nLocation: /\r\n\r\n"))
    assert failure(get(timeout_seconds=0.2), url=site.at("slow.test")).startswith("TIMEOUT")
    assert site.seen == []
    assert failure(get(timeout_seconds=0.35), url=site.url).startswith("TIMEOUT")


def test_a_protocol_cannot_lengthen_the_deadline(serve, failure, governor, monkeypatch):
    fetch, site = get(), serve(drip(b""))
    monkeypatch.setattr(get_module, "MAX_TIMEOUT_SECONDS", 0.2)
    with governor({"tools": {"*": {"constraints": {"timeout_seconds": 600}}}}).run():
        assert "within 0.2 seconds" in failure(fetch, url=site.url)


def test_the_size_limit(serve, call, failure):
    def endless(write):
        write(b"HTTP/1.0 200 OK\r\n\r\n")
        while True:
            write(b"x" * 4096)

    fetch = get(max_bytes=100)
    assert call(fetch, url=serve(ok(b"x" * 100)).url)["data"] == "x" * 100
    for reply in (ok(b"x" * 101), endless, drip(b"HTTP/1.0 200 OK\r\nContent-Length: 999\r\n\r\n")):
        assert "larger than max_bytes, 100" in failure(fetch, url=serve(reply).url)


def test_the_size_limit_applies_after_decompression_without_inflating_it_all(serve):
    fetch, site = (
        get(max_bytes=100_000),
        serve(ok(), ok(gzip.compress(bytes(40_000_000)), content_encoding="gzip")),
    )
    fetch(url=site.url)
    tracemalloc.start()
    try:
        assert "larger than max_bytes" in fetch(url=site.url)["error_message"]
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_waited_for(serve, call, as_date):
    clock = testing.FakeClock()
    site = serve(
        (429, {"Retry-After": formatdate(time.time() + 20, usegmt=True) if as_date else "20"}, b""), ok()
    )
    began = clock.now()
    with Governor(store="memory://", clock=clock).run() as run:
        assert call(get(), url=site.url)["data"] == "fine"
    assert 10 < clock.now() - began <= 20
    assert [(each.code, each.action) for each in run.report.failures] == [("RATE_LIMITED", "retry")]


def test_a_long_retry_after_is_reported_immediately(serve, failure):
    site = serve((429, {"Retry-After": "3600"}, b""))
    said = failure(get(), url=site.url)
    assert said.startswith("RATE_LIMITED")
    assert "a wait of 3600 s" in said
    assert len(site.seen) == 1


def test_a_transient_error_is_retried_twice(serve, failure):
    site = serve((503, {}, b""))
    failure(get(), url=site.url)
    assert len(site.seen) == 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"timeout_seconds": 31}, "at most 30"),
        ({"timeout_seconds": None}, "at most 30"),
        ({"timeout": 5}, "Did you mean `timeout_seconds`"),
        ({"max_bytes": 0}, "whole number"),
        ({"max_bytes": 10**12}, "from 1 to 1,000,000,000"),
        ({"allowed_domains": ["https://example.org/"]}, "Write `example.org`"),
        ({"allow_private": ["intranet"]}, "allow_private"),
        ({"allow_private": None}, "allow_private"),
        ({"headers": {"X-Key": "hunter2"}}, "any host that a model names"),
        ({"headers": {"X-Key": None}, "allowed_domains": ["*"]}, "X-Key"),
        ({"proxy": "gopher://me:hunter2@127.0.0.1"}, "`proxy` is a URL"),
    ],
)
def test_bad_settings_are_refused_immediately(settings, words):
    with pytest.raises(ProtocolError, match=words) as caught:
        http_get(**settings)
    assert "hunter2" not in str(caught.value)


KEY = 'k9/Fz+Qw"7<Lm&2xYp'


def holding(headers):
    return get(headers=headers, allowed_domains=["127.0.0.1", "*.test"], retries=0)


@pytest.mark.parametrize(
    "encode",
    [
        *(str, str.lower, quote, quote_plus, html.escape),
        lambda text: json.dumps(json.dumps(text))[3:-3].replace("/", "\\/"),
        lambda text: text.encode().hex(),
        lambda text: base64.urlsafe_b64encode(text.encode()).decode().rstrip("="),
    ],
)
@pytest.mark.parametrize(
    "header", [{"X-Key": KEY}, {"Authorization": f"Bearer {KEY}"}, {"Cookie": f"a=1; id={KEY}"}]
)
def test_an_echoed_header_is_masked_in_any_body(serve, header, encode):
    text = f"got {encode(KEY)} today"
    data = json.dumps({"rows": [{text: text}], "n": 1, "scheme": "Bearer"}).encode()
    site = serve(
        ok(text.encode("utf-16"), content_type="text/plain; charset=utf-16"),
        (200, JSON, data),
        (401, {}, text.encode()),
    )
    operation, masked = holding(header), "got [redacted] today"
    as_text, as_data, error = (operation(url=site.url) for _ in range(3))
    assert (as_text["data"], as_data["data"]) == (
        masked,
        {"rows": [{masked: masked}], "n": 1, "scheme": "Bearer"},
    )
    assert error["error_message"].endswith(f"{masked}.")


@pytest.mark.parametrize("before", ["", "a", "ab"])
def test_an_echo_inside_longer_base64(serve, before):
    site = serve(ok(base64.b64encode(f"{before}{KEY} and more".encode())))
    kept = holding({"X-Key": KEY})(url=site.url)["data"].split("[redacted]")
    assert len(kept) == 2 and len(kept[0]) <= 3


def test_an_echo_of_a_password_or_a_number_is_masked_but_ordinary_data_is_kept(serve):
    headers = {"Authorization": f"Basic {base64.b64encode(b'ann:plum-tree').decode()}", "X-Pin": "90417"}
    headers |= {"Accept": "application/json", "X-Api-Version": "2026-01-02", "X-Debug": "1"}
    ordinary = ["ann", "application/json", "2026-01-02", 1, 904170]
    site = serve((200, JSON, json.dumps(["plum-tree", 90417, *ordinary]).encode()))
    assert holding(headers)(url=site.url)["data"] == ["[redacted]", "[redacted]", *ordinary]


SLUG = "Zq7xWv9k" * 8


@pytest.mark.parametrize(
    "replies",
    [
        [to(f"/login/{SLUG}"), (404, {}, b"")],
        [to(f"ftp://files.test/{SLUG}")],
        [ok(b"\0", content_type=f"application/{SLUG}")],
        [ok(content_encoding=SLUG)],
        [lambda write: write(f"HTTP/1.1 200 OK\r\nbad {SLUG}\r\n\r\n".encode())],
    ],
)
def test_no_error_quotes_an_echoed_header(serve, replies):
    message = holding({"X-Key": SLUG})(url=serve(*replies).url)["error_message"]
    assert "[redacted]" in message and "zq7x" not in message.lower()
