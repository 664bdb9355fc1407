"""Keeps secrets and denied content out of previews and messages.

It scans the text instead of parsing it, so that it also works on truncated JSON.
"""

import functools
import re
from collections.abc import Iterable, Sequence

from governor.detectors.credentials import without_cut_password
from governor.detectors.regions import REDACTED
from governor.detectors.scanner import Scanner

_MARGIN = 100
"""The end of a text that was cut is not shown, since it may be the start of something that would be masked."""
_MAX_VALUES = 100


class Redactor:
    """Masks the values of keys that contain one of `words`, other secrets, and `content` as `deny_content` lists it."""

    def __init__(self, words: Sequence[str], content: Sequence[str] = (), values: Sequence[str] = ()) -> None:
        self._words, self._content, self._values = words, content, values
        literal = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
        self._scanner = Scanner(
            [*content, *([rf"(?<![^\W_])(?:{literal})(?![^\W_])"] if values else [])], words
        )
        # What one step gives, the next often takes.
        self._preview = functools.lru_cache(maxsize=8)(functools.partial(_preview, self._scanner))

    def with_values(self, values: Iterable[str]) -> "Redactor":
        """A redactor that also masks these texts wherever they occur. It keeps only the latest."""
        known = list(dict.fromkeys((*self._values, *values)))[-_MAX_VALUES:]
        return self if known == self._values else Redactor(self._words, self._content, known)

    def redact_json(self, data: bytes, limit: int | None) -> str:
        """The redacted JSON text. With a `limit`, it is truncated to that many characters and an ellipsis."""
        if limit is None:
            return self._scanner.mask_json(data.decode())
        return self._preview(data[: 4 * (limit + 2 * _MARGIN) + 4], limit)

    def redact_text(self, text: str, limit: int | None = None) -> str:
        """Redact free-form text. With a `limit`, it is truncated to that many characters."""
        if limit is None or len(text) <= (length := 4 * limit + _MARGIN):
            return self._scanner.mask_text(text)[:limit]
        return _without_margin(self._scanner.mask_text(without_cut_password(text[:length])))[:limit]


def _preview(scanner: Scanner, start: bytes, limit: int) -> str:
    """It reads more than the limit, since redaction may shorten the text."""
    length, read = limit + 2 * _MARGIN, start.decode(errors="ignore")
    if len(read) <= length:
        shown = scanner.mask_json(read)
        return shown[:limit] + "…" if len(shown) > limit else shown
    return _without_margin(scanner.mask_json(without_cut_password(read[:length])))[:limit] + "…"


def _without_margin(text: str) -> str:
    before, mask, rest = text.rpartition(REDACTED)
    return before + mask + rest[:-_MARGIN]
