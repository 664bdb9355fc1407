"""The runs that match a filter, as bits. Entries are read only from the blocks that an answer depends on."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

from governor.queries.filters import RunFilter
from governor.records import RunOrder
from governor.stores.run_index import ANY_RUN, BLOCK_SIZE, BlockBounds, IndexEntry, RunIndex

ENTRIES_PER_READ = 64
"""Sparse blocks are read together until they have this many entries, to save round trips."""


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
        self._index = index
        self._since = wanted.since.timestamp() if wanted.since else -math.inf
        self._until = wanted.until.timestamp() if wanted.until else math.inf
        self._bits, *others = sorted(index.bitmaps(wanted.terms() or [ANY_RUN]), key=len)
        for other in others:
            self._bits = {
                block: both for block, bits in self._bits.items() if (both := bits & other.get(block, 0))
            }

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
            if self._since <= bounds.first_start and bounds.last_start < self._until
            else len(self._read([block]))
            for block, bounds in self._blocks.items()
        )

    def ordered(self, order: RunOrder, after: Cursor | None = None) -> Iterator[IndexEntry]:
        """Reads the block that could hold the highest rank first, and yields what no unread block can outrank."""
        rank = RANKS[order]

        def key(run: IndexEntry | Cursor) -> tuple[Rank, str]:
            return rank(run.started_at, run.usd), run.id

        start = key(after) if after else ((math.inf,), "")
        unread = sorted(
            (max(rank(first, max_usd), rank(last, max_usd)), block)
            for block, (first, last, max_usd) in self._blocks.items()
            if min(rank(first, 0), rank(last, 0)) <= start[0]
        )
        ready: list[tuple[tuple[Rank, str], IndexEntry]] = []
        while unread:
            blocks, size = [], 0
            while unread and size < ENTRIES_PER_READ:
                blocks.append(unread.pop()[1])
                size += self._bits[blocks[-1]].bit_count()
            ready += [(place, entry) for entry in self._read(blocks) if (place := key(entry)) < start]
            ready.sort()
            while ready and (not unread or ready[-1][0][0] > unread[-1][0]):
                yield ready.pop()[1]

    def _read(self, blocks: list[int]) -> list[IndexEntry]:
        numbers = [block * BLOCK_SIZE + bit for block in blocks for bit in _set_bits(self._bits[block])]
        return [each for each in self._index.entries(numbers) if self._since <= each.started_at < self._until]


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        yield (highest := bits.bit_length() - 1)
        bits ^= 1 << highest
