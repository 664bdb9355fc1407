"""Adds what a comparison with a good run shows to a diagnosis."""

import math
from collections.abc import Iterator, Sequence

from governor.attribution.comparison.alignment import align, compare_arguments
from governor.attribution.comparison.evidence import DifferenceEvidence
from governor.attribution.comparison.writes import ReadOnlyTools, took_effect
from governor.attribution.graph import UpstreamGraph
from governor.errors import GovernorError
from governor.protocol import Protocol
from governor.records import CallPair, Comparison, Diagnosis, RunReport, Step, Suspect
from governor.util.error_text import shorten

MAX_LIST_LENGTH = 200


def add_comparison(
    diagnosis: Diagnosis, report: RunReport, good: RunReport, target: Step | None, protocol: Protocol | None
) -> Diagnosis:
    """The diagnosis with the writes upstream of `target` that differ from those of `good`."""
    for each in (report, good):
        if not each.steps:
            raise GovernorError(f"The run {each.id} has no steps to compare. Choose another run.")
    report, good = _with_origins(report), _with_origins(good)
    calls, good_calls = ([step for step in each.steps if step.kind == "tool"] for each in (report, good))
    read_only = ReadOnlyTools([*good_calls, *calls], protocol)
    pairs = align(calls, good_calls, read_only)
    graph = UpstreamGraph(report, target)
    upstream = {step.id for step in graph.order}
    differences = [
        each for each in DifferenceEvidence(report, good, pairs).suspects() if each.step.id in upstream
    ]
    same_writes = report.status == "completed" and not any(pair.difference for pair in pairs)
    has_writes = any(pair.is_write for pair in pairs)
    good_results = {(step.name, step.input_hash, step.output_hash) for step in good.steps if step.output_hash}

    def is_harmless(step: Step) -> bool:
        if (step.name, step.input_hash, step.output_hash) in good_results:
            return True
        # With no write to show that the run ended well, a read that failed may have spoilt its reply.
        ended_well = same_writes and (has_writes or (step.kind == "tool" and step.name not in read_only))
        return ended_well and _is_detour(step)

    kept = [each for each in diagnosis.suspects if not is_harmless(each.step)]
    suspects = _merge(kept, differences, report, pairs)
    notes = [*_caveats(report, good, pairs, read_only), *diagnosis.notes]
    if cleared := {each.step.id for each in diagnosis.suspects} - {each.step.id for each in suspects}:
        notes.append(
            f"Not suspected, since the good run had the same result or made the same writes: {_list(sorted(cleared))}."
        )
    return Diagnosis(
        suspects=suspects,
        path=graph.path_from(suspects[0].step.id) if suspects else (),
        notes=tuple(notes),
        comparison=Comparison(against=good.id, calls=pairs),
    )


def _with_origins(report: RunReport) -> RunReport:
    """A call that needed an approval is two steps, and only the one before the pause could be traced."""
    paused = {
        (step.name, step.input_hash): step.origins for step in report.steps if step.status == "interrupted"
    }
    steps = tuple(
        step.model_copy(update={"origins": step.origins | origins})
        if (origins := paused.get((step.name, step.input_hash)))
        else step
        for step in report.steps
    )
    return report.model_copy(update={"steps": steps})


def _is_detour(suspect: Step) -> bool:
    """Whether it is suspected only for a call that failed, or for an argument that it invented."""
    if suspect.kind == "tool":
        return suspect.status != "refused" and not took_effect(suspect)
    return suspect.kind == "model" and not (suspect.failures or suspect.deviations)


def _merge(
    found: list[Suspect], differences: list[Suspect], report: RunReport, pairs: Sequence[CallPair]
) -> tuple[Suspect, ...]:
    """The differences lead, after any suspect that explains them: by ending the run, or feeding a wrong argument."""
    steps = {step.id: step for step in report.steps}
    sources = {
        source
        for pair in pairs
        if pair.step and pair.difference
        for name in pair.arguments
        for source in steps[pair.step].origins.get(name, ())
    }
    first = min((each.step.number for each in differences if each.step.kind == "tool"), default=math.inf)
    ended_early = report.status != "completed"
    causes = [each for each in found if each.step.id in sources or (ended_early and each.step.number < first)]
    evidence: dict[str, dict[str, None]] = {}
    for each in (*causes, *differences, *found):
        evidence.setdefault(each.step.id, {}).update(dict.fromkeys(each.evidence))
    return tuple(Suspect(step=steps[each], evidence=tuple(lines)) for each, lines in evidence.items())


def _caveats(
    report: RunReport, good: RunReport, pairs: Sequence[CallPair], read_only: ReadOnlyTools
) -> Iterator[str]:
    if report.id == good.id:
        yield "The run was compared with itself."
    if report.task != good.task:
        yield f"The good run is of another task: {good.task}."
    if good.feedback is not None and not good.feedback.ok:
        yield "The good run was marked wrong."
    if good.status != "completed":
        yield f"The good run did not complete: it is {good.status}."
    if len(good.steps) < good.step_count:
        yield f"Only {len(good.steps)} of the good run's {good.step_count} steps are here."
    if not any(pair.is_write for pair in pairs):
        yield "Neither run made a write, and replies are not compared."
    if guessed := read_only.guessed:
        reads, writes = ([name for name in guessed if guessed[name] is each] for each in (True, False))
        yield (
            f"Tools with no `read_only` in the protocol were told apart by name. "
            f"Reads: {_list(reads)}. Writes: {_list(writes)}."
        )
    steps, good_steps = ({step.id: step for step in each.steps} for each in (report, good))
    reworded = dict.fromkeys(
        f"{name} of {pair.tool}"
        for pair in pairs
        if pair.is_write and pair.step and pair.good_step
        for name in compare_arguments(steps[pair.step], good_steps[pair.good_step]).reworded
    )
    if reworded:
        yield f"Wording is not compared: {_list(list(reworded))}."


def _list(names: list[str]) -> str:
    return shorten(", ".join(names), MAX_LIST_LENGTH) or "none"
