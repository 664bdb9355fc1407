"""The end of the step path: an attempt becomes a `Step`, which goes to the store, its span and the log."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING, ModelCall
from governor.attribution.listener import Analyst
from governor.failures.classify import may_be_billed
from governor.records import Step
from governor.stores.base import RunWrite, Store
from governor.telemetry import logs, spans
from governor.telemetry.batch_queue import BatchQueue
from governor.telemetry.metrics import Metrics
from governor.telemetry.resources import resident_bytes
from governor.util.serialization import Payload, fix_surrogates

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider

    from governor.engine.attempt import Attempt
    from governor.engine.policy import CompiledProtocol
    from governor.engine.run import Run

PREVIEW_CHARACTERS = 240
LEAST_WAIT_MS = 5


def record(attempt: Attempt) -> None:
    """Only what cannot wait is done here, since the agent is waiting for it."""
    parent, run = attempt.parent, attempt.run
    if parent is not None:
        parent.children.append(attempt.id)
        parent.last_child, attempt.parents_reads = attempt.id, len(parent.call.reads)
    else:
        run.lineage.last = attempt.id
    attempt.memory_bytes = resident_bytes()
    attempt.guards.clear()  # They point back at the attempt, and a cycle would wait for the collector.
    if attempt.concluded:
        attempt.call.release()
        attempt.result = NOTHING
    run.unrecorded.add(attempt.id)
    attempt.engine.recorder.step_ended(attempt)


def _step_of(attempt: Attempt, span: spans.Span) -> Step:
    call, run, output = attempt.call, attempt.run, attempt.output
    upstream, control = _edges(attempt)
    capture = run.rulebook.protocol.telemetry.capture
    for side, content in (("input", attempt.input), ("output", output)):
        if content is not None and content.opaque:
            attempt.marks.append(f"opaque_{side}")
    return Step(
        id=attempt.id,
        name=call.name,
        kind=call.kind,
        status=attempt.status,
        number=attempt.number,
        attempt=attempt.count,
        parent=attempt.parent.id if attempt.parent else None,
        upstream=upstream,
        control=control,
        call_id=call.call_id and fix_surrogates(call.call_id),
        provider=call.provider if isinstance(call, ModelCall) else None,
        model=attempt.reply.model if attempt.reply else None,
        input_hash=attempt.input.hash,
        output_hash=output.hash if output else None,
        input_size=attempt.input.size,
        output_size=output.size if output else 0,
        input=_shown(run.rulebook, capture, attempt.input),
        output=_shown(run.rulebook, capture, output),
        started_at=datetime.fromtimestamp(attempt.started, UTC),
        ended_at=datetime.fromtimestamp(attempt.started + attempt.duration, UTC),
        duration_ms=round(attempt.duration * 1000, 3),
        cpu_ms=round(attempt.cpu * 1000, 3),
        cpu_percent=round(100 * attempt.cpu / attempt.duration, 1) if attempt.duration else 0.0,
        memory_bytes=attempt.memory_bytes,
        cost=attempt.cost,
        failures=tuple(attempt.failures),
        marks=tuple(attempt.marks),
        metered=_metered(attempt),
        trace_id=span.trace_id,
        span_id=span.span_id,
    )


def _metered(attempt: Attempt) -> dict[str, Any]:
    call, waited = attempt.call, round(1000 * attempt.seconds_admitting)
    wait = {"waited_ms": waited} if waited >= LEAST_WAIT_MS else {}
    if not isinstance(call, ModelCall):
        return wait
    prompt, reply = call.prompt(attempt.run), attempt.reply
    found = {
        **wait,
        "bound": prompt.bound,
        "typical": prompt.typical,
        "max_tokens": call.max_tokens,
        "most_tokens": call.most_tokens,
        "clampable": call.clampable,
        "choices": call.choices,
        "asked_tier": call.tier,
        "asked_model": call.model,
        "free": reply and reply.free,
        "unbilled": attempt.error is not None and not may_be_billed(attempt.error),
        **(vars(reply.usage) if reply and reply.usage else {}),
    }
    return {key: value for key, value in found.items() if value and isinstance(value, int | str)}


def _edges(attempt: Attempt) -> tuple[tuple[str, ...], tuple[str, ...]]:
    data, control = attempt.call.sources(attempt)
    linked = bool(data or control) or attempt.call.has_own_edges
    for above in attempt.ancestors:
        # What a step was given, it was given through the step around it.
        if data and not above.call.reads_exactly:
            break
        more, leading = above.call.sources(above, attempt.parents_reads if above is attempt.parent else None)
        data, control = [*data, *more], control or (() if data or more else leading)
        if data or control:
            break
    if attempt.after is not None and (attempt.follows_failure or not linked):
        control = [*control, attempt.after]
    fed = dict.fromkeys((*data, *attempt.children))
    led = tuple(source for source in dict.fromkeys(control) if source not in fed)
    return (*fed, *led), led


def _shown(rulebook: CompiledProtocol, capture: str, content: Payload | None) -> str | None:
    if capture == "none" or content is None or content.data is None:
        return None
    return rulebook.redactor.show(content.data, None if capture == "full" else PREVIEW_CHARACTERS)


def _for_span_alone(attempt: Attempt) -> dict[str, str | None]:
    """`capture` is for the store: spans may be given content that the store is not."""
    telemetry = attempt.rulebook.protocol.telemetry
    if not (telemetry.span_content and telemetry.capture == "none"):
        return {}
    sides = {"input": attempt.input, "output": attempt.output}
    return {side: _shown(attempt.rulebook, "preview", content) for side, content in sides.items()}


class Recorder:
    """A step is built and analysed first, and then goes to the store and to its span.

    Each of the three has an outbox, so that a slow exporter never holds up the store, nor the store a span,
    nor any of them a run. A replay leaves no trace.
    """

    def __init__(self, store: Store, meter_provider: MeterProvider | None = None) -> None:
        self.metrics = Metrics(meter_provider)
        self.records: BatchQueue[tuple[Run, Step | None]] = BatchQueue(
            "records", functools.partial(_write, store), 2.0
        )
        self._spans: BatchQueue[Callable[[], None]] = BatchQueue("spans", _do_all, 0.5)
        self._steps: BatchQueue[Callable[[], None]] = BatchQueue("steps", _do_all, 2.0)
        self._analyst = Analyst()

    def changed(self, run: Run) -> None:
        if not run.rehearsal:
            self.metrics.connect()
            self.records.put((run, None), essential=True)

    def step_ended(self, attempt: Attempt) -> None:
        self._steps.put(functools.partial(self._deliver, attempt))
        if (attempt.failures or attempt.call.kind != "node") and not attempt.run.rehearsal:
            logs.step_ended(attempt.run.id, attempt.id, attempt.cost, attempt.failures)

    def catch_up(self, run: Run) -> None:
        """Wait until the run has all its steps that have ended."""
        if run.unrecorded:
            self._steps.flush(insist=True)

    def ended(self, run: Run, error: BaseException | None) -> None:
        if run.rehearsal:
            return
        self.metrics.run_ended(run.rulebook.task, run.status, run.seconds)
        error_type = None if error is None else type(error).__name__
        self._steps.put(functools.partial(self._deliver_end, run, error_type, time.time_ns()), essential=True)
        self.flush()

    def flush(self, *, insist: bool = False) -> None:
        self.flush_records(insist=insist)
        self._spans.flush(insist=insist)
        if insist:
            self._analyst.save()

    def close(self) -> None:
        """Deliver all that can be, and give up the rest."""
        self.flush(insist=True)
        self._analyst.close()
        self.records.give_up()

    def flush_records(self, *, insist: bool) -> None:
        self._steps.flush(insist=insist)
        self.records.flush(insist=insist)

    def _deliver(self, attempt: Attempt) -> None:
        run, span = attempt.run, attempt.span.started()
        step = _step_of(attempt, span)
        attempt.call.recorded(attempt)
        if run.rehearsal:
            run.leave(step)
            return
        run.leave(step := self._analyst.judge(attempt, step))
        self.records.put((run, step))
        self.metrics.step_ended(run.rulebook.task, step)
        if span.live is not None and span.live.is_recording():
            run.span_ids[step.id] = span.live.get_span_context()
            if (failed := attempt.call.stands_for) is not None:  # It ends only after its stand-in.
                run.span_ids[failed.id] = failed.span.get_span_context()
            step = step.model_copy(update=previews) if (previews := _for_span_alone(attempt)) else step
            shown = run.rulebook.protocol.telemetry.span_content
            self._spans.put(functools.partial(spans.end_step, span.live, run.id, step, run.span_ids, shown))

    def _deliver_end(self, run: Run, error_type: str | None, at: int) -> None:
        self._analyst.end(run)
        self.changed(run)
        if (live := run.span.live) is not None and live.is_recording():
            self._spans.put(
                functools.partial(spans.end_run, live, run.summary(), error_type, at), essential=True
            )


def _write(store: Store, batch: list[tuple[Run, Step | None]]) -> None:
    by_run: dict[Run, list[Step]] = {}
    for run, step in batch:
        steps = by_run.setdefault(run, [])
        if step is not None:
            steps.append(step)
    writes = [RunWrite(run.summary(), steps, run.rulebook.retention) for run, steps in by_run.items()]
    batch[0][0].engine.link.call(store.write, writes)


def _do_all(batch: list[Callable[[], None]]) -> None:
    errors = []
    for job in batch:
        try:
            job()
        except Exception as error:
            errors.append(error)
    if errors:
        logs.log.warning("%d spans or steps could not be ended: %r", len(errors), errors[0])
