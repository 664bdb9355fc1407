"""Finds where a value was first seen, among a user's messages and earlier results."""

import re
import threading
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

# In scripts that put no spaces between words, each character stands as one.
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
    """Whether `text` has `value` as a whole: `a-1` is not in `a-12`."""
    at = text.find(value)
    while at >= 0:
        begins = at == 0 or not _WITHIN_WORD.match(text, at - 1)
        if begins and not _WITHIN_WORD.match(text, at + len(value) - 1):
            return True
        at = text.find(value, at + 1)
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
        self._read_for_words = self._read_for_numbers = 0

    def add(self, source: str, text: str) -> None:
        self._texts.append((source, text.casefold()))

    def find(self, value: str | int | float) -> str | None:
        """The first source that has the value as a whole, in any letter case."""
        with self._lock:
            if isinstance(value, str):
                return self._find_text(value.strip().casefold())
            return self._find_number(abs(Decimal(str(value))))

    def _find_text(self, value: str) -> str | None:
        if not (words := _words(value)):
            return None
        for at in min((self._words.get(word, ()) for word in words), key=len):
            if occurs(value, self._texts[at][1]):
                return self._texts[at][0]
        while (at := self._read_for_words) < len(self._texts):
            source, text = self._texts[at]
            self._read_for_words += 1
            for word in set(_words(text)):
                self._words.setdefault(word, []).append(at)
            if occurs(value, text):
                return source
        return None

    def _find_number(self, value: Decimal) -> str | None:
        while value not in self._numbers and self._read_for_numbers < len(self._texts):
            source, text = self._texts[self._read_for_numbers]
            self._read_for_numbers += 1
            for number in set(_NUMBER.findall(text)):
                self._numbers.setdefault(Decimal(number.replace(",", "")), source)
        return self._numbers.get(value)
