"""`http_get`: fetches a URL, with limits on destinations, headers, size and time."""

import asyncio
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from ipaddress import ip_network
from ssl import SSLContext
from typing import Any, Unpack

import httpx
from pydantic import BaseModel, ConfigDict, Field

from governor.contracts import domains
from governor.operations.builtin.common import (
    BuiltinOperation,
    CallNotAllowed,
    OperationSettings,
    UnusableResult,
)
from governor.operations.builtin.echoes import EchoMask
from governor.operations.builtin.http import ssrf
from governor.operations.builtin.http.headers import secrets_in, validate_headers
from governor.operations.builtin.http.response import read_data
from governor.operations.execution import GRACE_SECONDS, on_own_thread, protocol_domains
from governor.util.error_text import quoted
from governor.util.threads import cached_property

MAX_TIMEOUT_SECONDS = 30
MAX_REDIRECTS = 10
CONNECT_TIMEOUT_SECONDS = 3.0
"""For each address of a host except the last, so that the next one can be tried."""

_DEFAULT_HEADERS = {"accept": "*/*", "accept-encoding": "gzip", "user-agent": "langgraph-governor"}
_Scalar = str | int | float | bool


class _HttpGetArguments(BaseModel):
    model_config = ConfigDict(extra="forbid", title="http_get", defer_build=True)

    url: str = Field(json_schema_extra={"format": "uri"})
    params: dict[str, _Scalar | list[_Scalar]] | None = Field(None, description="Added to the URL's query")
    headers: dict[str, str] | None = None


class http_get(BuiltinOperation):
    """An operation that fetches a URL. A call takes `url`, `params` and `headers`; its data is parsed JSON or text.

    Args:
        allowed_domains: Hosts or patterns such as `*.example.org`, checked on every redirect. By default, any.
        allow_private: True for loopback and private networks, or a list such as `["10.1.0.0/16"]`.
        headers: Sent with every request, and never shown to a model. Requires `allowed_domains`.
        max_bytes: The largest body, before and after decompression.
        proxy: A proxy's URL. Proxies in the environment are ignored.
        settings: Attributes of `AtomicOperation`, such as `name` and `timeout_seconds` (at most 30).

    Invalid settings raise `ProtocolError`. A call fails with TOOL_CALL_INVALID for a forbidden URL or header,
    OUTPUT_INVALID for a body that is too large or unreadable, and NETWORK_ERROR, TIMEOUT, RATE_LIMITED or
    EXECUTION_ERROR for a failed connection or a status other than 2xx.
    """

    name = "http_get"
    description = "Fetch a URL. Gives the body: JSON as data, anything else as text."
    input_schema = _HttpGetArguments
    output_schema = Any
    timeout_seconds = MAX_TIMEOUT_SECONDS
    retries = 2
    _retried = ("NETWORK_ERROR", "RATE_LIMITED")  # A timeout is not retried.

    def __init__(
        self,
        *,
        allowed_domains: Iterable[str] | None = None,
        allow_private: bool | Iterable[str] = False,
        headers: Mapping[str, str] | None = None,
        max_bytes: int = 1_000_000,
        proxy: str | None = None,
        **settings: Unpack[OperationSettings],
    ) -> None:
        super().__init__(settings)
        if not isinstance(self.timeout_seconds, int | float) or self.timeout_seconds > MAX_TIMEOUT_SECONDS:
            raise self._config_error(f"`timeout_seconds` is a number of at most {MAX_TIMEOUT_SECONDS}.")
        if headers and allowed_domains is None:
            raise self._config_error(
                "its `headers` would go to any host that a model names. "
                "Give `allowed_domains` too, or ['*'] if they hold no secret."
            )
        self._max_bytes = self._validate_limit("max_bytes", max_bytes)
        try:
            self._headers = validate_headers(headers or {})
            self._domains = None if allowed_domains is None else _parse_all(domains.pattern, allowed_domains)
        except (CallNotAllowed, TypeError, ValueError) as error:
            raise self._config_error(str(error)) from None
        try:
            self._allow_private: bool | Sequence[ssrf.Network] = (
                allow_private if isinstance(allow_private, bool) else _parse_all(ip_network, allow_private)
            )
        except (TypeError, ValueError) as error:
            raise self._config_error(
                f"`allow_private` is True, False or networks such as 10.1.0.0/16: {error}."
            ) from None
        try:
            self._proxy = None if proxy is None else httpx.Proxy(proxy)
        except (httpx.InvalidURL, TypeError, ValueError):  # Their messages may quote its password.
            raise self._config_error("`proxy` is a URL such as http://proxy.internal:3128.") from None
        login = self._proxy and self._proxy.auth
        self._secrets = [*secrets_in(self._headers), *([login[1], ":".join(login)] if login else [])]
        self._echoes = EchoMask(self._secrets)

    async def arun(
        self, url: str, params: Mapping[str, Any] | None = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """There is no sync version: only a task can be cancelled at any point, as when headers arrive slowly."""
        target, all_headers = _build_url(url, params), validate_headers(headers or {}) | self._headers
        # A call's own headers are no secret from its caller, but the text of an error is recorded.
        echoes = EchoMask([*self._secrets, *secrets_in(all_headers)])
        try:
            async with asyncio.timeout(MAX_TIMEOUT_SECONDS + GRACE_SECONDS):  # A protocol cannot extend this.
                return self._echoes.data(await self._fetch(target, all_headers, echoes))
        except TimeoutError:
            raise TimeoutError(f"No complete response arrived within {MAX_TIMEOUT_SECONDS} seconds") from None
        except Exception as error:
            # It may quote a line of the response, or the host of a redirect.
            if (message := echoes.text(str(error))) == str(error):
                raise
            error.args = (message,)
            raise error from None

    async def _fetch(self, url: httpx.URL, headers: dict[str, str], echoes: EchoMask) -> Any:
        for hops in range(MAX_REDIRECTS + 1):
            source = _redact_url(url, echoes)
            addresses = await self._check_destination(url, f"A redirect to {source}" if hops else source)
            # A bare transport has no cookies, netrc or URL logging. A new one per hop shares no connection.
            async with (
                httpx.AsyncHTTPTransport(self._ssl_context, proxy=self._proxy) as transport,
                aclosing(await _send(transport, url, headers, addresses)) as response,
            ):
                if not response.has_redirect_location:
                    return await read_data(response, source, self._max_bytes, echoes)
            try:
                previous, url = url, url.join(response.headers["location"])
            except (httpx.InvalidURL, ValueError):
                raise UnusableResult(f"{source} redirects to something that is not a URL") from None
            headers = headers if may_forward_headers(previous, url) else {}
        raise UnusableResult(f"More than {MAX_REDIRECTS} redirects, the last to {_redact_url(url, echoes)}")

    async def _check_destination(self, url: httpx.URL, subject: str) -> list[str]:
        """Raise if the URL is forbidden. Returns the addresses to connect to, or none if a proxy resolves it."""
        if url.scheme not in ("http", "https") or not url.raw_host or not 0 <= (url.port or 0) < 2**16:
            raise CallNotAllowed(f"{subject} is not a URL that starts with http:// or https:// and a host")
        if url.userinfo:
            raise CallNotAllowed(f"{subject} has a login in it. Send an Authorization header instead")
        for allowed in (self._domains, protocol_domains()):
            if allowed is not None and not domains.allows(allowed, str(url)):
                raise CallNotAllowed(f"{subject} is outside the allowed_domains ({', '.join(allowed)})")
        try:
            addresses = await _resolve(url.raw_host)
        except ConnectionError:
            if self._proxy is None or self._allow_private is not True:
                raise
            addresses = []  # Behind a proxy, often only the proxy can resolve outside names.
        for address in addresses:
            if not ssrf.is_allowed(address, self._allow_private):
                kind = ssrf.classify_address(address)
                raise CallNotAllowed(f"{subject} is at a {kind} address, which allow_private does not allow")
        return [] if self._proxy else addresses

    @cached_property
    def _ssl_context(self) -> SSLContext:
        return httpx.create_ssl_context()


def may_forward_headers(old: httpx.URL, new: httpx.URL) -> bool:
    """True for a redirect within one origin, or from HTTP to HTTPS on the same host's default ports."""
    origins = (old.scheme, old.port), (new.scheme, new.port)
    upgraded = origins == (("http", None), ("https", None))
    return old.raw_host == new.raw_host and (origins[0] == origins[1] or upgraded)


async def _resolve(host: bytes) -> list[str]:
    """The resolver also reads numbers such as 0x7f.1, so no spelling of an address goes unchecked."""
    try:
        addresses = await on_own_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except socket.gaierror as error:
        raise ConnectionError(f"Cannot find the host {host.decode()}: {error.strerror}") from None
    return list(dict.fromkeys(str(address[0]) for *_, address in addresses))


async def _send(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, headers: dict[str, str], addresses: list[str]
) -> httpx.Response:
    """Connect to the checked addresses in turn, since a second DNS lookup could return another."""
    *others, last = [url.copy_with(host=address) for address in addresses] or [url]
    headers = {"host": url.netloc.decode(), **_DEFAULT_HEADERS, **headers}

    async def send(to: httpx.URL, connect_timeout: float | None) -> httpx.Response:
        extensions: dict[str, Any] = {"timeout": {"connect": connect_timeout}}
        if addresses:
            extensions["sni_hostname"] = url.raw_host.decode()
        request = httpx.Request("GET", to, headers=headers, extensions=extensions)
        return await transport.handle_async_request(request)

    for each in others:
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return await send(each, CONNECT_TIMEOUT_SECONDS)
    try:
        return await send(last, None)
    except httpx.ConnectError as error:
        raise httpx.ConnectError(f"Cannot connect to {url.netloc.decode()}: {error}") from error


def _build_url(url: str, params: Mapping[str, Any] | None) -> httpx.URL:
    try:
        target = httpx.URL(url.strip())
        if not params:
            return target
        # Appended, since httpx would re-encode the URL's own query, and a signed one must not change.
        added = str(httpx.QueryParams(params)).encode()
        return target.copy_with(query=b"&".join(filter(None, (target.query, added))) or None)
    except (httpx.InvalidURL, ValueError) as error:
        raise CallNotAllowed(f"The url is not valid: {error}") from None


def _redact_url(url: httpx.URL, echoes: EchoMask) -> str:
    """The URL for an error message, without its login and query, which may contain a secret."""
    return quoted(echoes.text(str(url.copy_with(userinfo=b"", query=None, fragment=None))))


def _parse_all(parse: Callable[[str], Any], values: Iterable[str]) -> list[Any]:
    return [parse(value) for value in ([values] if isinstance(values, str) else values)]
