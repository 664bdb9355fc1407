"""Finds secrets in text: the values of secret names, and credentials that have a form of their own."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from governor.detectors import credentials, literals
from governor.detectors.columns import find_columns
from governor.detectors.hints import any_of
from governor.detectors.named_values import NamedValues
from governor.detectors.regions import Region
from governor.detectors.secret_names import SecretName, SecretNames
from governor.detectors.values import ATOM, end_of_value

# Any HTTP header may hold a secret. A table's headers are a list, not an object, so they are kept.
_HEADERS = re.compile(r"""\bheaders(?P<quote>\\*+["'])?[ \t]*+[:=]\s*+(?=\{)""")
_NAME = re.compile(r"[\w ./:-]{1,256}")
_KEYS = re.compile(r"""(?<!\\)\\*+["'][\w .-]*+\\*+["']\s*+:""")
_ONLY_NUMBERS = re.compile(r"""(?i)(?:[\d\W_]|null|none|true|false|inf)*+""")
_COUNT = re.compile(r"""(?i)\\*+["']?(?:\d[\d,_.]*+[km]?|null|none|true|false)(?![\w-])""")
_MAX_REREADS = 4
"""How many times over a text may be read for the names inside values that are no secrets."""


class SecretFinder:
    """With `strict` it leaves out what is probably no credential, since a call is refused for what it finds."""

    def __init__(self, words: Sequence[str], *, strict: bool = False) -> None:
        self._names, self._strict = SecretNames(words, strict=strict), strict
        self._hint = any_of([*self._names.hints, "headers"])
        self._whole_name = lru_cache(maxsize=1024)(self._read_name)

    def may_find(self, text: str) -> bool:
        """A quick test. If it is false, `find` finds nothing."""
        return self._may_have_name(text) or credentials.may_find_credentials(text)

    def _may_have_name(self, text: str) -> bool:
        return self._hint.search(text.lower()) is not None

    def find(self, text: str) -> Iterator[Region]:
        if not self.may_find(text):
            return
        for credential in credentials.find_credentials(text):
            if not self._strict or _is_issued(text, credential):
                yield credential
        if not self._may_have_name(text):
            return
        if not self._strict and "headers" in text:
            yield from _find_headers(text)
        named, position, has_name = NamedValues(text), 0, False
        rereads = _MAX_REREADS * len(text) if self._strict else 0
        for name in self._names.find(text):
            has_name = True
            if name.end > position and (region := named.in_text(name)):
                if is_secret := self._is_secret(text, name, region):
                    yield region
                rereads -= region.end - region.start
                if is_secret or rereads < 0:
                    position = max(position, region.end)
        for heading, cell in find_columns(text, self._is_secret_heading) if has_name and "\n" in text else ():
            column = self._whole_name(heading)
            if not (self._strict and column) or literals.is_credential(
                column, heading, text[cell.start : cell.end]
            ):
                yield cell

    def value_for(self, string: str, start: int, end: int, named: NamedValues) -> Region | None:
        """The secret value, if any, that a string in JSON text names. `start` and `end` are inside its quotes."""
        text = named.text
        if string == "headers" and not self._strict and (headers := _HEADERS.match(text, start)):
            return Region(headers.end(), end_of_value(text, headers.end(), ATOM), '"')
        is_key = text.startswith('":', end)
        if not (is_key or _NAME.fullmatch(string)) or (name := self._whole_name(string[:256])) is None:
            return None
        region = named.in_json(name := name._replace(start=start, end=end))
        return region if region and self._is_secret(text, name, region) else None

    def _read_name(self, string: str) -> SecretName | None:
        return next(self._names.find(f'{string}":'), None)

    def _is_secret_heading(self, heading: str) -> bool:
        return (name := self._whole_name(heading)) is not None and not name.plural

    def _is_secret(self, text: str, name: SecretName, region: Region) -> bool:
        value = text[region.start : region.end]
        bare = value.strip(literals.PUNCTUATION)
        if name.plural and _COUNT.match(value):
            return False
        if name.plural and name.word == "token" and _ONLY_NUMBERS.fullmatch(_KEYS.sub("", value)):
            return False
        if name.word == "pwd" and bare.startswith("/"):
            return False
        if name.word in ("cookie", "auth") and literals.is_plain_words(value):
            return False
        return not self._strict or literals.is_credential(name, text[name.start : name.end], value)


def _is_issued(text: str, region: Region) -> bool:
    value = text[region.start : region.end]
    if (
        text[max(0, region.start - 16) : region.start].rstrip().lower().endswith("bearer")
    ):  # as in "bearer bonds"
        return literals.looks_generated(value)
    return not literals.is_placeholder(value)


def _find_headers(text: str) -> Iterator[Region]:
    position = 0
    while found := _HEADERS.search(text, position):
        position = end_of_value(text, found.end(), ATOM)
        yield Region(found.end(), position, found["quote"] or "")
