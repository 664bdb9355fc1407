"""Token counts of text, with no tokenizer."""

import math
import string
from typing import NamedTuple

BYTES_PER_TOKEN = 4
"""Typical of English. The bound is one token a byte, which no byte-level tokenizer passes."""
MIN_TOKENS_PER_BYTE = 0.3
SAMPLE_WINDOWS, WINDOW_BYTES = 256, 256
"""A longer text than these windows cover is estimated from them, spread evenly."""
SAMPLE_MARGIN = 1.05

SAVINGS = {
    # For a byte of the row's class and a next byte of the column's, the eighths of a token that are
    # saved. The columns are in the order of the rows. `benchmarks/estimates.py --fit` prints the digits.
    b"": "0000206000000000",  # any other byte
    b" ": "0722888888888800",
    b"e": "0800008838000300",
    b"a": "0000008008800000",
    b"i": "0008088038058000",
    b"o": "0180888080888000",
    b"t": "8888888888856800",
    b"h": "0388888000000000",
    b"n": "0808080078008800",
    b"s": "5888888808888100",
    b"r": "0888088888088000",
    b"cdflmpu": "0060888808800000",
    b"bgwy": "0800880708800000",
    b'\\":,': "0000085008080800",
    b"\xd0\xd1": "7000000000000000",  # the first byte of a common Cyrillic letter
    string.ascii_uppercase.encode(): "0000000700000001",
}
_CLASS_OF = bytes(next((at for at, row in enumerate(SAVINGS) if byte in row), 0) for byte in range(256))
_EIGHTHS_AS_BITS = bytes(2 ** int(digit) - 1 for row in SAVINGS.values() for digit in row)


class Tokens(NamedTuple):
    """Three estimates of one count, from the highest to the lowest."""

    bound: int = 0
    conservative: int = 0
    typical: int = 0


def conservative_tokens(text: bytes) -> int:
    """A count that chat models' tokenizers stay under on practically any real text, given as UTF-8.

    It is a token a byte, less a saving for each pair of neighbours that tokenizers usually merge.
    """
    size, margin = len(text), 1.0
    if size > SAMPLE_WINDOWS * WINDOW_BYTES:
        starts = (size * at // SAMPLE_WINDOWS for at in range(SAMPLE_WINDOWS))
        text, margin = b"".join(text[start : start + WINDOW_BYTES] for start in starts), SAMPLE_MARGIN
    saved = int.from_bytes(class_pairs(text).translate(_EIGHTHS_AS_BITS)).bit_count() / 8
    per_byte = max(1 - saved / (len(text) or 1), MIN_TOKENS_PER_BYTE)
    return min(math.ceil(size * per_byte * margin), size)


def class_pairs(text: bytes) -> bytes:
    """For each byte, the class of the one before it in the high four bits, and its own in the low four."""
    classes = int.from_bytes(text.translate(_CLASS_OF))  # One large integer, so that no loop runs in Python.
    return (classes | classes >> 4).to_bytes(len(text))
