"""Two agents' workers spend many tenants' monthly quotas, through killed workers and a change of month.

    python -m benchmarks.quota_soak [--tenants 1000] [--processes 8] [STORE ...]

Each tenant is served by two workers at once, one of each task, until both are refused. They call the mock
provider with OpenAI's client, and it keeps its own bill. The month changes, by the store's clock, while calls
are in flight. Exits with 1 if a cap was passed, a threshold fired twice, or the report is not the bill.
"""

import argparse
import gc
import hashlib
import json
import logging
import multiprocessing
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from unittest import mock

import openai

from governor import Clock, Governor, RunStopped, ThresholdEvent
from governor.budget.balances import describe_balance
from governor.budget.spend_report import Period, SpendAmounts, SpendQuery, spend_report
from governor.stores import Store, open_store
from governor.stores.redis import connection, keys
from tests.support.providers.server import MockProvider
from tests.support.redis import Cluster, RedisServer, wait_until

FORK = multiprocessing.get_context("fork")
STORES = ("sqlite", "redis", "cluster")
LEDGER, TASKS = "company", ("support", "research")
PLANS = {"free": Decimal("0.001"), "pro": Decimal("0.002")}
SHARES = (Decimal("0.3"), Decimal("0.5"))
NEW_MONTH = datetime(2031, 2, 1, tzinfo=UTC)
OLD_MONTH = NEW_MONTH - timedelta(days=1)
LEASE_SECONDS = 3
"""Else a killed worker's partner would wait half a minute for its hold to expire."""
KILL_ROUNDS = 6


def plan_of(tenant: str) -> str:
    return "pro" if int(tenant) % 3 == 0 else "free"


def protocol(task: str) -> dict[str, Any]:
    """The second cap is in the task's own ledger, so that every call is held in two."""
    quota = {"per": "tenant", "window": "month", "ledger": LEDGER, "total": {"by": "plan", "values": PLANS}}
    shared = [quota | {"at": [{"share": share} for share in SHARES]}, {"per": "task", "total": 1000}]
    return {"task": task, "budget": {"shared": shared}}


class ShiftedClock(Clock):
    """The time in every worker, and in Redis's ledger scripts."""

    def __init__(self) -> None:
        self._offset = FORK.RawValue("d", 0)
        self.redis: Any = None

    def now(self) -> float:
        return time.time() + float(self._offset.value)

    def jump_to(self, moment: datetime) -> None:
        self._offset.value = offset = moment.timestamp() - time.time()
        # Redis gets it from a key, so that no script sees an earlier time than the one before it.
        for ledger in (LEDGER, *TASKS) if self.redis else ():
            self.redis.set(keys.ledger_part(ledger, "caps:offset"), offset)

    @staticmethod
    def shifted_script(files: str, load: Any = connection._load_script) -> tuple[bytes, bytes]:
        source: bytes = load(files)[0]
        if "ledger" in files:
            offset = b"(redis.call('GET', KEYS[1] .. ':offset') or 0)"
            source = source.replace(b"local now = ", b"local now = %s + " % offset)
        return source, hashlib.sha1(source).hexdigest().encode()


class QuotaFleet:
    def __init__(
        self, url: str, provider: str, clock: Clock, events: Path, tenants: int, processes: int
    ) -> None:
        self._url, self._provider, self._clock, self._events = url, provider, clock, events
        self._tenants, self._pairs = tenants, processes // 2
        self.done = FORK.RawArray("q", 2 * self._pairs)
        """By worker, the tenants that it has finished, in both months."""
        self.workers: dict[int, Any] = {}
        self.kills = 0

    def start(self, place: int) -> None:
        self.workers[place] = FORK.Process(target=self._work, args=(place,), daemon=True)
        self.workers[place].start()

    def kill(self, place: int) -> None:
        self.workers[place].kill()
        self.workers[place].join()

    def replace_half(self) -> None:
        for place in list(self.workers)[self.kills // self._pairs % 2 :: 2]:
            self.kill(place)
            self.start(place)
            self.kills += 1

    def _work(self, place: int) -> None:
        gc.freeze()  # The collector would copy all that the parent has imported.
        logging.getLogger("governor").setLevel(logging.ERROR)
        tenants = [str(tenant) for tenant in range(place // 2, self._tenants, self._pairs)]
        with Governor(protocol(TASKS[place % 2]), store=self._url, clock=self._clock) as gov:
            gov._engine.leases.seconds = LEASE_SECONDS
            gov.on("threshold", self._note)
            client = openai.OpenAI(base_url=f"{self._provider}/v1", api_key="unused", max_retries=0)
            while (done := self.done[place]) < 2 * len(tenants):
                while done >= len(tenants) and self._clock.now() < NEW_MONTH.timestamp():
                    time.sleep(0.01)
                try:
                    ask(gov, client, tenants[done % len(tenants)])
                except RunStopped as stopped:
                    assert stopped.failure.code == "BUDGET_EXCEEDED_LLM", stopped
                    self.done[place] += 1

    def _note(self, event: ThresholdEvent) -> None:
        with self._events.open("a") as file:
            file.write(f"{event.labels['tenant']} {event.balance.resets_at:%Y-%m} {event.share}\n")


def ask(gov: Governor, client: openai.OpenAI, tenant: str) -> None:
    with gov.run(tenant=tenant, plan=plan_of(tenant), request=time.time_ns()):
        messages: Any = [{"role": "user", "content": "Hello"}]
        client.chat.completions.create(model="gpt-4o", messages=messages, max_tokens=30, user=tenant)


@dataclass(frozen=True)
class QuotaResult:
    store: str
    seconds: float
    kills: int
    calls: int
    billed_usd: Decimal
    reported_usd: Decimal
    estimated_usd: Decimal
    tenants_with_estimates: int
    thresholds_fired: int
    thresholds_missed: int
    """Reached and never heard of, as when the worker that found one was killed before its callback ran."""
    problems: list[str]


@contextmanager
def _serve(kind: str, folder: Path, clock: ShiftedClock) -> Iterator[str]:
    if kind == "sqlite":
        yield f"sqlite:///{folder}/governor.db"
        return
    with (
        Cluster() if kind == "cluster" else RedisServer() as server,
        server.client() as clock.redis,
        mock.patch.object(connection, "_load_script", clock.shifted_script),
    ):
        yield server.url


def soak(kind: str, tenants: int, processes: int, seconds: float) -> QuotaResult:
    with ExitStack() as stack:
        folder, clock = Path(stack.enter_context(tempfile.TemporaryDirectory())), ShiftedClock()
        url, provider = stack.enter_context(_serve(kind, folder, clock)), stack.enter_context(MockProvider())
        _import_once(provider)
        clock.jump_to(OLD_MONTH)
        (events := folder / "events").touch()
        fleet = QuotaFleet(url, provider.url, clock, events, tenants, processes)
        # By the share of the work that is done. The first month's is a half.
        faults = [((step + 1) / (KILL_ROUNDS + 2), fleet.replace_half) for step in range(KILL_ROUNDS)]
        faults.append((0.45, lambda: clock.jump_to(NEW_MONTH)))
        took = _run(fleet, sorted(faults, key=lambda fault: fault[0]), 4 * tenants, seconds)
        store = stack.enter_context(closing(open_store(url, clock=clock)))
        return _judge(kind, took, fleet, store, provider, Counter(events.read_text().splitlines()))


def _import_once(provider: MockProvider) -> None:
    """What is imported on first use, which each worker would otherwise import for itself."""
    client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="unused")
    with Governor(protocol(TASKS[0]), store="memory://") as gov, client:
        ask(gov, client, "0")
    provider.reset()


def _run(
    fleet: QuotaFleet, faults: list[tuple[float, Callable[[], None]]], work: int, seconds: float
) -> float:
    began = time.monotonic()
    try:
        for place in range(len(fleet.done)):
            fleet.start(place)
        while faults or any(worker.is_alive() for worker in fleet.workers.values()):
            if time.monotonic() - began > seconds:
                raise TimeoutError(
                    f"{sum(fleet.done) / work:.0%} was done in {seconds:g} s. Raise --seconds."
                )
            if any(worker.exitcode for worker in fleet.workers.values()):
                raise RuntimeError("A worker failed.")
            if faults and sum(fleet.done) >= faults[0][0] * work:
                faults.pop(0)[1]()
            time.sleep(0.01)
    finally:
        for place in fleet.workers:
            fleet.kill(place)
    return time.monotonic() - began


def _by_tenant(store: Store, period: Period) -> dict[str, SpendAmounts]:
    return {
        str(row.group[0]): row.amounts for row in spend_report(store, SpendQuery(period, ["tenant"])).rows
    }


def _judge(
    kind: str, took: float, fleet: QuotaFleet, store: Store, provider: MockProvider, fired: Counter[str]
) -> QuotaResult:
    wait_until(lambda: not any(each.held for each in store.balances()[LEDGER]), "the last leases to end")
    ledger = {
        each.owner: each.spent for each in (describe_balance(LEDGER, b) for b in store.balances()[LEDGER])
    }
    bill: dict[str, Decimal] = defaultdict(Decimal)
    for request in provider.requests:
        bill[request.body["user"]] += request.usd
    both = _by_tenant(store, Period(OLD_MONTH.date(), NEW_MONTH.date()))
    old, new = (_by_tenant(store, Period.month_of(moment.date())) for moment in (OLD_MONTH, NEW_MONTH))
    reached = {
        f"{tenant} {resets} {share}"
        for resets, month in (("2031-02", old), ("2031-03", new))
        for tenant, amounts in month.items()
        for share in SHARES
        if amounts.usd >= share * PLANS[plan_of(tenant)]
    }
    estimated = [tenant for tenant, amounts in both.items() if amounts.estimated_usd]
    # A worker has one call at a time, and the change of month ends its lease too.
    interrupted = fleet.kills + len(fleet.workers)
    checks = {
        "a cap was passed": any(
            amounts.usd > PLANS[plan_of(tenant)] for month in (old, new) for tenant, amounts in month.items()
        ),
        "a cap was not used": any(usd < PLANS[plan_of(tenant)] / 2 for tenant, usd in ledger.items()),
        "a threshold fired twice": max(fired.values(), default=0) > 1,
        "a threshold fired early": fired.keys() - reached,
        "more thresholds were missed than faults explain": len(reached - fired.keys())
        > len(SHARES) * interrupted,
        "the report is not the bill": bill.keys() - both.keys()
        or any(not 0 <= each.usd - bill[tenant] <= each.estimated_usd for tenant, each in both.items()),
        "the report is not the ledger": {tenant: amounts.usd for tenant, amounts in new.items()} != ledger,
        "more is estimated than faults explain": len(estimated) > interrupted,
    }
    return QuotaResult(
        kind,
        round(took, 1),
        fleet.kills,
        len(provider.requests),
        provider.usd.normalize(),
        sum((each.usd for each in both.values()), Decimal(0)),
        sum((each.estimated_usd for each in both.values()), Decimal(0)),
        len(estimated),
        len(fired),
        len(reached - fired.keys()),
        [problem for problem, found in checks.items() if found],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stores", nargs="*", metavar="STORE", help=f"any of {', '.join(STORES)}")
    parser.add_argument("--tenants", type=int, default=1000)
    parser.add_argument("--processes", type=int, default=8, help="an even number")
    parser.add_argument("--seconds", type=float, default=1200, help="the most that one store may take")
    options = parser.parse_args()
    if unknown := set(options.stores) - set(STORES):
        parser.error(f"no store is called {min(unknown)}. There are {', '.join(STORES)}")
    failed = False
    for kind in options.stores or STORES:
        result = soak(kind, options.tenants, options.processes, options.seconds)
        print(json.dumps(vars(result), default=str), flush=True)
        failed |= bool(result.problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
