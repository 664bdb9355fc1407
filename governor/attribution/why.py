"""Walks upstream to the first step that failed and was not recovered."""

import difflib
from collections import deque

from governor.errors import GovernorError
from governor.records import Diagnosis, RunReport, Step, Suspect


def diagnose(report: RunReport, step: str | None = None) -> Diagnosis:
    """Rank the suspects upstream of `step`, or of the run's end."""
    if not report.steps and step is None:
        return Diagnosis()
    steps = {each.id: each for each in report.steps}
    asked = max(report.steps, key=lambda each: each.ended_at) if step is None else find_step(report, step)
    towards: dict[str, str | None] = {asked.id: None}
    queue = deque([asked])
    while queue:
        current = queue.popleft()
        for source in current.upstream:
            if source in steps and source not in towards:
                towards[source] = current.id
                queue.append(steps[source])
    last_good = {each.name: each.number for each in report.steps if each.status == "ok"}
    failed = [
        Suspect(step=each, evidence=evidence)
        for each in sorted(map(steps.__getitem__, towards), key=lambda each: each.ended_at)
        if each.status in ("failed", "refused") and last_good.get(each.name, 0) < each.number
        if (evidence := tuple(f"{f.code}: {f.message}" for f in each.failures if not f.shadow))
    ]
    path, at = [], failed[0].step.id if failed else None
    while at is not None:
        path.append(at)
        at = towards[at]
    return Diagnosis(suspects=tuple(failed), path=tuple(path))


def find_step(report: RunReport, wanted: str) -> Step:
    """By its id or, for the last step of that name, by a bare name."""
    for key in ("id", "name"):
        for step in reversed(report.steps):
            if getattr(step, key) == wanted:
                return step
    last = {step.name: step.id for step in report.steps}
    near = difflib.get_close_matches(wanted.rpartition("#")[0] or wanted, last, 3, 0.0)
    hint = f"The nearest: {', '.join(last[name] for name in near)}." if near else "It has no steps."
    raise GovernorError(f"The run {report.id} has no step {wanted!r}. {hint}")
