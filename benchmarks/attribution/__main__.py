"""python -m benchmarks.attribution [--seeds FIRST LAST] [--runs N]

The detector was developed on seeds below 200, so report on others.
"""

import argparse
from collections.abc import Iterable

from benchmarks.attribution.scenarios import SCENARIOS
from benchmarks.attribution.simulation import INVENTED_ARGUMENT, RESULT_FAULTS, SUBTLE_FAULTS
from benchmarks.attribution.trials import HEALTHY, WHY, Trial, trials


def row(title: str, found: Iterable[Trial], methods: list[str]) -> None:
    found = list(found)
    shares = (
        f"{sum(each.hits[method] for each in found) / len(found):.1%}" if found else "-" for method in methods
    )
    print(f"| {title} | {len(found):,} | {' | '.join(shares)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[200, 209])
    parser.add_argument("--runs", type=int, default=150, help="for each shape and seed, after the warm-up")
    options = parser.parse_args()
    seeds = range(options.seeds[0], options.seeds[1] + 1)
    done = [trial for name in SCENARIOS for seed in seeds for trial in trials(name, seed, options.runs)]
    methods, kinds = list(done[0].hits), (*RESULT_FAULTS, INVENTED_ARGUMENT)
    faulty = [each for each in done if each.kind in kinds]
    healthy = [each for each in done if each.kind == HEALTHY]

    def heading(title: str) -> None:
        print(f"\n| {title} | runs | {' | '.join(methods)} |\n|---{'|--:' * (len(methods) + 1)}|")

    heading("First suspect is right")
    row("**all**", faulty, methods)
    for kind in kinds:
        row(kind, (each for each in faulty if each.kind == kind), methods)
    for name in SCENARIOS:
        row(f"*{name}*", (each for each in faulty if each.scenario == name), methods)
    heading("Subtler faults")
    for kind in SUBTLE_FAULTS:
        row(kind, (each for each in done if each.kind == kind), methods)
    heading("Healthy runs with a suspect")
    row("**all**", healthy, methods)
    for name in SCENARIOS:
        row(f"*{name}*", (each for each in healthy if each.scenario == name), methods)
    wrong = sum(not each.hits[WHY] and bool(each.diagnosis.suspects) for each in faulty)
    print(
        f"\nOf {sum(not each.hits[WHY] for each in faulty)} misses, {wrong} named a wrong step; the rest none."
    )


if __name__ == "__main__":
    main()
