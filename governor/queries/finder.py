"""The queries that `gov.runs`, the commands and the viewer ask of a store's runs."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from governor.queries.backfill import backfill
from governor.queries.filters import RunFilter, check_choice
from governor.queries.selection import RANKS, Cursor, Selection
from governor.records import RunOrder, RunSummary
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.stores.lookup import find_run
from governor.stores.run_index import ANY_RUN, IndexEntry, term_prefix

_SUMMARIES_PER_READ = 1000


class ListedRun(NamedTuple):
    summary: RunSummary
    entry: IndexEntry

    @property
    def suspect(self) -> str | None:
        """The name of the step that `why` names first."""
        return next((name for (name,) in self.entry.values("suspect")), None)


class RunPage(NamedTuple):
    runs: list[ListedRun]
    next: Cursor | None
    """Where the next page starts, if there is one."""


class RunFinder:
    """Creating one brings the index up to date, so create one for each request. All may raise `StoreError`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last: tuple[RunFilter, Selection] | None = None
        backfill(store)

    def page(
        self, wanted: RunFilter, limit: int, *, order: RunOrder = "newest", after: Cursor | None = None
    ) -> RunPage:
        """Up to `limit` matching runs, from the one that follows `after`."""
        check_choice("order", order, tuple(RANKS))
        entries = self.entries(wanted, order=order, after=after)
        runs: list[ListedRun] = []
        while batch := list(islice(entries, max(0, min(limit - len(runs), _SUMMARIES_PER_READ)))):
            summaries = self._store.summaries_of([entry.id for entry in batch])
            # A run may have expired or been evicted since it was indexed.
            runs += [
                ListedRun(summary, entry) for summary, entry in zip(summaries, batch, strict=True) if summary
            ]
        has_more = bool(runs) and next(entries, None) is not None
        return RunPage(runs, Cursor.of(runs[-1].entry) if has_more else None)

    def entries(
        self, wanted: RunFilter, *, order: RunOrder = "newest", after: Cursor | None = None
    ) -> Iterator[IndexEntry]:
        """The index entries of all matching runs, read as they are needed."""
        return self._select(wanted).ordered(order, after)

    def count(self, wanted: RunFilter) -> int:
        return self._select(wanted).count()

    def counts(self, wanted: RunFilter, *of: str) -> dict[str, int]:
        """How many matching runs have each value of a term, such as `"tool"` or `"label", name`. The largest first."""
        return {value: count for (value,), (count,) in self.histograms(wanted, (), *of).items()}

    def histogram(self, wanted: RunFilter, edges: Sequence[float]) -> list[int]:
        """How many matching runs started before, between and after the times in `edges`."""
        return self._select(wanted).histograms(ANY_RUN, edges).get(ANY_RUN, [0] * (len(edges) + 1))

    def histograms(
        self, wanted: RunFilter, edges: Sequence[float], *by: str
    ) -> dict[tuple[str, ...], list[int]]:
        """The `histogram` of each group of matching runs, the largest first.

        `by` is the start of a term: `"cause"`, `"tool"`, `"task"`, `"failure"` or `"label", name`. The rest of the term
        is a group's key, such as the two fields of a `Cause`. A run is in a group for each such term that it has.
        """
        by_term = self._select(wanted).histograms(term_prefix(*by, ""), edges)
        groups = ((tuple(json.loads(term)[len(by) :]), counts) for term, counts in by_term.items())
        return dict(sorted(groups, key=lambda group: (-sum(group[1]), group[0])))

    def values(self, *of: str, starting_with: str = "", limit: int = 100) -> list[str]:
        """The first values in use of `"label", name`, or of `"label name"`, `"task"`, `"tool"` or `"failure"`."""
        terms = self._store.index.terms(term_prefix(*of, starting_with), limit)
        if len(terms) == limit:  # The term of "Ann" sorts after that of "Ann Lee", so it may be further on.
            terms += self._store.index.terms(make_key(*of, starting_with), 1)
        return sorted({json.loads(term)[-1] for term in terms})[:limit]

    def _select(self, wanted: RunFilter) -> Selection:
        """The last selection is used again, since a page is usually shown with its count."""
        if self._last is None or self._last[0] != wanted:
            self._last = wanted, Selection(self._store.index, wanted)
        return self._last[1]


def list_runs(
    store: Store, wanted: RunFilter, limit: int, order: RunOrder, after: RunSummary | str | None
) -> list[RunSummary]:
    """A page of runs. `after` is the last run of the page before, or anything that `find_run` takes."""
    if (wanted, order, after) == (RunFilter(task=wanted.task), "newest", None):
        return store.summaries(limit, task=wanted.task)  # This need not wait for earlier runs to be indexed.
    if not isinstance(after, RunSummary | None):
        after = find_run(store, after)[0]
    cursor = None if after is None else Cursor.of(IndexEntry.of(after, ()))
    return [run.summary for run in RunFinder(store).page(wanted, limit, order=order, after=cursor).runs]
