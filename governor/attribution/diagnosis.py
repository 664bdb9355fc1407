"""Builds a diagnosis: the ranked steps that may have caused a run to go wrong, and its caveats."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal

from governor.attribution.argument_provenance import NOWHERE
from governor.attribution.baselines import MIN_RUNS, RELIABLE_RUNS
from governor.attribution.data_flow import data_flow_evidence
from governor.attribution.graph import UpstreamGraph
from governor.attribution.recovered import RecoveredSteps, harmful_failures
from governor.errors import GovernorError
from governor.records import STRONG, Diagnosis, Failure, RunReport, Step, Suspect
from governor.util.formatting import pluralize

FAILURE_STRENGTH = 1.0
WORKED_AROUND_STRENGTH = 0.4
"""For a failure that was reported to the model, after which other calls succeeded."""
MAX_LISTED = 3
_LIMIT_CODES = ("BUDGET_EXCEEDED_LLM", "BUDGET_EXCEEDED_TOOL", "MAX_ITERATIONS_REACHED", "RUN_TIMEOUT")


@dataclass(slots=True)
class SuspectRanking:
    """The evidence against one step, and the strength that it is ranked by."""

    strength: float = 0.0
    evidence: dict[str, None] = field(default_factory=dict)
    from_outside: bool = False
    """It brought in data that a rule objected to, which no earlier step can have caused."""

    def add(self, strength: float, *lines: str) -> None:
        self.strength = max(self.strength, strength)
        self.evidence.update(dict.fromkeys(lines))


def diagnose(report: RunReport, step: str | None = None) -> Diagnosis:
    """Rank the suspects upstream of `step`, or in the whole run, using only the report."""
    target = None if step is None else find_step(report, step)
    if not report.steps:
        return Diagnosis(notes=("The run has no steps.",))
    graph = UpstreamGraph(report, target)
    recovery = RecoveredSteps(graph)
    rankings = _collect_evidence(report, graph, recovery)
    ranked = _rank(graph, rankings)
    suspects = (Suspect(step=graph.steps[each], evidence=tuple(rankings[each].evidence)) for each in ranked)
    return Diagnosis(
        suspects=tuple(suspects),
        path=graph.path_from(ranked[0]) if ranked else (),
        notes=tuple(_caveats(report, graph, recovery)),
    )


def find_step(report: RunReport, wanted: str) -> Step:
    """The step with this id, or the last one with this name. Raises `GovernorError` if there is none."""
    for key in ("id", "name"):
        for step in reversed(report.steps):
            if getattr(step, key) == wanted:
                return step
    last = {step.name: step.id for step in report.steps}
    near = difflib.get_close_matches((wanted.rpartition("#")[0] or wanted)[:200], last, 3, 0.0)
    hint = f"The nearest: {', '.join(last[name] for name in near)}." if near else "It has no steps."
    raise GovernorError(f"The run {report.id} has no step {wanted!r}. {hint}")


def _collect_evidence(
    report: RunReport, graph: UpstreamGraph, recovery: RecoveredSteps
) -> dict[str, SuspectRanking]:
    rankings: dict[str, SuspectRanking] = defaultdict(SuspectRanking)
    for step in graph.flagged:
        if step.id in recovery.recovered:
            continue
        ranking = rankings[step.id]
        max_strength = WORKED_AROUND_STRENGTH if step.id in recovery.worked_around else FAILURE_STRENGTH
        for failure in harmful_failures(step):
            attempt = f" (attempt {step.attempt})" if step.attempt > 1 else ""
            ranking.add(max_strength, f"{failure.code}{attempt}: {failure.message}".removesuffix(": "))
        if report.stopped_by is not None and report.stopped_by.step == step.id:
            ranking.add(0, *_explain_limit(report.stopped_by, graph))
        for deviation in step.deviations:
            strength = min(deviation.strength, max_strength)
            if deviation.kind != "origin":
                ranking.add(strength if deviation.strong else 0, str(deviation))
            elif deviation.strong:
                unsourced = [name for name, sources in step.origins.items() if NOWHERE in sources]
                argument = deviation.field or " or ".join(unsourced) or "an argument"
                line = f"wrote {argument} for {step.id}, and {deviation.message}"
                rankings[_argument_writer(step, graph).id].add(strength, line)
    for source, line in data_flow_evidence(graph):
        rankings[source].add(FAILURE_STRENGTH, line)
        rankings[source].from_outside = True
    return {each: ranking for each, ranking in rankings.items() if ranking.strength}


def _rank(graph: UpstreamGraph, rankings: dict[str, SuspectRanking]) -> list[str]:
    """Suspects with no suspect upstream, strongest first; then their consequences, in graph order."""
    if not rankings:
        return []
    causes: dict[str, str] = {}
    root_causes: list[str] = []
    consequences: list[str] = []
    for step in graph.order:
        cause = next((causes[source] for source in _data_sources(step, graph) if source in causes), None)
        if (ranking := rankings.get(step.id)) is not None:
            cause = None if ranking.from_outside else cause
            (root_causes if cause is None else consequences).append(step.id)
            if cause is not None:
                ranking.add(0, f"comes after {cause}, which may have caused it")
            elif ranking.strength >= STRONG:
                cause = step.id
        if cause is not None:
            causes[step.id] = cause
    root_causes.sort(key=lambda each: (each not in graph.upstream_of_end, -rankings[each].strength))
    return root_causes + consequences


def _data_sources(step: Step, graph: UpstreamGraph) -> Iterator[str]:
    """The steps whose data `step` may have read. Calls in one node have no data edges, so siblings count."""
    for source in step.upstream:
        is_sibling = source in graph.steps and graph.steps[source].parent == step.parent
        if (is_sibling and step.kind != "node") or source not in step.control:
            yield source


def _argument_writer(call: Step, graph: UpstreamGraph) -> Step:
    """The model step that wrote a call's arguments, or the call itself if none did."""
    near = [graph.steps[each] for each in _data_sources(call, graph) if each in graph.steps]
    inside = (graph.last_model_call[step.id] for step in reversed(near) if step.id in graph.last_model_call)
    writer = next((step for step in reversed(near) if step.kind == "model"), None) or next(inside, None)
    return writer or call


def _caveats(report: RunReport, graph: UpstreamGraph, recovery: RecoveredSteps) -> Iterator[str]:
    """What the diagnosis could not see, and which steps it did not suspect because the run recovered."""
    if len(report.steps) < report.step_count:
        yield f"Only {len(report.steps)} of the run's {report.step_count} steps are here."
    if report.status in ("running", "waiting"):
        yield f"The run is still {report.status}."
    if report.status == "failed" and all(step.status in ("ok", "cancelled") for step in report.steps):
        yield "The run failed outside its steps: in a router, at the recursion limit, or in the calling code."
    recovered = (
        f"{step.id} ({failures[-1].code if failures else step.deviations[0].kind}, by {method})"
        for step in graph.flagged
        if (method := recovery.recovered.get(step.id))
        and ((failures := harmful_failures(step)) or any(each.strong for each in step.deviations))
    )
    if listed := _list_some(recovered):
        yield f"Recovered, and so not suspected: {listed}."
    runs = {step.name: step.baseline_runs for step in graph.order if step.baseline_runs is not None}
    too_few = {name: number for name, number in runs.items() if number < RELIABLE_RUNS}
    if too_few:
        least, most = min(too_few.values()), max(too_few.values())
        had = f"{least} to {most} earlier runs" if least < most else pluralize(most, "earlier run")
        where = "" if len(too_few) == len(runs) else f" of {_list_some(too_few)}"
        effect = "are not detected" if most < MIN_RUNS else "may be missed"
        yield f"The baselines{where} had {had}, and {RELIABLE_RUNS} are needed: silent faults {effect}."
    elif not runs and any(step.status == "ok" for step in graph.order):
        yield "No step was compared with a baseline: silent faults are not detected."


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


def _list_some(items: Iterable[str]) -> str:
    listed = list(items)
    more = f" and {len(listed) - MAX_LISTED} more" if len(listed) > MAX_LISTED else ""
    return ", ".join(listed[:MAX_LISTED]) + more
