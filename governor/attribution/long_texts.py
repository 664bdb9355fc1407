"""Searches the texts that are too long to index."""

import re
from typing import Any, cast

import orjson

from governor.attribution.sampling import load_json
from governor.util.text_index import occurs
from governor.util.threads import cached_property

MIN_SEARCHED_LENGTH = 4
"""A shorter value is not looked for in large JSON, where it would be found by chance."""
_NEVER_ESCAPED = re.compile(r"[ !#-.0-\[\]-~]+")
_ESCAPED_BREAKS = (b"\\n", b"\\r", b"\\t", b'\\"')
_CONTEXT_BYTES = 6
"""The longest escape."""


class LongText:
    """A text, or the JSON of a large result. The JSON is scanned as it is, unless a value may be escaped in it."""

    def __init__(self, content: str | bytes) -> None:
        self.is_large = isinstance(content, bytes)
        self._content = content

    def has(self, value: str) -> bool:
        """Whether the value `occurs` in it, in any letter case."""
        if self.is_large and len(value) < MIN_SEARCHED_LENGTH:
            return False
        wanted = value.casefold()
        is_plain = self.is_large and _NEVER_ESCAPED.fullmatch(value)
        found = _occurs_in_json(wanted, self._lower_json) if is_plain else None
        return occurs(wanted, self._folded_text) if found is None else found

    @cached_property
    def _lower_json(self) -> bytes:
        return cast(bytes, self._content).lower()

    @cached_property
    def _folded_text(self) -> str:
        content = self._content
        return searchable_text(load_json(content) if isinstance(content, bytes) else content).casefold()


def searchable_text(data: Any) -> str:
    """A text as it is, or unescaped JSON with one value on each line, so that `[1,234]` is read as two numbers."""
    if isinstance(data, str):
        return data
    text = orjson.dumps(data, option=orjson.OPT_INDENT_2).decode()
    if "\\" not in text:
        return text
    parts = text.split("\\\\")
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t").replace('\\"', '"') for part in parts)


def _occurs_in_json(value: str, data: bytes) -> bool | None:
    """`None` if that depends on what an escape stands for."""
    wanted, at, is_certain = value.encode(), -1, True
    while (at := data.find(wanted, at + 1)) >= 0:
        end = at + len(wanted)
        before, after = data[max(0, at - _CONTEXT_BYTES) : at], data[end : end + _CONTEXT_BYTES]
        if before.endswith(_ESCAPED_BREAKS):
            before = b" "
        if before.endswith(b"\\") or before.startswith(b"\\u"):
            is_certain = False
        elif occurs(value, before.decode(errors="ignore")[-1:] + value + after.decode(errors="ignore")[:1]):
            return True
    return False if is_certain else None
