"""Builds a diagnosis: the ranked steps that may have caused a run to go wrong, and its caveats."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from governor.attribution.baseline import FEW_RUNS, RELIABLE_RUNS
from governor.attribution.evidence import DATA_FLOW, EvidenceKind, collect_evidence
from governor.attribution.graph import UpstreamGraph
from governor.attribution.recovered import RecoveredSteps, harmful_failures
from governor.errors import GovernorError
from governor.records import STRONG, Diagnosis, RunReport, Step, Suspect
from governor.util.formatting import pluralize

MAX_LISTED = 3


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


def diagnose(
    report: RunReport, step: str | None = None, weights: Mapping[EvidenceKind, float] | None = None
) -> Diagnosis:
    """Rank the suspects upstream of `step`, or in the whole run, using only the report.

    `weights` multiply the strength of evidence by its kind, and are 1 by default. They change the order of the
    suspects, and only 0 removes one. A suspect that falls below `STRONG` is not taken as the cause of later ones.
    """
    target = None if step is None else find_step(report, step)
    if not report.steps:
        return Diagnosis(notes=("The run has no steps.",))
    graph = UpstreamGraph(report, target)
    recovery = RecoveredSteps(graph, report.status)
    rankings: dict[str, SuspectRanking] = defaultdict(SuspectRanking)
    for each in collect_evidence(report, graph, recovery):
        rankings[each.step].add(each.strength * (weights or {}).get(each.kind, 1), each.line)
        rankings[each.step].from_outside |= each.kind.check == DATA_FLOW
    ranked = _rank(graph, {step_id: ranking for step_id, ranking in rankings.items() if ranking.strength})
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


def _rank(graph: UpstreamGraph, rankings: dict[str, SuspectRanking]) -> list[str]:
    """Suspects with no suspect upstream, strongest first; then their consequences, in graph order."""
    if not rankings:
        return []
    causes: dict[str, str] = {}
    root_causes: list[str] = []
    consequences: list[str] = []
    for step in graph.order:
        cause = next((causes[source] for source in graph.data_sources(step) if source in causes), None)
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
        and (
            (failures := harmful_failures(step))
            or any(d.strong or d.kind == "error" for d in step.deviations)
        )
    )
    if listed := _list_some(recovered):
        yield f"Recovered, and so not suspected: {listed}."
    runs = {step.name: step.baseline_runs for step in graph.order if step.baseline_runs is not None}
    too_few = {name: number for name, number in runs.items() if number < RELIABLE_RUNS}
    if too_few:
        least, most = min(too_few.values()), max(too_few.values())
        had = f"{least} to {most} earlier runs" if least < most else pluralize(most, "earlier run")
        where = "" if len(too_few) == len(runs) else f" of {_list_some(too_few)}"
        effect = "are not detected" if most < FEW_RUNS else "may be missed"
        yield f"The baselines{where} had {had}, and {RELIABLE_RUNS} are needed: silent faults {effect}."
    elif not runs and any(step.status == "ok" for step in graph.order):
        yield "No step was compared with a baseline: silent faults are not detected."


def _list_some(items: Iterable[str]) -> str:
    listed = list(items)
    more = f" and {len(listed) - MAX_LISTED} more" if len(listed) > MAX_LISTED else ""
    return ", ".join(listed[:MAX_LISTED]) + more
