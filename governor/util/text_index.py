"""Finds where a value was first seen, among a user's messages and earlier results."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

from governor.util.sized_cache import SizedCache

# In scripts that put no spaces between words, each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"{LETTER}+|\w")
_WITHIN_WORD = re.compile(LETTER * 2)
_ASCII_BREAKS = {code: code if _WORD.match(chr(code)) else " " for code in range(128)}
NUMBER = re.compile(r"\d(?:(?<![\w.]\d)\d{0,2}(?:,\d{3})+(?!\d)|\d*)(?:\.\d+)?")
MAX_SCANS = 32
"""Indexing a text takes about as long as this many scans of it, and most runs need fewer."""
_NUMBER_BYTES = 200
_numbers_by_text = SizedCache[tuple[int, int], frozenset[Decimal]](4 * 2**20)
"""Shared by all runs, since each turn of a conversation brings its history again. It keeps no text."""


def json_leaves(data: Any, *, keys: bool = False) -> Iterator[str | int | float]:
    """The strings and numbers in JSON data."""
    if isinstance(data, dict):
        yield from data if keys else ()
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from json_leaves(item, keys=keys)
    elif isinstance(data, str | int | float) and not isinstance(data, bool):
        yield data


def flatten_text(data: Any) -> str:
    return "\n".join(map(str, json_leaves(data, keys=True)))


def occurs(value: str, text: str) -> bool:
    """Whether `text` contains `value` at word boundaries: `a-1` is not in `a-12`."""
    index = text.find(value)
    while index >= 0:
        starts_word = index == 0 or not _WITHIN_WORD.match(text, index - 1)
        if starts_word and not _WITHIN_WORD.match(text, index + len(value) - 1):
            return True
        index = text.find(value, index + 1)
    return False


def words_in(text: str) -> list[str]:
    return text.translate(_ASCII_BREAKS).split() if text.isascii() else _WORD.findall(text)


def as_number(value: str | int | float) -> Decimal:
    """Without its sign, and without the commas that group its digits."""
    return abs(Decimal(str(value).replace(",", "")))


def _numbers_in(text: str) -> frozenset[Decimal]:
    if (numbers := _numbers_by_text.get(key := (len(text), hash(text)))) is None:
        numbers = frozenset(map(as_number, set(NUMBER.findall(text))))
        _numbers_by_text.put(key, numbers, _NUMBER_BYTES * (2 + len(numbers)))
    return numbers


class TextIndex:
    """An index by word and by number, so that a look-up does not grow with the history.

    The first look-ups scan the texts. After those, a text is indexed once a look-up has missed in all the earlier ones.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._lock = threading.Lock()
        self._texts = [("earlier", text.casefold()) for text in texts]
        self._words: dict[str, list[int]] = {}
        self._numbers: dict[Decimal, list[str]] = {}
        self._word_cursor = self._number_cursor = self._scans = 0

    def add(self, source: str, text: str) -> None:
        self._texts.append((source, text.casefold()))

    def find(self, value: str | int | float, accept: Callable[[str], bool] | None = None) -> str | None:
        """Return the first source in which the value `occurs`, ignoring case, and that `accept` is true for."""
        with self._lock:
            if isinstance(value, str):
                sources = self._sources_of_text(value.strip().casefold())
            else:
                sources = self._sources_of_number(as_number(value))
            return next(filter(accept, sources), None)

    def _sources_of_text(self, value: str) -> Iterator[str]:
        if not (words := words_in(value)):
            return
        if self._scans < MAX_SCANS:
            self._scans += 1
            yield from (source for source, text in self._texts if value in text and occurs(value, text))
            return
        for index in min((self._words.get(word, ()) for word in words), key=len):
            if occurs(value, self._texts[index][1]):
                yield self._texts[index][0]
        while (index := self._word_cursor) < len(self._texts):
            source, text = self._texts[index]
            self._word_cursor += 1
            for word in set(words_in(text)):
                self._words.setdefault(word, []).append(index)
            if occurs(value, text):
                yield source

    def _sources_of_number(self, value: Decimal) -> Iterator[str]:
        if self._scans < MAX_SCANS:
            self._scans += 1
            # However it is written, in ASCII a number has the last digits of its whole part in a row.
            digits = f"{value:f}".partition(".")[0][-3:] if value.adjusted() < 20 else ""  # or it is rounded
            likely = (each for each in self._texts if digits in each[1] or not each[1].isascii())
            yield from (source for source, text in likely if value in _numbers_in(text))
            return
        yield from self._numbers.get(value, ())
        while self._number_cursor < len(self._texts):
            source, text = self._texts[self._number_cursor]
            self._number_cursor += 1
            for number in (numbers := _numbers_in(text)):
                self._numbers.setdefault(number, []).append(source)
            if value in numbers:
                yield source
