"""How soon a pushed protocol reaches 4 busy worker processes, on SQLite and Redis, and what following costs a run.

    python -m benchmarks.rollout [--pushes 20] [--runs 100]

A change has reached a worker when the first run under it has ended there. It exits with 1 if one took
over 2 seconds, or if any run failed.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing

from governor import Governor
from governor.protocol import parse
from tests.core.live_protocol.fleet import WORKERS, Fleet, version
from tests.core.live_protocol.parts import payer, payments, push
from tests.support.redis import RedisServer

MAX_SECONDS = 2.0


def reach(name: str, url: str, pushes: int) -> bool:
    with Fleet(url) as fleet:
        seconds = [each for number in range(1, pushes + 1) for each in fleet.roll_out(number)]
    print(
        f"{name}: {pushes} pushes to {WORKERS} workers took {statistics.median(seconds):.2f} s at the median "
        f"and {max(seconds):.2f} s at most. Of {sum(fleet.runs):,} runs, {sum(fleet.wrong)} went wrong."
    )
    return max(seconds) <= MAX_SECONDS and not sum(fleet.wrong)


def cpu_per_run(url: str, follows: bool, runs: int) -> float:
    gov = (
        Governor.from_store("shop", store=url) if follows else Governor(parse(version(0), name=""), store=url)
    )
    with closing(gov):
        agent = payer(gov)
        payments(agent)
        began = time.process_time()
        for _ in range(runs):
            payments(agent)
        return (time.process_time() - began) / runs


def cost(url: str, runs: int) -> None:
    """Each in a process of its own, since following installs a hook that would slow the other too."""
    push(version(0), url)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pairs = [
            [pool.apply(cpu_per_run, (url, follows, runs)) for follows in (False, True)] for _ in range(7)
        ]
    ratios = sorted(following / fixed for fixed, following in pairs)
    print(
        f"A run under a followed protocol takes {statistics.median(ratios):.2f} times the CPU of one under "
        f"a fixed protocol ({ratios[0]:.2f} to {ratios[-1]:.2f} in {len(ratios)} pairs)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pushes", type=int, default=20)
    parser.add_argument("--runs", type=int, default=100, help="in each measurement of the cost")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        urls = {"SQLite": f"sqlite:///{folder}/fleet.db", "Redis": stack.enter_context(RedisServer()).url}
        passed = [reach(name, url, options.pushes) for name, url in urls.items()]
        cost(f"sqlite:///{folder}/cost.db", options.runs)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
