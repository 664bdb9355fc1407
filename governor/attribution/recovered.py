"""Finds the failures and deviations that a run recovered from."""

from bisect import bisect

from governor.attribution.error_results import is_outage
from governor.attribution.graph import UpstreamGraph
from governor.records import Failure, RunStatus, Step

REPLACING_ACTIONS = ("retry", "use_cached_if_available", "use_tool", "use_model", "use_value")
STOPPING_ACTIONS = ("stop_and_report", "finish")
MAX_TRACKED_TOOLS = 256
"""Bounds the width of the bit masks that are passed upstream."""


def harmful_failures(step: Step) -> list[Failure]:
    """The step's failures, without warnings and without rules that fired only in shadow mode."""
    if step.status in ("failed", "refused"):
        # In shadow mode only a real error fails a step, and it is recorded last.
        return list(step.failures[-1:])
    return [
        each
        for each in step.failures
        if not each.shadow
        and (each.level != "WARNING" or each.action in STOPPING_ACTIONS or each.code == "OUTPUT_CLAMPED")
    ]


def _has_error(step: Step) -> bool:
    return step.status in ("failed", "refused") or any(each.kind == "error" for each in step.deviations)


def _is_healthy(step: Step) -> bool:
    return step.status == "ok" and not (
        step.deviations and any(each.strong or each.kind == "error" for each in step.deviations)
    )


def is_business_error(step: Step) -> bool:
    """Whether a working tool declined a call, as for an unknown order, and told a caller who can act on that."""
    if step.status == "ok":
        return any(each.kind == "error" and (step.call_id or not each.strong) for each in step.deviations)
    return _was_reported_to_model(step) and all(
        each.code == "EXECUTION_ERROR"
        and each.message.startswith(f"{step.name} returned an error")
        and not is_outage(each.message)
        for each in harmful_failures(step)
    )


def _is_silent_fault(step: Step) -> bool:
    reported = any(each.kind in ("error", "outage") for each in step.deviations)
    return step.kind == "tool" and step.status == "ok" and not reported


class PossibleWrites:
    """A run's calls of tools that are not known to only read."""

    def __init__(self, graph: UpstreamGraph) -> None:
        calls = [step for step in graph.steps.values() if step.kind == "tool" and not step.read_only]
        self._numbers = sorted(step.number for step in calls)
        self._by_name = sorted((step.name, step.number) for step in calls)

    def any_between(self, first: Step, last: Step) -> bool:
        """Whether another tool made one between two calls of one tool."""
        made = bisect(self._numbers, last.number) - bisect(self._numbers, first.number)
        own = bisect(self._by_name, (last.name, last.number)) - bisect(
            self._by_name, (first.name, first.number)
        )
        return made > own


class RecoveredSteps:
    """The steps that the run recovered from or worked around."""

    def __init__(self, graph: UpstreamGraph, status: RunStatus) -> None:
        self.recovered: dict[str, str] = {}
        """How the run recovered, by step id."""
        self.worked_around: set[str] = set()
        """Calls that never succeeded, after which the agent continued with other tools."""
        if not graph.flagged:
            return
        names = list(dict.fromkeys(step.name for step in graph.flagged if step.kind != "node"))
        bits = {name: 2 << at for at, name in enumerate(names[:MAX_TRACKED_TOOLS])}  # Bit 0 is any tool.
        parents = [graph.steps[step.parent] for step in graph.flagged if step.parent in graph.steps]
        flagged = {step.name for step in (*graph.flagged, *parents)}
        eligible = graph.steps if graph.target is None else graph.upstream_of_end
        reruns = {
            (step.name, step.input_hash): step
            for step in graph.steps.values()
            if step.name in flagged and step.id in eligible and _is_healthy(step)
        }
        writes = PossibleWrites(graph)
        # One pass from effects to causes, carrying a bit mask of the calls that succeeded downstream.
        succeeded_later: dict[str, int] = {}
        for step in reversed(graph.order):
            later = succeeded_later.pop(step.id, 0)
            if step is not graph.target and (step.failures or step.deviations or step.status != "ok"):
                rerun = reruns.get((step.name, step.input_hash))
                if rerun is not None and _is_silent_fault(step) and writes.any_between(step, rerun):
                    rerun = None  # Another tool may already have acted on the bad result.
                corrected = bool(later & bits.get(step.name, 0))
                if method := self._recovery_method(step, rerun, corrected=corrected):
                    self.recovered[step.id] = method
                elif status not in ("failed", "stopped") and _is_only_business_error(step):
                    self.recovered[step.id] = "the agent going on"
                elif later & 1 and _was_reported_to_model(step):
                    self.worked_around.add(step.id)
            if _is_healthy(step):
                later |= bits.get(step.name, 0) | (step.kind == "tool")
            for source in step.upstream if later else ():
                succeeded_later[source] = succeeded_later.get(source, 0) | later

    def _recovery_method(self, step: Step, rerun: Step | None, *, corrected: bool) -> str | None:
        if step.parent is not None and step.parent in self.recovered:
            return self.recovered[step.parent]
        if step.status == "ok" and harmful_failures(step) and not _has_error(step):
            return None
        last = step.failures[-1] if step.failures else None
        if _has_error(step) and last is not None and not last.shadow and last.action in REPLACING_ACTIONS:
            return "a retry" if last.action == "retry" else last.action
        if rerun is not None and rerun.number > step.number and (_has_error(step) or step.status == "ok"):
            return f"running again as {rerun.id}"
        return "a later call" if corrected and _has_error(step) else None


def _is_only_business_error(step: Step) -> bool:
    has_more = any(each.strong and each.kind != "error" for each in step.deviations)
    return is_business_error(step) and not has_more and not (step.status == "ok" and harmful_failures(step))


def _was_reported_to_model(step: Step) -> bool:
    reported = not any(each.action in ("raise", *STOPPING_ACTIONS) for each in step.failures)
    return step.kind == "tool" and step.call_id is not None and _has_error(step) and reported
