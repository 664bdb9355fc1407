"""Keeps secrets out of previews and messages.

It scans the text instead of parsing it, so that it also works on truncated JSON.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import orjson

_REDACTED = "[redacted]"

# Where one word of a name ends and the next begins: max_tokens, apiKey, APIToken, or after an escaped \n.
_WORD_BOUNDARY = r"(?:(?<![^\W\d_])|(?![^\W\d_])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\\[nrt]))"
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_REST_OF_KEY = r"""(?:[\w .-]{0,64}+(?P<quote>\\*+["'])\]?|[\w.-]{0,64}+)[ \t]*+[:=]>?\s*+"""
# Any HTTP header may hold a secret. A table's headers are a list, not an object, so they are kept.
_HEADERS = r"""\bheaders(?=\\*+["']?[ \t]*+[:=]\s*+\{)"""
_JSON_STRING = re.compile(r'"(?P<body>(?:[^"\\]++|\\[^u]|\\u\w{4})*+)(?P<end>"(?P<key>\s*+:\s*+)?)?')
_OPENING = re.compile(r"""\w*+(?P<open>\\*+["']|[\[{(])""")
_QUOTE = re.compile(r"""(?<!\\)(\\*+)(["'])""")
_STRUCTURE = re.compile(r"""(?<!\\)\\*+["']|[\[\]{}()]""")
_JSON_ATOM = re.compile(r"[^\s,\]}]*+")
# An unquoted value extends to a space, the next parameter, or the end of a string that holds it.
_UNQUOTED_VALUE = re.compile(
    r"""(?i:(?:bearer|basic|token) +)?(?:(?![&,;](?:[\w.-]{1,64}=|\s)|["'](?:[\s,\]})]|$))\S)*+"""
)
_BEARER = re.compile(r"(?i)(bearer +)[\w.~+/=-]+")
_URL_USER = r'(://[^\s/:"]*+:)(?!\d+/)'
_URL_PASSWORD = re.compile(_URL_USER + r'(?:(?!://)[^\s"])+(?=@)')
_CUT_URL_PASSWORD = re.compile(_URL_USER + r'[^\s"]*+\Z')


class Redactor:
    """Masks values under keys that contain one of `words`, and headers, bearer tokens and passwords in URLs."""

    def __init__(self, words: Sequence[str]) -> None:
        names = [parts for word in words if (parts := [p for p in _WORD_BREAK.split(word) if p])]
        alternatives = "|".join(r"[\W_]?".join(map(re.escape, parts)) for parts in names) or "(?!)"
        word = f"(?=(?i:{alternatives})){_WORD_BOUNDARY}(?i:{alternatives}){_WORD_BOUNDARY}"
        self._is_secret = lru_cache(maxsize=1024)(re.compile(word).search)
        self._assignment = re.compile(f"(?:{word}|{_HEADERS}){_REST_OF_KEY}")
        self._hints = {"bearer", "headers", "://", *(max(parts, key=len).lower() for parts in names)}

    def redact_json(self, data: bytes, limit: int | None) -> str:
        """The redacted JSON text. With a `limit`, it is truncated to that many characters and an ellipsis."""
        if limit is None:
            return self._redact_json(data.decode())
        # Read twice the limit, since redaction may shorten the text.
        read = data[: 8 * limit + 4].decode(errors="ignore")
        cut = len(read) > 2 * limit
        # A URL's password is recognised by the @ after it, which truncation may have removed.
        shown = self._redact_json(_CUT_URL_PASSWORD.sub(r"\1", read[: 2 * limit]) if cut else read)
        return shown[:limit] + "…" if cut or len(shown) > limit else shown

    def redact_text(self, text: str) -> str:
        """Redact free-form text."""
        if not self._may_hold_secret(text):
            return text
        text = _URL_PASSWORD.sub(rf"\1{_REDACTED}", text)
        pieces, position = [], 0
        while match := self._assignment.search(text, position):
            start, quote = match.end(), match["quote"] or ""
            end = _end_of_value(text, start, _JSON_ATOM if quote else _UNQUOTED_VALUE)
            if own_quote := _QUOTE.match(text, start):
                quote = own_quote[0]
            pieces += [text[position:start], f"{quote}{_REDACTED}{quote}" if end > start else ""]
            position = end
        return _BEARER.sub(rf"\1{_REDACTED}", "".join(pieces) + text[position:])

    def _redact_json(self, text: str) -> str:
        if not self._may_hold_secret(text):
            return text
        pieces, copied, position = [], 0, 0
        while match := _JSON_STRING.search(text, position):
            position, body = match.end(), match["body"]
            if not self._may_hold_secret(body):
                continue
            string = orjson.loads(f'"{body}"')
            if not (match["key"] and string.isidentifier()):  # a plain name holds no secret itself
                redacted = orjson.dumps(self.redact_text(string))[1:-1].decode()
                pieces += [text[copied : match.start("body")], redacted]
                copied = match.end("body")
            are_headers = string == "headers" and text.startswith("{", position)
            if match["key"] and (are_headers or self._is_secret(string[:256])):
                pieces += [text[copied:position], f'"{_REDACTED}"']
                copied = position = _end_of_value(text, position, _JSON_ATOM)
        return "".join(pieces) + text[copied:]

    def _may_hold_secret(self, text: str) -> bool:
        return any(map(text.lower().__contains__, self._hints))


def _end_of_value(text: str, start: int, unquoted: re.Pattern[str]) -> int:
    """Where the value at `start` ends. An unclosed value takes the rest of the text."""
    opening = _OPENING.match(text, start)
    # A prefix is part of b'...' and Secret(...), but ab(cd or ab'cd is one unquoted value.
    position = start
    if opening:
        depth, position = 0, opening.start("open")
        while delimiter := _STRUCTURE.search(text, position):
            position = delimiter.end()
            if delimiter[0][-1] in "\"'":
                position = _end_of_string(text, position, delimiter[0])
            else:
                depth += 1 if delimiter[0] in "[{(" else -1
            if depth == 0:
                break
        else:
            return len(text)
        if unquoted is _JSON_ATOM or _QUOTE.match(text, start):
            return position
    rest = unquoted.match(text, position)
    return rest.end() if rest else position


def _end_of_string(text: str, start: int, quote: str) -> int:
    # Each level of JSON within JSON doubles the backslashes, and adds one before a quote.
    for match in _QUOTE.finditer(text, start):
        if match[2] == quote[-1] and len(match[1]) % (2 * len(quote)) == len(quote) - 1:
            return match.end()
    return len(text)
