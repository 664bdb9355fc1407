"""Hooks the transports of httpx and httpx2, which have the same interface."""

import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from governor.adapter import ASYNC, SYNC, run_sync
from governor_http import taps
from governor_http.exchange import Exchange, is_governed, is_signed
from governor_http.recorded import RecordedResponse

_FRAMING_HEADERS = ("content-length", "content-encoding", "transfer-encoding")


def install(httpx: Any) -> None:
    body = type("TappedStream", (TappedStream, httpx.SyncByteStream, httpx.AsyncByteStream), {})
    for transport in (httpx.HTTPTransport, httpx.MockTransport):
        transport.handle_request = _hook(transport.handle_request, body, httpx.Response)
    for transport in (httpx.AsyncHTTPTransport, httpx.MockTransport):
        transport.handle_async_request = _async_hook(transport.handle_async_request, body, httpx.Response)


def _hook(send: Any, body: type, response_class: type) -> Any:
    @functools.wraps(send)
    def handle_request(transport: Any, request: Any) -> Any:
        if not is_governed(request.method, request.url):
            return send(transport, request)
        opening = Exchange.open(SYNC, str(request.url), request.read(), signed=is_signed(request.headers))
        if (exchange := run_sync(opening)) is None:
            return send(transport, request)
        if exchange.replayed is not None:
            return _replayed(exchange.replayed, response_class)
        while True:
            try:
                response = send(transport, _outgoing(request, exchange))
                if response.status_code < 400:
                    return _tapped(response, exchange, body)
                content = response.read()
            except BaseException as error:
                run_sync(exchange.end(SYNC, error))
                raise
            if not run_sync(exchange.reject(SYNC, response.status_code, response.headers, content)):
                return response

    return handle_request


def _async_hook(send: Any, body: type, response_class: type) -> Any:
    @functools.wraps(send)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        if not is_governed(request.method, request.url):
            return await send(transport, request)
        content, signed = await request.aread(), is_signed(request.headers)
        if (exchange := await Exchange.open(ASYNC, str(request.url), content, signed=signed)) is None:
            return await send(transport, request)
        if exchange.replayed is not None:
            return _replayed(exchange.replayed, response_class)
        while True:
            try:
                response = await send(transport, _outgoing(request, exchange))
                if response.status_code < 400:
                    return _tapped(response, exchange, body)
                content = await response.aread()
            except BaseException as error:
                await exchange.end(ASYNC, error)
                raise
            if not await exchange.reject(ASYNC, response.status_code, response.headers, content):
                return response

    return handle_async_request


def _outgoing(request: Any, exchange: Exchange) -> Any:
    """A copy, since a transport that retries would send a changed request as if its client had written it."""
    if not exchange.is_changed:
        return request
    headers = [
        (name, value) for name, value in request.headers.raw if name.decode().lower() not in _FRAMING_HEADERS
    ]
    return type(request)(
        request.method, request.url, headers=headers, content=exchange.body, extensions=request.extensions
    )


def _replayed(recorded: RecordedResponse, response_class: type) -> Any:
    return response_class(recorded.status, headers=recorded.headers, content=bytes(recorded.body))


def _tapped(response: Any, exchange: Exchange, body: type) -> Any:
    exchange.start(response.status_code, response.headers)
    headers = response.headers.copy()
    if "content-encoding" in headers or exchange.is_changed:
        for name in _FRAMING_HEADERS[:2]:
            headers.pop(name, None)
    stream = body(response, exchange)
    return type(response)(
        response.status_code, headers=headers, stream=stream, extensions=response.extensions
    )


class TappedStream:
    """The decoded body of a response."""

    # An SDK may start a second loop over it, to read what is left.
    _chunks: Iterator[bytes] | None = None
    _async_chunks: AsyncIterator[bytes] | None = None

    def __init__(self, response: Any, exchange: Exchange) -> None:
        self._response, self._exchange = response, exchange
        taps.close_with(self, exchange)

    def __iter__(self) -> Iterator[bytes]:
        self._chunks = self._chunks or taps.tap(self._exchange, self._response.iter_bytes())
        return self._chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        self._async_chunks = self._async_chunks or taps.atap(self._exchange, self._response.aiter_bytes())
        return self._async_chunks

    def close(self) -> None:
        try:
            self._response.close()
        finally:
            taps.close(self._exchange)

    async def aclose(self) -> None:
        try:
            await self._response.aclose()
        finally:
            await self._exchange.close(ASYNC)
