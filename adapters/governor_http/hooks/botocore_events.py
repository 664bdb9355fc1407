"""Handles the events of botocore's Bedrock clients. They come before a request is signed, so it can be clamped."""

import functools
from typing import Any

from botocore.awsrequest import AWSResponse  # type: ignore[import-untyped]

from governor.adapter import SYNC, run_sync
from governor_http.exchange import Exchange, is_governed
from governor_http.taps import TappedFile

_SERVICE = "bedrock-runtime"
_EXCHANGE, _RESEND = "governor_exchange", "governor_resend"
"""Keys of the context that botocore keeps for one call."""


def install(module: Any) -> None:
    original = module.BaseClient._make_api_call

    # A client copies its session's handlers when it is made, which may be before the Governor is.
    @functools.wraps(original)
    def make_api_call(client: Any, *args: Any, **kwargs: Any) -> Any:
        if client.meta.service_model.service_name == _SERVICE and "_governor_hooked" not in vars(client):
            for event, handler in _HANDLERS.items():
                client.meta.events.register_first(f"{event}.{_SERVICE}", handler, f"governor-{event}")
            client._governor_hooked = True
        return original(client, *args, **kwargs)

    module.BaseClient._make_api_call = make_api_call


def _admit(request: Any, **event: Any) -> None:
    """Called for each try."""
    context = request.context
    if not context.pop(_RESEND, False):
        governed = is_governed(request.method, request.url)
        context[_EXCHANGE] = run_sync(Exchange.open(SYNC, request.url, _body(request))) if governed else None
    if (exchange := context[_EXCHANGE]) is not None and exchange.replayed is None and exchange.is_changed:
        request.data = exchange.body


def _body(request: Any) -> Any:
    if not hasattr(request.data, "read"):
        return request.data or b""
    start, body = request.data.tell(), request.data.read()
    request.data.seek(start)
    return body


def _replay(request: Any, **event: Any) -> Any:
    """If this returns a response, nothing is sent."""
    if (exchange := request.context.get(_EXCHANGE)) is None or exchange.replayed is None:
        return None
    raw = exchange.replayed.for_urllib3()
    return AWSResponse(request.url, raw.status, raw.headers, raw)


def _read_response(
    context: Any, response_dict: Any, parsed_response: Any, exception: Any, **event: Any
) -> None:
    if (exchange := context.get(_EXCHANGE)) is None or exchange.replayed is not None:
        return
    if exception is not None:
        run_sync(exchange.end(SYNC, exception))
        return
    status, headers, body = response_dict["status_code"], response_dict["headers"], response_dict["body"]
    if status >= 400:
        context[_RESEND] = run_sync(exchange.reject(SYNC, status, headers, body))
        return
    exchange.start(status, headers)
    if isinstance(body, bytes):
        exchange.feed(body)
        run_sync(exchange.end(SYNC))
    for each in parsed_response.values():
        if hasattr(each, "_raw_stream"):  # an EventStream or a StreamingBody
            each._raw_stream = TappedFile(each._raw_stream, exchange)


def _retry_delay(request_dict: Any, **event: Any) -> int | None:
    return 0 if request_dict["context"].get(_RESEND) else None


_HANDLERS = {
    "request-created": _admit,
    "before-send": _replay,
    "response-received": _read_response,
    "needs-retry": _retry_delay,
}
