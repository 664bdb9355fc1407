"""Finds the JSON events in a response's bytes as they pass. No reader keeps more than a bounded part of them."""

import json
import pkgutil
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from governor_http.formats.base import SUMMARY_KEYS, Json

MAX_KEPT_BYTES = 2**19
"""Of a longer body or line, only this much of each end is read."""
END_OF_STREAM: Json = {}

_SUMMARY_MEMBER = re.compile(rf'(?<!\\)"({"|".join(SUMMARY_KEYS)})"\s*:\s*')
_LINE_END = re.compile(rb"(?<=\n)")


class JsonReader:
    """Reads one JSON value: an object, or an array of them."""

    reads_lines = False

    def __init__(self) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._is_whole = True

    def feed(self, chunk: bytes) -> Iterator[Json]:
        room = MAX_KEPT_BYTES - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:][-MAX_KEPT_BYTES - 1 :]
        if len(self._tail) > MAX_KEPT_BYTES:
            self._is_whole = False
            del self._tail[:-MAX_KEPT_BYTES]
        return iter(())

    def finish(self) -> Iterator[Json]:
        data = bytes(self._head + self._tail)
        if not self._is_whole:
            yield from _summary(data.decode(errors="replace"))
        elif data.strip() == b"[DONE]":
            yield END_OF_STREAM
        else:
            value = parse_json(data)
            yield from (
                each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)
            )


class LineReader(JsonReader):
    """Reads server-sent events, and JSON lines."""

    reads_lines = True

    def __init__(self) -> None:
        self._line = JsonReader()

    def feed(self, chunk: bytes) -> Iterator[Json]:
        for part in _LINE_END.split(chunk):
            self._line.feed(part)
            if part.endswith(b"\n"):
                yield from self.finish()

    def finish(self) -> Iterator[Json]:
        line, self._line = self._line, JsonReader()
        if line._head.startswith(b"data:"):
            del line._head[:5]
        elif not line._head.startswith(b"{"):
            return iter(())
        return line.finish()


class AwsEventReader(JsonReader):
    def __init__(self) -> None:
        # Every client of Bedrock's streams needs botocore too.
        self._buffer = pkgutil.resolve_name("botocore.eventstream:EventStreamBuffer")()

    def feed(self, chunk: bytes) -> Iterator[Json]:
        self._buffer.add_data(chunk)
        for message in self._buffer:
            name = message.headers.get(":event-type") or message.headers.get(":exception-type") or "error"
            yield {name: parse_json(message.payload) or {}}

    def finish(self) -> Iterator[Json]:
        return iter(())


def reader_for(content_type: str, start: bytes, *, streams: bool) -> JsonReader:
    """`start` is the first chunk. Servers label streams carelessly, and some answer a stream with one value."""
    if "amazon.eventstream" in content_type:
        return AwsEventReader()
    has_lines = "event-stream" in content_type or (streams and not start.startswith((b"[", b"{\n", b"{\r")))
    return LineReader() if has_lines else JsonReader()


def parse_json(data: str | bytes) -> Any:
    """`None` if it is not JSON."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _summary(text: str) -> Iterator[Json]:
    """Providers put the usage and the finish reason before or after the content, never inside it."""
    members, decoder = {}, json.JSONDecoder()
    for match in _SUMMARY_MEMBER.finditer(text):
        with suppress(ValueError, RecursionError):
            value = decoder.raw_decode(text, match.end())[0]
            if value is not None and (match[1] != "id" or "id" not in members):
                members[match[1]] = value
    yield members
