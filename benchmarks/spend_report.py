"""Shows that the time of a report by tenant follows its rows, and not the calls.

    python -m benchmarks.spend_report [--calls 1000000] [STORE ...]

Each case is a month of its own in one store. Its calls are made-up charges, written in batches as those of
runs without a shared cap are. A hold's settlement writes the same rows. Times are the best of five, in turns,
on the clock and as CPU time of this process, which leaves out what a Redis server does.
"""

import argparse
import math
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime
from typing import NamedTuple

from governor.budget.spend import KeptLabels, Payer, SpendBuffer, UnheldCharge, series_name
from governor.budget.spend_report import Period, SpendQuery, spend_report
from governor.protocol import load
from governor.stores import Store, open_store
from governor.stores.client import StoreClient
from tests.support.redis import RedisServer

DAYS = 10
KEPT = KeptLabels.of(load({"budget": {"shared": [{"per": "tenant", "total": 1}]}}))


class ReportCase(NamedTuple):
    calls: int
    tenants: int
    request_ids: bool = False


def fill(store: Store, month: int, case: ReportCase) -> SpendQuery:
    buffer, start = SpendBuffer(StoreClient(store)), datetime(2031, month, 1, tzinfo=UTC).timestamp()
    for number in range(case.calls):
        labels = [("tenant", f"tenant-{number % case.tenants}")]
        labels += [("request", f"{number:x}")] if case.request_ids else []
        moment = start + number * DAYS // case.calls * 86400
        payer = Payer("support", "gpt-4o", tuple(labels), KEPT)
        buffer.charges.append(UnheldCharge(payer, {"usd": 1234, "tokens": 50}, False, moment))
        if len(buffer.charges) == 100_000:
            buffer.flush()
    buffer.flush()
    return SpendQuery(Period.month_of(date(2031, month, 1)), ["tenant"])


def measure(store: Store, calls: int) -> None:
    few = calls // 100
    tenants = few // DAYS
    cases = [
        (few, tenants, False),
        (calls, tenants, False),
        (calls // 10, tenants, True),
        (calls, 10 * tenants, False),
    ]
    queries = {case: fill(store, month, case) for month, case in enumerate(map(ReportCase._make, cases), 1)}
    best = dict.fromkeys(queries, (math.inf, math.inf))
    for _ in range(5):
        for case, query in queries.items():
            began, cpu_began = time.perf_counter(), time.process_time()
            report = spend_report(store, query)
            wall, cpu = time.perf_counter() - began, time.process_time() - cpu_began
            best[case] = min(best[case][0], wall), min(best[case][1], cpu)
            assert (report.total.calls, len(report.rows)) == (case.calls, case.tenants)
    first_wall, first_cpu = next(iter(best.values()))
    for case, (wall, cpu) in best.items():
        rows = len(store.read_spend(series_name(["tenant"]), *queries[case].period))
        print(
            f"{case.calls:>10,} calls {rows:>8,} rows {'with request ids' if case.request_ids else '':16} "
            f"{wall * 1000:7.0f} ms {wall / first_wall:5.1f}x, CPU {cpu * 1000:5.0f} ms {cpu / first_cpu:5.1f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stores", nargs="*", metavar="STORE", help="sqlite or redis")
    parser.add_argument("--calls", type=int, default=1_000_000, help="a multiple of 1,000")
    options = parser.parse_args()
    if unknown := set(options.stores) - {"sqlite", "redis"}:
        parser.error(f"no store is called {min(unknown)}. There are sqlite and redis")
    for kind in options.stores or ("sqlite", "redis"):
        with ExitStack() as stack:
            if kind == "redis":
                url = stack.enter_context(RedisServer()).url
            else:
                url = f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/governor.db"
            print(kind)
            measure(stack.enter_context(closing(open_store(url))), options.calls)


if __name__ == "__main__":
    main()
