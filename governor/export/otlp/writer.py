"""Writes a stored run as spans. It reuses the code that ends live spans, so the two cannot differ."""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from opentelemetry import trace

from governor.export import SIGNATURE
from governor.export.otlp.run_builder import EPOCH, Json
from governor.records import RunReport
from governor.telemetry import attributes, spans

_INTERNAL, _CLIENT = 1, 3


def write(report: RunReport) -> str:
    """Return one line of JSON, so that concatenated exports are valid JSON Lines."""
    root = report.trace_id, report.span_id
    ids = {step.id: (step.trace_id, step.span_id) for step in report.steps}
    contexts = {step: spans.context_of(*pair, sampled=True) for step, pair in ids.items()}
    run = _JsonSpan(attributes.OPERATIONS["node"], report.task, root, None, report.started_at)
    ended_at = report.ended_at or max((step.ended_at for step in report.steps), default=report.started_at)
    spans.end_run(run, report, None, _nanoseconds(ended_at))
    json_spans = [run.json]
    for step in report.steps:
        parent = ids.get(step.parent or "", root)
        span = _JsonSpan(attributes.operation_of(step), step.name, ids[step.id], parent, step.started_at)
        # A live span only approximates these, by its timestamps and the conventions' provider name.
        span.set_attributes({"governor.duration.ms": step.duration_ms})
        span.set_attributes({"governor.provider": step.provider} if step.provider else {})
        spans.end_step(span, report.id, step, contexts, True)
        json_spans.append(span.json)
    resource = {"attributes": _encode_attributes({"governor.origin": SIGNATURE, "service.name": report.task})}
    scope = {"scope": {"name": "governor"}, "spans": json_spans}
    request = {"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}
    return json.dumps(request, separators=(",", ":")) + "\n"


class _JsonSpan(trace.NonRecordingSpan):
    """A span that records its attributes, links, events and status as OTLP JSON."""

    def __init__(
        self, operation: str, name: str, ids: tuple[str, str], parent: tuple[str, str] | None, start: datetime
    ) -> None:
        super().__init__(trace.INVALID_SPAN_CONTEXT)
        self.json: Json = {
            "traceId": ids[0],
            "spanId": ids[1],
            "name": f"{operation} {name}",
            "kind": _CLIENT if operation in attributes.CLIENT_OPERATIONS else _INTERNAL,
            "startTimeUnixNano": str(_nanoseconds(start)),
            "attributes": _encode_attributes(attributes.start_attributes(operation, name)),
        }
        # A resume under the caller's own span is in another trace, and a parent must be in the same.
        if parent is not None and parent[0] == ids[0]:
            self.json["parentSpanId"] = parent[1]

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self.json["attributes"] += _encode_attributes(attributes)

    def add_link(self, context: trace.SpanContext, attributes: Any = None) -> None:
        ids = {"traceId": f"{context.trace_id:032x}", "spanId": f"{context.span_id:016x}"}
        self.json.setdefault("links", []).append({**ids, "attributes": _encode_attributes(attributes)})

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        event = {"timeUnixNano": str(timestamp), "name": name, "attributes": _encode_attributes(attributes)}
        self.json.setdefault("events", []).append(event)

    def set_status(self, status: Any, description: str | None = None) -> None:
        self.json["status"] = {"code": status.value, "message": description}

    def end(self, end_time: int | None = None) -> None:
        self.json["endTimeUnixNano"] = str(end_time)


def _nanoseconds(moment: datetime) -> int:
    return (moment - EPOCH) // timedelta(microseconds=1) * 1000


def _encode_attributes(attributes: Mapping[str, Any] | None) -> list[Json]:
    return [{"key": key, "value": _encode_value(value)} for key, value in (attributes or {}).items()]


def _encode_value(value: Any) -> Json:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}  # as text, since it may need all of 64 bits
        case float():
            return {"doubleValue": value}
    return {"arrayValue": {"values": [_encode_value(item) for item in value]}}
