"""How reading and checking a plan grow with its size, and how soon one that is past a limit is refused."""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress

from governor import PlanError
from governor.plan_format.reader import read_plan
from governor.planning.catalog import catalog
from governor.planning.validation import validate_plan
from governor.protocol import load


def add(numbers: list[int]) -> int:
    return sum(numbers)


def make_plan(size: int, sources: Callable[[int], list[int]], operation: str = "add") -> str:
    lines = []
    for n in range(size):
        numbers = ", ".join(rf"\"$v{each}\"" for each in sources(n))
        lines.append(rf's{n} [label="{operation}\noutput: v{n}", args="{{\"numbers\": [{numbers}]}}"];')
        lines += [f"s{each} -> s{n};" for each in sources(n) if 0 <= each < size]
    return "digraph G {\n" + "\n".join(lines) + "\n}"


SHAPES: dict[str, Callable[[int], str]] = {
    "chain": lambda size: make_plan(size, lambda n: [n - 1] * bool(n)),
    "fan in": lambda size: make_plan(size, lambda n: list(range(n)) if n == size - 1 else []),
    "five sources each": lambda size: make_plan(size, lambda n: list(range(max(n - 5, 0), n))),
    "one cycle": lambda size: make_plan(size, lambda n: [(n - 1) % size]),
    "every step wrong": lambda size: make_plan(size, lambda n: [n + size], "ad"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    signatures, protocol = catalog([add]).signatures, load({"planning": {"max_steps": 2000}})

    def milliseconds(text: str) -> float:
        start = time.process_time()
        with suppress(PlanError):
            validate_plan(read_plan(text), signatures, inputs={}, protocol=protocol)
        return 1000 * (time.process_time() - start)

    def best(text: str) -> float:
        return min(milliseconds(text) for _ in range(repeats))

    print(f"{'CPU ms':20} {'250 steps':>10} {'2,000 steps':>12} {'per step, 2,000 / 250':>22}")
    for name, shape in SHAPES.items():
        small, large = best(shape(250)), best(shape(2000))
        print(f"{name:20} {small:10.1f} {large:12.1f} {large / 8 / small:22.2f}")
    for name, size in (("2,001 steps", 2001), ("10,000 steps", 10_000), ("above 1 MB", 20_000)):
        print(f"refusing {name:14} {best(SHAPES['chain'](size)):7.1f}")


if __name__ == "__main__":
    main()
