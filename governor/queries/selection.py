"""The runs that match a filter, as bits. Entries are read only from the blocks that an answer depends on."""

import functools
import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from governor.queries.filters import RunFilter
from governor.queries.terms import cost_band
from governor.records import RunOrder
from governor.stores.keys import make_key
from governor.stores.run_index import (
    ANY_RUN,
    BLOCK_SIZE,
    Bitmap,
    BlockBounds,
    IndexEntry,
    RunIndex,
    term_prefix,
)
from governor.util.threads import cached_property

ENTRIES_PER_READ = 64
"""Sparse blocks are read together until they have this many entries, to save round trips."""
_MAX_COST_BANDS = 100_000


class Cursor(NamedTuple):
    """A run's place in every order. It stays valid while runs are added and expire."""

    id: str
    started_at: float
    usd: float

    @classmethod
    def of(cls, entry: IndexEntry) -> "Cursor":
        return cls(entry.id, entry.started_at, entry.usd)


Rank = tuple[float, ...]
RANKS: dict[RunOrder, Callable[[float, float], Rank]] = {
    "newest": lambda started_at, usd: (started_at,),
    "oldest": lambda started_at, usd: (-started_at,),
    "costliest": lambda started_at, usd: (usd, started_at),
}
"""The run with the highest rank comes first, and among equals that with the highest id."""


class Selection:
    def __init__(self, index: RunIndex, wanted: RunFilter) -> None:
        self._index, self._terms = index, wanted.terms()
        self._since = wanted.since.timestamp() if wanted.since else -math.inf
        self._until = wanted.until.timestamp() if wanted.until else math.inf
        self._bits = functools.reduce(_intersect, sorted(index.bitmaps(self._terms or [ANY_RUN]), key=len))

    @cached_property
    def _blocks(self) -> dict[int, BlockBounds]:
        """The blocks that may have a match in the period."""
        return {
            block: bounds
            for block, bounds in (self._index.bounds() if self._bits else {}).items()
            if block in self._bits and bounds.last_start >= self._since and bounds.first_start < self._until
        }

    def count(self) -> int:
        """Only a block that is partly in the period has to be read."""
        return sum(
            self._bits[block].bit_count()
            if self._covers(bounds)
            else len(self._read({block: self._bits[block]}))
            for block, bounds in self._blocks.items()
        )

    def histograms(self, prefix: str, edges: Sequence[float]) -> dict[str, list[int]]:
        """For each term that starts with `prefix`, its matches before, between and after the times in `edges`.

        A block within one interval is counted from the terms' bitmaps, unless there are more of those than entries.
        """
        counts: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(edges) + 1))
        intervals = {
            block: interval
            for block, bounds in self._blocks.items()
            if self._covers(bounds)
            and (interval := bisect(edges, bounds.first_start)) == bisect(edges, bounds.last_start)
        }
        most_terms = _count({block: self._bits[block] for block in intervals}) // (len(intervals) or 1)
        terms = self._index.terms(prefix, most_terms + 1) if intervals else []
        if len(terms) > most_terms:
            intervals, terms = {}, []
        for term, bitmap in zip(terms, self._index.bitmaps(terms) if terms else [], strict=True):
            for block, bits in _intersect(bitmap, self._bits).items():
                if block in intervals:
                    counts[term][intervals[block]] += bits.bit_count()
        unread = {block: self._bits[block] for block in self._blocks if block not in intervals}
        for entry in self._merge_blocks(unread, "newest", None):
            for term in entry.terms:
                if term.startswith(prefix):
                    counts[term][bisect(edges, entry.started_at)] += 1
        return dict(counts)

    def ordered(self, order: RunOrder, after: Cursor | None = None) -> Iterator[IndexEntry]:
        """The matching entries that follow `after`."""
        bits = {block: self._bits[block] for block in self._blocks}
        for part in self._cost_bands(bits, after) if order == "costliest" else [bits]:
            # A run may have changed since its bits were read, or Redis may have evicted a part of the index.
            yield from (each for each in self._merge_blocks(part, order, after) if self._terms <= each.terms)

    def _covers(self, bounds: BlockBounds) -> bool:
        return self._since <= bounds.first_start and bounds.last_start < self._until

    def _cost_bands(self, bits: Bitmap, after: Cursor | None) -> Iterator[Bitmap]:
        """Split the runs by cost, the highest first, since nearly every block has some costly ones."""
        highest = make_key("cost", cost_band(after.usd)) if after else None
        for term in reversed(self._index.terms(term_prefix("cost", ""), _MAX_COST_BANDS)):
            if _count(bits) <= BLOCK_SIZE // 4:
                break
            band = _intersect(bits, *self._index.bitmaps([term]))
            bits = {block: rest for block in bits if (rest := bits[block] & ~band.get(block, 0))}
            if highest is None or term <= highest:
                yield band
        yield bits

    def _merge_blocks(self, bits: Bitmap, order: RunOrder, after: Cursor | None) -> Iterator[IndexEntry]:
        """Reads the block that could hold the highest rank first, and yields what no unread block can outrank."""
        rank = RANKS[order]

        def key(run: IndexEntry | Cursor) -> tuple[Rank, str]:
            return rank(run.started_at, run.usd), run.id

        start = key(after) if after else ((math.inf,), "")
        unread = sorted(
            (max(rank(first, max_usd), rank(last, max_usd)), block)
            for block, (first, last, max_usd) in self._blocks.items()
            if block in bits and min(rank(first, 0), rank(last, 0)) <= start[0]
        )
        ready: list[tuple[tuple[Rank, str], IndexEntry]] = []
        while unread:
            batch: Bitmap = {}
            while unread and _count(batch) < ENTRIES_PER_READ:
                _, block = unread.pop()
                batch[block] = bits[block]
            ready += [(place, entry) for entry in self._read(batch) if (place := key(entry)) < start]
            ready.sort()
            while ready and (not unread or ready[-1][0][0] > unread[-1][0]):
                yield ready.pop()[1]

    def _read(self, bits: Bitmap) -> list[IndexEntry]:
        numbers = [block * BLOCK_SIZE + bit for block in bits for bit in _set_bits(bits[block])]
        return [each for each in self._index.entries(numbers) if self._since <= each.started_at < self._until]


def _count(bits: Bitmap) -> int:
    return sum(map(int.bit_count, bits.values()))


def _intersect(first: Bitmap, second: Bitmap) -> Bitmap:
    return {block: both for block, bits in first.items() if (both := bits & second.get(block, 0))}


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        yield (highest := bits.bit_length() - 1)
        bits ^= 1 << highest
