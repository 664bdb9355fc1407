"""The diagnosis: walks upstream, and ranks the steps against which there is evidence."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass, field

from governor.attribution import notes
from governor.attribution.graph import Walk
from governor.attribution.recovered import Recovery, failures_of
from governor.errors import GovernorError
from governor.records import STRONG, Deviation, Diagnosis, RunReport, Step, Suspect

FAILED = 1.0
WORKED_AROUND = 0.4
"""A failure that the agent was told of, and after which other calls went well."""


@dataclass(slots=True)
class Case:
    """What there is against one step."""

    strength: float = 0.0
    evidence: dict[str, None] = field(default_factory=dict)

    def add(self, strength: float, *lines: str) -> None:
        self.strength = max(self.strength, strength)
        self.evidence.update(dict.fromkeys(lines))


def diagnose(report: RunReport, step: str | None = None) -> Diagnosis:
    """Rank the suspects upstream of `step`, or of the whole run. It reads nothing but the report."""
    asked = None if step is None else find_step(report, step)
    if not report.steps:
        return Diagnosis(notes=("The run has no steps.",))
    walk = Walk(report, asked)
    recovery = Recovery(walk)
    cases = _cases(report, walk, recovery)
    ranked = _ranked(walk, cases)
    suspects = (Suspect(step=walk.steps[each], evidence=tuple(cases[each].evidence)) for each in ranked)
    return Diagnosis(
        suspects=tuple(suspects),
        path=walk.path_from(ranked[0]) if ranked else (),
        notes=tuple(notes.on(report, walk, recovery)),
    )


def find_step(report: RunReport, wanted: str) -> Step:
    """By its id or, for the last step of that name, by a bare name."""
    for key in ("id", "name"):
        for step in reversed(report.steps):
            if getattr(step, key) == wanted:
                return step
    last = {step.name: step.id for step in report.steps}
    near = difflib.get_close_matches((wanted.rpartition("#")[0] or wanted)[:200], last, 3, 0.0)
    hint = f"The nearest: {', '.join(last[name] for name in near)}." if near else "It has no steps."
    raise GovernorError(f"The run {report.id} has no step {wanted!r}. {hint}")


def _cases(report: RunReport, walk: Walk, recovery: Recovery) -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for step in walk.troubled:
        if step.id in recovery.recovered:
            continue
        case = cases.setdefault(step.id, Case())
        gravity = WORKED_AROUND if step.id in recovery.worked_around else FAILED
        for failure in failures_of(step):
            tries = f" (attempt {step.attempt})" if step.attempt > 1 else ""
            case.add(gravity, f"{failure.code}{tries}: {failure.message}".removesuffix(": "))
        if report.stopped_by is not None and report.stopped_by.step == step.id:
            case.add(0, *notes.on_stop(report.stopped_by, walk))
        for deviation in step.deviations:
            strength = min(deviation.strength, gravity)
            if deviation.kind != "origin":
                case.add(strength if deviation.strong else 0, str(deviation))
            elif deviation.strong:
                line = f"wrote {_argument(step, deviation)} for {step.id}, and {deviation.message}"
                cases.setdefault(_writer(step, walk).id, Case()).add(strength, line)
    return {each: case for each, case in cases.items() if case.strength}


def _ranked(walk: Walk, cases: dict[str, Case]) -> list[str]:
    """First those that nothing upstream explains, strongest first; then what followed from them, in order."""
    if not cases:
        return []
    causes: dict[str, str] = {}
    first: list[str] = []
    later: list[str] = []
    for step in walk.order:
        cause = next((causes[source] for source in _feeding(step, walk) if source in causes), None)
        if (case := cases.get(step.id)) is not None:
            (first if cause is None else later).append(step.id)
            if cause is not None:
                case.add(0, f"comes after {cause}, which may have caused it")
            elif case.strength >= STRONG:
                cause = step.id
        if cause is not None:
            causes[step.id] = cause
    first.sort(key=lambda each: (each not in walk.reaches_end, -cases[each].strength))
    return first + later


def _feeding(step: Step, walk: Walk) -> Iterator[str]:
    """Between calls inside one node no edge can show data, so there the call before counts too."""
    for source in step.upstream:
        beside = step.kind != "node" and source in walk.steps and walk.steps[source].parent == step.parent
        if beside or source not in step.control:
            yield source


def _writer(call: Step, walk: Walk) -> Step:
    """The model step that wrote a call's arguments, or the call itself if none did."""
    near = [walk.steps[each] for each in _feeding(call, walk) if each in walk.steps]
    inside = (walk.model_in[step.id] for step in reversed(near) if step.id in walk.model_in)
    writer = next((step for step in reversed(near) if step.kind == "model"), None) or next(inside, None)
    return writer or call


def _argument(call: Step, deviation: Deviation) -> str:
    unfounded = [name for name, sources in call.origins.items() if "nowhere" in sources]
    return deviation.field or " or ".join(unfounded) or "an argument"
