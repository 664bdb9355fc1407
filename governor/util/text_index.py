"""Finds where a value was first seen, among a user's messages and earlier results."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Any

# In scripts that put no spaces between words, each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"{_LETTER}+|\w")
_WITHIN_WORD = re.compile(_LETTER * 2)
_DIGIT = re.compile(r"\d")
_ASCII_BREAKS = {code: code if _WORD.match(chr(code)) else " " for code in range(128)}
_NUMBER = re.compile(r"\d(?:(?<![\w.]\d)\d{0,2}(?:,\d{3})+(?!\d)|\d*)(?:\.\d+)?")

# Each of these matches at a position that is inside a longer value.
_WITHIN_VALUE = re.compile(
    rf"""(?<={_LETTER}) (?=[-.+@]?{_LETTER}) | (?<={_LETTER}[-.+@]) (?={_LETTER})
    | (?<=\d) (?=[:/]\d|,\d{{3}}(?!\d)) | (?<=\d[:/]) (?=\d) | (?<=\d,) (?=\d{{3}}(?!\d))
    | (?<=\.) (?<!\.\.) (?=\d)""",
    re.X,
)
_WITHIN_PATH = re.compile(rf"(?<={_LETTER})(?=/{_LETTER})|(?<={_LETTER}/)(?={_LETTER})")
_BEFORE_MAILBOX = re.compile(rf"(?<={_LETTER}['\u2019%&])")
_AFTER_URL = re.compile(rf"[/?#:&=%~]+{_LETTER}")
_NUMBER_SUFFIX = re.compile(r"(?:\.0+|-?[^\W\d_]+)(?![-.+@]?\w)")
"""What can follow a number without changing it: `.00`, or a unit."""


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


def occurs_whole(value: str, text: str, *, as_mailbox: bool = False) -> bool:
    """As `occurs`, but not as a part of a longer address, id, path or number: `a.org` is not in `a.org.uk`.

    With `as_mailbox`, all that comes before the `@` of an address is a value too.
    """
    start = text.find(value)
    while start >= 0:
        end = start + len(value)
        has_zero_decimals = value.isdigit() and text.startswith(".0", end) and _NUMBER_SUFFIX.match(text, end)
        is_mailbox = as_mailbox and "@" not in value and text.startswith("@", end)
        if not (
            _WITHIN_VALUE.match(text, start)
            or (_WITHIN_VALUE.match(text, end) and not (has_zero_decimals or is_mailbox))
            or ("@" in value and _BEFORE_MAILBOX.match(text, start))
            or ("/" in value and (_WITHIN_PATH.match(text, start) or _WITHIN_PATH.match(text, end)))
            or ("://" in value and _AFTER_URL.match(text, end))
        ):
            return True
        start = text.find(value, start + 1)
    return False


def may_repeat(text: str, values: Iterable[str]) -> Iterator[str]:
    """The values that have a word in common with `text`, or may have a number."""
    folded, has_digits = text.casefold(), _DIGIT.search(text) is not None
    for value in values:
        if (has_digits and _DIGIT.search(value)) or any(word in folded for word in _words(value.casefold())):
            yield value


def _words(text: str) -> list[str]:
    return text.translate(_ASCII_BREAKS).split() if text.isascii() else _WORD.findall(text)


def _whole_numbers(text: str) -> Iterator[str]:
    for found in _NUMBER.finditer(text):
        continues = _WITHIN_VALUE.match(text, found.end()) and not _NUMBER_SUFFIX.match(text, found.end())
        if not (continues or _WITHIN_VALUE.match(text, found.start())):
            yield found[0]


class TextIndex:
    """An index by word and by number, so that a look-up does not grow with the history.

    A text is indexed only once a look-up has missed in all the earlier ones.
    """

    def __init__(self, texts: Iterable[str] = (), *, whole_numbers: bool = False) -> None:
        """With `whole_numbers`, the digits in an id, a date or a version are no number."""
        self._lock = threading.Lock()
        self._texts = [("earlier", text.casefold()) for text in texts]
        self._numbers_in: Callable[[str], Iterable[str]] = (
            _whole_numbers if whole_numbers else _NUMBER.findall
        )
        self._words: dict[str, list[int]] = {}
        self._numbers: dict[Decimal, list[str]] = {}
        self._word_cursor = self._number_cursor = 0

    def add(self, source: str, text: str) -> None:
        self._texts.append((source, text.casefold()))

    def find(
        self,
        value: str | int | float,
        accept: Callable[[str], bool] | None = None,
        occurs: Callable[[str, str], bool] = occurs,
    ) -> str | None:
        """Return the first source in which the value `occurs`, ignoring case, and that `accept` is true for."""
        with self._lock:
            if isinstance(value, str):
                sources = self._sources_of_text(value.strip().casefold(), occurs)
            else:
                sources = self._sources_of_number(abs(Decimal(str(value))))
            return next(filter(accept, sources), None)

    def _sources_of_text(self, value: str, occurs: Callable[[str, str], bool]) -> Iterator[str]:
        if not (words := _words(value)):
            return
        for index in min((self._words.get(word, ()) for word in words), key=len):
            if occurs(value, self._texts[index][1]):
                yield self._texts[index][0]
        while (index := self._word_cursor) < len(self._texts):
            source, text = self._texts[index]
            self._word_cursor += 1
            for word in set(_words(text)):
                self._words.setdefault(word, []).append(index)
            if occurs(value, text):
                yield source

    def _sources_of_number(self, value: Decimal) -> Iterator[str]:
        yield from self._numbers.get(value, ())
        while self._number_cursor < len(self._texts):
            source, text = self._texts[self._number_cursor]
            self._number_cursor += 1
            numbers = {Decimal(number.replace(",", "")) for number in set(self._numbers_in(text))}
            for number in numbers:
                self._numbers.setdefault(number, []).append(source)
            if value in numbers:
                yield source
