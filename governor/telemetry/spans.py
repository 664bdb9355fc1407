"""OpenTelemetry spans for runs and steps. Without a tracer provider there are only ids, for the run graph."""

from __future__ import annotations

import abc
import contextvars
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import SpanContext, SpanKind, StatusCode, TraceFlags

from governor.records import Kind, RunSummary, Step
from governor.telemetry import attributes
from governor.telemetry.logs import log

_CONTROL = {"governor.edge": "control"}
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
MAX_LINKS = 128
"""The SDK keeps no more. `governor.upstream` lists them all."""


@dataclass(slots=True)
class Span:
    trace_id: str
    span_id: str
    live: trace.Span | None = None

    @property
    def sampled(self) -> bool:
        return self.live is None or self.live.get_span_context().trace_flags.sampled


class SpanStarter(NamedTuple):
    """Starts the spans of one invocation's steps."""

    spans: SpanFactory
    variables: contextvars.Context
    """The caller's, for span processors that read one. A step's own would keep its whole config alive."""
    lock: threading.RLock


class StepSpan(trace.Span):
    """A step's span, started only when it is first used: by code inside the step, or else off the hot path."""

    _started: Span | None = None

    def __init__(
        self, starter: SpanStarter, kind: Kind, name: str, parent: Span | StepSpan, *, embeds: bool = False
    ) -> None:
        self._starter = starter
        operation = "embeddings" if embeds else attributes.OPERATIONS[kind]
        self._pending = operation, name, parent, time.time_ns(), otel_context.get_current()

    def started(self) -> Span:
        if self._started is not None:
            return self._started
        spans, variables, lock = self._starter
        with lock:
            if self._started is None:
                operation, name, parent, at, context = self._pending
                if isinstance(parent, StepSpan):
                    parent = _innermost(parent, trace.get_current_span(context))
                self._started = variables.run(spans.start_step, operation, name, parent, at, context)
                del self._pending
            return self._started

    def __getattr__(self, name: str) -> Any:
        return getattr(self.started().live or trace.INVALID_SPAN, name)


for _method in (*trace.Span.__abstractmethods__, "add_link"):
    setattr(StepSpan, _method, property(lambda span, name=_method: span.__getattr__(name)))  # type: ignore[misc]
abc.update_abstractmethods(StepSpan)  # type: ignore[type-abstract]


def _innermost(step: StepSpan, current: trace.Span) -> Span:
    """The span of the step around a call, or one that the application has opened inside that step."""
    span = step.started()
    if type(current) is StepSpan or f"{current.get_span_context().trace_id:032x}" != span.trace_id:
        return span
    return replace(span, live=span.live and current)


class SpanFactory:
    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._provider = provider
        self._own_provider: Any = None
        self._tracer: trace.Tracer | None = None

    def start_run(self, operation: str, name: str, earlier: tuple[str, str] | None, *, sampled: bool) -> Span:
        """A resume joins the trace of the run's first part, unless the caller has a span of its own open."""
        self._tracer = self._tracer or self._find_tracer()
        before = None if earlier is None else context_of(*earlier, sampled=sampled)
        parent = trace.get_current_span()
        if before is not None and not parent.get_span_context().is_valid:
            parent = trace.NonRecordingSpan(before)
        span = self._start(operation, name, parent, at=None, around=None)
        span = span or Span(earlier[0] if earlier else _new_id(16), _new_id(8))
        if before is not None and span.live is not None:
            span.live.add_link(before, {"governor.edge": "resume"})
        return span

    def starter(self) -> SpanStarter:
        return SpanStarter(self, contextvars.copy_context(), threading.RLock())

    def start_step(self, operation: str, name: str, parent: Span, at: int, context: Context) -> Span:
        span = parent.live and self._start(operation, name, parent.live, at, context)
        return span or Span(parent.trace_id, _new_id(8))

    def close(self) -> None:
        if self._own_provider is not None:
            self._own_provider.force_flush(5000)

    def _start(
        self, operation: str, name: str, parent: trace.Span, at: int | None, around: Context | None
    ) -> Span | None:
        if self._tracer is None:
            return None
        try:
            live = self._tracer.start_span(
                f"{operation} {name}",
                trace.set_span_in_context(parent, around),
                SpanKind.CLIENT if operation in attributes.CLIENT_OPERATIONS else SpanKind.INTERNAL,
                attributes.start_attributes(operation, name),
                start_time=at,
            )
        except Exception:
            log.exception("A span could not be started")
            return None
        context = live.get_span_context()
        # A provider that is turned off returns no span, or the parent's.
        if not context.is_valid or context.span_id == parent.get_span_context().span_id:
            return None
        return Span(f"{context.trace_id:032x}", f"{context.span_id:016x}", live)

    def _find_tracer(self) -> trace.Tracer | None:
        provider: trace.TracerProvider | None = self._provider or trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider):
            if not any(map(os.environ.get, _ENDPOINT_VARIABLES)):
                return None
            from governor.telemetry.otlp import provider_from_environment

            provider = self._own_provider = provider_from_environment("TRACES")
        return None if provider is None else provider.get_tracer("governor")


def end_step(
    live: trace.Span, run_id: str, step: Step, ids: Mapping[str, SpanContext], content: bool
) -> None:
    ended = int(step.ended_at.timestamp() * 1e9)
    live.set_attributes(attributes.step_attributes(run_id, step, content=content))
    for source in step.upstream[-MAX_LINKS:]:
        if source in ids:
            live.add_link(ids[source], _CONTROL if source in step.control else None)
    for failure in step.failures:
        live.add_event("governor.failure", attributes.failure_attributes(failure, content=content), ended)
    for deviation in step.deviations:
        fields = attributes.deviation_attributes(deviation, content=content)
        live.add_event("governor.deviation", fields, ended)
    if step.status in ("failed", "refused") and "switched" not in step.marks:
        _fail(live, step.failures[-1].code if step.failures else step.status)
    live.end(ended)


def end_run(live: trace.Span, run: RunSummary, error_type: str | None, ended: int) -> None:
    live.set_attributes(attributes.run_attributes(run))
    if run.stopped_by is not None or run.status == "failed":
        _fail(live, run.stopped_by.code if run.stopped_by else error_type or "failed")
    live.end(ended)


def _fail(live: trace.Span, error_type: str) -> None:
    live.set_attributes({"error.type": error_type})
    live.set_status(StatusCode.ERROR, error_type)


def context_of(trace_id: str, span_id: str, *, sampled: bool) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=True, trace_flags=TraceFlags(sampled))


def _new_id(size: int) -> str:
    # Not `random`: an application that seeds it would repeat ids, and we would move its sequence.
    return os.urandom(size).hex()
