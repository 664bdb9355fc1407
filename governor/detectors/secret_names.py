"""Decides which names, such as `X-Api-Key`, are those of secrets."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_ALSO_MEANS = {
    "password": ("passwd", "passphrase", "pwd"),
    "authorization": ("cookie", "auth"),
    "apikey": ("access key", "private key", "account key", "subscription key"),
    "secret": ("credential",),
}
# Where one word of a name ends and the next begins: max_tokens, apiKey, APIToken, or after an escaped \n.
_BOUNDARY = re.compile(
    r"(?<![^\W\d_])|(?![^\W\d_])|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\\[nrt])"
)
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
_SHORTEST_SUFFIX = 5
"""A word this long also counts at the end of another, as in PGPASSWORD. `pin` in `spin` does not."""
_NAME_START = re.compile(r"[\w.-]{0,64}+")
_NAME_END = re.compile(r"""[\w .-]{0,64}+(?=\\{0,64}+["']\]?[ \t]{0,8}+[:=])|[\w.-]{0,64}+""")
_DESCRIBES = re.compile(r"(?i)[\W_]?(?:count|limit|usage|budget|length|type|file|path|stdin)s?$")
_QUANTITY = re.compile(
    r"(?i)(?:max|min|num|total|input|output|prompt|completion|cached?|reasoning|budget|used|most)[\W_]?$"
)
_CURSOR = re.compile(r"(?i)(?:page|next|continuation|pagination|sync|cursor|idempotency|[be]os|pad)[\W_]?$")
_SECRET_ENDING = re.compile(r"(?i)(?:[\W_]?(?:access|key|value|string|hash|base|\d+))*+[._]*+")


class SecretName(NamedTuple):
    start: int
    end: int
    word: str
    """The word that makes it secret, in lower case."""
    plural: bool


class SecretNames:
    """With `strict`, only names of credentials count, and not those like `page_token` or `password_hint`."""

    def __init__(self, words: Sequence[str], *, strict: bool = False) -> None:
        self._strict = strict
        known = ["".join(_WORD_BREAK.split(word)).lower() for word in words]
        words = [*words, *(other for word in known for other in _ALSO_MEANS.get(word, ()))]
        names = [parts for word in words if (parts := [p for p in _WORD_BREAK.split(word) if p])]
        names.sort(key=lambda parts: -len("".join(parts)))
        alternatives = [r"[\W_]?".join(map(re.escape, parts)) for parts in names]
        self.hints = {max(parts, key=len).lower() for parts in names}
        """A text in lower case that contains none of these has no secret name."""
        if "password" in known:
            alternatives.append(r"_pass(?!\w)")
            self.hints.add("_pass")
        self._word = re.compile(f"(?i)({'|'.join(alternatives) or '(?!)'})(?:(s)|key|hash)?")

    def find(self, text: str) -> Iterator[SecretName]:
        position = 0
        while found := self._word.search(text, position):
            if (name := self._name_around(text, found)) is not None:
                yield name
            position = name.end if name else found.end(1)

    def _name_around(self, text: str, found: re.Match[str]) -> SecretName | None:
        word, plural = found[1].lower(), bool(found[2])
        if _BOUNDARY.match(text, found.end()):
            word_end = found.end()
        elif _BOUNDARY.match(text, found.end(1)):
            word_end, plural = found.end(1), False
        else:
            return None
        if len(word) < _SHORTEST_SUFFIX and not _BOUNDARY.match(text, found.start()):
            return None
        before = _matched(_NAME_START, text[max(0, found.start() - 64) : found.start()][::-1], 0)[::-1]
        after = _matched(_NAME_END, text, word_end)
        if (plural or word == "auth") and (after.strip(". ") or _QUANTITY.search(before)):
            return None
        if _DESCRIBES.match(after) or (word == "_pass" and not found[1].isupper() and before.lower() != "db"):
            return None
        if self._strict and (
            not _SECRET_ENDING.fullmatch(after) or (word == "token" and _CURSOR.search(before))
        ):
            return None
        return SecretName(found.start() - len(before), word_end + len(after), word, plural)


def _matched(pattern: re.Pattern[str], text: str, start: int) -> str:
    return found[0] if (found := pattern.match(text, start)) else ""
