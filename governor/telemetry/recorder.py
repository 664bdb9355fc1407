"""Builds steps from their records on a background thread, and passes them to the store and to listeners."""

import functools
import operator
import os
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, cast

from governor.events import Event
from governor.records import Step
from governor.stores.client import StoreClient
from governor.telemetry.batch_queue import BatchQueue, handle_each
from governor.telemetry.run_writer import IndexTerms, RunWriter
from governor.telemetry.step_record import RECORD_BYTES, EndedStep, RecordedRun, RunEnd, StepRecord

MEMORY_SAMPLE_SECONDS = 0.1
_PROBLEM = "steps could not be recorded"

_Item = StepRecord | RunEnd | RecordedRun
"""A run stands for a change of that run."""


class StepListener:
    """Its methods are called on the recorder's thread, in the order in which steps ended. None may block for long."""

    queue: BatchQueue[Any] | None = None
    """Its own queue for slow work, which the end of a run waits for briefly."""

    def start(self) -> None:
        """Slow set-up, done on the first run's own thread so that it does not delay recording."""

    def annotate(self, record: StepRecord, step: Step) -> Mapping[str, Any]:
        """The fields to set on a step before it is stored."""
        return {}

    def steps_ended(self, steps: Sequence[EndedStep]) -> None: ...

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
        self._steps: BatchQueue[_Item] = BatchQueue("steps", self._process, 2.0)
        self._writer = RunWriter(client, index_terms, after_write)
        self.records = self._writer.queue
        self._memory_sample = (-MEMORY_SAMPLE_SECONDS, 0)

    # On the caller's thread

    def memory_bytes(self) -> int:
        """The resident memory of the process. It is sampled, since reading it costs more than a quick step."""
        if (now := time.monotonic()) - self._memory_sample[0] >= MEMORY_SAMPLE_SECONDS:
            self._memory_sample = now, _psutil_process(os.getpid()).memory_info().rss
        return self._memory_sample[1]

    def step_ended(self, record: StepRecord) -> None:
        record.run.pending_steps.add(record.id)
        given, result = record.input.data, record.output and record.output.data
        self._steps.put(record, RECORD_BYTES + len(given or b"") + len(result or b""))

    def run_changed(self, run: RecordedRun) -> None:
        if not run.sandboxed:
            for listener in self._unstarted:
                listener.start()
            self._unstarted = ()
            self._steps.put(run, RECORD_BYTES, essential=True)

    def run_ended(self, end: RunEnd) -> None:
        """Whoever continues a run reads its records, so only a run that nobody can continue leaves a slow store."""
        self._steps.put(end, RECORD_BYTES, essential=True)
        self._steps.flush()
        if end.may_be_continued:
            self.records.flush()
        else:
            self.records.flush_briefly()
        self._flush_listeners(force=False)

    def wait_for_steps(self, run: RecordedRun) -> None:
        """Wait until the run has all its steps that have ended."""
        if run.pending_steps:
            self._steps.flush(force=True)

    def flush_records(self, *, force: bool = False) -> None:
        self._steps.flush(force=force)
        self.records.flush(force=force)

    def flush(self, *, force: bool = False) -> None:
        """Only `force` waits for a store or an exporter that is slow or failing."""
        self.flush_records(force=force)
        self._flush_listeners(force=force)

    def _flush_listeners(self, *, force: bool) -> None:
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

    def _process(self, batch: list[_Item]) -> None:
        new_steps: dict[RecordedRun, list[Step]] = {}
        changed: set[RecordedRun] = set()
        for kind, items in groupby(batch, type):
            if kind is StepRecord:
                for record, step in self._record_steps(cast(list[StepRecord], list(items))):
                    new_steps.setdefault(record.run, []).append(step)
                continue
            for item in items:
                run = item if isinstance(item, RecordedRun) else item.run
                if not run.sandboxed:
                    new_steps.setdefault(run, [])
                    changed.add(run)
                if isinstance(item, RunEnd):
                    self._notify("run_ended", item)
        handle_each(
            lambda run: self._writer.add(run, new_steps[run], has_changed=run in changed), _PROBLEM, new_steps
        )

    def _record_steps(self, records: list[StepRecord]) -> list[EndedStep]:
        """Each stage takes all the steps before the next begins, which keeps its code in the CPU's caches."""
        handle_each(lambda record: record.span.started(), _PROBLEM, records)
        built = handle_each(lambda record: (record, record.to_step()), _PROBLEM, records)
        steps = [each for each in built if not each[0].run.sandboxed]
        for listener in self._listeners:
            handle_each(functools.partial(_annotate, listener), _PROBLEM, steps)
        for record, step in built:
            record.run.add_step(step)
        self._notify("steps_ended", steps)
        return steps

    def _notify(self, method: str, argument: object) -> None:
        handle_each(operator.methodcaller(method, argument), _PROBLEM, self._listeners)


class NullRecorder(Recorder):
    """Records nothing."""

    def _ignore(self, *args: Any, **kwargs: Any) -> None: ...

    step_ended = run_changed = run_ended = _ignore


def _annotate(listener: StepListener, ended: EndedStep) -> None:
    record, step = ended
    if fields := listener.annotate(record, step):
        step.__dict__.update(fields)  # Nothing else has seen the step yet, so it need not be copied.


@functools.lru_cache(maxsize=1)
def _psutil_process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)
