"""The run page's data, as JSON. All text is formatted here, so the script only lays it out."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from pydantic_core import from_json

from governor.records import Diagnosis, Failure, Feedback, RunReport, Step
from governor.util.formatting import format_amounts, format_duration, local_time, pluralize
from governor.viewer.address import label_text, link

Json = dict[str, Any]

MAX_PREVIEW_LENGTH = 20_000
_MAX_NOTE_LENGTH = 60


def run_overview(report: RunReport, diagnosis: Diagnosis) -> Json:
    """The run's summary and diagnosis, and a brief entry for each step."""
    took = report.ended_at and format_duration((report.ended_at - report.started_at).total_seconds())
    spent = format_amounts(report.spent)
    pools = {name: format_amounts(pool) for name, pool in report.spent.pools.items()}
    return {
        "id": report.id,
        "task": report.task,
        "status": report.status,
        "summary": list(filter(None, [pluralize(len(report.steps), "step"), took, *spent])),
        "stopped_by": report.stopped_by and _failure(report.stopped_by),
        "pools": [(name, ", ".join(amounts)) for name, amounts in pools.items() if amounts],
        "labels": list(report.labels.items()),
        "tags": list(_tags(report)),
        "feedback": report.feedback and _feedback(report.feedback),
        "facts": _non_empty(
            Started=local_time(report.started_at),
            States=" → ".join(("RUNNING", *report.states)) if report.states else None,
            Thread=report.thread,
            Protocol=report.protocol_hash,
            Trace=report.trace_id,
        ),
        "steps": [_step_card(step, report.started_at) for step in report.steps],
        "diagnosis": diagnosis_data(diagnosis),
    }


def diagnosis_data(diagnosis: Diagnosis) -> Json:
    suspects = [(suspect.step.id, suspect.evidence) for suspect in diagnosis.suspects]
    return {"suspects": suspects, "path": diagnosis.path, "notes": diagnosis.notes}


def step_details(step: Step) -> Json:
    cost = step.cost
    remarks = ["an estimate"] * cost.estimated + ["above its hold"] * cost.over_hold
    return {
        "failures": [_failure(failure) for failure in step.failures],
        "deviations": [str(deviation) for deviation in step.deviations],
        "origins": list(step.origins.items()),
        "input": _content(step.input, step.input_hash, step.input_size),
        "output": step.output_hash and _content(step.output, step.output_hash, step.output_size),
        "facts": _non_empty(
            Cost=", ".join([*format_amounts(cost), *remarks]),
            Tokens=f"{cost.input_tokens:,} in, {cost.output_tokens:,} out" if cost.tokens else None,
            Model=step.model,
            Attempt=str(step.attempt) if step.attempt > 1 else None,
            Marks=", ".join(step.marks),
            Baseline=None if step.baseline_runs is None else pluralize(step.baseline_runs, "earlier run"),
            Started=local_time(step.started_at),
            CPU=f"{format_duration(step.cpu_ms / 1000)}, {step.cpu_percent:.0f}%",
            Memory=f"{step.memory_bytes / 1e6:,.0f} MB",
            Span=step.span_id,
        ),
    }


def _tags(report: RunReport) -> Iterator[Json]:
    """The run's labels and its thread, each with the address of the runs that share it."""
    for name, value in report.labels.items():
        yield {"name": name, "value": value, "url": link("/", label=label_text(name, value))}
    if report.thread:
        yield {"name": "thread", "value": report.thread, "url": link("/", thread=report.thread)}


def _feedback(given: Feedback) -> Json:
    verdict = "Marked right" if given.ok else "Marked wrong"
    return {"ok": given.ok, "verdict": verdict, "note": given.note, "at": local_time(given.at)}


def _step_card(step: Step, run_start: datetime) -> Json:
    codes = list(dict.fromkeys(failure.code for failure in step.failures))
    outcome = " · ".join(codes if step.status == "ok" else [step.status, *codes])
    return {
        **step.model_dump(include={"id", "kind", "status", "number", "parent", "upstream", "control"}),
        "took": format_duration(step.duration_ms / 1000),
        "start": round((step.started_at - run_start).total_seconds() * 1000, 3),
        "ms": step.duration_ms,
        "cost": next(iter(format_amounts(step.cost)), None),
        "outcome": outcome,
        "note": _output_summary(step)[:_MAX_NOTE_LENGTH],
    }


def _output_summary(step: Step) -> str:
    """For a model, its text or tool calls, since the raw JSON of every reply starts the same."""
    preview = (step.output or "")[:MAX_PREVIEW_LENGTH]
    if step.kind == "model":
        # The preview may be cut anywhere.
        with suppress(ValueError, AttributeError, TypeError):
            reply = from_json(preview, allow_partial="trailing-strings")
            calls = ", ".join(each.get("name", "…") for each in reply.get("tool_calls", ()))
            return f"→ {calls}" if calls else str(reply.get("content") or preview)
    return preview


def _failure(failure: Failure) -> Json:
    action = f"{'Shadow mode, not taken' if failure.shadow else 'Action'}: {failure.action}"
    return {"code": failure.code, "message": failure.message, "step": failure.step, "action": action}


def _content(preview: str | None, digest: str, size: int) -> Json:
    if preview is not None and len(preview) > MAX_PREVIEW_LENGTH:
        preview = preview[:MAX_PREVIEW_LENGTH] + "…"
    return {"preview": preview, "hash": digest, "size": pluralize(size, "byte")}


def _non_empty(**facts: str | None) -> list[tuple[str, str]]:
    return [(name, value) for name, value in facts.items() if value]
