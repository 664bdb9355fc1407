"""Converts stored runs to `PastRun`s. Content is used only if it was stored in full and not redacted."""

import functools
import hashlib
import json
from typing import Any

from governor.attribution.baselines import stored_output_shape
from governor.budget.prices import Usage
from governor.records import RunReport, Step
from governor.replay.recording import Recording
from governor.stores.base import Store
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep, content_text, part_text

_PAGE_SIZE = 2000
_REDACTED = "[redacted]"


def run_ids(store: Store, task: str | None, last: int | None) -> list[str]:
    """Oldest first, without duplicates: a run that starts meanwhile shifts the pages."""
    ids: dict[str, None] = {}
    offset = 0
    while last is None or len(ids) < last:
        if not (page := store.summaries(_PAGE_SIZE, task=task, offset=offset)):
            break
        ids.update(dict.fromkeys(summary.id for summary in page))
        offset += len(page)
    return list(ids)[:last][::-1]


def report_to_run(store: Store, report: RunReport) -> PastRun:
    steps = [_to_past_step(each) for each in report.steps]
    tools, names = [step for step in steps if step.kind == "tool"], {step.id: step.name for step in steps}
    needs_text = any(not isinstance(step.result, str) or "structured" in step.metered for step in tools)
    recorded = Recording.read(store, report.id).calls if needs_text else {}
    shape_of = functools.cache(functools.partial(stored_output_shape, store, report.task, report.id))
    for step in tools:
        _add_recorded_text(step, recorded.get(step.id))
        if step.result is UNKNOWN and step.output_hash and step.stored and step.stored.output:
            step.outline = _outline(step.stored, *shape_of(f"{names.get(step.parent or '', '')}/{step.name}"))
    return PastRun(report.id, "store", steps, report.thread, report.labels, report.status, report)


def _to_past_step(stored: Step) -> PastStep:
    step = PastStep(stored.id, stored.kind, stored.name, stored.status, stored=stored)
    step.attempt, step.parent, step.provider = stored.attempt, stored.parent, stored.provider
    step.started, step.seconds = stored.started_at.timestamp(), stored.duration_ms / 1000
    step.input_size = stored.input_size
    if "opaque_input" not in stored.marks:
        step.input_hash = stored.input_hash
        # A prompt's hash covers the whole conversation, but only its new messages are stored.
        step.args = _parse_if_intact(stored.input, None if stored.kind == "model" else stored.input_hash)
    if stored.output_hash is not None and "opaque_output" not in stored.marks:
        step.output_hash = stored.output_hash
        step.result = _parse_if_intact(stored.output, stored.output_hash)
    if step.kind == "model" and isinstance(step.result, dict):
        step.text = content_text(step.result.get("content"))
    elif (result := step.result) is not UNKNOWN and "structured" not in stored.metered:
        step.text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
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


def _parse_if_intact(recorded: str | None, digest: str | None) -> Any:
    if recorded is None:
        return UNKNOWN
    if digest is None:
        altered = _REDACTED in recorded
    else:
        altered = digest != "sha256:" + hashlib.sha256(recorded.encode(errors="replace")).hexdigest()
    try:
        return UNKNOWN if altered else json.loads(recorded)
    except (ValueError, RecursionError):  # Truncated.
        return UNKNOWN


def _add_recorded_text(step: PastStep, outcome: Any) -> None:
    """The replay recording has an error's message, and a result's text with its original key order."""
    match outcome:
        case {"outcome": {"error": str(), "text": str(text)}} if step.error and _REDACTED not in text:
            step.text = text
        case {"outcome": {"value": {"fields": {"content": str(text), "status": "success"}}}}:
            if step.status == "ok" and step.result is not UNKNOWN and not (step.stored and step.stored.marks):
                step.text = text
        case {"outcome": {"value": {"fields": {"content": list(blocks)}}}} if "structured" in step.metered:
            text = "\n".join(part_text(block) or "" for block in blocks)
            if step.status == "ok" and _REDACTED not in text:
                step.text = text


def _outline(stored: Step, types: list[str], keys: set[str]) -> Any:
    """Approximate a long result from the start in its preview, and the types and keys in its baseline."""
    start = (stored.output or "").removeprefix('"')
    if start != stored.output and ("text" in types or not start.startswith(("{", "["))):
        return start
    if any(each.kind in ("error", "outage") for each in stored.deviations):
        return {}  # Baselines skip errors, so it may lack any of the usual keys.
    if start.startswith("{") and "object" in types:
        return dict.fromkeys(sorted(keys), UNKNOWN)
    return [] if start.startswith("[") and "list" in types else UNKNOWN
