"""Finds secrets in text: the values of secret names, and credentials that have a form of their own."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from governor.detectors import credentials
from governor.detectors.columns import find_columns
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
_PLACEHOLDER = re.compile(
    r"""(?ix) (?:(?:bearer|basic)\b[ ]?)? (?: \$\{?\w+ | <[\w -]+> | \{\{? [\w .]+
        | [a-z_][\w.]*+\(.* | x{3,} | your[\w -]+ | (?:os\.|process\.env).* )?
    | null | none | true | false | redacted | required | optional | missing | expired | invalid | str(?:ing)?"""
)
_PUNCTUATION = " \t\r\n\\\"'`*[]}.\u2022\u2026"
_PLAIN_WORDS = re.compile(r"(?:[A-Za-z][a-z']*+\d?(?!\w)|\d{1,3}+(?!\w)|[ ,.!?-])*+")
_SENTENCE_WORD = re.compile(
    r"(?i)\b(?:a|an|and|be|for|has|in|is|must|not|of|on|or|please|the|to|was|you|your)\b"
)


class SecretFinder:
    """With `strict` it leaves out what is probably no credential, since a call is refused for what it finds."""

    def __init__(self, words: Sequence[str], *, strict: bool = False) -> None:
        self._names, self._strict = SecretNames(words, strict=strict), strict
        self._hints = [*self._names.hints, "headers"]
        self._whole_name = lru_cache(maxsize=1024)(self._read_name)

    def may_find(self, text: str) -> bool:
        """A quick test. If it is false, `find` finds nothing."""
        return self._may_have_name(text) or credentials.may_find_credentials(text)

    def _may_have_name(self, text: str) -> bool:
        return any(map(text.lower().__contains__, self._hints))

    def find(self, text: str) -> Iterator[Region]:
        if not self.may_find(text):
            return
        for credential in credentials.find_credentials(text):
            if not (self._strict and _is_placeholder(text[credential.start : credential.end])):
                yield credential
        if not self._may_have_name(text):
            return
        if not self._strict and "headers" in text:
            yield from _find_headers(text)
        named, position, has_name = NamedValues(text), 0, False
        for name in self._names.find(text):
            has_name = True
            if name.end > position and (region := named.in_text(name)):
                position = max(position, region.end)
                if self._is_secret(text, name, region):
                    yield region
        if has_name and "\n" in text:
            yield from find_columns(text, self._is_secret_heading)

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
        bare = value.strip(_PUNCTUATION)
        if name.plural and _COUNT.match(value):
            return False
        if name.plural and name.word == "token" and _ONLY_NUMBERS.fullmatch(_KEYS.sub("", value)):
            return False
        if name.word == "pwd" and bare.startswith("/"):
            return False
        if name.word in ("cookie", "auth") and _PLAIN_WORDS.fullmatch(bare):
            return False
        if not self._strict:
            return True
        if len(bare) < (6 if name.word == "token" else 3) or _is_placeholder(value):
            return False
        # A pass phrase is several words too, but rarely has these among them.
        return bool(region.quote) or not (_PLAIN_WORDS.fullmatch(bare) and _SENTENCE_WORD.search(bare))


def _is_placeholder(value: str) -> bool:
    return _PLACEHOLDER.fullmatch(value.strip(_PUNCTUATION)) is not None or value.strip("\"'").endswith("...")


def _find_headers(text: str) -> Iterator[Region]:
    position = 0
    while found := _HEADERS.search(text, position):
        position = end_of_value(text, found.end(), ATOM)
        yield Region(found.end(), position, found["quote"] or "")
