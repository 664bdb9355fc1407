"""Counts the pages of a PDF without parsing it. The work is bounded, whatever the file holds."""

import re
import zlib
from collections.abc import Iterator

MAX_INFLATED_BYTES = 16 * 2**20
MAX_OBJECT_STREAMS = 2_000
_BLOCK_BYTES = 4096
_PAGE = re.compile(rb"/Type\s{0,16}/Page(?![A-Za-z0-9])")
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,512}?stream\r?\n", re.DOTALL)


def count_pages(pdf: bytes) -> int | None:
    """The page objects in the file, or `None` if it is encrypted, damaged or too large to tell.

    A page that was revised in an incremental update counts again, so the result may be too high.
    """
    pages, room = _count(pdf), MAX_INFLATED_BYTES
    if pdf.count(b"/ObjStm") > MAX_OBJECT_STREAMS:
        return None
    try:
        for found in _OBJECT_STREAM.finditer(pdf):
            objects = b"".join(_inflate(memoryview(pdf)[found.end() :], room))
            pages, room = pages + _count(objects), room - max(len(objects), _BLOCK_BYTES)
    except zlib.error:
        return None
    return pages or None


def _count(objects: bytes) -> int:
    return sum(1 for _ in _PAGE.finditer(objects))


def _inflate(data: memoryview, room: int) -> Iterator[bytes]:
    """The stream at the start of `data`. It is fed in blocks, since zlib copies whatever follows its end."""
    inflater = zlib.decompressobj()
    for start in range(0, min(len(data), room), _BLOCK_BYTES):
        yield (block := inflater.decompress(data[start : start + _BLOCK_BYTES]))
        if (room := room - len(block)) < 0:
            break
        if inflater.eof:
            return
    raise zlib.error("the stream is cut short or too large")
