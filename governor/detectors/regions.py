"""Parts of a text that hold something sensitive, and how they are masked."""

from collections.abc import Iterable
from typing import NamedTuple

REDACTED = "[redacted]"


class Region(NamedTuple):
    start: int
    end: int
    quote: str = ""
    """Put around the mask, so that JSON stays valid."""


def mask(text: str, regions: Iterable[Region]) -> str:
    """Replace the regions with `REDACTED`. Those that overlap become one."""
    pieces, position = [], 0
    for start, end, quote in sorted(regions, key=lambda region: (region.start, -region.end)):
        if start >= position:
            pieces += [text[position:start], quote, REDACTED, quote]
        position = max(position, end)
    return "".join(pieces) + text[position:]
