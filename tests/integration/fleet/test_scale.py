"""Small, untimed versions of the benchmarks."""

import asyncio
import gc
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest

from benchmarks import approval_soak, scale, soak
from governor.attribution.baselines import WINDOW
from governor.engine.journal import Journal
from governor.stores.redis.store import RedisStore
from tests.integration.fleet.support import HELLO, shopper
from tests.support.redis import wait_until
from tests.support.store_fixtures import require


@pytest.mark.parametrize("scenario", ["cluster", "killed"])
def test_a_small_soak_reaches_every_cap_and_passes_none(scenario):
    require("redis-server")
    result = soak.soak(scenario, calls=600, processes=4, seconds=120)
    assert (result.problems, result.caps_passed, result.lost_usd) == ([], 0, 0)
    assert result.calls >= 580 and result.refused


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_small_soak_of_approvals_repeats_no_effect(store):
    if store == "redis":
        require("redis-server")
    result = approval_soak.soak(store, approvals=40, kill_every=10)
    assert (result.repeated, result.unexplained) == (0, 0)
    assert result.kills >= 4 and result.conflicts and result.outcomes["unknown", 1] >= 4


def test_the_soak_of_approvals_notices_a_missing_claim(monkeypatch):
    async def no_claim(self, attempt):
        return True

    monkeypatch.setattr(Journal, "claim", no_claim)
    assert approval_soak.soak("sqlite", approvals=10, kill_every=10).repeated


def test_the_soak_notices_a_ledger_that_forgets(monkeypatch):
    require("redis-server")
    settle = RedisStore.settle
    monkeypatch.setattr(
        RedisStore,
        "settle",
        lambda store, task, hold, amounts: settle(
            store, task, hold, {k: min(n, 10**6) for k, n in amounts.items()}
        ),
    )
    problems = soak.soak("steady", calls=200, processes=2, seconds=120).problems
    assert {"a cap was exceeded", "the ledger lost charges"} <= set(problems)


async def test_concurrent_runs_finish_with_the_right_totals(url):
    result = await scale.concurrent(url, 60)
    assert result["ok"], result


def test_finished_runs_leave_nothing_in_memory(sqlite_url, govern, drive):
    agent, model = scale.agent_of(govern(scale.PROTOCOL, sqlite_url), lambda: asyncio.sleep(0))

    def kept():
        model.requests.clear()
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        return Counter({kind: n for kind, n in kinds.items() if str(kind.__module__).startswith("governor")})

    for number in range(WINDOW + 1):  # Baselines fill up first.
        drive.invoke(agent, *scale.turn(number))
    before = kept()
    for number in range(100, 120):
        drive.invoke(agent, *scale.turn(number))
    with suppress(TimeoutError):
        wait_until(lambda: not kept() - before, "the last run to be let go", seconds=20)
    assert kept() - before == {}


def test_listing_runs_does_not_import_langchain(url, govern):
    gov = govern(None, url)
    with gov.run(id="listed"):
        shopper(gov).invoke(HELLO)
    command = [sys.executable, "-X", "importtime", "-m", "governor", "runs", "--store", url]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "listed" in done.stdout and "governor" in imported
    assert [name for name in imported if "langchain" in name or name.startswith("langgraph")] == []
