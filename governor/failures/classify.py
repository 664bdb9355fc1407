"""Classifies exceptions by class name and attributes, so that no client library has to be imported."""

import errno
import math
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from governor.failures.error_details import (
    attr,
    causes,
    class_names,
    header,
    provider_codes,
    reported_status,
    response_status,
    retry_delay,
)

__all__ = [
    "causes",
    "classify_error",
    "is_client_error",
    "is_gateway_timeout",
    "may_be_billed",
    "retry_after",
    "sdk_would_retry",
]

_CODE_BY_STATUS = {
    408: "TIMEOUT",
    504: "TIMEOUT",
    524: "TIMEOUT",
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
    "EndpointConnectionError",  # botocore
    "NewConnectionError",  # urllib3
    "ProxyConnectionError",  # botocore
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
    "ConnectionClosedError",  # botocore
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
    "ResponseStreamingError",  # botocore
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
    "NoCredentialsError",  # botocore
    "ParamValidationError",
    "PartialCredentialsError",
    "PoolTimeout",
    "UnsupportedProtocol",
}
_SDK_MAX_WAIT_SECONDS = 120  # The OpenAI SDK does not retry if asked to wait longer.


def classify_error(error: BaseException) -> str:
    """The failure code for an exception: NETWORK_ERROR, TIMEOUT, RATE_LIMITED or EXECUTION_ERROR."""
    if _out_of_quota(error):
        return "EXECUTION_ERROR"
    status = _status(error)
    if status is not None and (status in _CODE_BY_STATUS or status < 500):
        return _CODE_BY_STATUS.get(status, "EXECUTION_ERROR")
    codes = {_direct_code(cause) for cause in causes(error)}
    # Clients wrap a timeout in their general connection error, so the more specific code wins.
    return next((c for c in ("RATE_LIMITED", "TIMEOUT", "NETWORK_ERROR") if c in codes), "EXECUTION_ERROR")


def retry_after(error: BaseException) -> float | None:
    """The seconds that the server asked the client to wait, if it did."""
    for cause in causes(error):
        after = header(cause, "retry-after")
        hints: tuple[tuple[Any, int], ...] = (
            (header(cause, "retry-after-ms"), 1000),
            (after, 1),
            (_seconds_until(after), 1),
            (retry_delay(cause), 1),
            (attr(cause, "retry_after"), 1),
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
        if (status := response_status(cause)) is not None:
            should_retry = header(cause, "x-should-retry")
            if should_retry == "false" or (retry_after(cause) or 0) > _SDK_MAX_WAIT_SECONDS:
                return False
            return should_retry == "true" or status in (408, 409, 429) or status >= 500
        if isinstance(retryable := attr(cause, "is_retryable"), bool):
            return retryable
        if "APIConnectionError" in class_names(cause):
            return True
    return False


def may_be_billed(error: BaseException) -> bool:
    """False only if the provider certainly did not bill: it rejected the request, or never received it."""
    if isinstance(error, BaseExceptionGroup):
        return any(may_be_billed(part) for part in error.exceptions)
    if not isinstance(error, Exception):
        return True
    if is_gateway_timeout(error) or _has_provider_code(error, "modeltimeoutexception"):
        return True
    if _response_status(error):
        return False
    if _status(error) in _CODE_BY_STATUS:  # It came after a 200, so the model may have begun.
        return True
    return not (_out_of_quota(error) or any(class_names(cause) & _UNBILLED_ERRORS for cause in causes(error)))


def is_gateway_timeout(error: BaseException) -> bool:
    """Whether a gateway gave up waiting. The provider behind it may have continued, and billed."""
    return _response_status(error) in (504, 524)


def is_client_error(error: BaseException) -> bool:
    """Whether the server answered that the request itself was wrong."""
    rpc_codes = (attr(attr(cause, "error"), "code") for cause in causes(error))
    return _status(error) in (400, 404, 409, 422) or -32602 in rpc_codes  # JSON-RPC: invalid params


def _direct_code(error: BaseException) -> str | None:
    """The failure code for this exception itself, ignoring its causes."""
    names = class_names(error)
    if names & _RATE_LIMIT_ERRORS:
        return "RATE_LIMITED"
    if names & _CONNECT_ERRORS:  # before timeouts: urllib3 derives a refused connection from one
        return "NETWORK_ERROR"
    if names & _TIMEOUT_ERRORS:
        return "TIMEOUT"
    if names & _NETWORK_ERRORS or (isinstance(error, OSError) and error.errno in _NO_ROUTE_ERRNOS):
        return "NETWORK_ERROR"
    if "ProtocolError" in names and "HTTPError" in names:  # urllib3's, which botocore's streams let through
        return "NETWORK_ERROR"
    if names & {"McpError", "MCPError"}:
        detail = attr(error, "error")
        if attr(detail, "code") in (408, -32001):
            return "TIMEOUT"
        if attr(detail, "message") == "Connection closed":  # Its code, -32000, is any server's error too.
            return "NETWORK_ERROR"
    return None


def _out_of_quota(error: BaseException) -> bool:
    return _has_provider_code(error, "insufficient_quota")


def _has_provider_code(error: BaseException, code: str) -> bool:
    return any(code in provider_codes(cause) for cause in causes(error))


def _response_status(error: BaseException) -> int | None:
    return next(filter(None, map(response_status, causes(error))), None)


def _status(error: BaseException) -> int | None:
    """The response's error status, or else the one that an error in its body or stream stands for."""
    status, reported = _response_status(error), next(filter(None, map(reported_status, causes(error))), None)
    return 429 if (status, reported) == (400, 429) else status or reported  # AWS may throttle with a 400.


def _seconds_until(date: object) -> float | None:
    with suppress(ValueError, OverflowError):
        if isinstance(date, str) and (parts := parsedate_tz(date)):
            return max(mktime_tz(parts) - time.time(), 0)
    return None
