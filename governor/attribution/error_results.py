"""Recognises a result that reports an error, and tells a failing service from an ordinary refusal."""

import re
from typing import Any, Literal

MAX_TEXT_READ = 600
_FAULTS = (
    r"internal (?:server )?error|bad gateway|service (?:is )?(?:temporarily )?unavailable|gateway time-?out"
    r"|too many requests|rate.?limit(?:ed)?\b|timed out|timeout\b|connection (?:error|refused|reset)|traceback \(most"
    r"|(?:http|status|code)\W{1,3}(?:5\d\d|429)\b"
)
_FAULT = re.compile(_FAULTS, re.IGNORECASE)
_FAULT_PAGE = re.compile(
    rf"\s*(?:<.*<(?:title|h1)>\s*)?(?:\d{{3}}\W+)?(?:{_FAULTS})", re.IGNORECASE | re.DOTALL
)
_ERROR_PREFIX = re.compile(r"\s*error\s*:", re.IGNORECASE)
_NOTHING_FOUND = re.compile(r"\bnot found\b|\bdoes not exist\b|^\W*no(?:thing)? ", re.IGNORECASE)


def classify_error(output: Any) -> Literal["outage", "error"] | None:
    """`outage` if the service behind a tool failed, and `error` for any other error."""
    if isinstance(output, str):
        text = output[:MAX_TEXT_READ]
        if _ERROR_PREFIX.match(text):
            return "outage" if _FAULT.search(text) else "error"
        is_page = text.lstrip().startswith("<") or len(text) < 100
        return "outage" if is_page and _FAULT_PAGE.match(text) else None
    # A larger object is more likely a record about an error than an error itself.
    if not isinstance(output, dict) or len(output) > 3:
        return None
    if output.get("error") or output.get("errors"):
        return "outage" if is_outage(str(output)) else "error"
    message = output.get("message") or output.get("detail")
    return "outage" if isinstance(message, str) and _FAULT_PAGE.match(message[:MAX_TEXT_READ]) else None


def is_outage(error_text: str) -> bool:
    return _FAULT.search(error_text, 0, MAX_TEXT_READ) is not None


def says_nothing_found(output: Any) -> bool:
    """Whether a result is a short message in place of an empty one."""
    if isinstance(output, dict) and len(output) <= 2:
        output = output.get("message") or output.get("detail")
    return isinstance(output, str) and len(output) < 200 and _NOTHING_FOUND.search(output) is not None
