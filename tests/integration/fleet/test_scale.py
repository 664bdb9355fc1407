"""Small, untimed versions of the benchmarks."""

import asyncio
import gc
import multiprocessing
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress

import pytest

from benchmarks import approval_soak, quota_soak, scale, soak, spend_report
from governor import Governor
from governor.attribution.baselines import WINDOW
from governor.engine.journal import Journal
from governor.stores import open_store
from governor.stores.base import Crossing
from governor.stores.redis.store import RedisStore
from governor.stores.sqlite import ledger as sqlite_ledger
from governor.stores.sqlite.spend import add_to_rows
from governor.testing import FakeClock
from tests.conftest import AsyncDriver, SyncDriver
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
        lambda store, task, hold, amounts, totals: settle(
            store, task, hold, {k: min(n, 10**6) for k, n in amounts.items()}, totals
        ),
    )
    problems = soak.soak("steady", calls=200, processes=2, seconds=120).problems
    assert {"a cap was exceeded", "the ledger lost charges"} <= set(problems)


@pytest.mark.parametrize("store", quota_soak.STORES)
def test_a_small_soak_of_quotas_reports_the_providers_bill(store):
    if store != "sqlite":
        require("redis-server")
    result = quota_soak.soak(store, tenants=20, processes=4, seconds=120)
    assert result.problems == []
    assert result.kills == 12 and result.calls > 100 and result.thresholds_fired > 40


def test_the_soak_of_quotas_notices_lost_rows_and_repeated_thresholds(monkeypatch):
    def unmarked(db, cap, balance, shares):
        return [Crossing(share, balance) for share in shares if balance.has_reached(share)]

    def halved(db, ledger, day, keys, totals):
        add_to_rows(db, ledger, day, keys, [each // 2 for each in totals])

    monkeypatch.setattr(sqlite_ledger, "_mark_thresholds", unmarked)
    monkeypatch.setattr(sqlite_ledger, "add_to_rows", halved)
    monkeypatch.setattr(quota_soak, "KILL_ROUNDS", 0)
    problems = quota_soak.soak("sqlite", tenants=4, processes=2, seconds=120).problems
    assert {"a threshold fired twice", "the report is not the bill", "the report is not the ledger"} <= set(
        problems
    )


def test_a_reports_rows_do_not_grow_with_the_calls(url, capsys):
    with closing(open_store(url)) as store:
        spend_report.measure(store, 1000)
    assert re.findall(r"(\d+) rows", capsys.readouterr().out) == ["10", "10", "10", "100"]


async def test_concurrent_runs_finish_with_the_right_totals(url):
    result = await scale.concurrent(url, 60)
    assert result["ok"], result


def objects_left_by_runs(url, is_async):
    def kept():
        model.requests.clear()
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        return Counter(
            {str(kind): n for kind, n in kinds.items() if str(kind.__module__).startswith("governor")}
        )

    # The clock is fixed, since each new minute adds an entry to the bounded cache of prices.
    with Governor(scale.PROTOCOL, store=url, clock=FakeClock()) as gov, asyncio.Runner() as runner:
        drive = AsyncDriver(runner) if is_async else SyncDriver()
        agent, model = scale.agent_of(gov, lambda: asyncio.sleep(0))
        for number in range(WINDOW + 1):  # Baselines fill up first.
            drive.invoke(agent, *scale.turn(number))
        before = kept()
        for number in range(100, 120):
            drive.invoke(agent, *scale.turn(number))
        with suppress(TimeoutError):
            wait_until(lambda: not kept() - before, "the last run to be let go", seconds=20)
        return kept() - before


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_finished_runs_leave_nothing_in_memory(sqlite_url, is_async):
    # In this process, the Governors of earlier tests may still be retrying their stores.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        assert new_process.submit(objects_left_by_runs, sqlite_url, is_async).result() == {}


def test_listing_runs_does_not_import_langchain(url, govern):
    gov = govern(None, url)
    with gov.run(id="listed"):
        shopper(gov).invoke(HELLO)
    command = [sys.executable, "-X", "importtime", "-m", "governor", "runs", "--store", url]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "listed" in done.stdout and "governor" in imported
    assert [name for name in imported if "langchain" in name or name.startswith("langgraph")] == []
