"""Keeps secrets out of previews and messages.

It scans text and parses nothing, so that JSON which was cut short is read as well as whole JSON.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import orjson

_MARK = "[redacted]"

# Where one word of a name ends and the next begins: max_tokens, apiKey, APIToken, or after a written \n.
_EDGE = r"(?:(?<![^\W\d_])|(?![^\W\d_])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\\[nrt]))"
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_REST_OF_KEY = r"""(?:[\w .-]{0,64}+(?P<quote>\\*+["'])\]?|[\w.-]{0,64}+)[ \t]*+[:=]>?\s*+"""
# A header of any name may be a key. A table's headers are a list, and stay.
_HEADERS = r"""\bheaders(?=\\*+["']?[ \t]*+[:=]\s*+\{)"""
_JSON_STRING = re.compile(r'"(?P<body>(?:[^"\\]++|\\[^u]|\\u\w{4})*+)(?P<end>"(?P<key>\s*+:\s*+)?)?')
_OPENING = re.compile(r"""\w*+(?P<open>\\*+["']|[\[{(])""")
_QUOTE = re.compile(r"""(?<!\\)(\\*+)(["'])""")
_STRUCTURE = re.compile(r"""(?<!\\)\\*+["']|[\[\]{}()]""")
_JSON_ATOM = re.compile(r"[^\s,\]}]*+")
# An unquoted value runs to a space, the next parameter, or the end of a string that holds it.
_BARE = re.compile(
    r"""(?i:(?:bearer|basic|token) +)?(?:(?![&,;](?:[\w.-]{1,64}=|\s)|["'](?:[\s,\]})]|$))\S)*+"""
)
_BEARER = re.compile(r"(?i)(bearer +)[\w.~+/=-]+")
_URL_USER = r'(://[^\s/:"]*+:)(?!\d+/)'
_URL_PASSWORD = re.compile(_URL_USER + r'(?:(?!://)[^\s"])+(?=@)')
_CUT_URL_PASSWORD = re.compile(_URL_USER + r'[^\s"]*+\Z')


class Redactor:
    """Hides values under keys that hold one of `words`, and headers, bearer tokens and passwords in URLs."""

    def __init__(self, words: Sequence[str]) -> None:
        names = [parts for word in words if (parts := [p for p in _WORD_BREAK.split(word) if p])]
        either = "|".join(r"[\W_]?".join(map(re.escape, parts)) for parts in names) or "(?!)"
        word = f"(?=(?i:{either})){_EDGE}(?i:{either}){_EDGE}"
        self._is_secret = lru_cache(maxsize=1024)(re.compile(word).search)
        self._assignment = re.compile(f"(?:{word}|{_HEADERS}){_REST_OF_KEY}")
        self._hints = {"bearer", "headers", "://", *(max(parts, key=len).lower() for parts in names)}

    def show(self, data: bytes, limit: int | None) -> str:
        """The JSON without its secrets: whole, or cut to `limit` characters and an ellipsis."""
        if limit is None:
            return self._json(data.decode())
        # Twice what is shown is read, since hiding a secret may shorten the text.
        read = data[: 8 * limit + 4].decode(errors="ignore")
        cut = len(read) > 2 * limit
        # A URL's password is known by the @ after it, which the cut may have taken.
        shown = self._json(_CUT_URL_PASSWORD.sub(r"\1", read[: 2 * limit]) if cut else read)
        return shown[:limit] + "…" if cut or len(shown) > limit else shown

    def text(self, text: str) -> str:
        """Any text without its secrets."""
        if not self._may_hold_secret(text):
            return text
        text = _URL_PASSWORD.sub(rf"\1{_MARK}", text)
        kept, at = [], 0
        while found := self._assignment.search(text, at):
            start, quote = found.end(), found["quote"] or ""
            end = _end_of_value(text, start, _JSON_ATOM if quote else _BARE)
            if own_quote := _QUOTE.match(text, start):
                quote = own_quote[0]
            kept += [text[at:start], f"{quote}{_MARK}{quote}" if end > start else ""]
            at = end
        return _BEARER.sub(rf"\1{_MARK}", "".join(kept) + text[at:])

    def _json(self, text: str) -> str:
        if not self._may_hold_secret(text):
            return text
        kept, copied, at = [], 0, 0
        while found := _JSON_STRING.search(text, at):
            at, body = found.end(), found["body"]
            if not self._may_hold_secret(body):
                continue
            string = orjson.loads(f'"{body}"')
            if not (found["key"] and string.isidentifier()):  # a plain name holds no secret itself
                kept += [text[copied : found.start("body")], orjson.dumps(self.text(string))[1:-1].decode()]
                copied = found.end("body")
            are_headers = string == "headers" and text.startswith("{", at)
            if found["key"] and (are_headers or self._is_secret(string[:256])):
                kept += [text[copied:at], f'"{_MARK}"']
                copied = at = _end_of_value(text, at, _JSON_ATOM)
        return "".join(kept) + text[copied:]

    def _may_hold_secret(self, text: str) -> bool:
        return any(map(text.lower().__contains__, self._hints))


def _end_of_value(text: str, start: int, bare: re.Pattern[str]) -> int:
    """Where the value at `start` ends. One that is never closed takes the rest of the text."""
    opening = _OPENING.match(text, start)
    # A prefix is part of b'...' and Secret(...), but ab(cd or ab'cd is a bare value that goes on.
    at = start
    if opening:
        depth, at = 0, opening.start("open")
        while mark := _STRUCTURE.search(text, at):
            at = mark.end()
            if mark[0][-1] in "\"'":
                at = _end_of_string(text, at, mark[0])
            else:
                depth += 1 if mark[0] in "[{(" else -1
            if depth == 0:
                break
        else:
            return len(text)
        if bare is _JSON_ATOM or _QUOTE.match(text, start):
            return at
    rest = bare.match(text, at)
    return rest.end() if rest else at


def _end_of_string(text: str, start: int, quote: str) -> int:
    # Each level of JSON within JSON doubles the backslashes, and adds one before a quote.
    for found in _QUOTE.finditer(text, start):
        if found[2] == quote[-1] and len(found[1]) % (2 * len(quote)) == len(quote) - 1:
            return found.end()
    return len(text)
