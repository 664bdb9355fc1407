"""Runs a scenario repeatedly, sometimes with a fault, and records which step each method blames."""

import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.attribution.scenarios import MODEL, SCENARIOS, Scenario
from benchmarks.attribution.simulation import (
    INVENTED_ARGUMENT,
    RESULT_FAULTS,
    SUBTLE_FAULTS,
    WRONG_ARGUMENT,
    FaultInjection,
    Simulation,
)
from governor import Governor
from governor.records import Diagnosis, RunReport, Step
from governor.util.serialization import to_payload

WARM_UP = 20
FAULT_RATE = 0.3
"""The share of runs that are given a fault. They stay in the baselines, as they would in real use."""
HEALTHY = "healthy"
WHY = "why"


@dataclass
class Trial:
    scenario: str
    kind: str
    site: str | None
    hits: dict[str, bool]
    """By method: whether it named the right step, or for a healthy run any step."""
    diagnosis: Diagnosis


def trials(name: str, seed: int, runs: int) -> Iterator[Trial]:
    sim, rng = Simulation(seed), random.Random(f"{name} {seed}")
    scenario = SCENARIOS[name](sim)
    gov = Governor(store="memory://", clock=sim.clock)
    graph = gov.wrap(scenario.graph)
    sizes: defaultdict[str, list[int]] = defaultdict(list)
    for at in range(WARM_UP + runs):
        fault = _choose(scenario, rng) if at >= WARM_UP and rng.random() < FAULT_RATE else None
        sim.next_run(fault)
        with gov.run() as run:
            graph.invoke(scenario.question(rng))
        report, diagnosis = run.report, gov.why(run.id)
        if at >= WARM_UP:
            blamed = {
                WHY: diagnosis.suspects[0].step if diagnosis.suspects else None,
                "last step": report.steps[-1],
                "first error": next((step for step in report.steps if step.failures), None),
                "largest change": _largest_change(report, sizes),
            }
            # A fault that had nothing to change, such as rows in a single record, leaves the run healthy.
            if fault is None or not fault.applied:
                yield Trial(
                    name, HEALTHY, None, {method: bool(step) for method, step in blamed.items()}, diagnosis
                )
            else:
                faulty = _faulty_step(report, fault)
                hits = {method: _is_right(method, step, faulty) for method, step in blamed.items()}
                yield Trial(name, fault.kind, fault.site, hits, diagnosis)
        for step in report.steps:
            sizes[step.name].append(step.output_size)
    gov.close()


def _choose(scenario: Scenario, rng: random.Random) -> FaultInjection:
    site = rng.choice(list(scenario.sites))
    kinds = (
        (INVENTED_ARGUMENT, INVENTED_ARGUMENT, WRONG_ARGUMENT)
        if site == MODEL
        else (*RESULT_FAULTS, *SUBTLE_FAULTS[:2])
    )
    return FaultInjection(rng.choice(kinds), site, rng.randrange(scenario.sites[site]))


def _faulty_step(report: RunReport, fault: FaultInjection) -> Step:
    steps = [step for step in report.steps if step.name == fault.site]
    if fault.site == MODEL:
        return steps[fault.args - 1]
    if fault.args is None:
        return steps[-1]
    return [step for step in steps if step.input_hash == to_payload(fault.args).hash][-1]


def _is_right(method: str, blamed: Step | None, faulty: Step) -> bool:
    """The naive methods also get credit for the node around the call."""
    return blamed is not None and (blamed.id == faulty.id or (method != WHY and blamed.id == faulty.parent))


def _largest_change(report: RunReport, sizes: dict[str, list[int]]) -> Step:
    def change(step: Step) -> float:
        return abs(math.log((step.output_size + 1) / (statistics.median(sizes.get(step.name) or [0]) + 1)))

    return max(report.steps, key=change)
