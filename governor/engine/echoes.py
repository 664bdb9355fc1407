"""Tells whether a value in a result may only be an argument of its call, as it was or normalised."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from governor.detectors.encodings import unescape
from governor.util.text_index import TextIndex, words_in

_ACCENTS = re.compile(r"[\u0300-\u036f]")
_PIECE = re.compile(r"\d+|[^\W\d_]+")
_DIGIT = re.compile(r"\d")
_ADDED_PREFIX = re.compile(r"(?i)\A\s*(?:[a-z]+://|mailto:|tel:)?(?:www\.)?")
_PHONE_NUMBER = re.compile(r"0*\d{7,15}")
_MAX_COUNTRY_CODE = 3


def is_echo(value: str | int | float, args: str) -> bool:
    """Whether `args` has all of the value, apart from its case, accents, separators, order, padding and scheme."""
    if not args or TextIndex([args]).find(value) is not None:
        return bool(args)
    own, given = _pieces(_ADDED_PREFIX.sub("", str(value))), _pieces(args)
    # An address may be put together from several arguments, in any order.
    if any(
        _unpadded(own) <= _unpadded(each)
        for each in ([given] if "@" in str(value) else map(_pieces, args.splitlines()))
    ):
        return True
    joined = "".join(own)
    forms = [joined]
    if _PHONE_NUMBER.fullmatch(joined):
        national = (joined.lstrip("0")[cut:] for cut in range(_MAX_COUNTRY_CODE + 1))
        forms += [zero + each for each in national if _PHONE_NUMBER.fullmatch(each) for zero in ("", "0")]
    return any(_is_run_of(given, each) for each in forms)


def may_be_echoed(text: str, args: Iterable[str]) -> Iterator[str]:
    """The arguments that have a word in common with `text`, or may have a number."""
    joined, has_digits = "".join(words_in(_plain(text))).replace("_", ""), _DIGIT.search(text) is not None
    for arg in args:
        if (has_digits and _DIGIT.search(arg)) or any(piece in joined for piece in _pieces(arg)):
            yield arg


def _plain(text: str) -> str:
    text = unescape(text)
    return (text if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", text))).casefold()


def _pieces(text: str) -> list[str]:
    """Its runs of letters and of digits."""
    return _PIECE.findall(_plain(text))


def _unpadded(pieces: list[str]) -> Counter[str]:
    return Counter(each.lstrip("0") for each in pieces)


def _is_run_of(pieces: list[str], wanted: str) -> bool:
    """Whether some consecutive pieces spell `wanted`."""
    joined, boundaries = "".join(pieces), set(accumulate(map(len, pieces), initial=0))
    return any(joined.startswith(wanted, at) and at + len(wanted) in boundaries for at in boundaries)
