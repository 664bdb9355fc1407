"""Writes runs and their steps to the store, from a queue that refers to no run and so to none of its prompts."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from governor.records import RunReport, Step
from governor.stores.base import RunWrite
from governor.stores.client import StoreClient
from governor.telemetry.batch_queue import BatchQueue
from governor.telemetry.logs import log
from governor.telemetry.step_record import RECORD_BYTES, RecordedRun, WritePermit, size_of

MAX_STEPS_INDEXED_AT_EACH_WRITE = 100
"""A run's terms come from all its steps, so those of a longer run are worked out only when it ends or is queried."""

IndexTerms = Callable[[RunReport], Collection[str]]
_Record = tuple[WritePermit, RunWrite, Step | None]
"""A run as it stood, with one of its new steps or none."""


class RunWriter:
    def __init__(
        self, client: StoreClient, index_terms: IndexTerms | None, after_write: Callable[[], None]
    ) -> None:
        self._index_terms = index_terms
        write = functools.partial(_write, client, after_write)
        self.queue: BatchQueue[_Record] = BatchQueue("records", write, 2.0)

    def add(self, run: RecordedRun, steps: Sequence[Step], *, has_changed: bool) -> None:
        """Queue a run's new steps. If the run itself `has_changed`, it is stored even if they are dropped."""
        summary, terms = run.summary(), None
        has_ended = has_changed and summary.status != "running"
        if self._index_terms and (has_ended or summary.step_count <= MAX_STEPS_INDEXED_AT_EACH_WRITE):
            try:
                terms = self._index_terms(RunReport.of(summary, list(run.steps.values())))
            except Exception:
                log.exception("Run %s could not be indexed, and is stored as it is.", run.id)
        permit, write = run.permit, RunWrite(summary, (), run.telemetry.retention, terms)
        self.queue.put_all([(permit, write, step) for step in steps], list(map(size_of, steps)))
        if has_changed:
            self.queue.put((permit, write, None), RECORD_BYTES, essential=True)


def _write(client: StoreClient, after_write: Callable[[], None], batch: list[_Record]) -> None:
    latest = {permit: write for permit, write, _ in batch if permit.granted}
    steps: dict[WritePermit, list[Step]] = {permit: [] for permit in latest}
    for permit, _, step in batch:
        if step is not None and permit in steps:
            steps[permit].append(step)
    try:
        client.call(client.store.write, [replace(latest[each], steps=steps[each]) for each in latest])
    finally:
        after_write()
