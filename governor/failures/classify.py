"""What an exception means. It goes by class names and attributes, so that no client library is imported."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

_BY_STATUS = {
    408: "TIMEOUT",
    504: "TIMEOUT",
    429: "RATE_LIMITED",
    **dict.fromkeys((500, 502, 503, 529), "NETWORK_ERROR"),
}
_RATE_LIMITS = {"ModelRateLimitError", "RateLimitError"}
_TIMEOUTS = {
    "APITimeoutError",  # openai, anthropic
    "ConnectTimeoutError",  # botocore
    "ModelTimeoutError",
    "ReadTimeoutError",
    "Timeout",  # requests
    "TimeoutError",
    "TimeoutException",  # httpx
    "TimeoutExpired",  # subprocess
}
_UNREACHED = {
    "ClientConnectorError",  # aiohttp
    "ConnectError",  # httpx
    "ConnectionRefusedError",
    "NewConnectionError",  # urllib3
    "SSLCertVerificationError",
    "gaierror",
}
_NETWORK = _UNREACHED | {
    "APIConnectionError",  # openai, anthropic
    "BrokenResourceError",  # anyio, under MCP
    "ChunkedEncodingError",  # requests
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "ClosedResourceError",
    "ConnectionError",
    "EndOfStream",
    "IncompleteRead",  # http.client
    "IncompleteReadError",  # asyncio
    "IncompleteStreamError",
    "ModelAPIError",
    "ModelConnectionError",
    "NetworkError",  # httpx
    "ProxyError",
    "RemoteProtocolError",
    "SSLError",
    "herror",
}
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_UNBILLED = _UNREACHED | {
    "ConnectTimeout",
    "ConnectTimeoutError",
    "ContextOverflowError",
    "ModelAuthenticationError",
    "ModelInvalidRequestError",
    "ModelNotFoundError",
    "ModelPermissionDeniedError",
    "ModelRateLimitError",
    "PoolTimeout",
    "UnsupportedProtocol",
}
_SDK_LONGEST_WAIT = 120  # seconds; told to wait longer, the OpenAI SDK gives up


def code_for(error: BaseException) -> str:
    """NETWORK_ERROR, TIMEOUT, RATE_LIMITED or EXECUTION_ERROR."""
    if _out_of_quota(error):
        return "EXECUTION_ERROR"
    status = _status(error)
    if status is not None and (status in _BY_STATUS or status < 500):
        return _BY_STATUS.get(status, "EXECUTION_ERROR")
    codes = {_own_code(link) for link in _chain(error)}
    # Clients wrap a timeout in their general connection error, so the more exact code wins.
    return next((c for c in ("RATE_LIMITED", "TIMEOUT", "NETWORK_ERROR") if c in codes), "EXECUTION_ERROR")


def retry_after(error: BaseException) -> float | None:
    """The seconds that the other side asked us to wait, if it did."""
    for link in _chain(error):
        header = _header(link, "retry-after")
        hints: tuple[tuple[Any, int], ...] = (
            (_header(link, "retry-after-ms"), 1000),
            (header, 1),
            (_seconds_until(header), 1),
            (_get(link, "retry_after"), 1),
        )
        for hint, per_second in hints:
            with suppress(TypeError, ValueError, OverflowError):
                seconds = hint.total_seconds() if hasattr(hint, "total_seconds") else float(hint) / per_second
                if 0 <= seconds < math.inf:
                    return float(seconds)
    return None


def sdk_would_retry(error: BaseException) -> bool:
    """Whether a provider's SDK would try again by itself. An empty account is never worth it."""
    if _out_of_quota(error):
        return False
    for link in _chain(error):
        if (status := _own_status(link)) is not None:
            told = _header(link, "x-should-retry")
            if told == "false" or (retry_after(link) or 0) > _SDK_LONGEST_WAIT:
                return False
            return told == "true" or status in (408, 409, 429) or status >= 500
        if isinstance(retryable := _get(link, "is_retryable"), bool):
            return retryable
        if "APIConnectionError" in _names(link):
            return True
    return False


def may_be_billed(error: BaseException) -> bool:
    """False only where the provider surely did not bill: it rejected the request, or never got it."""
    if isinstance(error, BaseExceptionGroup):
        return any(may_be_billed(part) for part in error.exceptions)
    if not isinstance(error, Exception):
        return True
    if _status(error) in (504, 524):  # A gateway gave up, and the provider behind it may have gone on.
        return True
    return not any(_own_status(link) or _names(link) & _UNBILLED for link in _chain(error))


def blames_caller(error: BaseException) -> bool:
    """Whether the other side answered that the request itself was wrong."""
    invalid_params = (_get(_get(link, "error"), "code") == -32602 for link in _chain(error))  # JSON-RPC
    return _status(error) in (400, 404, 409, 422) or any(invalid_params)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first. One that was only being handled is no cause."""
    links, seen = [error], {id(error)}
    for link in links:
        yield link
        # urllib and urllib3 keep the cause in `reason`, and requests in `args`.
        wrapped = [link.__cause__, _get(link, "reason"), *link.args]
        for inner in [*wrapped, *link.exceptions] if isinstance(link, BaseExceptionGroup) else wrapped:
            if isinstance(inner, BaseException) and id(inner) not in seen:
                seen.add(id(inner))
                links.append(inner)


def _own_code(error: BaseException) -> str | None:
    names = _names(error)
    if names & _RATE_LIMITS:
        return "RATE_LIMITED"
    if names & _UNREACHED:  # before timeouts: urllib3 derives a refused connection from one
        return "NETWORK_ERROR"
    if names & _TIMEOUTS:
        return "TIMEOUT"
    if names & _NETWORK or (isinstance(error, OSError) and error.errno in _NO_ROUTE):
        return "NETWORK_ERROR"
    if names & {"McpError", "MCPError"}:
        detail = _get(error, "error")
        if _get(detail, "code") in (408, -32001):
            return "TIMEOUT"
        if _get(detail, "message") == "Connection closed":  # its code, -32000, is also any server's error
            return "NETWORK_ERROR"
    return None


def _out_of_quota(error: BaseException) -> bool:
    return any("insufficient_quota" in map(vars(link).get, ("code", "type")) for link in _chain(error))


def _status(error: BaseException) -> int | None:
    return next(filter(None, map(_own_status, _chain(error))), None)


def _own_status(error: BaseException) -> int | None:
    """The HTTP error status that the other side answered with."""
    response = _get(error, "response")
    found = [_get(holder, name) for holder in (error, response) for name in ("status_code", "status")]
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def _header(error: BaseException, name: str) -> Any:
    for holder in (_get(error, "response"), error):
        with suppress(AttributeError, TypeError):
            return next((v for k, v in _get(holder, "headers").items() if k.lower() == name), None)
    return None


def _seconds_until(date: object) -> float | None:
    with suppress(ValueError, OverflowError):
        if isinstance(date, str) and (parts := parsedate_tz(date)):
            return max(mktime_tz(parts) - time.time(), 0)
    return None


def _names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _get(holder: object, name: str) -> Any:
    try:
        return getattr(holder, name, None)
    except Exception:  # a property of someone else's exception must not hide the failure itself
        return None
