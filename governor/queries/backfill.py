"""Indexes the runs that were stored without their terms: by the first release, or while they were too long."""

import itertools

from governor.queries.terms import index_terms
from governor.stores.base import Store
from governor.stores.common import UnreadableRun
from governor.stores.run_index import IndexEntry
from governor.telemetry.logs import log

BATCH_SIZE = 200
_BATCHES_BEFORE_WARNING = 10


def backfill(store: Store) -> None:
    """Bring the store's index up to date. Processes may do so together, and it goes on from where it was stopped."""
    previous: set[str] = set()
    for batch_number in itertools.count(1):
        if pending := store.index.pending(BATCH_SIZE):
            store.index.add([(run, _entry_of(store, run.id)) for run in pending])
        # A run that is being written stays pending, and others keep coming, so there may never be none.
        ids = {run.id for run in pending}
        if len(ids) < BATCH_SIZE or ids == previous:
            return
        previous = ids
        if batch_number == _BATCHES_BEFORE_WARNING:
            log.warning("Indexing the runs that an earlier release wrote to %s. Each is read once.", store)


def _entry_of(store: Store, run_id: str) -> IndexEntry | None:
    try:
        report = store.report(run_id)
    except UnreadableRun:
        log.warning("The run %s cannot be read, so no filter will find it.", run_id)
        return None
    if report is None:
        return None
    return IndexEntry.of(report, index_terms(report)).with_feedback(report.feedback)
