"""Classifies exceptions by class name and attributes, so that no client library has to be imported."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

_CODE_BY_STATUS = {
    408: "TIMEOUT",
    504: "TIMEOUT",
    429: "RATE_LIMITED",
    **dict.fromkeys((500, 502, 503, 529), "NETWORK_ERROR"),
}
_RATE_LIMIT_ERRORS = {"ModelRateLimitError", "RateLimitError"}
_TIMEOUT_ERRORS = {
    "APITimeoutError",  # openai, anthropic
    "ConnectTimeoutError",  # botocore
    "ModelTimeoutError",
    "ReadTimeoutError",
    "Timeout",  # requests
    "TimeoutError",
    "TimeoutException",  # httpx
    "TimeoutExpired",  # subprocess
}
_CONNECT_ERRORS = {
    "ClientConnectorError",  # aiohttp
    "ConnectError",  # httpx
    "ConnectionRefusedError",
    "NewConnectionError",  # urllib3
    "SSLCertVerificationError",
    "gaierror",
}
_NETWORK_ERRORS = _CONNECT_ERRORS | {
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
_NO_ROUTE_ERRNOS = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_UNBILLED_ERRORS = _CONNECT_ERRORS | {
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
_SDK_MAX_WAIT_SECONDS = 120  # The OpenAI SDK does not retry if asked to wait longer.


def classify_error(error: BaseException) -> str:
    """The failure code for an exception: NETWORK_ERROR, TIMEOUT, RATE_LIMITED or EXECUTION_ERROR."""
    if _out_of_quota(error):
        return "EXECUTION_ERROR"
    status = _http_status(error)
    if status is not None and (status in _CODE_BY_STATUS or status < 500):
        return _CODE_BY_STATUS.get(status, "EXECUTION_ERROR")
    codes = {_direct_code(cause) for cause in causes(error)}
    # Clients wrap a timeout in their general connection error, so the more specific code wins.
    return next((c for c in ("RATE_LIMITED", "TIMEOUT", "NETWORK_ERROR") if c in codes), "EXECUTION_ERROR")


def retry_after(error: BaseException) -> float | None:
    """The seconds that the server asked the client to wait, if it did."""
    for cause in causes(error):
        header = _header(cause, "retry-after")
        hints: tuple[tuple[Any, int], ...] = (
            (_header(cause, "retry-after-ms"), 1000),
            (header, 1),
            (_seconds_until(header), 1),
            (_attr(cause, "retry_after"), 1),
        )
        for hint, per_second in hints:
            with suppress(TypeError, ValueError, OverflowError):
                seconds = hint.total_seconds() if hasattr(hint, "total_seconds") else float(hint) / per_second
                if 0 <= seconds < math.inf:
                    return float(seconds)
    return None


def sdk_would_retry(error: BaseException) -> bool:
    """Whether a provider's SDK would retry by itself. Never true for an exhausted quota."""
    if _out_of_quota(error):
        return False
    for cause in causes(error):
        if (status := _direct_status(cause)) is not None:
            should_retry = _header(cause, "x-should-retry")
            if should_retry == "false" or (retry_after(cause) or 0) > _SDK_MAX_WAIT_SECONDS:
                return False
            return should_retry == "true" or status in (408, 409, 429) or status >= 500
        if isinstance(retryable := _attr(cause, "is_retryable"), bool):
            return retryable
        if "APIConnectionError" in _class_names(cause):
            return True
    return False


def may_be_billed(error: BaseException) -> bool:
    """False only if the provider certainly did not bill: it rejected the request, or never received it."""
    if isinstance(error, BaseExceptionGroup):
        return any(may_be_billed(part) for part in error.exceptions)
    if not isinstance(error, Exception):
        return True
    if is_gateway_timeout(error):
        return True
    return not any(_direct_status(cause) or _class_names(cause) & _UNBILLED_ERRORS for cause in causes(error))


def is_gateway_timeout(error: BaseException) -> bool:
    """Whether a gateway gave up waiting. The provider behind it may have continued, and billed."""
    return _http_status(error) in (504, 524)


def is_client_error(error: BaseException) -> bool:
    """Whether the server answered that the request itself was wrong."""
    rpc_codes = (_attr(_attr(cause, "error"), "code") for cause in causes(error))
    return _http_status(error) in (400, 404, 409, 422) or -32602 in rpc_codes  # JSON-RPC: invalid params


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first. `__context__` does not count as a cause."""
    found, seen = [error], {id(error)}
    for cause in found:
        yield cause
        # urllib and urllib3 keep the cause in `reason`, and requests in `args`.
        wrapped = [cause.__cause__, _attr(cause, "reason"), *cause.args]
        for inner in [*wrapped, *cause.exceptions] if isinstance(cause, BaseExceptionGroup) else wrapped:
            if isinstance(inner, BaseException) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)


def _direct_code(error: BaseException) -> str | None:
    """The failure code for this exception itself, ignoring its causes."""
    names = _class_names(error)
    if names & _RATE_LIMIT_ERRORS:
        return "RATE_LIMITED"
    if names & _CONNECT_ERRORS:  # before timeouts: urllib3 derives a refused connection from one
        return "NETWORK_ERROR"
    if names & _TIMEOUT_ERRORS:
        return "TIMEOUT"
    if names & _NETWORK_ERRORS or (isinstance(error, OSError) and error.errno in _NO_ROUTE_ERRNOS):
        return "NETWORK_ERROR"
    if names & {"McpError", "MCPError"}:
        detail = _attr(error, "error")
        if _attr(detail, "code") in (408, -32001):
            return "TIMEOUT"
        if _attr(detail, "message") == "Connection closed":  # Its code, -32000, is any server's error too.
            return "NETWORK_ERROR"
    return None


def _out_of_quota(error: BaseException) -> bool:
    return any("insufficient_quota" in map(vars(cause).get, ("code", "type")) for cause in causes(error))


def _http_status(error: BaseException) -> int | None:
    return next(filter(None, map(_direct_status, causes(error))), None)


def _direct_status(error: BaseException) -> int | None:
    """The HTTP error status on this exception itself, ignoring its causes."""
    response = _attr(error, "response")
    found = [_attr(source, name) for source in (error, response) for name in ("status_code", "status")]
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def _header(error: BaseException, name: str) -> Any:
    for source in (_attr(error, "response"), error):
        with suppress(AttributeError, TypeError):
            return next((v for k, v in _attr(source, "headers").items() if k.lower() == name), None)
    return None


def _seconds_until(date: object) -> float | None:
    with suppress(ValueError, OverflowError):
        if isinstance(date, str) and (parts := parsedate_tz(date)):
            return max(mktime_tz(parts) - time.time(), 0)
    return None


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _attr(source: object, name: str) -> Any:
    """`getattr` that never raises: a broken property on an exception must not hide the failure itself."""
    try:
        return getattr(source, name, None)
    except Exception:
        return None
