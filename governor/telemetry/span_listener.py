"""Ends the spans of recorded steps and runs."""

import functools
import operator
from collections.abc import Callable, Sequence

from governor.records import Step
from governor.telemetry import spans
from governor.telemetry.batch_queue import BatchQueue, handle_each
from governor.telemetry.recorder import StepListener
from governor.telemetry.step_record import RECORD_BYTES, EndedStep, RunEnd, StepRecord, size_of


class SpanListener(StepListener):
    """Ending a span may call an exporter, so that is done from a queue of its own."""

    queue: BatchQueue[Callable[[], None]]

    def __init__(self) -> None:
        end_spans = functools.partial(handle_each, operator.call, "spans could not be ended")
        self.queue = BatchQueue("spans", end_spans, 0.5)

    def steps_ended(self, steps: Sequence[EndedStep]) -> None:
        handle_each(lambda each: self._end_later(*each), "spans could not be ended", steps)

    def _end_later(self, record: StepRecord, step: Step) -> None:
        run, live = record.run, record.span.started().live
        if live is None or not live.is_recording():
            return
        run.span_contexts[step.id] = live.get_span_context()
        if record.replaces is not None:
            run.span_contexts[record.replaces[0]] = record.replaces[1].get_span_context()
        with_content = run.telemetry.span_content
        if with_content and run.telemetry.capture == "none":  # `capture` limits only the store.
            given, result = (record.preview(each, "preview") for each in (record.input, record.output))
            step = step.model_copy(update={"input": given, "output": result})
        job = functools.partial(spans.end_step, live, run.id, step, run.span_contexts, with_content)
        self.queue.put(job, size_of(step))

    def run_ended(self, end: RunEnd) -> None:
        if (live := end.run.span.live) is not None and live.is_recording():
            job = functools.partial(spans.end_run, live, end.run.summary(), end.error_type, end.time_ns)
            self.queue.put(job, RECORD_BYTES, essential=True)
