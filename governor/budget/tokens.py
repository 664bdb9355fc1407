"""Token counts of text, with no tokenizer."""

from typing import NamedTuple

BYTES_PER_TOKEN = 4
"""Typical of English. The bound is one token a byte, which no byte-level tokenizer passes."""
_LOWERCASE = bytes(97 if 97 <= byte <= 122 else byte for byte in range(256))


class Tokens(NamedTuple):
    """Three estimates of one count, from the highest to the lowest."""

    bound: int = 0
    conservative: int = 0
    typical: int = 0


def conservative_tokens(text: bytes) -> int:
    """A count that real tokenizers stay under on practically any real text, given as UTF-8."""
    classes = text.translate(_LOWERCASE)
    return len(text) - classes.count(b" a") - 2 * classes.count(b"aaa")
