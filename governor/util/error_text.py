"""Helpers for error messages: quoting, truncation and spelling suggestions."""

import difflib
from collections.abc import Iterable

TYPOGRAPHIC_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
QUOTES_HINT = "Typographic quotes, as pasted from a web page, do not quote. Retype them as straight quotes."
COMMA_HINT = "Write a decimal point, not a decimal comma, and no thousands separator: 0.05, 1000."


def has_typographic_quotes(text: str) -> bool:
    return any(quote in text for quote in TYPOGRAPHIC_QUOTES)


def shorten(text: str, limit: int = 60) -> str:
    """Return `text` as one short line that is safe to print."""
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[: limit + 1])
    return line if len(line) <= limit else f"{line[:limit]}..."


def quoted(value: object) -> str:
    return f"`{shorten(str(value))}`"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower, n=1)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a hint for a `word` that is not among `choices`."""
    choices = list(choices)
    if match := nearest(word, choices):
        return f"Did you mean {quoted(match)}?"
    return f"Use one of: {shorten(', '.join(choices), 600)}."
