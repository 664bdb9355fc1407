"""Finds where a value was first seen, among a user's messages and earlier results."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

# In scripts that put no spaces between words, each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"{LETTER}+|\w")
_WITHIN_WORD = re.compile(LETTER * 2)
_ASCII_BREAKS = {code: code if _WORD.match(chr(code)) else " " for code in range(128)}
NUMBER = re.compile(r"\d(?:(?<![\w.]\d)\d{0,2}(?:,\d{3})+(?!\d)|\d*)(?:\.\d+)?")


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


class TextIndex:
    """An index by word and by number, so that a look-up does not grow with the history.

    A text is indexed only once a look-up has missed in all the earlier ones.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._lock = threading.Lock()
        self._texts = [("earlier", text.casefold()) for text in texts]
        self._words: dict[str, list[int]] = {}
        self._numbers: dict[Decimal, list[str]] = {}
        self._word_cursor = self._number_cursor = 0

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
        yield from self._numbers.get(value, ())
        while self._number_cursor < len(self._texts):
            source, text = self._texts[self._number_cursor]
            self._number_cursor += 1
            numbers = set(map(as_number, set(NUMBER.findall(text))))
            for number in numbers:
                self._numbers.setdefault(number, []).append(source)
            if value in numbers:
                yield source
