"""Passes a response's body to its exchange on the way to the client."""

import asyncio
import functools
import gc
import sys
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator, Mapping
from typing import Any

import wrapt

from governor.adapter import ASYNC, SYNC, run_sync, start_daemon
from governor_http.exchange import Exchange

CHUNK_BYTES = 2**16

_collecting = False
_closing: set[asyncio.Task[None]] = set()


def close_with(body: object, exchange: Exchange) -> None:
    """Close the exchange if its client drops `body` without closing it."""
    _watch_collections()
    weakref.finalize(body, close, exchange).atexit = False


def tap(exchange: Exchange, chunks: Iterable[bytes]) -> Generator[bytes, None, None]:
    try:
        for chunk in chunks:
            ready = exchange.feed(chunk)
            if exchange.has_failed:  # Its client will raise, and may never close it.
                ready += run_sync(exchange.end(SYNC))
            if ready:
                yield ready
    except GeneratorExit:
        close(exchange)
        raise
    except BaseException as error:
        run_sync(exchange.end(SYNC, error))
        raise
    if rest := run_sync(exchange.end(SYNC)):
        yield rest


async def atap(exchange: Exchange, chunks: AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    try:
        async for chunk in chunks:
            ready = exchange.feed(chunk)
            if exchange.has_failed:
                ready += await exchange.end(ASYNC)
            if ready:
                yield ready
    except GeneratorExit:
        await exchange.close(ASYNC)
        raise
    except BaseException as error:
        await exchange.end(ASYNC, error)
        raise
    if rest := await exchange.end(ASYNC):
        yield rest


def close(exchange: Exchange) -> None:
    """From sync code, which may be a finalizer or run on an event loop."""
    if not exchange.mark_closed() or sys.is_finalizing():
        return
    if asyncio._get_running_loop() is not None and exchange.is_async:
        _closing.add(task := asyncio.ensure_future(exchange.close(ASYNC)))
        task.add_done_callback(_closing.discard)
    elif _collecting:  # The collector may have interrupted code that holds the ledger's lock.
        start_daemon("close", lambda: run_sync(exchange.close(SYNC)))
    else:
        run_sync(exchange.close(SYNC))


def _on_collection(phase: str, info: Mapping[str, int]) -> None:
    global _collecting
    _collecting = phase == "start"


@functools.cache
def _watch_collections() -> None:
    gc.callbacks.append(_on_collection)


class TappedFile(wrapt.ObjectProxy):  # type: ignore[type-arg]  # Older versions take no parameter.
    """A response of urllib3, whose body is always given decoded."""

    def __init__(self, raw: Any, exchange: Exchange) -> None:
        super().__init__(raw)
        self._self_exchange, self._self_rest = exchange, b""
        close_with(self, exchange)
        self._self_chunks: Iterator[bytes] | None = None

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> bytes:
        amt = None if amt is None or amt < 0 else amt
        if self._self_chunks is None:  # urllib3 may wait until it has as much as it is asked for.
            raw = self.__wrapped__
            whole = (raw.read(decode_content=True) for _ in range(1))
            chunks = whole if amt is None else raw.stream(amt or CHUNK_BYTES, decode_content=True)
            self._self_chunks = tap(self._self_exchange, chunks)
        if amt is None:
            data, self._self_rest = self._self_rest + b"".join(self._self_chunks), b""
            return data
        data = self._self_rest or next(self._self_chunks, b"")
        data, self._self_rest = data[:amt], data[amt:]
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def stream(self, amt: int | None = CHUNK_BYTES, *args: Any, **kwargs: Any) -> Iterable[bytes]:
        return iter(lambda: self.read(amt or CHUNK_BYTES), b"")

    def close(self) -> None:
        self.__wrapped__.close()
        close(self._self_exchange)
