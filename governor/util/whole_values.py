"""Decides whether a text has a value by itself, or only as a part of a longer one."""

import re
from collections.abc import Iterator

from governor.util.text_index import LETTER, NUMBER, as_number

_HOST = r"(?:[\w-]++\.)++[^\W\d_]{2}[\w-]*+"
_IP_ADDRESS = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}")
_URL = re.compile(rf".*?://|{_HOST}(?::\d+)?/")
_ADDRESS = re.compile(rf"{_URL.pattern}|.*?\w@|@?{_HOST}(?::\d+)?\Z|{_IP_ADDRESS.pattern}\Z")
"""The start of a mail address, a host or a URL."""

# Each of these matches at a position that is inside something longer.
_WITHIN_WORD = re.compile(rf"(?<={LETTER})(?={LETTER})")
_WITHIN_NAME = re.compile(rf"(?<={LETTER})(?=[-.+@]?{LETTER})|(?<={LETTER}[-.+@])(?={LETTER})")
_WITHIN_DOTTED_NAME = re.compile(rf"(?<={LETTER})(?=\.?{LETTER})|(?<={LETTER}\.)(?={LETTER})")
_WITHIN_VALUE = re.compile(
    rf"""{_WITHIN_NAME.pattern}
    | (?<=\d) (?=[:/]\d|,\d{{3}}(?!\d)) | (?<=\d[:/]) (?=\d) | (?<=\d,) (?=\d{{3}}(?!\d))
    | (?<=\.) (?<!\.\.) (?=\d)""",
    re.X,
)
_BEFORE_MAILBOX = re.compile(rf"(?<={LETTER}['\u2019%&])")
_AFTER_URL = re.compile(rf"[/?#:&=%~]+{LETTER}|(?<=[/?#:&=%~]){LETTER}")
_BEFORE_PATH = re.compile(
    rf"""(?<=[/\\]) (?<!(?<![\w./\\])\./)         # a directory, other than ./
    | (?<=(?<![\w.)\]"'])\.) (?={LETTER})         # the dot of a hidden file
    | (?=[/\\]) (?: (?<={LETTER}|[.~}}%]) (?<!\.\.\.) | (?<=\b[a-z]:) | (?<=\*)(?![^\n*]*+\*\*) )""",
    re.X,
)
_AFTER_PATH = re.compile(
    rf"""(?: /++ | \\++(?!n) | (?<=[/\\]) ) (?: [.?]*+(?:{LETTER}|\*(?!\*(?![/\\.]))) | \.++[/\\] | \.\.(?!\.)
                                             | [$%~{{\[@_] )""",
    re.X,
)
_GLOB = re.compile(r"[-.]?\*(?!\*)")
_IN_URL = re.compile(r"://\S*+\Z")
_NUMBER_SUFFIX = re.compile(r"(?:\.0+|-?[^\W\d_]+)(?![-.+@]?\w)")
"""What can follow a number without changing it: `.00`, or a unit."""
_MAX_URL_LENGTH = 2000


def occurs_whole(value: str | int | float, text: str) -> bool:
    """Whether `text` has the value other than as a part of a longer address, id, path or number."""
    if not isinstance(value, str):
        return as_number(value) in map(as_number, _whole_numbers(text))
    value, text = _fold_case(value, text)
    return any(_is_whole(value, text, start) for start in _positions(value, text))


def is_only_fragment(value: str | int | float, text: str) -> bool:
    """Whether the value is an address, a host or a URL that `text` has only as a part of a longer one."""
    if not isinstance(value, str) or not _has_address(value):
        return False
    value, text = _fold_case(value, text)
    return all(_cuts_address(value, text, start) for start in _positions(value, text))


def _has_address(value: str) -> bool:
    return any(map(_ADDRESS.match, value.split()))


def _fold_case(value: str, text: str) -> tuple[str, str]:
    """`casefold` turns ß into ss, which is right for words, but makes another address or path."""
    fold = str.lower if "/" in value or _has_address(value) else str.casefold
    return fold(value.strip()), fold(text)


def _positions(value: str, text: str) -> Iterator[int]:
    start = -1
    while (start := text.find(value, start + 1)) >= 0:
        yield start


def _cuts_address(value: str, text: str, start: int) -> bool:
    """Of a value of several words, only the first and the last can have been cut."""
    end, words = start + len(value), value.split()
    first, last = words[0], words[-1]
    is_mailbox = "@" not in last and text.startswith("@", end)  # A user id is often given only as that.
    return bool(
        _boundary_for(first, is_start=True).match(text, start)
        or ("@" in first and _BEFORE_MAILBOX.match(text, start))
        or (
            _boundary_for(last, is_start=False).match(text, end) and not (is_mailbox and not _URL.match(last))
        )
        or (_URL.match(last) and _AFTER_URL.match(text, end))
    )


def _boundary_for(word: str, *, is_start: bool) -> re.Pattern[str]:
    if not _ADDRESS.match(word) or (is_start and "://" in word):
        return _WITHIN_WORD
    return _WITHIN_DOTTED_NAME if _IP_ADDRESS.fullmatch(word) else _WITHIN_NAME


def _is_whole(value: str, text: str, start: int) -> bool:
    end = start + len(value)
    has_zero_decimals = value.isdigit() and text.startswith(".0", end) and _NUMBER_SUFFIX.match(text, end)
    return not (
        _WITHIN_VALUE.match(text, start)
        or (_WITHIN_VALUE.match(text, end) and not has_zero_decimals)
        or _cuts_address(value, text, start)
        or _cuts_path(value, text, start)
    )


def _cuts_path(value: str, text: str, start: int) -> bool:
    end = start + len(value)
    if "/" in value or "\\" in value:
        is_glob = _GLOB.match(text, end) and not text.endswith("*", 0, start)
        if is_glob or ("\\" in value and text.startswith("\\n", end)):  # Elsewhere, that is a line break.
            return True
    elif "@" in value or NUMBER.fullmatch(value):
        return False
    elif _IN_URL.search(text, max(0, start - _MAX_URL_LENGTH), start):
        # A URL names its host, and often an id.
        return not (text.endswith("://", 0, start) or NUMBER.search(value)) and text[start - 1] == "/"
    return bool(_BEFORE_PATH.match(text, start) or _AFTER_PATH.match(text, end))


def _whole_numbers(text: str) -> Iterator[str]:
    for found in NUMBER.finditer(text):
        continues = _WITHIN_VALUE.match(text, found.end()) and not _NUMBER_SUFFIX.match(text, found.end())
        if not (continues or _WITHIN_VALUE.match(text, found.start())):
            yield found[0]
