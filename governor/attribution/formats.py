"""Names the format of a text, from a fixed list, so that a baseline holds nothing of the text itself."""

import re

MAX_LENGTH = 80
"""Only this much of a text is read."""
OTHER = "other text"
PLACEHOLDER, MARKUP, UUID = "a placeholder", "HTML", "a UUID"
ISO_TIME, DATE_AND_TIME = "an ISO time", "a date and time"
_TEMPORAL = {
    "an ISO date": r"\d{4}-\d\d-\d\d$",
    ISO_TIME: r"\d{4}-\d\d-\d\dT\d\d:",
    DATE_AND_TIME: r"\d{4}-\d\d-\d\d \d\d?:",
    "a date with slashes": r"\d\d?/\d\d?/\d\d",
    "a date with dots": r"\d\d?\.\d\d?\.\d{4}",
    "a date with the year last": r"\d\d?-\d\d?-\d{4}\b",
    "a date with the year first": r"\d{4}[/.]\d\d?[/.]\d\d?\b",
    "a 12-hour time": r"\d\d?:\d\d(?::\d\d)? ?[AaPp][Mm]\b",
    "a time of day": r"\d\d?:\d\d(?::\d\d)?(?![\d:]| \w{5})",
}
_PATTERNS = _TEMPORAL | {
    PLACEHOLDER: r"(?:null|NULL|undefined|NaN|N/A|\[object Object\])$",
    MARKUP: r"\s*<(?i:!doctype html|html)",
    UUID: r"[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-[\da-fA-F]{12}$",
    "a number in text": r"-?\d+(?:\.\d+)?$",
    "a URL": r"https?://\S+$",
    "an email address": r"[^\s@]+@[^\s@]+$",
}
TEMPORAL = frozenset(_TEMPORAL)
_NAMES = (OTHER, *_PATTERNS)
_FORMAT = re.compile("|".join(f"({pattern})" for pattern in _PATTERNS.values()))


def format_of(text: str) -> str:
    found = _FORMAT.match(text, 0, MAX_LENGTH)
    return _NAMES[found.lastindex or 0] if found else OTHER
