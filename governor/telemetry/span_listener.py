"""Ends the spans of recorded steps and runs."""

import functools
import operator
from collections.abc import Callable, Sequence

from governor.telemetry import spans
from governor.telemetry.batch_queue import BatchQueue, handle_each
from governor.telemetry.recorder import StepListener
from governor.telemetry.step_record import RECORD_BYTES, EndedStep, RunEnd, size_of


class SpanListener(StepListener):
    """Ending a span may call an exporter, so that is done from a queue of its own."""

    queue: BatchQueue[Callable[[], None]]

    def __init__(self) -> None:
        end_spans = functools.partial(handle_each, operator.call, "spans could not be ended")
        self.queue = BatchQueue("spans", end_spans, 0.5)

    def steps_ended(self, steps: Sequence[EndedStep]) -> None:
        jobs = list(filter(None, handle_each(_prepare_end, "spans could not be ended", steps)))
        self.queue.put_all([job for job, _ in jobs], [size for _, size in jobs])

    def run_ended(self, end: RunEnd) -> None:
        if (live := end.run.span.live) is not None and live.is_recording():
            job = functools.partial(spans.end_run, live, end.run.summary(), end.error_type, end.time_ns)
            self.queue.put(job, RECORD_BYTES, essential=True)


def _prepare_end(ended: EndedStep) -> tuple[Callable[[], None], int] | None:
    """The function that ends a step's span, and the bytes that it keeps alive."""
    record, step = ended
    run, span = record.run, record.span.started()
    if span.live is None or not span.live.is_recording():
        return None
    run.span_contexts[step.id] = span.live.get_span_context()
    if record.replaces is not None:
        run.span_contexts[record.replaces[0]] = record.replaces[1].get_span_context()
    with_content = run.telemetry.span_content
    if with_content and run.telemetry.capture == "none":  # `capture` limits only the store.
        given, result = (record.preview(each, "preview") for each in (record.input, record.output))
        step = step.model_copy(update={"input": given, "output": result})
    job = functools.partial(spans.end_step, span.live, run.id, step, run.span_contexts, with_content)
    return job, size_of(step)
