"""Tests a text for many fixed strings in one pass."""

import re
from collections import defaultdict
from collections.abc import Iterable

_COMMON_FIRST = ' "etaoinsrlcdumphgfy:,.bw_vk-'
"""Characters by how frequent they are in prose and JSON. Any other is rarer."""


def any_of(hints: Iterable[str]) -> re.Pattern[str]:
    """A pattern that is found in a text if one of `hints` is. It stops only at the rarest character of each."""
    by_character = defaultdict(list)
    for hint in hints:
        rarest = max(hint, key=lambda each: (_COMMON_FIRST + each).index(each))
        by_character[rarest].append(f"{re.escape(hint.partition(rarest)[2])}(?<={re.escape(hint)})")
    return re.compile(
        "|".join(f"{re.escape(each)}(?:{'|'.join(rest)})" for each, rest in by_character.items())
    )
