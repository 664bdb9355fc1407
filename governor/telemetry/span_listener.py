"""Ends the spans of recorded steps and runs."""

import functools
from collections.abc import Callable

from governor.records import Step
from governor.telemetry import spans
from governor.telemetry.batch_queue import BatchQueue
from governor.telemetry.logs import log
from governor.telemetry.recorder import StepListener
from governor.telemetry.step_record import RunEnd, StepRecord


class SpanListener(StepListener):
    """Ending a span may call an exporter, so that is done from a queue of its own."""

    queue: BatchQueue[Callable[[], None]]

    def __init__(self) -> None:
        self.queue = BatchQueue("spans", _call_each, 0.5)

    def step_ended(self, record: StepRecord, step: Step) -> None:
        run, live = record.run, record.span.started().live
        if live is None or not live.is_recording():
            return
        run.span_contexts[step.id] = live.get_span_context()
        if record.replaces is not None:
            run.span_contexts[record.replaces[0]] = record.replaces[1].get_span_context()
        with_content = run.telemetry.span_content
        if with_content and run.telemetry.capture == "none":  # `capture` limits only the store.
            sides = {"input": record.input, "output": record.output}
            step = step.model_copy(
                update={side: record.preview(each, "preview") for side, each in sides.items()}
            )
        self.queue.put(functools.partial(spans.end_step, live, run.id, step, run.span_contexts, with_content))

    def run_ended(self, end: RunEnd) -> None:
        if (live := end.run.span.live) is not None and live.is_recording():
            job = functools.partial(spans.end_run, live, end.run.summary(), end.error_type, end.time_ns)
            self.queue.put(job, essential=True)


def _call_each(batch: list[Callable[[], None]]) -> None:
    errors = []
    for job in batch:
        try:
            job()
        except Exception as error:
            errors.append(error)
    if errors:
        log.warning("%d spans could not be ended: %r", len(errors), errors[0])
