"""The run page's comparison with a good run, and the runs that it offers for that."""

from governor.attribution.comparison.summary import summarize_writes
from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.records import CallPair, Comparison, RunReport, RunSummary, Step
from governor.stores.base import Store
from governor.util.error_text import shorten
from governor.util.formatting import local_time, pluralize
from governor.viewer.conversation import first_request
from governor.viewer.run_data import Json

MAX_OFFERED = 12
_MAX_STEPS_READ = 200
"""A longer run is offered without its request, since that takes reading all its steps."""
_MAX_TEXT_LENGTH = 600


def good_runs(store: Store, report: RunReport) -> list[Json]:
    """Completed runs of the same task that were marked right, or have no suspect. The same input comes first."""
    finder, found = RunFinder(store), dict[str, RunSummary]()
    for wanted in (
        RunFilter(task=report.task, status="completed", feedback="good"),
        RunFilter(task=report.task, status="completed", suspect=False, labels=report.labels),
        RunFilter(task=report.task, status="completed", suspect=False),
    ):
        found |= {run.summary.id: run.summary for run in finder.page(wanted, MAX_OFFERED).runs}
    offers = [
        _offer(store, run, report)
        for run in found.values()
        if run.id != report.id and run.step_count and (run.feedback is None or run.feedback.ok)
    ]
    return sorted(offers, key=lambda offer: not offer["same_input"])[:MAX_OFFERED]


def comparison_data(comparison: Comparison, report: RunReport, good: RunReport) -> Json:
    """The tool calls of both runs, side by side."""
    steps, good_steps = ({step.id: step for step in each.steps} for each in (report, good))
    return {
        "against": good.id,
        "summary": summarize_writes(comparison),
        "requests": [_request(report), _request(good)],
        "calls": [
            _pair(pair, steps.get(pair.step or ""), good_steps.get(pair.good_step or ""))
            for pair in comparison.calls
        ],
    }


def _offer(store: Store, run: RunSummary, report: RunReport) -> Json:
    other = store.report(run.id) if run.step_count <= _MAX_STEPS_READ else None
    inputs = [[step.input_hash for step in each.steps[:1]] for each in (report, other) if each]
    return {
        "id": run.id,
        "marked": run.feedback is not None,
        "same_input": other is not None and inputs[0] == inputs[1],
        "request": other and _request(other),
        "facts": [
            local_time(run.started_at),
            pluralize(run.step_count, "step"),
            *map("=".join, run.labels.items()),
        ],
    }


def _pair(pair: CallPair, step: Step | None, good: Step | None) -> Json:
    return {
        "tool": pair.tool,
        "step": pair.step,
        "kind": "write" if pair.is_write else "no write",
        "differs": pair.difference is not None,
        "verdict": _verdict(pair, step, good),
        "sides": [each and _call(each) for each in (step, good)],
    }


def _verdict(pair: CallPair, step: Step | None, good: Step | None) -> str:
    if step is None or good is None:
        return "Only in the good run" if step is None else "Only in this run"
    if pair.arguments:
        return f"Other arguments: {', '.join(pair.arguments)}"
    if step.input_hash != good.input_hash:
        return "Equivalent arguments" if pair.is_write and not pair.difference else "Other arguments"
    return "The same" if step.output_hash == good.output_hash else "Another result"


def _call(step: Step) -> Json:
    arguments, result = (text and shorten(text, _MAX_TEXT_LENGTH) for text in (step.input, step.output))
    return {"id": step.id, "status": step.status, "arguments": arguments, "result": result}


def _request(report: RunReport) -> str | None:
    return (text := first_request(report)) and shorten(text, _MAX_TEXT_LENGTH)
