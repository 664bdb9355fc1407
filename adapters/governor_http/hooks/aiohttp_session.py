"""Hooks aiohttp's session, which Google's SDK uses for async calls wherever it is installed."""

import asyncio
import functools
import json
from types import SimpleNamespace
from typing import Any

import aiohttp

from governor.adapter import ASYNC
from governor_http import taps
from governor_http.exchange import Exchange, is_governed, is_signed
from governor_http.recorded import RecordedResponse

_NO_FLOW_CONTROL: Any = SimpleNamespace(
    _reading_paused=False, pause_reading=lambda: None, resume_reading=lambda **options: None
)


def install(library: Any) -> None:
    original = library.ClientSession._request

    @functools.wraps(original)
    async def request(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        url, exchange = str_or_url if session._base_url is None else session._build_url(str_or_url), None
        if is_governed(method, url) and (body := _body(options)) is not None:
            headers = session._prepare_headers(options.get("headers"))
            exchange = await Exchange.open(ASYNC, str(url), body, signed=is_signed(headers))
        if exchange is None:
            return await original(session, method, str_or_url, **options)
        if (recorded := exchange.replayed) is not None:
            async with _session_for(recorded, session) as offline:
                return await original(offline, method, url, raise_for_status=options.get("raise_for_status"))
        headers.popall("content-length", None)
        headers.setdefault("content-type", "application/json")
        while True:
            changes = {"json": None, "data": exchange.body, "headers": headers} if exchange.is_changed else {}
            try:
                response = await original(session, method, str_or_url, **options | changes)
                if response.status < 400:
                    exchange.start(response.status, response.headers)
                    response.content = TappedReader(response.content, exchange)
                    return response
                content = await response.read()
            except BaseException as error:
                await exchange.end(ASYNC, error)
                raise
            if not await exchange.reject(ASYNC, response.status, response.headers, content):
                response.content = aiohttp.StreamReader(_NO_FLOW_CONTROL, taps.CHUNK_BYTES)
                response.content.feed_data(content)
                response.content.feed_eof()
                return response

    library.ClientSession._request = request


def _body(options: dict[str, Any]) -> str | bytes | None:
    if options.get("json") is not None:
        return json.dumps(options["json"], default=str)
    return data if isinstance(data := options.get("data"), str | bytes) else None


def _session_for(recorded: RecordedResponse, session: Any) -> aiohttp.ClientSession:
    """A session that answers from memory. A response's own constructor differs from version to version."""
    return aiohttp.ClientSession(
        connector=_RecordedConnector(recorded),
        raise_for_status=session.raise_for_status,
        read_bufsize=len(recorded.body) + taps.CHUNK_BYTES,
    )


class _RecordedConnector(aiohttp.BaseConnector):
    def __init__(self, recorded: RecordedResponse) -> None:
        super().__init__(force_close=True)
        self._recorded = recorded

    async def _create_connection(self, *args: Any, **kwargs: Any) -> Any:
        recorded, protocol = self._recorded, self._factory()
        fields = {**recorded.headers, "content-length": len(recorded.body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        protocol.connection_made(_NullTransport())
        protocol.data_received(f"HTTP/1.1 {recorded.status} \r\n{head}\r\n".encode() + recorded.body)
        return protocol


class _NullTransport(asyncio.Transport):
    def is_closing(self) -> bool:
        return False

    def write(self, data: Any) -> None: ...

    def close(self) -> None: ...

    def abort(self) -> None: ...


class TappedReader(aiohttp.StreamReader):
    """Fills itself from the response's own reader, whenever a caller has to wait for more."""

    def __init__(self, source: aiohttp.StreamReader, exchange: Exchange) -> None:
        super().__init__(_NO_FLOW_CONTROL, source.get_read_buffer_limits()[0])
        self._source, self._exchange = source, exchange
        self._chunks = taps.atap(exchange, source.iter_any())
        taps.close_with(self, exchange)

    async def _wait(self, func_name: str) -> None:
        if chunk := await anext(self._chunks, b""):
            self.feed_data(chunk)
        else:
            self.feed_eof()

    def set_exception(self, *error: Any) -> None:
        """This is how a response tells its reader that it has been closed."""
        super().set_exception(*error)
        self._source.set_exception(*error)
        taps.close(self._exchange)
