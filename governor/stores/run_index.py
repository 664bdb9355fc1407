"""The interface of a bitmap index of runs.

Each run has a number and a set of terms, such as its status or one of its labels. Each term has a bitmap of the runs
that have it, so any combination of terms is a bitwise AND. Bitmaps are stored in blocks of consecutive numbers.
"""

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import orjson

from governor.records import Feedback, RunSummary
from governor.stores.keys import make_key

BLOCK_SIZE = 1024
BLOCK_BYTES = BLOCK_SIZE // 8
ANY_RUN = make_key("run")
"""The term that every run has."""

Bitmap = dict[int, int]
"""By block, the bits of its runs. Run `n` is bit `n % BLOCK_SIZE` of block `n // BLOCK_SIZE`."""


class IndexEntry(NamedTuple):
    """What the index knows of one run. It is stored as a line of JSON, followed by a line for each term."""

    id: str
    started_at: float
    usd: float
    term_lines: str

    @classmethod
    def of(cls, summary: RunSummary, terms: Iterable[str]) -> "IndexEntry":
        entry = cls(summary.id, summary.started_at.timestamp(), float(summary.spent.usd), "")
        return entry._with_terms({ANY_RUN, *terms})

    @classmethod
    def parse(cls, data: bytes) -> "IndexEntry":
        head, _, term_lines = data.partition(b"\n")
        run_id, started_at, usd = orjson.loads(head)
        return cls(run_id, started_at, usd, term_lines.decode())

    def dump(self) -> bytes:
        return orjson.dumps(self[:3]) + b"\n" + self.term_lines.encode()

    @property
    def terms(self) -> set[str]:
        return set(self.term_lines.split("\n"))

    def values(self, *prefix: str) -> list[tuple[str, ...]]:
        """The remaining parts of each term that starts with these, as in `values("label", "tenant")`."""
        start = term_prefix(*prefix, "")
        lines = self.term_lines.split("\n")
        return [_parse_term(line)[len(prefix) :] for line in lines if line.startswith(start)]

    def with_feedback(self, feedback: Feedback | None) -> "IndexEntry":
        if feedback is None:
            return self
        return self._with_terms(self.terms - {feedback_term(not feedback.ok)} | {feedback_term(feedback.ok)})

    def _with_terms(self, terms: set[str]) -> "IndexEntry":
        return self._replace(term_lines="\n".join(sorted(terms)))


class BlockBounds(NamedTuple):
    """Limits that hold for every run in a block. They are widened, and never narrowed."""

    first_start: float
    last_start: float
    max_usd: float


class PendingRun(NamedTuple):
    """A run that was last written without its terms, as the first release writes all runs."""

    id: str
    version: float
    """Changes with each write."""


@functools.lru_cache(maxsize=4096)
def _parse_term(term: str) -> tuple[str, ...]:
    return tuple(json.loads(term))


def feedback_term(ok: bool) -> str:
    return make_key("feedback", "good" if ok else "bad")


def term_prefix(*parts: str) -> str:
    """The start of each term that has these parts, of which the last may be incomplete."""
    return make_key(*parts).removesuffix('"]')


class RunIndex(ABC):
    """A store's index. `Store.write` adds to it, and an entry expires with its run. Terms are made by `make_key`."""

    @abstractmethod
    def pending(self, limit: int) -> list[PendingRun]:
        """Remove the entries of expired runs, and return some of the runs whose entries are missing or stale."""

    @abstractmethod
    def add(self, entries: Sequence[tuple[PendingRun, IndexEntry | None]]) -> None:
        """Index pending runs, or with `None` leave them out. One that was written meanwhile stays pending."""

    @abstractmethod
    def bitmaps(self, terms: Collection[str]) -> list[Bitmap]: ...

    @abstractmethod
    def bounds(self) -> dict[int, BlockBounds]: ...

    @abstractmethod
    def entries(self, numbers: Sequence[int]) -> list[IndexEntry]:
        """The entries of those runs that are still there, in any order."""

    @abstractmethod
    def terms(self, prefix: str, limit: int) -> list[str]:
        """The first terms in use that start with `prefix`, sorted."""
