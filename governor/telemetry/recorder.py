"""Builds steps from their records on a background thread, and passes them to the store and to listeners."""

import functools
import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from governor.events import Event
from governor.records import RunReport, Step
from governor.stores.base import RunWrite
from governor.stores.client import StoreClient
from governor.telemetry.batch_queue import BatchQueue, handle_each
from governor.telemetry.logs import log
from governor.telemetry.step_record import RecordedRun, RunEnd, StepRecord

MEMORY_SAMPLE_SECONDS = 0.1
MAX_STEPS_INDEXED_AT_EACH_WRITE = 500
"""A run's terms come from all its steps, so those of a longer run are worked out only when it ends or is queried."""

IndexTerms = Callable[[RunReport], Collection[str]]


class StepListener:
    """Its methods are called on the recorder's thread, in the order in which steps ended. None may block for long."""

    queue: BatchQueue[Any] | None = None
    """Its own queue for slow work, which the end of a run waits for briefly."""

    def start(self) -> None:
        """Slow set-up, done on the first run's own thread so that it does not delay recording."""

    def annotate(self, record: StepRecord, step: Step) -> Step:
        """Add to a step before it is stored."""
        return step

    def step_ended(self, record: StepRecord, step: Step) -> None: ...

    def run_ended(self, end: RunEnd) -> None: ...

    def event_emitted(self, event: Event) -> None:
        """Unlike the others, it is called on the thread where the event happens."""

    def flush(self) -> None:
        """Wait for whatever it has not delivered, apart from `queue`."""

    def close(self) -> None: ...


class Recorder:
    """Building, storing and exporting each have a queue, so that none delays another, and none delays a run."""

    def __init__(
        self,
        client: StoreClient,
        listeners: Sequence[StepListener] = (),
        index_terms: IndexTerms | None = None,
        after_write: Callable[[], None] = lambda: None,
    ) -> None:
        """`after_write` stores what goes with each batch of records. It is retried after a `StoreError`."""
        self._listeners = self._unstarted = listeners
        process = functools.partial(handle_each, self._process, "steps could not be recorded")
        self._steps: BatchQueue[StepRecord | RunEnd] = BatchQueue("steps", process, 2.0)
        self.records = BatchQueue("records", functools.partial(_write, client, index_terms, after_write), 2.0)
        self._memory_sample = (-MEMORY_SAMPLE_SECONDS, 0)

    # On the caller's thread

    def memory_bytes(self) -> int:
        """The resident memory of the process. It is sampled, since reading it costs more than a quick step."""
        if (now := time.monotonic()) - self._memory_sample[0] >= MEMORY_SAMPLE_SECONDS:
            self._memory_sample = now, _psutil_process(os.getpid()).memory_info().rss
        return self._memory_sample[1]

    def step_ended(self, record: StepRecord) -> None:
        record.run.pending_steps.add(record.id)
        self._steps.put(record)

    def run_changed(self, run: RecordedRun) -> None:
        if not run.sandboxed:
            for listener in self._unstarted:
                listener.start()
            self._unstarted = ()
            self.records.put((run, None), essential=True)

    def run_ended(self, end: RunEnd) -> None:
        self._steps.put(end, essential=True)
        self.flush()

    def wait_for_steps(self, run: RecordedRun) -> None:
        """Wait until the run has all its steps that have ended."""
        if run.pending_steps:
            self._steps.flush(force=True)

    def flush_records(self, *, force: bool) -> None:
        self._steps.flush(force=force)
        self.records.flush(force=force)

    def flush(self, *, force: bool = False) -> None:
        """Only `force` waits for a store or an exporter that is slow or failing."""
        self.flush_records(force=force)
        for listener in self._listeners:
            if listener.queue is not None:
                listener.queue.flush(force=force)
            if force:
                listener.flush()

    def close(self) -> None:
        """Deliver all that can be delivered, and drop the rest."""
        self.flush(force=True)
        self.records.drop_all()
        for listener in self._listeners:
            listener.close()

    # On the recorder's thread

    def _process(self, record: StepRecord | RunEnd) -> None:
        if isinstance(record, StepRecord):
            self._process_step(record)
        else:
            self.run_changed(record.run)
            for listener in self._listeners:
                listener.run_ended(record)

    def _process_step(self, record: StepRecord) -> None:
        run, step = record.run, record.to_step()
        if run.sandboxed:
            run.add_step(step)
            return
        for listener in self._listeners:
            step = listener.annotate(record, step)
        run.add_step(step)
        self.records.put((run, step))
        for listener in self._listeners:
            listener.step_ended(record, step)


class NullRecorder(Recorder):
    """Records nothing."""

    def _ignore(self, *args: Any, **kwargs: Any) -> None: ...

    step_ended = run_changed = run_ended = _ignore


def _write(
    client: StoreClient,
    index_terms: IndexTerms | None,
    after_write: Callable[[], None],
    batch: list[tuple[RecordedRun, Step | None]],
) -> None:
    by_run: dict[RecordedRun, list[Step | None]] = {}
    for run, step in batch:
        if run.recorded:
            by_run.setdefault(run, []).append(step)
    writes = [_run_write(run, items, index_terms) for run, items in by_run.items()]
    try:
        client.call(client.store.write, writes)
    finally:
        after_write()


def _run_write(run: RecordedRun, items: list[Step | None], index_terms: IndexTerms | None) -> RunWrite:
    """Among the `items`, `None` stands for a change of the run itself."""
    summary, terms = run.summary(), None
    has_ended = summary.status != "running" and items[-1] is None
    if index_terms and (has_ended or summary.step_count <= MAX_STEPS_INDEXED_AT_EACH_WRITE):
        try:
            terms = index_terms(RunReport.of(summary, list(run.steps.values())))
        except Exception:
            log.exception("Run %s could not be indexed, and is stored as it is.", run.id)
    return RunWrite(summary, [step for step in items if step is not None], run.telemetry.retention, terms)


@functools.lru_cache(maxsize=1)
def _psutil_process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)
