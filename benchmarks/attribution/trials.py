"""Runs a shape again and again, some of the time with a fault, and notes whom each method blames."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.attribution.shapes import MODEL, SHAPES, Shape
from benchmarks.attribution.world import IN_RESULTS, INVENTED, MIXED_UP, SUBTLE, Fault, World
from governor import Governor
from governor.records import Diagnosis, RunReport, Step
from governor.util.serialization import to_payload

WARM_UP = 20
FAULTY = 0.3
"""The share of runs that are given a fault. They stay in the baselines, as they would in real use."""
HEALTHY = "healthy"
WHY = "why"


@dataclass
class Trial:
    shape: str
    kind: str
    site: str | None
    named: dict[str, bool]
    """By method: whether it named the right step, or for a healthy run any step."""
    diagnosis: Diagnosis


def trials(name: str, seed: int, runs: int) -> Iterator[Trial]:
    world, rng = World(seed), random.Random(f"{name} {seed}")
    shape = SHAPES[name](world)
    gov = Governor(store="memory://", clock=world.clock)
    graph = gov.wrap(shape.graph)
    sizes: defaultdict[str, list[int]] = defaultdict(list)
    for at in range(WARM_UP + runs):
        fault = _choose(shape, rng) if at >= WARM_UP and rng.random() < FAULTY else None
        world.next_run(fault)
        with gov.run() as run:
            graph.invoke(shape.question(rng))
        report, diagnosis = run.report, gov.why(run.id)
        if at >= WARM_UP:
            blamed = {
                WHY: diagnosis.suspects[0].step if diagnosis.suspects else None,
                "last step": report.steps[-1],
                "first error": next((step for step in report.steps if step.failures), None),
                "largest change": _largest_change(report, sizes),
            }
            # A fault that had nothing to change, such as rows in a single record, leaves the run healthy.
            if fault is None or not fault.struck:
                yield Trial(name, HEALTHY, None, {how: bool(step) for how, step in blamed.items()}, diagnosis)
            else:
                culprit = _culprit(report, fault)
                named = {how: _is_right(how, step, culprit) for how, step in blamed.items()}
                yield Trial(name, fault.kind, fault.site, named, diagnosis)
        for step in report.steps:
            sizes[step.name].append(step.output_size)
    gov.close()


def _choose(shape: Shape, rng: random.Random) -> Fault:
    site = rng.choice(list(shape.sites))
    kinds = (INVENTED, INVENTED, MIXED_UP) if site == MODEL else (*IN_RESULTS, *SUBTLE[:2])
    return Fault(rng.choice(kinds), site, rng.randrange(shape.sites[site]))


def _culprit(report: RunReport, fault: Fault) -> Step:
    steps = [step for step in report.steps if step.name == fault.site]
    if fault.site == MODEL:
        return steps[fault.args - 1]
    if fault.args is None:
        return steps[-1]
    return [step for step in steps if step.input_hash == to_payload(fault.args).hash][-1]


def _is_right(method: str, blamed: Step | None, culprit: Step) -> bool:
    """The plain methods also get credit for the node around the call."""
    return blamed is not None and (blamed.id == culprit.id or (method != WHY and blamed.id == culprit.parent))


def _largest_change(report: RunReport, sizes: dict[str, list[int]]) -> Step:
    def change(step: Step) -> float:
        return abs(math.log((step.output_size + 1) / (statistics.median(sizes.get(step.name) or [0]) + 1)))

    return max(report.steps, key=change)
