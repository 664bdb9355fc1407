"""Masks an operation's own credentials where a server sends them back."""

import base64
import re
from collections.abc import Iterable, Iterator
from typing import Any

from governor.detectors.encodings import search_unescaped
from governor.detectors.regions import REDACTED, Region, mask

_WHOLE_WORD_BELOW = 8
"""A shorter secret is masked only as a whole word, since it may be a part of any other."""


class EchoMask:
    """Finds the secrets as they are, in another letter case, escaped, percent-encoded, and as base64 or hex."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = sorted(
            {form for secret in secrets if secret for form in _forms(secret)}, key=len, reverse=True
        )
        self._pattern = re.compile("|".join(map(_pattern, forms)), re.IGNORECASE) if forms else None

    def text(self, text: str) -> str:
        return text if self._pattern is None else mask(text, search_unescaped(text, self._find))

    def data(self, data: Any) -> Any:
        """JSON data with its keys, strings and numbers masked."""
        if self._pattern is None or data is None or isinstance(data, bool):
            return data
        if isinstance(data, dict):
            return {self.text(key): self.data(value) for key, value in data.items()}
        if isinstance(data, list):
            return list(map(self.data, data))
        if isinstance(data, str):
            return self.text(data)
        return REDACTED if self._pattern.fullmatch(str(data)) else data

    def _find(self, text: str) -> Iterator[Region]:
        return (Region(*found.span()) for found in (self._pattern.finditer(text) if self._pattern else ()))


def _forms(secret: str) -> Iterator[str]:
    yield secret
    data = secret.encode(errors="replace")
    encoded = [data.hex(), base64.b64encode(data).decode().rstrip("=")]
    # Inside longer base64, it may start at any byte of a group of three. The characters at its edges vary.
    for shift in range(3):
        shifted = base64.b64encode(bytes(shift) + data).decode()
        encoded.append(shifted[(shift * 4 + 2) // 3 : (shift + len(data)) * 4 // 3])
    for form in (each for each in encoded if len(each) >= _WHOLE_WORD_BELOW):
        yield from (form, form.replace("+", "-").replace("/", "_"))


def _pattern(form: str) -> str:
    special = {" ": r"[\s+]{1,8}", '"': r'\\{0,7}"', "'": r"\\{0,7}'", "\\": r"\\{1,8}"}
    pattern = "".join(special.get(char) or re.escape(char) for char in re.sub(r"\s+", " ", form))
    return rf"(?<![^\W_]){pattern}(?![^\W_])" if len(form) < _WHOLE_WORD_BELOW else pattern
