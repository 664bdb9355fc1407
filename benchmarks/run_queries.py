"""Times a page of runs in a large store against the same page in a small one.

    python -m benchmarks.run_queries [--runs 100000] [--stores sqlite redis cluster]

The runs are synthetic, and are stored as the recorder stores them. Each filter fills the same number of rows at both
sizes, so a ratio shows the cost of finding them. Times are CPU time, of this process and of the servers.
The two sizes are timed in turn, and the best of each is kept.
Exits with 1 if a page in time order costs more than 3 times as much.
"""

import argparse
import random
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from functools import partial

from governor import Failure, Governor, RunReport, Spent
from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.queries.terms import index_terms
from governor.stores import open_store
from tests.conformance.stores.samples import START, run, span_of, step
from tests.support.redis import Cluster, RedisServer

SMALL, PAGE, ROUNDS, MAX_RATIO = 1000, 20, 10, 3
TIMEOUT = Failure(code="TIMEOUT", level="ERROR", message="", step="search#2", action="raise")


def sample_run(number, size, rng):
    """`plan=pro` and `region=eu` each have half of the runs, and `PAGE` runs have both."""
    rare, failed = number % (size // PAGE) == 7, rng.random() < 0.2
    labels = {
        "tenant": "gone" if number < PAGE else f"t{rng.randrange(5)}",
        "user": "rare" if rare else f"u{rng.randrange(size // 10)}",
        "plan": "pro" if rare or number % 2 else "free",
        "region": "eu" if rare or not number % 2 else "us",
    }
    ending = {"status": "failed", "failures": (TIMEOUT,)} if failed else {}
    steps = [
        step(1, kind="model", name="model", span_id=span_of(f"{number} 1")),
        step(2, span_id=span_of(f"{number} 2"), **ending),
    ]
    write = run(
        span_of(str(number)),
        steps,
        second=number,
        status="failed" if failed else "completed",
        labels=labels,
        thread=f"thread {number // 3}",
        spent=Spent(usd=Decimal(rng.randrange(10**6)) / 10**6),
    )
    return replace(write, terms=index_terms(RunReport.of(write.summary, steps)))


def fill(url, size):
    rng = random.Random(size)
    with closing(open_store(url)) as store:
        for start in range(0, size, 500):
            store.write([sample_run(number, size, rng) for number in range(start, min(start + 500, size))])


def filters(size):
    middle = START + timedelta(seconds=size // 2)
    return {
        "a common label": {"labels": {"tenant": "t1"}},
        "a label, a suspect and a time": {"labels": {"tenant": "t1"}, "suspect": True, "since": START},
        "a failure, a tool and a status": {"failure": "TIMEOUT", "tool": "search", "status": "failed"},
        "a label, half way back in time": {"labels": {"tenant": "t1"}, "until": middle},
        "a rare label": {"labels": {"user": "rare"}},
        "a label of the oldest runs": {"labels": {"tenant": "gone"}},
        "two common labels, rare together": {"labels": {"plan": "pro", "region": "eu"}},
        "two common filters, never together": {"status": "completed", "failure": "TIMEOUT"},
    }


def page_and_count(store, wanted):
    finder = RunFinder(store)
    finder.count(wanted)
    return finder.page(wanted, PAGE).runs


def queries(gov, size):
    """By name, a function that returns rows."""
    store, found = gov._engine.store, {}
    for name, wanted in filters(size).items():
        found[f"{name}: gov.runs"] = partial(gov.runs, PAGE, **wanted)
        found[f"{name}: summaries and count"] = partial(page_and_count, store, RunFilter(**wanted))
    found["the start of an old id"] = lambda: [gov.report(span_of("3")[:10])]
    found["by cost, a common label"] = partial(gov.runs, PAGE, labels={"tenant": "t1"}, order="costliest")
    found["by cost, all runs"] = partial(gov.runs, PAGE, order="costliest")
    return found


def cpu_seconds(function, servers):
    def in_servers():
        return sum(
            cpu["used_cpu_sys"] + cpu["used_cpu_user"] for cpu in (each.info("cpu") for each in servers)
        )

    servers_before, began = in_servers(), time.process_time()
    function()
    return time.process_time() - began + in_servers() - servers_before


def new_store(kind, size, stack):
    """Returns a Governor on a filled store, and a client of each of its servers."""
    if kind == "sqlite":
        url, nodes = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/runs.db", []
    else:
        server = stack.enter_context(Cluster() if kind == "cluster" else RedisServer())
        url, nodes = server.url, server.nodes if kind == "cluster" else [server]
    fill(url, size)
    return stack.enter_context(Governor(store=url)), [node.admin for node in nodes]


def compare(kind, size):
    """Print a line for each query, and return the worst ratio among those in time order."""
    with ExitStack() as stack:
        (small, small_servers), (large, large_servers) = (
            new_store(kind, each, stack) for each in (SMALL, size)
        )
        print(f"{kind:58}{'rows':>7}{SMALL:>10,}{size:>10,}  ratio")
        worst, in_large = 0.0, queries(large, size)
        for name, query in queries(small, SMALL).items():
            rows = f"{len(query())}/{len(in_large[name]())}"
            rounds = [
                (cpu_seconds(query, small_servers), cpu_seconds(in_large[name], large_servers))
                for _ in range(ROUNDS)
            ]
            before, after = map(min, zip(*rounds, strict=True))
            print(
                f"  {name:56}{rows:>7}{before * 1e3:7.2f} ms{after * 1e3:7.2f} ms{after / before:7.2f}",
                flush=True,
            )
            worst = worst if name.startswith("by cost") else max(worst, after / before)
        grouping = cpu_seconds(
            lambda: RunFinder(large._engine.store).counts(RunFilter(), "tool"), large_servers
        )
        print(f"  Grouping all {size:,} runs by tool took {grouping * 1000:.0f} ms.")
        return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument(
        "--stores", nargs="+", choices=["sqlite", "redis", "cluster"], default=["sqlite", "redis"]
    )
    options = parser.parse_args()
    worst = max(compare(kind, options.runs) for kind in options.stores)
    print(f"The worst ratio in time order is {worst:.2f}.")
    sys.exit(worst > MAX_RATIO)


if __name__ == "__main__":
    main()
