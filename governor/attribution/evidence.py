"""Collects the evidence against each step of a run, from its failures, deviations and data flow."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from governor.attribution.argument_provenance import NOWHERE
from governor.attribution.data_flow import data_flow_evidence, stops_data_flow
from governor.attribution.graph import UpstreamGraph
from governor.attribution.recovered import RecoveredSteps, harmful_failures, is_business_error
from governor.records import Failure, RunReport, Step
from governor.util.formatting import pluralize

FAILURE_STRENGTH = 1.0
WORKED_AROUND_STRENGTH = 0.4
"""For a failure that was reported to the model, after which other calls succeeded."""
MIN_REPEATED_ERRORS = 3
DATA_FLOW = "data_flow"
_LIMIT_CODES = ("BUDGET_EXCEEDED_LLM", "BUDGET_EXCEEDED_TOOL", "MAX_ITERATIONS_REACHED", "RUN_TIMEOUT")


class EvidenceKind(NamedTuple):
    """What a piece of evidence is about. It is the same in every run, and holds no content."""

    name: str
    """The name of the tool, node or model that showed it."""
    check: str
    """A deviation's kind, a failure's code, `repeated_error` or `data_flow`."""
    path: str = ""


class StepEvidence(NamedTuple):
    """One line of evidence against a step. With a strength of 0 it is only listed beside other evidence."""

    step: str
    kind: EvidenceKind
    strength: float
    line: str


def collect_evidence(
    report: RunReport, graph: UpstreamGraph, recovery: RecoveredSteps
) -> Iterator[StepEvidence]:
    """The evidence against the graph's steps, apart from those that the run recovered from."""
    for step in graph.flagged:
        if step.id in recovery.recovered:
            continue
        max_strength = WORKED_AROUND_STRENGTH if step.id in recovery.worked_around else FAILURE_STRENGTH
        for failure in harmful_failures(step):
            attempt = f" (attempt {step.attempt})" if step.attempt > 1 else ""
            line = f"{failure.code}{attempt}: {failure.message}".removesuffix(": ")
            yield StepEvidence(step.id, EvidenceKind(step.name, failure.code), max_strength, line)
        if (stop := report.stopped_by) is not None and stop.step == step.id:
            for line in _explain_limit(stop, graph):
                yield StepEvidence(step.id, EvidenceKind(step.name, stop.code), 0, line)
        for deviation in step.deviations:
            kind = EvidenceKind(step.name, deviation.kind, deviation.field or "")
            strength = min(deviation.strength, max_strength)
            if deviation.kind == "error" and not deviation.strong:
                yield StepEvidence(step.id, kind, WORKED_AROUND_STRENGTH, str(deviation))
            elif deviation.kind != "origin":
                yield StepEvidence(step.id, kind, strength if deviation.strong else 0, str(deviation))
            elif deviation.strong:
                unsourced = [name for name, sources in step.origins.items() if NOWHERE in sources]
                argument = deviation.field or " or ".join(unsourced) or "an argument"
                line = f"wrote {argument} for {step.id}, and {deviation.message}"
                yield StepEvidence(_argument_writer(step, graph).id, kind, strength, line)
    yield from _repeated_errors(graph)
    for source, line in data_flow_evidence(graph):
        yield StepEvidence(source, EvidenceKind(graph.steps[source].name, DATA_FLOW), FAILURE_STRENGTH, line)


def may_have_suspects(report: RunReport) -> bool:
    """A quick test. If it is false, no evidence that `collect_evidence` finds has any strength."""
    return any(
        step.failures or stops_data_flow(step) or any(d.strong or d.kind == "error" for d in step.deviations)
        for step in report.steps
        if step.failures or step.marks or step.deviations
    )


def evidence_kinds(report: RunReport) -> set[EvidenceKind]:
    """The kinds of the evidence that makes suspects in a run. `diagnose` takes weights by these."""
    if not report.steps:
        return set()
    graph = UpstreamGraph(report, None)
    return {
        each.kind
        for each in collect_evidence(report, graph, RecoveredSteps(graph, report.status))
        if each.strength
    }


def _repeated_errors(graph: UpstreamGraph) -> Iterator[StepEvidence]:
    """One declined call is ordinary, but an agent that is declined again and again has misunderstood something."""
    declined: defaultdict[str, list[Step]] = defaultdict(list)
    for step in filter(is_business_error, graph.flagged):
        declined[step.name].append(step)
    for name, steps in declined.items():
        if len(steps) >= MIN_REPEATED_ERRORS:
            calls = sum(step.name == name for step in graph.order)
            if 2 * len(steps) > calls:
                line = f"{name} returned an error for {len(steps)} of its {calls} calls, starting here"
                yield StepEvidence(
                    steps[0].id, EvidenceKind(name, "repeated_error"), WORKED_AROUND_STRENGTH, line
                )


def _argument_writer(call: Step, graph: UpstreamGraph) -> Step:
    """The model step that wrote a call's arguments, or the call itself if none did."""
    near = [graph.steps[each] for each in graph.data_sources(call) if each in graph.steps]
    inside = (graph.last_model_call[step.id] for step in reversed(near) if step.id in graph.last_model_call)
    writer = next((step for step in reversed(near) if step.kind == "model"), None) or next(inside, None)
    return writer or call


def _explain_limit(failure: Failure, graph: UpstreamGraph) -> Iterator[str]:
    """Name the calls that used up a limit, since the call that is refused is seldom the cause."""
    calls = [step for step in graph.steps.values() if step.kind != "node" and step.status != "refused"]
    if failure.code not in _LIMIT_CODES or not calls:
        return
    spent: dict[str, tuple[Decimal, int, float, int]] = {}
    for step in calls:
        usd, tokens, ms, made = spent.get(step.name, (Decimal(0), 0, 0.0, 0))
        spent[step.name] = usd + step.cost.usd, tokens + step.cost.tokens, ms + step.duration_ms, made + 1
    by_time = failure.code == "RUN_TIMEOUT"
    name = max(spent, key=lambda each: spent[each][2] if by_time else spent[each])
    usd, tokens, ms, made = spent[name]
    amount = f"{ms / 1000:.1f} s" if by_time else f"${usd.normalize():f}" if usd else f"{tokens:,} tokens"
    yield f"most went to {name}: {amount} in {pluralize(made, 'call')}"
    same = Counter((s.name, s.input_hash) for s in calls if s.kind == "tool" and s.attempt == 1)
    for (name, _), repeats in same.most_common(1):
        if repeats >= 3:
            yield f"{name} was called {repeats} times with the same arguments"
