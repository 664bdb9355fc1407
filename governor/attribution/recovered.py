"""Tells the trouble that a run got over from the trouble that stayed."""

from governor.attribution.graph import Walk
from governor.records import Failure, Step

REPLACING = ("retry", "use_cached_if_available", "use_tool", "use_model", "use_value")
"""After these, something else took the failed attempt's place."""
ENDING = ("stop_and_report", "finish")
MOST_NAMES = 256
"""Of tools that failed, so that the sets of them which are passed upstream stay small."""


def failures_of(step: Step) -> list[Failure]:
    """Those that happened and did harm: no mere warning, and no rule that only fired in shadow mode."""
    if step.status in ("failed", "refused"):
        # In shadow mode only a real error fails a step. It is noted last, with an action that was not taken.
        return list(step.failures[-1:])
    return [
        each
        for each in step.failures
        if not each.shadow
        and (each.level != "WARNING" or each.action in ENDING or each.code == "OUTPUT_CLAMPED")
    ]


def _erred(step: Step) -> bool:
    return step.status in ("failed", "refused") or any(each.kind == "error" for each in step.deviations)


def _sound(step: Step) -> bool:
    return step.status == "ok" and not (step.deviations and any(each.strong for each in step.deviations))


class Recovery:
    """One pass, from effects back to causes, that carries along which calls went well further on."""

    def __init__(self, walk: Walk) -> None:
        self.recovered: dict[str, str] = {}
        """By step, how the run got over it."""
        self.worked_around: set[str] = set()
        """Calls that never succeeded, after which the agent went on with other tools."""
        if walk.troubled:
            self._find(walk)

    def _find(self, walk: Walk) -> None:
        names = list(dict.fromkeys(step.name for step in walk.troubled if step.kind != "node"))
        bits = {name: 2 << at for at, name in enumerate(names[:MOST_NAMES])}  # and 1 is for any tool
        troubled = {step.name for step in walk.troubled} | {
            walk.steps[step.parent].name for step in walk.troubled if step.parent in walk.steps
        }
        redone = {
            (step.name, step.input_hash): step
            for step in walk.steps.values()
            if step.name in troubled and _sound(step) and (walk.asked is None or step.id in walk.reaches_end)
        }
        went_well: dict[str, int] = {}
        for step in reversed(walk.order):
            later = went_well.pop(step.id, 0)
            if step is not walk.asked and (step.failures or step.deviations or step.status != "ok"):
                again = redone.get((step.name, step.input_hash))
                if how := self._how(step, again, corrected=bool(later & bits.get(step.name, 0))):
                    self.recovered[step.id] = how
                elif later & 1 and _told_to_model(step):
                    self.worked_around.add(step.id)
            if _sound(step):
                later |= bits.get(step.name, 0) | (step.kind == "tool")
            for source in step.upstream if later else ():
                went_well[source] = went_well.get(source, 0) | later

    def _how(self, step: Step, again: Step | None, *, corrected: bool) -> str | None:
        if step.parent is not None and step.parent in self.recovered:
            return self.recovered[step.parent]
        if step.status == "ok" and failures_of(step) and not _erred(step):
            return None
        last = step.failures[-1] if step.failures else None
        if _erred(step) and last is not None and not last.shadow and last.action in REPLACING:
            return "a retry" if last.action == "retry" else last.action
        if again is not None and again.number > step.number and (_erred(step) or step.status == "ok"):
            return f"running again as {again.id}"
        return "a later call" if corrected and _erred(step) else None


def _told_to_model(step: Step) -> bool:
    told = not any(each.action in ("raise", *ENDING) for each in step.failures)
    return step.kind == "tool" and step.call_id is not None and _erred(step) and told
