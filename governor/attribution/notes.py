"""What a diagnosis says beside its suspects: its own limits, and where a stopped run's budget went."""

from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal

from governor.attribution.baselines import ENOUGH, FEWEST
from governor.attribution.graph import Walk
from governor.attribution.recovered import Recovery, failures_of
from governor.records import Failure, RunReport

NAMED = 3
_USED_UP = ("BUDGET_EXCEEDED_LLM", "BUDGET_EXCEEDED_TOOL", "MAX_ITERATIONS_REACHED", "RUN_TIMEOUT")


def on(report: RunReport, walk: Walk, recovery: Recovery) -> Iterator[str]:
    if len(report.steps) < report.step_count:
        yield f"Only {len(report.steps)} of the run's {report.step_count} steps are here."
    if report.status in ("running", "waiting"):
        yield f"The run is still {report.status}."
    if report.status == "failed" and all(step.status in ("ok", "cancelled") for step in report.steps):
        yield "The run failed outside its steps: in a router, at the recursion limit, or in the calling code."
    got_over = (
        f"{step.id} ({failures[-1].code if failures else step.deviations[0].kind}, by {how})"
        for step in walk.troubled
        if (how := recovery.recovered.get(step.id))
        and ((failures := failures_of(step)) or any(each.strong for each in step.deviations))
    )
    if listed := _some(got_over):
        yield f"Recovered, and so not suspected: {listed}."
    runs = {step.name: step.baseline_runs for step in walk.order if step.baseline_runs is not None}
    thin = {name: count for name, count in runs.items() if count < ENOUGH}
    if thin:
        least, most = min(thin.values()), max(thin.values())
        count = f"{least} to {most}" if least < most else str(most)
        where = "" if len(thin) == len(runs) else f" of {_some(thin)}"
        effect = "go unseen" if most < FEWEST else "may go unseen"
        yield (
            f"The baselines{where} had {count} earlier run{'s' * (count != '1')}, and {ENOUGH} are needed: "
            f"silent faults {effect}."
        )
    elif not runs and any(step.status == "ok" for step in walk.order):
        yield "No step was compared with a baseline: silent faults go unseen."


def on_stop(failure: Failure, walk: Walk) -> Iterator[str]:
    """The call that meets a limit is seldom the one that used it up."""
    if failure.code not in _USED_UP:
        return
    calls = [step for step in walk.steps.values() if step.kind != "node" and step.status != "refused"]
    if not calls:
        return
    spent: dict[str, tuple[Decimal, int, float, int]] = {}
    for step in calls:
        usd, tokens, ms, count = spent.get(step.name, (Decimal(0), 0, 0.0, 0))
        spent[step.name] = usd + step.cost.usd, tokens + step.cost.tokens, ms + step.duration_ms, count + 1
    by_time = failure.code == "RUN_TIMEOUT"
    name = max(spent, key=lambda each: spent[each][2] if by_time else spent[each])
    usd, tokens, ms, count = spent[name]
    amount = f"{ms / 1000:.1f} s" if by_time else f"${usd.normalize():f}" if usd else f"{tokens:,} tokens"
    yield f"most went to {name}: {amount} in {count} call{'s' * (count != 1)}"
    same = Counter(
        (step.name, step.input_hash) for step in calls if step.kind == "tool" and step.attempt == 1
    )
    for (name, _), count in same.most_common(1):
        if count >= 3:
            yield f"{name} was called {count} times with the same arguments"


def _some(items: Iterable[str]) -> str:
    listed = list(items)
    more = f" and {len(listed) - NAMED} more" if len(listed) > NAMED else ""
    return ", ".join(listed[:NAMED]) + more
