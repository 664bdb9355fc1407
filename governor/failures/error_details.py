"""Reads the status, headers and body of any client's exception, so that no client library has to be imported."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from governor.util.serialization import maybe_parse_json

_STATUS_BY_NAME = {
    # OpenAI and Anthropic
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "service_unavailable_error": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
    # AWS, in lower case since a stream spells them differently
    "modeltimeoutexception": 408,
    "modelnotreadyexception": 429,
    "provisionedthroughputexceededexception": 429,
    "throttling": 429,
    "throttlingexception": 429,
    "toomanyrequestsexception": 429,
    "internalserverexception": 500,
    "modelstreamerrorexception": 500,
    "serviceunavailableexception": 503,
}
# LangChain raises some errors of a stream as a ValueError that has only their text.
_NAME_IN_TEXT = re.compile(r"(?:ResponseError\(code='|Received AWS exception )?(\w+_\w+|\w+Exception)[:']")
_WRAPPING_LIBRARIES = {"crewai", "dspy", "instructor", "litellm", "openai", "tenacity"}
"""These catch whatever their client raises, and raise an error of their own."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error and all that it wraps, outermost first. `__context__` does not count as a cause."""
    found, seen = [error], {id(error)}
    for cause in found:
        yield cause
        # urllib and urllib3 keep the cause in `reason`, and requests in `args`.
        wrapped = [cause.__cause__, attr(cause, "reason"), *cause.args]
        if type(cause) is ConnectionError and cause.__suppress_context__:
            wrapped.append(cause.__context__)  # Ollama hides httpx's error, which says that nothing was sent.
        for inner in [*wrapped, *cause.exceptions] if isinstance(cause, BaseExceptionGroup) else wrapped:
            if isinstance(inner, BaseException) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)


def response_status(error: BaseException) -> int | None:
    """The error status of the HTTP response on this exception itself, ignoring its causes."""
    found = [
        _field(source, name)
        for source in (error, attr(error, "response"))
        for name in ("status_code", "status")
    ]
    return _first_status(*found, _field(error, "response", "ResponseMetadata", "HTTPStatusCode"))


def reported_status(error: BaseException) -> int | None:
    """The status that the provider's own description of the error stands for. It may come after a 200."""
    if status := _first_status(*(_STATUS_BY_NAME.get(name) for name in provider_codes(error))):
        return status
    if type(error).__module__.startswith("ollama.") and attr(error, "status_code") == -1:
        return 500  # Its errors in a stream have no code, and have this status outside one.
    return _first_status(_field(_description(error), "code"))


def is_invalid_request(error: BaseException) -> bool:
    return any((response_status(each) or reported_status(each)) in (400, 422) for each in causes(error))


def provider_codes(error: BaseException) -> list[str]:
    """The provider's names for this exception itself, in lower case and the most specific first."""
    names = [_field(source, key) for source in (_description(error), vars(error)) for key in ("code", "type")]
    names += [_field(error, "response", "Error", "Code"), header(error, "x-amzn-errortype")]
    if isinstance(error, ValueError) and error.args and isinstance(error.args[0], str):
        names.append((found := _NAME_IN_TEXT.match(error.args[0][:80])) and found[1])
    return [name.partition(":")[0].lower() for name in names if isinstance(name, str)]


def retry_delay(error: BaseException) -> str | None:
    """The seconds in the `RetryInfo` of a Google API's error."""
    details = _field(_description(error), "details")
    delays = (_field(each, "retryDelay") for each in (details if isinstance(details, list) else ()))
    return next((delay.removesuffix("s") for delay in delays if isinstance(delay, str)), None)


def header(error: BaseException, name: str) -> Any:
    """A response header on this exception itself. `name` is in lower case."""
    for path in (("response", "headers"), ("response", "ResponseMetadata", "HTTPHeaders"), ("headers",)):
        with suppress(AttributeError, TypeError):
            return next((v for k, v in _field(error, *path).items() if k.lower() == name), None)
    return None


def class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def attr(source: object, name: str) -> Any:
    """`getattr` that never raises: a broken property on an exception must not hide the failure itself."""
    try:
        return getattr(source, name, None)
    except Exception:
        return None


def _description(error: BaseException) -> Any:
    """The error object of the response's body. Google's SDK keeps the body in `details`."""
    body = maybe_parse_json(attr(error, "body") or attr(error, "details"))
    if body is None and isinstance(error, ValueError) and error.args:
        # ChatOpenAI raises the error object of a 200 body as the argument of a ValueError.
        body = error.args[0] if _field(error.args[0], "message") else None
    if isinstance(body, list) and body:
        body = body[0]
    return _field(body, "error") or body


def _field(source: Any, *path: str) -> Any:
    for name in path:
        is_data = isinstance(source, Mapping) and attr(source, name) is None
        source = source.get(name) if is_data else attr(source, name)
    return source


def _first_status(*values: object) -> int | None:
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)


def wrapped_by_library(error: BaseException) -> Iterator[BaseException]:
    """The errors behind one of a model library's own. An application's own error is left as it is."""
    if type(error).__module__.partition(".")[0] in _WRAPPING_LIBRARIES:
        seen = [error]
        while (inner := seen[-1].__cause__ or seen[-1].__context__) is not None and inner not in seen:
            seen.append(inner)
            yield inner
