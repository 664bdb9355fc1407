"""What running a plan costs: beside its critical path, as it grows, and when it is past the limits.

    python -m benchmarks.plans [--steps 250 500 1000 2000] [--unit 0.1] [--store URL]

It exits with 1 if a plan of branches takes more than 1.1 times its critical path, if a step of the largest plan
costs more than 1.5 times one of the smallest, or if refusing a plan takes longer than checking the largest one allowed.
"""

import argparse
import asyncio
import gc
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.tools import StructuredTool

from governor import Governor, PlanError
from governor.plan_format.model import MAX_BYTES, MAX_STEPS
from governor.plan_format.reader import read_plan
from governor.planning.catalog import catalog
from governor.planning.validation import validate_plan

Shape = list[tuple[float, Sequence[int]]]
"""For each step, the seconds that it takes and the steps that it reads."""

MAX_OVER_PATH, MAX_GROWTH = 1.1, 1.5
REPEATS = 3


def work(n: int, seconds: float, parts: list[int]) -> int:
    if seconds:
        time.sleep(seconds)
    return (n + sum(parts)) % 1009


async def awork(n: int, seconds: float, parts: list[int]) -> int:
    await asyncio.sleep(seconds)
    return work(n, 0, parts)


OPERATIONS = [StructuredTool.from_function(work, awork, description="Waits, then adds.")]


def dot_of(shape: Shape) -> str:
    lines = []
    for n, (seconds, reads) in enumerate(shape):
        args = json.dumps({"n": n, "seconds": seconds, "parts": [f"$v{each}" for each in reads]})
        lines.append(f'S{n} [label="work\\noutput: v{n}", args={json.dumps(args)}];')
    return "\n".join(["digraph G {", *lines, "}"])


def chain(size: int) -> Shape:
    return [(0, [n - 1] if n else []) for n in range(size)]


def fan(size: int) -> Shape:
    return [(0, []), *((0, [0]) for _ in range(size - 2)), (0, range(1, size - 1))]


def mixed(size: int) -> Shape:
    chance = random.Random(0)
    return [(0, chance.sample(range(max(0, n - 30), n), min(n, chance.randint(1, 3)))) for n in range(size)]


def branches(*lengths: Sequence[float]) -> Shape:
    """Chains side by side, with one last step that reads them all."""
    shape: Shape = []
    ends = []
    for branch in lengths:
        for at, seconds in enumerate(branch):
            shape.append((seconds, [len(shape) - 1] if at else []))
        ends.append(len(shape) - 1)
    return [*shape, (0, ends)]


def paths(shape: Shape) -> tuple[float, float]:
    """The critical path, and the least time if each level of the graph waited for the one before."""
    ends: list[float] = []
    depths: list[int] = []
    levels: dict[int, float] = {}
    for seconds, reads in shape:
        ends.append(seconds + max((ends[each] for each in reads), default=0))
        depths.append(depth := 1 + max((depths[each] for each in reads), default=0))
        levels[depth] = max(levels.get(depth, 0), seconds)
    return max(ends), sum(levels.values())


def best(job: Callable[[], object], clock: Callable[[], float]) -> float:
    times = []
    for _ in range(REPEATS):
        gc.collect()
        began = clock()
        job()
        times.append(clock() - began)
    return min(times)


def run(gov: Governor, shape: Shape, mode: str) -> Callable[[], None]:
    dot, expected = dot_of(shape), list[int]()
    for n, (_, reads) in enumerate(shape):
        expected.append(work(n, 0, [expected[each] for each in reads]))

    def job() -> None:
        outputs = (
            gov.execute(dot, OPERATIONS) if mode == "sync" else asyncio.run(gov.aexecute(dot, OPERATIONS))
        )
        assert list(outputs.values()) == expected

    return job


def checked(dot: str) -> Any:
    return validate_plan(read_plan(dot), catalog(OPERATIONS).signatures)


def beside_the_critical_path(gov: Governor, unit: float) -> bool:
    def meets(name: str, shape: Shape) -> bool:
        critical, by_levels = paths(shape)
        walls = {mode: best(run(gov, shape, mode), time.perf_counter) for mode in ("sync", "async")}
        told = (
            f"{mode} {wall / critical:.3f} (+{1000 * (wall - critical):.0f} ms)"
            for mode, wall in walls.items()
        )
        met = max(walls.values()) / critical <= MAX_OVER_PATH
        verdict = f"{'meets' if met else 'MISSES'} {MAX_OVER_PATH}"
        print(f"  {name:22}", *told, f"level by level {by_levels / critical:.2f}", verdict, sep="  ")
        return met

    print("Wall time over the critical path, with reading, checking and recording")
    narrow = branches([10 * unit], [unit] * 10, [unit, 6 * unit, unit])
    wide = branches(*([(1 + n % 9) * unit, (9 - n % 9) * unit] for n in range(40)))
    return meets("3 branches, 15 steps", narrow) & meets("40 branches, 81 steps", wide)


def as_it_grows(gov: Governor, sizes: Sequence[int]) -> bool:
    print(f"CPU ms a step, at {', '.join(map(str, sizes))} steps. Running includes checking")
    fine = True
    for make in (chain, fan, mixed):
        for mode in ("check", "sync", "async"):
            costs = []
            for shape in map(make, sizes):
                job = partial(checked, dot_of(shape)) if mode == "check" else run(gov, shape, mode)
                costs.append(1000 * best(job, time.process_time) / len(shape))
            growth = costs[-1] / costs[0]
            print(
                f"  {make.__name__:6} {mode:6}", *(f"{each:6.2f}" for each in costs), f"  growth {growth:.2f}"
            )
            fine &= growth <= MAX_GROWTH
    return fine


def past_the_limits(gov: Governor) -> bool:
    def refused(dot: str) -> None:
        try:
            gov.execute(dot, OPERATIONS)
        except PlanError as error:
            assert "limit" in str(error), error
        else:
            raise AssertionError("it was run")

    plans = {
        f"{MAX_STEPS + 1:,} steps": dot_of(chain(MAX_STEPS + 1)),
        "100,000 bare nodes": f"digraph {{{' '.join(f'n{n}' for n in range(100_000))}}}",
        "50 MB": "digraph {" + " " * 50 * MAX_BYTES + "}",
    }
    allowed = best(partial(checked, dot_of(chain(MAX_STEPS))), time.process_time)
    print(f"CPU ms to refuse a plan. Checking one of {MAX_STEPS:,} steps takes {1000 * allowed:.0f}")
    times = {name: best(partial(refused, dot), time.process_time) for name, dot in plans.items()}
    for name, seconds in times.items():
        print(f"  {name:20} {1000 * seconds:.1f}")
    return max(times.values()) <= allowed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, nargs="+", default=[250, 500, 1000, 2000])
    parser.add_argument(
        "--unit", type=float, default=0.1, help="Seconds. The critical paths are ten of these."
    )
    parser.add_argument("--store", help="By default, a new SQLite file.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        gov = Governor(
            {"planning": {"max_steps": MAX_STEPS}}, store=options.store or f"sqlite:///{folder}/plans.db"
        )
        run(gov, chain(3), "sync")()  # imports
        results = [
            beside_the_critical_path(gov, options.unit),
            as_it_grows(gov, options.steps),
            past_the_limits(gov),
        ]
        gov.close()
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
