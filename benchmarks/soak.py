"""Governed calls from many processes against shared caps, on a Redis of its own, through faults.

    python -m benchmarks.soak [--calls 100000] [--processes 8] [SCENARIO ...]

Every worker spends one tenant's cap until it is refused, and then goes on to the next tenant, so that all
of them race for the end of each cap. The tool and the scripted model count what they cost in shared memory,
which outlives a killed worker. Exits with 1 if a cap was exceeded or not reached, or if the ledger differs from
that count by more than the scenario explains.
"""

import argparse
import asyncio
import gc
import json
import logging
import math
import multiprocessing
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool

from governor import Governor, RunStopped
from governor.stores import open_store
from governor.testing import ScriptedModel
from tests.support.redis import Cluster, Proxy, RedisServer, SentinelSet, wait_until

FORK = multiprocessing.get_context("fork")
UNIT = Decimal("0.001")
"""USD. What the tool costs, and a token that the model writes."""
MODEL_COST, MODEL_HOLD = 2, 4
"""In units. They differ, so that a settlement that is lost shows in the ledger."""
RUN = (["tool"] * 9 + ["model"]) * 5
CALLS_PER_TENANT = 1000
TASK = "soak"


class Fleet:
    """The workers, their caps, and the count that is kept apart from the ledger."""

    def __init__(self, calls: int, processes: int) -> None:
        self.lease: float | None = None
        self.kills = 0
        self.tenants = max(calls // CALLS_PER_TENANT, 4)
        units = calls * (len(RUN) + RUN.count("model") * (MODEL_COST - 1)) / len(RUN)
        # The task's own cap ends half way through the last tenant's.
        self.tenant_cap = math.ceil(units / (self.tenants - 0.5))
        self.task_cap = self.tenant_cap * self.tenants - self.tenant_cap // 2
        # One row for each worker, so that none takes a lock that it could die with.
        self.spent = [FORK.RawArray("q", self.tenants) for _ in range(processes)]
        self.made, self.refused, self.unavailable, self.at = (FORK.RawArray("q", processes) for _ in range(4))
        self.workers: dict[int, Any] = {}

    def start(self, url: str, place: int) -> None:
        self.workers[place] = FORK.Process(target=self._work, args=(url, place), daemon=True)
        self.workers[place].start()

    def kill(self, place: int) -> None:
        self.workers[place].kill()
        self.workers[place].join()

    def _work(self, url: str, place: int) -> None:
        gc.freeze()  # The collector would copy all that the parent has imported.
        logging.getLogger("governor").setLevel(logging.ERROR)
        gov = Governor(self.protocol(), store=url)
        gov._engine.leases.seconds = self.lease or gov._engine.leases.seconds

        def count(units: int) -> None:
            self.spent[place][self.at[place]] += units
            self.made[place] += 1

        def work(text: str) -> str:
            """Cost one unit."""
            count(1)
            return text

        async def awork(text: str) -> str:
            return work(text)

        def reply(messages: object) -> AIMessage:
            count(MODEL_COST)
            usage: Any = {"input_tokens": 0, "output_tokens": MODEL_COST, "total_tokens": MODEL_COST}
            return AIMessage("ok", usage_metadata=usage)

        parts: dict[str, Any] = {
            "tool": gov.wrap(StructuredTool.from_function(work, awork)),
            "model": gov.wrap(ScriptedModel(reply, max_tokens=MODEL_HOLD)),
        }

        def run() -> None:
            with gov.run(tenant=self.at[place]):
                for kind in RUN:
                    parts[kind].invoke("go")

        async def arun() -> None:
            async with gov.run(tenant=self.at[place]):
                for kind in RUN:
                    await parts[kind].ainvoke("go")

        with asyncio.Runner() as loop:
            while self.at[place] < self.tenants:
                try:
                    loop.run(arun()) if place % 4 == 3 else run()
                except RunStopped as stopped:
                    self._note(place, stopped.failure.code)

    def _note(self, place: int, code: str) -> None:
        if code == "STORE_UNAVAILABLE":
            self.unavailable[place] += 1
            time.sleep(0.05)
        else:
            assert code.startswith("BUDGET_EXCEEDED"), code
            self.refused[place] += 1
            self.at[place] += (
                code == "BUDGET_EXCEEDED_TOOL"
            )  # There may be room left that no model call fits.

    def protocol(self) -> dict[str, Any]:
        return {
            "task": TASK,
            "budget": {
                "shared": [
                    {"per": "tenant", "total": self.tenant_cap * UNIT},
                    {"per": "task", "total": self.task_cap * UNIT},
                ],
                "allocations": {"tool": {"work": {"cost_per_call": UNIT}}},
                "prices": {"scripted": {"input": 0, "output": UNIT * 1_000_000}},
            },
        }


# A scenario gives the URL of its Redis, and the faults to cause at even steps of the way.

Stage = tuple[str, Sequence[Callable[[], object]]]


@contextmanager
def steady(fleet: Fleet) -> Iterator[Stage]:
    with RedisServer() as server:
        yield server.url, []


@contextmanager
def cluster(fleet: Fleet) -> Iterator[Stage]:
    with Cluster() as servers:
        yield servers.url, []


@contextmanager
def killed(fleet: Fleet) -> Iterator[Stage]:
    def replace_half() -> None:
        for place in list(fleet.workers)[1::2]:
            fleet.kill(place)
            fleet.start(server.url, place)
            fleet.kills += 1

    fleet.lease = 3  # Else the others would wait half a minute for each round's holds to expire.
    with RedisServer() as server:
        yield server.url, [replace_half] * 3


@contextmanager
def restarted(fleet: Fleet) -> Iterator[Stage]:
    with RedisServer(durable=True) as server:
        yield server.url, [lambda: (server.kill(), server.start())] * 2


@contextmanager
def lost_replies(fleet: Fleet) -> Iterator[Stage]:
    # In bursts, so that some requests lose the reply to their second try as well.
    with RedisServer() as server, Proxy(server) as proxy:
        yield proxy.url, [lambda: proxy.drop_reply(times=3 * len(fleet.workers))] * min(fleet.tenants, 20)


@contextmanager
def failover(fleet: Fleet) -> Iterator[Stage]:
    with SentinelSet() as servers:
        yield servers.url, [servers.fail_over]


SCENARIOS: dict[str, Callable[[Fleet], AbstractContextManager[Stage]]] = {
    scenario.__name__: scenario for scenario in (steady, killed, restarted, lost_replies, failover, cluster)
}


@dataclass(frozen=True)
class Result:
    scenario: str
    seconds: float
    faults: int
    calls: int
    refused: int
    unavailable: int
    caps: int
    caps_reached: int
    caps_passed: int
    counted_usd: Decimal
    ledger_usd: Decimal
    lost_usd: Decimal
    """Counted and not in the ledger, summed over the tenants."""
    overcharged_usd: Decimal
    problems: list[str]


def soak(scenario: str, calls: int, processes: int, seconds: float) -> Result:
    fleet = Fleet(calls, processes)
    _import_once()
    with SCENARIOS[scenario](fleet) as (url, faults):
        began, caused = time.monotonic(), 0
        try:
            for place in range(processes):
                fleet.start(url, place)
            while any(worker.is_alive() for worker in fleet.workers.values()):
                if time.monotonic() - began > seconds:
                    raise TimeoutError(
                        f"{scenario} made {sum(fleet.made)} calls in {seconds:g} s. Raise --seconds."
                    )
                if caused < len(faults) and sum(fleet.made) >= calls * (caused + 1) / (len(faults) + 1):
                    faults[caused]()
                    caused += 1
                time.sleep(0.01)
        finally:
            for place in fleet.workers:
                fleet.kill(place)
        took = time.monotonic() - began
        return _judge(scenario, fleet, _ledger(url), took, caused, len(faults))


def _import_once() -> None:
    """What Governor imports on first use, which each worker would otherwise import for itself."""
    gov = Governor(Fleet(1, 1).protocol(), store="memory://")
    with gov.run(tenant=0):
        gov.wrap(ScriptedModel(["ok"], max_tokens=1)).invoke("go")
    gov.close()


def _ledger(url: str) -> Counter[str]:
    """Units by owner, once every hold has ended."""
    with closing(open_store(url)) as store:
        wait_until(lambda: not any(each.held for each in store.balances()[TASK]), "the last leases to end")
        balances = store.balances()[TASK]
    return Counter({json.loads(each.key)[1]: int(each.spent / (UNIT * 10**9)) for each in balances})


def _judge(scenario: str, fleet: Fleet, ledger: Counter[str], took: float, caused: int, due: int) -> Result:
    tenants = [str(tenant) for tenant in range(fleet.tenants)]
    counted = dict(zip(tenants, map(sum, zip(*fleet.spent, strict=True)), strict=True))
    counted[TASK] = sum(counted.values())
    caps = dict.fromkeys(tenants, fleet.tenant_cap) | {TASK: fleet.task_cap}
    reached = sum(ledger[owner] >= cap for owner, cap in caps.items())
    passed = sum(max(counted[owner], ledger[owner]) > cap for owner, cap in caps.items())
    lost = sum(max(counted[tenant] - ledger[tenant], 0) for tenant in tenants)
    over = sum(max(ledger[tenant] - counted[tenant], 0) for tenant in tenants)
    # A worker has one hold at a time. One whose worker, or whose settlement, is lost is charged in full.
    explained = MODEL_HOLD * (len(fleet.workers) if scenario == "failover" else fleet.kills)
    checks = {
        "a cap was exceeded": passed,
        "a cap was not reached": reached < fleet.tenants,
        "the ledger lost charges": lost and scenario != "failover",
        "the ledger has charges that no fault explains": over > explained,
        "the task's balance is not the sum of its tenants'": ledger[TASK]
        != sum(map(ledger.__getitem__, tenants)),
        "a worker failed": any(worker.exitcode for worker in fleet.workers.values()),
        "the run ended before its faults": caused < due,
    }
    return Result(
        scenario,
        round(took, 1),
        fleet.kills or caused,
        sum(fleet.made),
        sum(fleet.refused),
        sum(fleet.unavailable),
        len(caps),
        reached,
        passed,
        *(units * UNIT for units in (counted[TASK], ledger[TASK], lost, over)),
        [problem for problem, found in checks.items() if found],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=600, help="the most that one scenario may take")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"no scenario is called {min(unknown)}. There are {', '.join(SCENARIOS)}")
    failed = False
    for scenario in options.scenarios or SCENARIOS:
        result = soak(scenario, options.calls, options.processes, options.seconds)
        print(json.dumps(vars(result), default=str), flush=True)
        failed |= bool(result.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
