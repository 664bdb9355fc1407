"""Finds where a value was first seen, among a user's messages and earlier results."""

import re
import threading
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

# In scripts that put no spaces between words, each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"{_LETTER}+|\w")
_WITHIN_WORD = re.compile(_LETTER * 2)
_ASCII_BREAKS = {code: code if _WORD.match(chr(code)) else " " for code in range(128)}
_NUMBER = re.compile(r"\d(?:(?<![\w.]\d)\d{0,2}(?:,\d{3})+(?!\d)|\d*)(?:\.\d+)?")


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


def _words(text: str) -> list[str]:
    return text.translate(_ASCII_BREAKS).split() if text.isascii() else _WORD.findall(text)


class TextIndex:
    """An index by word and by number, so that a look-up does not grow with the history.

    A text is indexed only once a look-up has missed in all the earlier ones.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._lock = threading.Lock()
        self._texts = [("earlier", text.casefold()) for text in texts]
        self._words: dict[str, list[int]] = {}
        self._numbers: dict[Decimal, str] = {}
        self._word_cursor = self._number_cursor = 0

    def add(self, source: str, text: str) -> None:
        self._texts.append((source, text.casefold()))

    def find(self, value: str | int | float) -> str | None:
        """Return the first source that contains the value at word boundaries, ignoring case."""
        with self._lock:
            if isinstance(value, str):
                return self._find_text(value.strip().casefold())
            return self._find_number(abs(Decimal(str(value))))

    def _find_text(self, value: str) -> str | None:
        if not (words := _words(value)):
            return None
        for index in min((self._words.get(word, ()) for word in words), key=len):
            if occurs(value, self._texts[index][1]):
                return self._texts[index][0]
        while (index := self._word_cursor) < len(self._texts):
            source, text = self._texts[index]
            self._word_cursor += 1
            for word in set(_words(text)):
                self._words.setdefault(word, []).append(index)
            if occurs(value, text):
                return source
        return None

    def _find_number(self, value: Decimal) -> str | None:
        while value not in self._numbers and self._number_cursor < len(self._texts):
            source, text = self._texts[self._number_cursor]
            self._number_cursor += 1
            for number in set(_NUMBER.findall(text)):
                self._numbers.setdefault(Decimal(number.replace(",", "")), source)
        return self._numbers.get(value)
