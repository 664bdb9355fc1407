"""Checks a request's headers, and finds the secrets in them."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from governor.operations.builtin.common import CallNotAllowed
from governor.util.error_text import quoted

_FORBIDDEN = ("host", "accept-encoding", "connection", "content-length", "transfer-encoding", "upgrade")
_PUBLIC = re.compile(r"accept(-.*)?|content-type|cache-control|prefer|.*-version")
"""Their values, such as `application/json` or a date, are ordinary data in a response."""
_MIN_VALUE_LENGTH = 4
_MIN_PART_LENGTH = 6


def validate_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers with lowercase names. Errors never quote a value, which may be a secret."""
    for name, value in dict(headers).items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise CallNotAllowed("A header name is letters, digits and hyphens, with no colon or space")
        if name.lower() in _FORBIDDEN:
            raise CallNotAllowed(f"The header {quoted(name)} cannot be set. Leave it out")
        if not isinstance(value, str) or not re.fullmatch(r"[\t -~]*", value.strip()):
            raise CallNotAllowed(f"The value of the header {quoted(name)} must be one line of ASCII text")
    return {name.lower(): value.strip() for name, value in dict(headers).items()}


def secrets_in(headers: Mapping[str, str]) -> Iterator[str]:
    """Each value, and the parts that a server may send back alone: a token, a cookie's value, a password."""
    for name, value in headers.items():
        if _PUBLIC.fullmatch(name) or len(value) < _MIN_VALUE_LENGTH or value.lower() in ("true", "false"):
            continue
        yield value
        if name in ("user-agent", "origin", "referer"):
            continue
        scheme, rest = found.groups() if (found := re.fullmatch(r"([\w-]+) +(.*)", value)) else ("", value)
        parts = [re.sub(r"^[\w.-]+=(?!=|$)", "", part).strip('"') for part in re.split(r"[\s,;]+", rest)]
        yield from (part for part in parts if len(part) >= _MIN_PART_LENGTH or part == rest)
        if scheme.lower() == "basic":
            with suppress(ValueError):
                login = base64.b64decode(rest).decode()
                user, _, password = login.partition(":")
                yield from (login, password if len(password) >= _MIN_VALUE_LENGTH else user)
