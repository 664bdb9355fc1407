"""Rebuilds run and step records from spans: the inverse of `telemetry.attributes`."""

import json
import re
from collections import Counter
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any

from governor.records import Amounts, Cost, RunReport, RunSummary, Spent, Step
from governor.telemetry.attributes import RUN_ATTRIBUTES, STEP_ATTRIBUTES

Json = dict[str, Any]

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OPTIONAL_STEP_ATTRIBUTES = {
    "call_id": "gen_ai.tool.call.id",
    "model": "gen_ai.response.model",
    "input": "governor.input",
    "output": "governor.output",
    "duration_ms": "governor.duration.ms",
}


class RunBuilder:
    """Collects one run's spans into a report. They may be unordered, duplicated or missing."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.segments: list[RunSummary] = []
        """The run's own spans: one for its first invocation, and one for each resume."""

    def add(self, span: Json, values: Json) -> None:
        if STEP_ATTRIBUTES["id"] in values:
            step = _decode_step(span, values)
            self.steps[step.id] = step
        elif RUN_ATTRIBUTES["status"] in values:
            self.segments.append(_run_segment(span, values))

    def build(self, run_id: str) -> RunReport:
        steps = list(self.steps.values())
        segments = sorted(self.segments, key=lambda segment: segment.started_at)
        first = segments[0] if segments else min(steps, key=lambda step: step.number)
        overrides = first.model_dump(include={"started_at", "trace_id", "span_id"})
        unknown = RunSummary(id=run_id, task="unknown", status="running", **overrides)
        last = segments[-1] if segments else unknown
        # A segment's span is sent when it ends, so later steps belong to a segment that is still running.
        if last.ended_at is None or any(step.started_at > last.ended_at for step in steps):
            overrides |= {"status": "running", "stopped_by": None, "spent": _total_spent(steps)}
        if overrides.get("status", last.status) in ("running", "waiting"):
            overrides["ended_at"] = None
        elif (stop := last.stopped_by) is not None and stop.step in self.steps:
            matching = (each for each in reversed(self.steps[stop.step].failures) if each.code == stop.code)
            overrides["stopped_by"] = stop.model_copy(update={"message": next(matching, stop).message})
        overrides["step_count"] = max(last.step_count, len(steps))
        overrides["failure_counts"] = dict(Counter(each.code for step in steps for each in step.failures))
        return RunReport.of(last.model_copy(update=overrides), steps)


def decode_attributes(span_or_event: Json) -> Json:
    pairs = span_or_event.get("attributes") or ()
    return {pair.get("key"): _decode_value(pair.get("value") or {}) for pair in pairs}


def _decode_value(value: Json) -> Any:
    """An integer may stay a string, which the pydantic records convert. Governor writes no maps and no bytes."""
    if "arrayValue" in value:
        return [_decode_value(item) for item in value["arrayValue"].get("values") or ()]
    return next(iter(value.values()), None)


def _decode_step(span: Json, values: Json) -> Step:
    common, step_id = _span_fields(span), values[STEP_ATTRIBUTES["id"]]
    cost = _with_prefix("gen_ai.usage.", values) | _with_prefix("governor.cost.", values)
    tokens = {key: int(cost.get(key, 0)) for key in ("input_tokens", "output_tokens")}
    fields = {
        **common,
        "name": step_id.rpartition("#")[0],
        "provider": values.get("governor.provider", values.get("gen_ai.provider.name")),
        "duration_ms": (common["ended_at"] - common["started_at"]) / timedelta(milliseconds=1),
        "cost": {"tokens": sum(tokens.values()), **tokens, **_with_prefix("governor.cost.", values)},
        "failures": [{"message": "", "step": step_id, **each} for each in _events(span, "failure")],
        "deviations": _events(span, "deviation"),
        "origins": json.loads(values.get("governor.origins", "{}")),
        "argument_hashes": json.loads(values.get("governor.input.argument_hashes", "{}")),
        "metered": json.loads(values.get("governor.metered", "{}")),
        **_pick_fields(STEP_ATTRIBUTES | _OPTIONAL_STEP_ATTRIBUTES, values),
    }
    return Step.model_validate(fields)


def _run_segment(span: Json, values: Json) -> RunSummary:
    spent = _with_prefix("governor.spent.", values)
    fields = {
        **_span_fields(span),
        "labels": _with_prefix("governor.label.", values),
        "spent": {**spent, "pools": json.loads(spent.get("pools", "{}"))},
        **_pick_fields(RUN_ATTRIBUTES, values),
        "stopped_by": json.loads(values.get(RUN_ATTRIBUTES["stopped_by"], "null")),
    }
    return RunSummary.model_validate(fields)


def _total_spent(steps: list[Step]) -> Spent:
    charges: dict[str, list[Cost]] = {}
    for step in steps:
        if step.cost.usd or step.cost.tokens:
            charges.setdefault("llm" if step.kind == "model" else f"tool.{step.name}", []).append(step.cost)
    pools = {pool: _sum(costs) for pool, costs in charges.items()}
    return Spent(**dict(_sum(pools.values())), pools=pools)


def _sum(amounts: Collection[Amounts]) -> Amounts:
    totals = {unit: sum(getattr(each, unit) for each in amounts) for unit in Amounts.model_fields}
    return Amounts.model_validate(totals)


def _span_fields(span: Json) -> Json:
    return {
        "trace_id": _hex_id(span, "traceId", 32),
        "span_id": _hex_id(span, "spanId", 16),
        "started_at": _from_nanoseconds(span["startTimeUnixNano"]),
        "ended_at": _from_nanoseconds(span["endTimeUnixNano"]),
    }


def _from_nanoseconds(nanoseconds: int | str) -> datetime:
    return EPOCH + timedelta(microseconds=(int(nanoseconds) + 500) // 1000)


def _hex_id(span: Json, key: str, digits: int) -> str:
    found: str = span[key].lower()
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", found):
        raise ValueError(f"{key} must be {digits} hex digits: OTLP JSON does not use base64 for ids")
    return found


def _events(span: Json, kind: str) -> list[Json]:
    name = f"governor.{kind}"
    events = [event for event in span.get("events") or () if event.get("name") == name]
    return [_with_prefix(f"{name}.", decode_attributes(event)) for event in events]


def _pick_fields(fields: dict[str, str], values: Json) -> Json:
    return {field: values[key] for field, key in fields.items() if values.get(key) is not None}


def _with_prefix(prefix: str, values: Json) -> Json:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
