"""Stored runs as recordings. Content is used only where it was kept whole, with nothing redacted."""

import functools
import hashlib
import json
from typing import Any

from governor.attribution.baselines import MOST_SHAPES
from governor.attribution.listener import FORMAT
from governor.budget.prices import Usage
from governor.records import RunReport, RunSummary, Step
from governor.replay.recording import tape_of
from governor.stores.base import Store
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep, words_of

_PAGE = 2000
_REDACTED = "[redacted]"


def run_ids(store: Store, task: str | None, last: int | None) -> list[str]:
    """Oldest first. A run that starts meanwhile moves the pages, so one may be listed twice."""
    ids: dict[str, None] = {}
    offset = 0
    while (last is None or len(ids) < last) and (page := store.summaries(_PAGE, task=task, offset=offset)):
        ids.update(dict.fromkeys(summary.id for summary in page))
        offset += len(page)
    return list(ids)[:last][::-1]


def recording_of(store: Store, report: RunReport) -> PastRun:
    steps = [_step(each) for each in report.steps]
    if any(step.kind == "tool" and not isinstance(step.result, str) for step in steps):
        tape = tape_of(store, report.id)
        tape.load()
        for step in steps:
            if step.kind == "tool":
                _add_text(step, tape.get("call", step.id))
    _add_outlines(store, report, steps)
    summary = RunSummary.model_construct(**{name: getattr(report, name) for name in RunSummary.model_fields})
    return PastRun(report.id, "store", steps, report.thread, report.labels, report.status, summary)


def _step(stored: Step) -> PastStep:
    step = PastStep(stored.id, stored.kind, stored.name, stored.status, stored=stored)
    step.attempt, step.parent, step.provider = stored.attempt, stored.parent, stored.provider
    step.started, step.seconds = stored.started_at.timestamp(), stored.duration_ms / 1000
    step.input_size = stored.input_size
    if "opaque_input" not in stored.marks:
        step.input_hash = stored.input_hash
        # A prompt's hash is of the whole conversation, and only its new messages are kept.
        step.args = _whole(stored.input, None if stored.kind == "model" else stored.input_hash)
    if stored.output_hash is not None and "opaque_output" not in stored.marks:
        step.output_hash, step.result = stored.output_hash, _whole(stored.output, stored.output_hash)
    if step.result is not UNKNOWN:
        step.text = _text(step)
    if stored.status == "failed":
        codes = [failure.code for failure in stored.failures if not failure.shadow]
        broke_a_rule = stored.output_hash is not None and codes[-1:] == ["OUTPUT_INVALID"]
        step.error = None if broke_a_rule else codes[-1] if codes else "EXECUTION_ERROR"
    cost = stored.cost
    if stored.kind == "model" and cost.tokens and not cost.estimated:
        step.usage = Usage(cost.input_tokens, cost.output_tokens)
    if not cost.estimated and "unpriced" not in stored.marks:
        step.usd = cost.usd
    return step


def _whole(kept: str | None, digest: str | None) -> Any:
    if kept is None:
        return UNKNOWN
    if digest is None:
        altered = _REDACTED in kept
    else:
        altered = digest != "sha256:" + hashlib.sha256(kept.encode(errors="replace")).hexdigest()
    try:
        return UNKNOWN if altered else json.loads(kept)
    except (ValueError, RecursionError):  # cut short
        return UNKNOWN


def _text(step: PastStep) -> str:
    if step.kind == "model" and isinstance(step.result, dict):
        return words_of(step.result.get("content"))
    return step.result if isinstance(step.result, str) else json.dumps(step.result, ensure_ascii=False)


def _add_text(step: PastStep, taped: Any) -> None:
    """The tape has an error's words, and a result's text with its keys in their own order."""
    match taped:
        case {"outcome": {"error": str(), "text": str(text)}} if step.error and _REDACTED not in text:
            step.text = text
        case {"outcome": {"value": {"fields": {"content": str(text), "status": "success"}}}}:
            if step.status == "ok" and step.result is not UNKNOWN and not (step.stored and step.stored.marks):
                step.text = text


def _add_outlines(store: Store, report: RunReport, steps: list[PastStep]) -> None:
    run = hashlib.sha256(report.id.encode()).hexdigest()[:16]
    names = {step.id: step.name for step in steps}

    @functools.cache
    def shapes(name: str) -> Any:
        entry = store.get(f"baselines {FORMAT} named {report.task}", f"{name} {run}")
        return json.loads(entry or b"{}").get("shapes", {})

    for step, stored in zip(steps, report.steps, strict=True):
        if step.kind == "tool" and step.result is UNKNOWN and step.output_hash and stored.output:
            step.outline = _outline(stored, shapes(f"{names.get(step.parent or '', '')}/{step.name}"))


def _outline(stored: Step, shapes: dict[str, list[str]]) -> Any:
    """A preview has the start of a long result. The baselines have its type and keys, in the newest runs."""
    start, types = (stored.output or "").removeprefix('"'), shapes.get("type ", [])
    if start != stored.output and ("text" in types or not start.startswith(("{", "["))):
        return start
    if any(each.kind == "error" for each in stored.deviations):
        return {}  # The baselines pass over it, so it may lack any of the usual keys.
    if start.startswith("{") and "object" in types:
        layouts = [set(layout.split(",")) for layout in shapes.get("keys ", ())]
        common = set.intersection(*layouts) if 0 < len(layouts) < MOST_SHAPES else ()
        return dict.fromkeys(sorted(common), UNKNOWN)
    return [] if start.startswith("[") and "list" in types else UNKNOWN
