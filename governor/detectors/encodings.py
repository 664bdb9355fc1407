"""Searches text through its escapes: JSON's at any depth, percent-encoding and HTML entities."""

import html
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from governor.detectors.regions import Region

# Each match stands for one character. An escaped quote stays, since it shows how deep a string is nested.
_ESCAPE = re.compile(
    r"""\\(?<!\\\\)\\*+(?:u[0-9a-fA-F]{4}|[nrt/])
      | (?i:%(?:25){0,2}(?:[0-7][0-9a-f] | (?:[cd]|e[0-9a-f]%(?:25){0,2}[89ab])[0-9a-f]%(?:25){0,2}[89ab][0-9a-f]))
      | &(?:\#\d{1,6}|\#[xX][0-9a-fA-F]{1,5}|amp|quot|apos|lt|gt|nbsp|commat);""",
    re.X | re.ASCII,
)


def may_hide_words(text: str) -> bool:
    """Whether the text may have escapes for more than line breaks, tabs and quotes."""
    return "%" in text or "&" in text or "\\u" in text or "\\/" in text


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: _character(found[0]), text)


def search_unescaped(text: str, find: Callable[[str], Iterable[Region]]) -> Iterator[Region]:
    """What `find` finds in the text as it is and with its escapes decoded, as regions of the original."""
    yield from find(text)
    plain = unescape(text) if "\\" in text or may_hide_words(text) else text
    if plain == text or not (regions := list(find(plain))):
        return
    positions, removed = [], [0]
    for escape in _ESCAPE.finditer(text):
        positions.append(escape.start() - removed[-1])
        removed.append(removed[-1] + len(escape[0]) - 1)
    for start, end, quote in regions:
        before_start, before_end = (removed[bisect_left(positions, each)] for each in (start, end))
        yield Region(start + before_start, end + before_end, quote)


@lru_cache(maxsize=512)
def _character(escape: str) -> str:
    if escape[0] == "%":
        return bytes.fromhex("".join(part[-2:] for part in escape.split("%"))).decode(errors="replace")[0]
    if escape[0] == "&":
        return html.unescape(escape)[:1] or " "
    code = escape.lstrip("\\")
    return chr(int(code[1:], 16)) if code[0] == "u" else {"n": "\n", "r": "\r", "t": "\t", "/": "/"}[code]
