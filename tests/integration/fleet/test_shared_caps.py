"""`budget.shared`, between Governors that have nothing in common but a store."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from governor.testing import FakeClock, ScriptedModel
from tests.integration.fleet.support import (
    HELLO,
    PATIENCE,
    given,
    ledger,
    outcome,
    pay_tool,
    protocol,
    shopper,
    stops_with,
    writer,
)
from tests.support.redis import Cluster, RedisServer, SentinelSet, TlsServer
from tests.support.store_fixtures import require

NO_ROOM = "BUDGET_EXCEEDED_TOOL"


@pytest.mark.parametrize(
    ("per", "spent"),
    [("tenant", {"acme": 2, "zeta": 1}), ("thread", {"one": 2, "two": 1}), ("task", {"shop": 2})],
)
def test_a_cap_is_shared_by_those_that_it_names(url, govern, drive, per, spent):
    here, there = (shopper(govern(protocol({"per": per, "total": 2}), url)) for _ in range(2))
    same, other = given("one", tenant="acme"), given("two", tenant="zeta")
    turns = [(here, same), (there, same), (here, same), (there, other)]
    outcomes = [outcome(drive.invoke, agent, HELLO, config) for agent, config in turns]
    assert outcomes == ["ok", "ok", NO_ROOM, NO_ROOM if per == "task" else "ok"]
    assert ledger(url) == {owner: (amount, 0) for owner, amount in spent.items()}


def test_another_task_has_caps_of_its_own(url, govern):
    rules = protocol({"per": "tenant", "total": 1})
    tools = [govern(rules | {"task": task}, url).wrap(pay_tool()) for task in ("shop", "bank", "shop")]
    assert [outcome(tool.invoke, {}, given(tenant="acme")) for tool in tools] == ["ok", "ok", NO_ROOM]


@pytest.mark.parametrize("unit", ["total", "max_tokens", "credits"])
def test_a_model_is_charged_what_it_used_and_not_its_hold(url, govern, drive, unit):
    model = govern(protocol({"per": "task", unit: 250}), url).wrap(writer(100, max_tokens=100))
    cheap = govern(protocol({"per": "task", unit: 250}), url).wrap(writer(7, max_tokens=100))
    drive.invoke(cheap, "hello")
    drive.invoke(model, "hello")
    assert ledger(url) == {"shop": (107, 0)}
    with stops_with("BUDGET_EXCEEDED_LLM"):
        drive.invoke(govern(protocol({"per": "task", unit: 111}), url).wrap(writer(7, 100)), "hello")


@pytest.mark.parametrize(
    ("window", "ends"),
    [
        ("minute", "2028-02-16 10:31"),
        ("hour", "2028-02-16 11:00"),
        ("day", "2028-02-17 00:00"),
        ("week", "2028-02-21 00:00"),
        ("month", "2028-03-01 00:00"),
    ],
)
def test_a_cap_starts_again_with_its_window(sqlite_url, govern, drive, window, ends):
    clock = FakeClock(datetime.fromisoformat("2028-02-16 10:30:15Z").timestamp())
    gov = govern(protocol({"per": "task", "window": window, "total": 1}), sqlite_url, clock=clock)
    pay = gov.wrap(pay_tool())
    drive.invoke(pay, {})
    clock.advance(datetime.fromisoformat(f"{ends}Z").timestamp() - clock.now() - 1)
    with stops_with(NO_ROOM) as stopped:
        drive.invoke(pay, {})
    assert f"until {ends} UTC" in stopped.value.failure.message
    clock.advance(1)
    assert [outcome(drive.invoke, pay, {}) for _ in range(2)] == ["ok", NO_ROOM]


def test_a_cap_without_a_window_outlasts_retention(sqlite_url, govern):
    clock = FakeClock()
    pay = govern(protocol({"per": "task", "total": 1}), sqlite_url, clock=clock).wrap(pay_tool())
    pay.invoke({})
    clock.advance(1000 * 86400)
    assert outcome(pay.invoke, {}) == NO_ROOM


def test_a_call_that_one_cap_refuses_takes_from_no_other(url, govern, drive):
    rules = protocol({"per": "task", "total": 9}, {"per": "user", "total": 1}, {"per": "tenant", "total": 9})
    gov = govern(rules, url)
    pay = gov.wrap(pay_tool())
    drive.invoke(pay, {}, given(tenant="acme", user="ann"))
    with stops_with(NO_ROOM) as stopped:
        drive.invoke(pay, {}, given(tenant="zeta", user="ann"))
    assert "for this user" in stopped.value.failure.message
    assert stopped.value.report.spent.usd == 0
    assert ledger(url) == {"shop": (1, 0), "acme": (1, 0), "ann": (1, 0)}


def test_a_call_that_a_later_limit_refuses_is_not_charged(url, govern, drive):
    rules = protocol({"per": "task", "total": 9}, rate_limit="1/hour", max_wait_seconds=0)
    agent = shopper(govern(rules, url))
    answers = [drive.invoke(agent, HELLO)["messages"][2].content for _ in range(2)]
    assert answers[0] == "paid" and "RATE_LIMITED" in answers[1]
    assert ledger(url) == {"shop": (1, 0)}


def test_output_is_clamped_to_what_others_have_left(url, govern, drive):
    rules = protocol({"per": "task", "total": 100})
    govern(rules, url).wrap(writer(70, max_tokens=70)).invoke("hello")
    model, gov = ScriptedModel(["word " * 500]), govern(rules, url)
    drive.invoke(gov.wrap(model), "hello")
    assert model.requests[0].kwargs["max_tokens"] == 30
    assert [failure.code for failure in gov.report("last").failures] == ["BUDGET_LOW", "OUTPUT_CLAMPED"]
    assert ledger(url) == {"shop": (100, 0)}


def test_a_call_waits_for_what_another_holds_and_does_not_use(url, govern, drive, monkeypatch):
    rules, holding, refused = protocol({"per": "task", "total": 100}), threading.Event(), threading.Event()
    slow = govern(rules, url).wrap(writer(10, 98, lambda: (holding.set(), refused.wait(PATIENCE))))
    model, gov = writer(20, max_tokens=90), govern(rules, url)
    hold = gov._engine.store.hold

    def watched(*args):
        if (balances := hold(*args)) is not None:
            refused.set()
        return balances

    monkeypatch.setattr(gov._engine.store, "hold", watched)
    with ThreadPoolExecutor() as pool:
        pool.submit(slow.invoke, "hello")
        assert holding.wait(PATIENCE)
        drive.invoke(gov.wrap(model), "hello")
    assert refused.is_set()
    assert model.requests[0].kwargs.get("max_tokens", 90) == 90
    assert ledger(url) == {"shop": (30, 0)}


@pytest.mark.parametrize(
    ("per", "config", "hint"),
    [
        ("tenant", given("one", user="ann"), "gov.run(tenant=...)"),
        ("tenant", given(tenant=""), "gov.run(tenant=...)"),
        ("thread", given(tenant="acme"), "thread_id"),
    ],
)
def test_a_run_without_the_label_of_a_cap_is_refused(url, govern, drive, per, config, hint):
    ran = []
    agent = shopper(govern(protocol({"per": per, "total": 9}), url), lambda: ran.append(1))
    with stops_with("LABEL_MISSING") as stopped:
        drive.invoke(agent, HELLO, config)
    assert hint in stopped.value.failure.message
    assert (ran, ledger(url)) == ([], {})


def test_a_label_counts_however_it_is_given(url, govern, drive):
    rules = protocol({"per": "tenant", "total": 9})
    gov = govern(rules, url)
    with gov.run(tenant=7):
        drive.invoke(shopper(gov), HELLO)
    drive.invoke(shopper(gov), HELLO, given(tenant="7"))
    drive.invoke(shopper(govern(rules, url, labels=lambda config: {"tenant": 7})), HELLO)
    assert ledger(url) == {"7": (3, 0)}


@pytest.mark.parametrize(
    ("servers", "program"),
    [
        (SentinelSet, "redis-server"),
        (Cluster, "redis-server"),
        (TlsServer, "openssl"),
        (lambda: RedisServer(program="valkey-server"), "valkey-server"),
    ],
    ids=["sentinel", "cluster", "tls", "valkey"],
)
def test_an_agent_is_governed_on_redis_as_people_run_it(servers, program, govern):
    require("redis-server")
    require(program)
    rules = protocol({"per": "tenant", "total": 2}, max_concurrent=1, rate_limit="100/second")
    with servers() as running:
        gov = govern(rules, running.url)
        agent, config = shopper(gov, checkpointer=InMemorySaver()), given("one", tenant="acme")
        agent.invoke(HELLO, config)
        asyncio.run(agent.ainvoke(HELLO, config))
        assert outcome(agent.invoke, HELLO, config) == NO_ROOM
        assert ledger(running.url) == {"acme": (2, 0)}
        runs = [(run.status, run.spent.usd) for run in govern(None, running.url).runs()]
        assert runs == [("stopped", 0), ("completed", 1), ("completed", 1)]
