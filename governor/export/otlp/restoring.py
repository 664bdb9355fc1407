"""Spans become records again. This undoes `telemetry.attributes`."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from decimal import Decimal

from governor.export.otlp.encoding import Json, attributes_of, from_nanoseconds
from governor.records import Amounts, Cost, RunReport, RunSummary, Spent, Step

_STEP_FIELDS = {
    "id": "governor.step.id",
    "kind": "governor.step.kind",
    "status": "governor.step.status",
    "number": "governor.step.number",
    "attempt": "governor.step.attempt",
    "parent": "governor.step.parent",
    "marks": "governor.step.marks",
    "upstream": "governor.upstream",
    "control": "governor.control",
    "call_id": "gen_ai.tool.call.id",
    "model": "gen_ai.response.model",
    "input": "governor.input",
    "input_hash": "governor.input.hash",
    "input_size": "governor.input.size",
    "output": "governor.output",
    "output_hash": "governor.output.hash",
    "output_size": "governor.output.size",
    "duration_ms": "governor.duration.ms",
    "cpu_ms": "governor.cpu.ms",
    "cpu_percent": "governor.cpu.percent",
    "memory_bytes": "governor.memory.bytes",
    "baseline_runs": "governor.baseline.runs",
}
_RUN_FIELDS = {
    "id": "governor.run.id",
    "task": "governor.task",
    "status": "governor.run.status",
    "state": "governor.run.state",
    "states": "governor.run.states",
    "step_count": "governor.run.steps",
    "thread": "gen_ai.conversation.id",
    "protocol_hash": "governor.protocol.hash",
}


class FoundRun:
    """The spans of one run. They come in any order, some may come twice, and some may be missing."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self.parts: list[RunSummary] = []
        """One for its start, and one for each resume."""

    def add(self, span: Json, values: Json) -> None:
        if _STEP_FIELDS["id"] in values:
            step = _step(span, values)
            self.steps[step.id] = step
        elif _RUN_FIELDS["status"] in values:
            self.parts.append(_part(span, values))

    def report(self, run_id: str) -> RunReport:
        steps = list(self.steps.values())
        parts = sorted(self.parts, key=lambda part: part.started_at)
        first = parts[0] if parts else min(steps, key=lambda step: step.number)
        whole = first.model_dump(include={"started_at", "trace_id", "span_id"})
        last = parts[-1] if parts else RunSummary(id=run_id, task="unknown", status="running", **whole)
        # A part's span is sent when the part ends, so steps that come later are of one that is still open.
        if last.ended_at is None or any(step.started_at > last.ended_at for step in steps):
            whole |= {"status": "running", "stopped_by": None, "spent": _spent(steps)}
        if whole.get("status", last.status) in ("running", "waiting"):
            whole["ended_at"] = None
        elif (stop := last.stopped_by) is not None and stop.step in self.steps:
            told = (each for each in reversed(self.steps[stop.step].failures) if each.code == stop.code)
            whole["stopped_by"] = stop.model_copy(update={"message": next(told, stop).message})
        whole["step_count"] = max(last.step_count, len(steps))
        whole["failure_counts"] = dict(Counter(each.code for step in steps for each in step.failures))
        return RunReport.of(last.model_copy(update=whole), steps)


def _step(span: Json, values: Json) -> Step:
    common, step_id = _common(span), values[_STEP_FIELDS["id"]]
    tokens = {key: int(count) for key, count in _under("gen_ai.usage.", values).items()}
    total = tokens.get("input_tokens", 0) + tokens.get("output_tokens", 0)
    return Step.model_validate(
        {
            **common,
            "name": step_id.rpartition("#")[0],
            "provider": values.get("governor.provider", values.get("gen_ai.provider.name")),
            "duration_ms": (common["ended_at"] - common["started_at"]) / timedelta(milliseconds=1),
            "cost": {"tokens": total, **tokens, **_under("governor.cost.", values)},
            "failures": [{"message": "", "step": step_id, **each} for each in _events(span, "failure")],
            "deviations": _events(span, "deviation"),
            "origins": json.loads(values.get("governor.origins", "{}")),
            "metered": json.loads(values.get("governor.metered", "{}")),
            **_named(_STEP_FIELDS, values),
        }
    )


def _part(span: Json, values: Json) -> RunSummary:
    spent = _under("governor.spent.", values)
    return RunSummary.model_validate(
        {
            **_common(span),
            "labels": _under("governor.label.", values),
            "spent": {**spent, "pools": json.loads(spent.get("pools", "{}"))},
            "stopped_by": json.loads(values.get("governor.run.stopped_by", "null")),
            **_named(_RUN_FIELDS, values),
        }
    )


def _spent(steps: list[Step]) -> Spent:
    charges: dict[str, list[Cost]] = {}
    for step in steps:
        if step.cost.usd or step.cost.tokens:
            charges.setdefault("llm" if step.kind == "model" else f"tool.{step.name}", []).append(step.cost)
    pools = {pool: _sum(costs) for pool, costs in charges.items()}
    return Spent(**dict(_sum(pools.values())), pools=pools)


def _sum(amounts: Iterable[Amounts]) -> Amounts:
    usd, tokens, credits = Decimal(0), 0, Decimal(0)
    for each in amounts:
        usd, tokens, credits = usd + each.usd, tokens + each.tokens, credits + each.credits
    return Amounts(usd=usd, tokens=tokens, credits=credits)


def _common(span: Json) -> Json:
    return {
        "trace_id": _hex(span, "traceId", 32),
        "span_id": _hex(span, "spanId", 16),
        "started_at": from_nanoseconds(span["startTimeUnixNano"]),
        "ended_at": from_nanoseconds(span["endTimeUnixNano"]),
    }


def _hex(span: Json, key: str, digits: int) -> str:
    found: str = span[key].lower()
    if not re.fullmatch(f"[0-9a-f]{{{digits}}}", found):
        raise ValueError(f"{key} must be {digits} hex digits: OTLP JSON does not use base64 for ids")
    return found


def _events(span: Json, kind: str) -> list[Json]:
    name = f"governor.{kind}"
    events = span.get("events") or ()
    return [_under(f"{name}.", attributes_of(event)) for event in events if event.get("name") == name]


def _named(fields: dict[str, str], values: Json) -> Json:
    return {field: values[key] for field, key in fields.items() if values.get(key) is not None}


def _under(prefix: str, values: Json) -> Json:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
