"""`http_get`: where a request may go, with which headers, and for how long."""

from __future__ import annotations

import asyncio
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import cached_property
from ipaddress import ip_network
from ssl import SSLContext
from typing import Any, Unpack

import httpx
from pydantic import BaseModel, ConfigDict, Field

from governor.contracts import domains
from governor.operations.builtin.common import Builtin, Refused, Settings, Unusable
from governor.operations.builtin.http import ssrf
from governor.operations.builtin.http.response import data_of
from governor.operations.execution import GRACE, on_own_thread, protocol_domains
from governor.util.messages import quoted

LONGEST_SECONDS = 30
MOST_REDIRECTS = 10
CONNECT_SECONDS = 3.0
"""For one of a host's addresses, while another is left to try."""

_USUAL_HEADERS = {"accept": "*/*", "accept-encoding": "gzip", "user-agent": "langgraph-governor"}
_NOT_TO_SET = ("host", "accept-encoding", "connection", "content-length", "transfer-encoding", "upgrade")
_Scalar = str | int | float | bool


class _Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", title="http_get", defer_build=True)

    url: str = Field(json_schema_extra={"format": "uri"})
    params: dict[str, _Scalar | list[_Scalar]] | None = Field(None, description="Added to the URL's query")
    headers: dict[str, str] | None = None


class http_get(Builtin):
    """An operation that takes a `url`, `params` and `headers`, and gives the body: JSON as data, else text.

    `allow_private` is True for this machine and private networks, or networks such as `["10.1.0.0/16"]`.
    `headers` go with every request, and no model sees them. Proxies in the environment are not used.
    """

    name = "http_get"
    description = "Fetch a URL. Gives the body: JSON as data, anything else as text."
    input_schema = _Arguments
    output_schema = Any
    timeout_seconds = LONGEST_SECONDS
    retries = 2
    _retried = ("NETWORK_ERROR", "RATE_LIMITED")  # A deadline that has passed is not given again.

    def __init__(
        self,
        *,
        allowed_domains: Iterable[str] | None = None,
        allow_private: bool | Iterable[str] = False,
        headers: Mapping[str, str] | None = None,
        max_bytes: int = 1_000_000,
        proxy: str | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        super().__init__(settings)
        if not isinstance(self.timeout_seconds, int | float) or self.timeout_seconds > LONGEST_SECONDS:
            raise self._misuse(f"`timeout_seconds` is a number of at most {LONGEST_SECONDS}.")
        if headers and allowed_domains is None:
            raise self._misuse(
                "its `headers` would go to any host that a model names. "
                "Give `allowed_domains` too, or ['*'] if they hold no secret."
            )
        self._max_bytes = self._limit("max_bytes", max_bytes)
        try:
            self._headers = _checked(headers or {})
            self._domains = None if allowed_domains is None else _each(domains.pattern, allowed_domains)
        except (Refused, TypeError, ValueError) as error:
            raise self._misuse(str(error)) from None
        try:
            self._private: bool | Sequence[ssrf.Network] = (
                allow_private if isinstance(allow_private, bool) else _each(ip_network, allow_private)
            )
        except (TypeError, ValueError) as error:
            raise self._misuse(
                f"`allow_private` is True, False or networks such as 10.1.0.0/16: {error}."
            ) from None
        try:
            self._proxy = None if proxy is None else httpx.Proxy(proxy)
        except (httpx.InvalidURL, TypeError, ValueError):  # Their words may quote its password.
            raise self._misuse("`proxy` is a URL such as http://proxy.internal:3128.") from None

    async def arun(
        self, url: str, params: Mapping[str, Any] | None = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """The only body: just a task can be cut off at any point, as in headers that come a byte a second."""
        target, sent = _parsed(url, params), _checked(headers or {}) | self._headers
        try:
            async with asyncio.timeout(LONGEST_SECONDS + GRACE):  # which a protocol cannot lengthen
                return await self._follow(target, sent)
        except TimeoutError:
            raise TimeoutError(f"No whole answer came within {LONGEST_SECONDS} seconds") from None

    async def _follow(self, url: httpx.URL, headers: dict[str, str]) -> Any:
        secrets = list(headers.values())
        for hops in range(MOST_REDIRECTS + 1):
            found = await self._admit(url, f"A redirect to {_shown(url)}" if hops else _shown(url))
            # A transport has no cookies, netrc or log of URLs. One for each hop shares no connection between hosts.
            async with (
                httpx.AsyncHTTPTransport(self._tls, proxy=self._proxy) as transport,
                aclosing(await _send(transport, url, headers, found)) as response,
            ):
                if not response.has_redirect_location:
                    return await data_of(response, _shown(url), self._max_bytes, secrets)
            try:
                previous, url = url, url.join(response.headers["location"])
            except (httpx.InvalidURL, ValueError):
                raise Unusable(f"{_shown(url)} redirects to something that is not a URL") from None
            headers = headers if keeps_headers(previous, url) else {}
        raise Unusable(f"There were more than {MOST_REDIRECTS} redirects, the last to {_shown(url)}")

    async def _admit(self, url: httpx.URL, subject: str) -> list[str]:
        """The addresses to connect to. None with a proxy, which looks the name up itself."""
        if url.scheme not in ("http", "https") or not url.raw_host or not 0 <= (url.port or 0) < 2**16:
            raise Refused(f"{subject} is not a URL that starts with http:// or https:// and a host")
        if url.userinfo:
            raise Refused(f"{subject} has a login in it. Send an Authorization header instead")
        for allowed in (self._domains, protocol_domains()):
            if allowed is not None and not domains.allows(allowed, str(url)):
                raise Refused(f"{subject} is outside the allowed_domains ({', '.join(allowed)})")
        try:
            found = await _look_up(url.raw_host)
        except ConnectionError:
            if self._proxy is None or self._private is not True:
                raise
            found = []  # Behind a proxy, outside names are often known to it alone.
        for address in found:
            if not ssrf.permitted(address, self._private):
                kind = ssrf.kind_of(address)
                raise Refused(f"{subject} is at a {kind} address, which allow_private does not allow")
        return [] if self._proxy else found

    @cached_property
    def _tls(self) -> SSLContext:
        return httpx.create_ssl_context()


def keeps_headers(old: httpx.URL, new: httpx.URL) -> bool:
    """Within one origin, or from a host's plain port to its secure one."""
    ends = (old.scheme, old.port), (new.scheme, new.port)
    return old.raw_host == new.raw_host and (ends[0] == ends[1] or ends == (("http", None), ("https", None)))


async def _look_up(host: bytes) -> list[str]:
    """The resolver also reads numbers such as 0x7f.1, so no spelling of an address goes unchecked."""
    try:
        found = await on_own_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except socket.gaierror as error:
        raise ConnectionError(f"Cannot find the host {host.decode()}: {error.strerror}") from None
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def _send(
    transport: httpx.AsyncHTTPTransport, url: httpx.URL, headers: dict[str, str], found: list[str]
) -> httpx.Response:
    """To an address that was checked, since a second look-up could give another."""
    *others, last = [url.copy_with(host=address) for address in found] or [url]
    headers = {"host": url.netloc.decode(), **_USUAL_HEADERS, **headers}

    async def send(to: httpx.URL, patience: float | None) -> httpx.Response:
        extensions: dict[str, Any] = {"timeout": {"connect": patience}}
        if found:
            extensions["sni_hostname"] = url.raw_host.decode()
        return await transport.handle_async_request(
            httpx.Request("GET", to, headers=headers, extensions=extensions)
        )

    for each in others:
        try:
            return await send(each, CONNECT_SECONDS)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            continue
    try:
        return await send(last, None)
    except httpx.ConnectError as error:
        raise httpx.ConnectError(f"Cannot connect to {url.netloc.decode()}: {error}") from error


def _parsed(url: str, params: Mapping[str, Any] | None) -> httpx.URL:
    try:
        target = httpx.URL(url.strip())
        if not params:
            return target
        # Appended, since httpx would write the URL's own query anew, and a signed one must stay as it is.
        added = str(httpx.QueryParams(params)).encode()
        return target.copy_with(query=b"&".join(filter(None, (target.query, added))) or None)
    except (httpx.InvalidURL, ValueError) as error:
        raise Refused(f"The url is not valid: {error}") from None


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    """No value is ever quoted."""
    for name, value in dict(headers).items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise Refused("The name of a header is letters, digits and hyphens, with no colon or space")
        if name.lower() in _NOT_TO_SET:
            raise Refused(f"The header {quoted(name)} cannot be set. Leave it out")
        if not isinstance(value, str) or not re.fullmatch(r"[\t -~]*", value.strip()):
            raise Refused(f"The value of the header {quoted(name)} must be one line of ASCII text")
    return {name.lower(): value.strip() for name, value in dict(headers).items()}


def _shown(url: httpx.URL) -> str:
    """Without its login and query, which may hold a key."""
    return quoted(str(url.copy_with(userinfo=b"", query=None, fragment=None)))


def _each(read: Any, given: Iterable[str]) -> list[Any]:
    return [read(each) for each in ([given] if isinstance(given, str) else given)]
