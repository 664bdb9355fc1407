"""Runs detectors over text, and over each key, string and number of JSON text."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from governor.detectors import personal
from governor.detectors.encodings import may_hide_words, search_unescaped, unescape
from governor.detectors.named_values import NamedValues
from governor.detectors.regions import REDACTED, Region, mask
from governor.detectors.secrets import SecretFinder

SECRET_WORDS = ("password", "token", "authorization", "api_key", "secret")

Detector = Callable[[str, str], Iterator[Region]]
"""Takes a text, and the key that it is under."""

_DETECTORS: dict[str, Detector] = {
    "payment_cards": personal.find_payment_cards,
    "ibans": personal.find_ibans,
    "us_ssns": personal.find_us_ssns,
    "emails": personal.find_emails,
}
# The last string may be cut off, also in the middle of an escape.
_JSON_TOKEN = re.compile(
    r'"(?P<body>(?:[^"\\]++|\\[^u]|\\u\w{4})*+)(?P<end>"(?P<colon>\s*+:)?)?|-?\d[\d.eE+-]*+'
)


class JsonMatch(NamedTuple):
    start: int
    end: int
    replacement: str
    """Valid JSON for that part of the text, with what was found masked."""
    found: list[str]


class Scanner:
    """Looks for the values of `secret_words`, if given, and for `content` as `deny_content` lists it."""

    def __init__(self, content: Sequence[str] = (), secret_words: Sequence[str] | None = None) -> None:
        self._secrets = [] if secret_words is None else [SecretFinder(secret_words)]
        if "secrets" in content:
            self._secrets.append(SecretFinder(SECRET_WORDS, strict=True))
        self._detectors = [_DETECTORS.get(each) or _matcher(each) for each in content if each != "secrets"]

    def find(self, text: str, key: str = "") -> list[Region]:
        def find(view: str) -> Iterator[Region]:
            for finder in self._secrets:
                yield from finder.find(view)
            for detector in self._detectors:
                yield from detector(view, key)

        return list(search_unescaped(text, find))

    def mask_text(self, text: str) -> str:
        return mask(text, self.find(text))

    def mask_json(self, text: str) -> str:
        if not self._may_find(text):
            return text
        pieces, position = [], 0
        for start, end, replacement, _ in sorted(
            self.find_in_json(text), key=lambda each: (each.start, -each.end)
        ):
            if start >= position:
                pieces += [text[position:start], replacement]
                position = end
        return "".join(pieces) + text[position:]

    def find_in_json(self, text: str) -> Iterator[JsonMatch]:
        """The text is compact JSON, which may be cut off."""
        if not self._may_find(text):
            return
        named, position, key = NamedValues(text), 0, ""
        while token := _JSON_TOKEN.search(text, position):
            position, body = token.end(), token["body"]
            if not self._may_find(token[0]):
                continue
            if body is None:
                if self.find(token[0], key):
                    yield JsonMatch(*token.span(), f'"{REDACTED}"', [token[0]])
                continue
            string = orjson.loads(f'"{body}"') if "\\" in body else body
            if regions := self.find(string, "" if token["colon"] else key):
                masked = orjson.dumps(mask(string, regions))[1:-1].decode()
                yield JsonMatch(
                    *token.span("body"), masked, [string[each.start : each.end] for each in regions]
                )
            key = string if token["colon"] else key
            values = (each.value_for(string, *token.span("body"), named) for each in self._secrets)
            if value := next(filter(None, values), None):
                yield JsonMatch(value.start, value.end, f'"{REDACTED}"', [text[value.start : value.end]])
                position = max(position, value.end)

    def _may_find(self, text: str) -> bool:
        if self._detectors:
            return True
        for finder in self._secrets:
            if finder.may_find(text) or (may_hide_words(text) and finder.may_find(unescape(text))):
                return True
        return False


def mask_content(data: Any, content: Sequence[str]) -> Any:
    """JSON data with `content` masked, as `deny_content` lists it."""
    if not content:
        return data
    return json.loads(Scanner(content).mask_json(json.dumps(data, separators=(",", ":"), ensure_ascii=False)))


def _matcher(source: str) -> Detector:
    pattern = re.compile(source)

    def find(text: str, key: str) -> Iterator[Region]:
        for view in {text, text.replace("+", " ")}:  # as a URL's query writes a space
            yield from (Region(*found.span()) for found in pattern.finditer(view) if found[0])

    return find
