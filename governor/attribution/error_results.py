"""Recognises a result that reports an error, and tells a failing service from an ordinary refusal."""

import re
from typing import Any, Literal

MAX_TEXT_READ = 600
MAX_SENTENCE_LENGTH = 200
_FAULTS = (
    r"internal (?:server )?error|bad gateway|service (?:is )?(?:temporarily )?unavailable|gateway time-?out"
    r"|too many requests|rate.?limit(?:ed)?\b|timed out|timeout\b|connection (?:error|refused|reset)|traceback \(most"
    r"|(?:http|status|code)\W{1,3}(?:5\d\d|429)\b"
    r"|something went wrong|unexpected error|try again later|(?:under|down for) maintenance"
)
_FAULT = re.compile(_FAULTS, re.IGNORECASE)
_FAULT_PAGE = re.compile(
    rf"\s*(?:<.*<(?:title|h1)>\s*)?(?:\d{{3}}\W+)?(?:{_FAULTS})", re.IGNORECASE | re.DOTALL
)
_ERROR_PREFIX = re.compile(r"\s*(?:error|failed|failure)\s*:", re.IGNORECASE)
_ERROR_SENTENCE = re.compile(
    r"\s*(?:error (?:-|\d{3}\b|[a-z]+ing\b.*:)|(?:failed|unable) to |could not |cannot |an error occurred)",
    re.IGNORECASE,
)
_ENVELOPE_KEYS = frozenset(
    {"code", "data", "detail", "details", "message", "ok", "reason", "status", "success"}
)
_NOTHING_FOUND = re.compile(r"\bnot found\b|\bdoes not exist\b|^\W*no(?:thing)? ", re.IGNORECASE)


def classify_result(output: Any) -> Literal["outage", "error"] | None:
    """`outage` if the service behind a tool failed, and `error` for any other error."""
    if isinstance(output, str):
        text = output[:MAX_TEXT_READ]
        if _ERROR_PREFIX.match(text) or (len(text) < MAX_SENTENCE_LENGTH and _ERROR_SENTENCE.match(text)):
            return "outage" if _FAULT.search(text) else "error"
        is_page = text.lstrip().startswith("<") or len(text) < 100
        return "outage" if is_page and _FAULT_PAGE.match(text) else None
    if not isinstance(output, dict):
        return None
    # With more fields of its own, it is more likely a record about an error than an error itself.
    own_keys = output.keys() - _ENVELOPE_KEYS
    if len(own_keys) > 3:
        return None
    is_declined = (
        output.get("success") is False or output.get("ok") is False or output.get("status") == "error"
    )
    has_failed = not own_keys and output.get("status") in ("failed", "failure")
    # A partial result may list errors beside what succeeded.
    has_error = len(output) <= 3 and (output.get("error") or output.get("errors"))
    if is_declined or has_failed or has_error:
        return "outage" if is_outage(str(output)) else "error"
    message = (output.get("message") or output.get("detail")) if len(output) <= 3 else None
    return "outage" if isinstance(message, str) and _FAULT_PAGE.match(message[:MAX_TEXT_READ]) else None


def is_outage(error_text: str) -> bool:
    return _FAULT.search(error_text, 0, MAX_TEXT_READ) is not None


def says_nothing_found(output: Any) -> bool:
    """Whether a result is a short message in place of an empty one."""
    if isinstance(output, dict) and len(output) <= 2:
        output = output.get("message") or output.get("detail")
    return (
        isinstance(output, str)
        and len(output) < MAX_SENTENCE_LENGTH
        and _NOTHING_FOUND.search(output) is not None
    )
