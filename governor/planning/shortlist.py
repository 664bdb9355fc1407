"""Chooses the operations to show a model, where there are too many for one prompt."""

import re
import sqlite3
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import closing
from itertools import accumulate

from governor.plan_format.binding import Signature
from governor.planning.signatures import format_operation

MAX_LISTING_CHARACTERS = 6000
_MIN_SHORTLIST = 4
_WIDENING = 3
_MAX_QUERY_WORDS = 500
_WORD = re.compile(r"[A-Z]?[a-z]+|[^\W_a-z]+")
"""Splits snake case and camel case."""


def shortlists(request: str, signatures: Mapping[str, Signature]) -> list[list[str]]:
    """Ever longer lists, of which the last has every operation. Each keeps the order given, for prompt caches."""
    sizes = {name: len(format_operation(name, each)) for name, each in signatures.items()}
    if sum(sizes.values()) <= MAX_LISTING_CHARACTERS:
        return [list(signatures)]
    ranked = rank_operations(request, signatures)
    totals = list(accumulate(sizes[name] for name in ranked))
    limits = MAX_LISTING_CHARACTERS, MAX_LISTING_CHARACTERS * _WIDENING, totals[-1]
    lengths = (max(bisect_right(totals, limit), _MIN_SHORTLIST) for limit in limits)
    chosen = dict.fromkeys(frozenset(ranked[:length]) for length in lengths)
    return [[name for name in signatures if name in names] for names in chosen]


def rank_operations(text: str, signatures: Mapping[str, Signature]) -> list[str]:
    """The best match first, by BM25 over stemmed words. A name counts more than a description or a field."""
    words = list(dict.fromkeys(_WORD.findall(text)))[:_MAX_QUERY_WORDS]
    rows = ((name, _words(name), _words(format_operation(name, each))) for name, each in signatures.items())
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE operations USING fts5(id UNINDEXED, name, text, tokenize=porter)")
        db.executemany("INSERT INTO operations VALUES (?, ?, ?)", rows)
        found = db.execute(
            "SELECT id FROM operations WHERE operations MATCH ? ORDER BY bm25(operations, 0, 2, 1), rowid",
            [" OR ".join(f'"{word}"' for word in words or [""])],
        )
        return list(dict.fromkeys([*(name for (name,) in found), *signatures]))


def _words(text: str) -> str:
    return " ".join(_WORD.findall(text))
