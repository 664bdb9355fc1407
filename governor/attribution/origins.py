"""Finds where a value was first seen, among a user's messages and earlier results."""

import re
import threading
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

_WORD = re.compile(r"\w+")
_NUMBER = re.compile(r"(?<![\w.])\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\d)|\d+(?:\.\d+)?")


def leaves(data: Any, *, keys: bool = False) -> Iterator[str | int | float]:
    """The strings and numbers in JSON data."""
    if isinstance(data, dict):
        yield from data if keys else ()
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from leaves(item, keys=keys)
    elif isinstance(data, str | int | float) and not isinstance(data, bool):
        yield data


def as_text(data: Any) -> str:
    return "\n".join(map(str, leaves(data, keys=True)))


class Origins:
    """An index by word, so that a look-up does not grow with the history."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._lock = threading.Lock()
        self._texts: list[tuple[str, str]] = []
        self._words: dict[str, list[int]] = {}
        self._numbers: dict[Decimal, str] = {}
        for text in texts:
            self.add("earlier", text)

    def add(self, source: str, text: str) -> None:
        text = text.casefold()
        with self._lock:
            self._texts.append((source, text))
            for word in set(_WORD.findall(text)):
                self._words.setdefault(word, []).append(len(self._texts) - 1)
            for number in set(_NUMBER.findall(text)):
                self._numbers.setdefault(Decimal(number.replace(",", "")), source)

    def find(self, value: str | int | float) -> str | None:
        """The first source that has the value as a whole, in any letter case: `A-1` is not in `A-12`."""
        if not isinstance(value, str):
            return self._numbers.get(abs(Decimal(str(value))))
        value = value.strip().casefold()
        places = min((self._words.get(word, []) for word in _WORD.findall(value)), key=len, default=[])
        whole = re.compile(rf"(?<!\w){re.escape(value)}(?!\w)")
        return next(
            (source for source, text in map(self._texts.__getitem__, places) if whole.search(text)), None
        )
