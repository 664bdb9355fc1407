"""Infers which JSON types a condition expects of a value, from what it does with it."""

import functools
import re

_STRING = r"""[rR]?["']"""
_USES = {
    "string": (
        r"{0}\s*\.\s*(?:contains|startsWith|endsWith|matches)\s*\(",
        rf"{{0}}\s*(?:[!=]=|\+|in\s*\[)\s*{_STRING}",
        r"""["']\s*(?:[!=]=|\+)\s*{0}(?!\s*[.\[])""",
        r"\btype\s*\(\s*{0}\s*\)\s*[!=]=\s*string\b",
    ),
    "object": (r"{0}\s*\.\s*\w+\b(?!\s*\()", rf"{{0}}\s*\[\s*{_STRING}"),
    "array": (r"{0}\s*\[\s*\d",),
}


@functools.lru_cache(maxsize=4096)
def expected_types(source: str, variable: str, key: str | None = None) -> frozenset[str]:
    """Of `variable`, or of its `key`. It is empty where the condition would suit several types."""
    subject = rf"(?<![\w.]){variable}\b"
    if key is not None:
        subject += rf"""(?:\.{re.escape(key)}\b|\[["']{re.escape(key)}["']\])"""
    return frozenset(
        name for name, uses in _USES.items() if any(re.search(use.format(subject), source) for use in uses)
    )
