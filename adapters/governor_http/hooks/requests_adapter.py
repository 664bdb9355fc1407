"""Hooks the transport adapter of requests."""

import functools
from typing import Any

from governor.adapter import SYNC, run_sync
from governor_http import escapes
from governor_http.exchange import Exchange, is_governed, is_signed
from governor_http.taps import TappedFile


def install(requests: Any) -> None:
    original = requests.adapters.HTTPAdapter.send

    @functools.wraps(original)
    def send(adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = None
        if is_governed(request.method, request.url) and isinstance(body := request.body, str | bytes):
            exchange = run_sync(Exchange.open(SYNC, request.url, body, signed=is_signed(request.headers)))
        if exchange is None:
            return original(adapter, request, *args, **kwargs)
        if exchange.replayed is not None:
            return adapter.build_response(request, exchange.replayed.for_urllib3())
        retry = adapter.max_retries
        if retry.total and "POST" in (retry.allowed_methods or ["POST"]):
            escapes.warn_of_hidden_retries()
        while True:
            outgoing = request.copy()
            outgoing.prepare_body(exchange.body, None)
            try:
                response = original(adapter, outgoing, *args, **kwargs)
                if response.status_code < 400:
                    exchange.start(response.status_code, response.headers)
                    response.request, response.raw = request, TappedFile(response.raw, exchange)
                    return response
                content = response.content
            except BaseException as error:
                run_sync(exchange.end(SYNC, error))
                raise
            if not run_sync(exchange.reject(SYNC, response.status_code, response.headers, content)):
                return response

    requests.adapters.HTTPAdapter.send = send
