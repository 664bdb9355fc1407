"""Plans, named ledgers, thresholds, balances and the report, between Governors that share only a store."""

import os
import signal
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from governor import ProtocolError, StoreError
from governor.budget import spend
from governor.budget.spend_report import Period, SpendQuery, spend_report
from governor.stores import base, open_store
from governor.testing import FakeClock
from tests.integration.fleet.support import (
    given,
    logged,
    outcome,
    pay_tool,
    protocol,
    stops_with,
    workers,
    writer,
)
from tests.support.redis import wait_until

PLANS = {"by": "plan", "values": {"free": 2, "pro": 5}}
QUOTA = {"per": "tenant", "ledger": "company", "total": PLANS | {"default": 1}, "at": [{"share": "50%"}]}


def task(name, *shared, **budget):
    rules = protocol(*shared)
    return rules | {"task": name, "budget": rules["budget"] | budget}


def pay(gov, times=1, invoke=lambda tool, *args: tool.invoke(*args), **labels):
    """Returns how many calls of $1 were admitted."""
    tool = gov.wrap(pay_tool())
    return [outcome(invoke, tool, {}, given(**labels)) for _ in range(times)].count("ok")


def report(url, *by, **filters):
    with closing(open_store(url)) as store:
        return spend_report(store, SpendQuery(Period(date.min, date.max), by, **filters))


def usd(url, *by, **filters):
    return {row.group: row.amounts.usd for row in report(url, *by, **filters).rows}


def listen(gov):
    gov.on("threshold", (events := []).append)
    return events


# Plans and ledgers


def test_tasks_that_name_one_ledger_share_a_balance_through_a_change_of_plan(url, govern, drive):
    first, second = govern(task("first", QUOTA), url), govern(task("second", QUOTA), url)
    assert pay(first, 1, drive.invoke, tenant="a", plan="free") == 1
    assert pay(second, 2, drive.invoke, tenant="a", plan="free") == 1
    assert pay(first, 4, drive.invoke, tenant="a", plan="pro") == 3
    assert pay(first, 1, drive.invoke, tenant="a", plan="free") == 0
    assert usd(url, "task", "plan") == {("first", "free"): 1, ("second", "free"): 1, ("first", "pro"): 3}


@pytest.mark.parametrize(("labels", "found"), [({}, "no plan"), ({"plan": "gold"}, "the plan `gold`")])
def test_another_plan_gets_the_default_or_is_refused(govern, labels, found):
    assert pay(govern(task("t", QUOTA), "memory://"), 3, tenant="a", **labels) == 1
    with stops_with("LABEL_MISSING") as stopped:
        govern(task("t", QUOTA | {"total": PLANS}), "memory://").wrap(pay_tool()).invoke(
            {}, given(tenant="a", **labels)
        )
    assert f"{found}: give it one of free, pro" in stopped.value.failure.message


def test_a_plan_can_limit_tokens(govern):
    gov = govern(
        task("t", {"per": "tenant", "max_tokens": {"by": "plan", "values": {"a": 1, "b": 900}}}), "memory://"
    )
    model = gov.wrap(writer(10, 10))
    assert outcome(model.invoke, "Go.", given(tenant="t", plan="a")) == "BUDGET_EXCEEDED_LLM"
    assert outcome(model.invoke, "Go.", given(tenant="t", plan="b")) == "ok"


def test_a_cap_per_task_in_a_named_ledger_is_one_balance_and_each_protocol_has_its_own_limit(url, govern):
    low, high = (govern(task(f"t{total}", {"ledger": "company", "total": total}), url) for total in (2, 3))
    assert (pay(high), pay(low, 3), pay(high, 3)) == (1, 1, 1)


def test_caps_in_two_ledgers_are_taken_all_or_none_and_the_call_is_counted_once(url, govern, drive):
    gov = govern(task("own", QUOTA, {"per": "tenant", "total": 3}, {"per": "task", "total": 9}), url)
    assert pay(gov, 5, drive.invoke, tenant="a", plan="pro") == 3  # The second ledger refuses.
    assert pay(gov, 5, drive.invoke, tenant="b", plan="free") == 2  # The first does.
    balances = [(each.ledger, each.owner, each.spent, each.held) for each in gov.balances(tenant="a")]
    assert balances == [("company", "a", 3, 0), ("own", "a", 3, 0), ("own", "own", 5, 0)]
    for ledger in None, "company", "own":
        assert usd(url, "tenant", ledger=ledger) == {("a",): 3, ("b",): 2}


def test_a_failure_of_the_second_ledger_releases_the_first(sqlite_url, govern):
    gov = govern(task("own", QUOTA, {"per": "tenant", "total": 3}), sqlite_url)
    hold = gov._engine.store.hold

    def fail_own(ledger, *args):
        if ledger == "own":
            raise StoreError("Its node is down.")
        return hold(ledger, *args)

    gov._engine.store.hold = fail_own
    assert outcome(gov.wrap(pay_tool()).invoke, {}, given(tenant="a")) == "STORE_UNAVAILABLE"
    wait_until(lambda: not any(each.held for each in gov.balances(tenant="a")), "the release")
    assert [each.spent for each in gov.balances(tenant="a")] == [0, 0]


# Thresholds


def test_a_threshold_fires_once_for_each_tenant_across_governors(url, govern, drive):
    govs = [govern(task(name, QUOTA), url) for name in ("first", "second")]
    heard = [listen(gov) for gov in govs]
    for tenant in "ab":
        for gov in govs * 3:
            pay(gov, 1, drive.invoke, tenant=tenant, plan="pro")
    for gov in govs:
        gov.close()
    assert heard[1] == []
    assert [
        (each.labels, each.cap, each.share, each.balance.spent, each.balance.left) for each in heard[0]
    ] == [({"tenant": tenant, "plan": "pro"}, 5, 0.5, 3, 2) for tenant in "ab"]


@pytest.mark.parametrize("lost", [1, 2], ids=["retried at once", "retried by the thread"])
def test_a_lost_reply_neither_loses_nor_repeats_a_threshold_or_a_row(proxy, redis_url, govern, lost):
    gov = govern(task("t", QUOTA), proxy.url)
    events = listen(gov)
    pay(gov, tenant="warm", plan="pro")
    tool = gov.wrap(pay_tool(lambda: proxy.drop_reply(times=lost, to=b":crossings:")))
    tool.invoke({}, given(tenant="a", plan="free"))
    wait_until(lambda: events, "the threshold")
    gov.close()
    assert (len(events), proxy.dropped, usd(redis_url, "tenant")[("a",)]) == (1, lost, 1)


def test_a_call_with_two_caps_a_threshold_and_rows_takes_two_round_trips(redis_url, redis_server, govern):
    gov = govern(task("t", QUOTA, {"per": "task", "ledger": "company", "total": 9}), redis_url)
    pay(gov, tenant="warm", plan="pro")
    with redis_server.client(decode_responses=True) as client, client.monitor() as monitor:
        pay(gov, tenant="a", plan="free")
        client.echo("end")
        commands = iter(monitor.next_command, None)
        seen = []
        while (command := next(commands))["command"] != "ECHO end":
            seen.append(command)
    sent = [each["command"] for each in seen if each["client_type"] != "lua"]
    assert sum("{task:company}" in each or "governor:ledgers" in each for each in sent) == 2


# Balances


def test_balances_follow_the_plan_that_is_given_or_else_the_last_one_used(sqlite_url, govern):
    gov = govern(task("t", QUOTA | {"window": "month"}), sqlite_url, clock=FakeClock(1_800_000_000))
    assert [(each.total, each.left) for each in gov.balances(tenant=7)] == [(1, 1)]
    pay(gov, 3, tenant=7, plan="pro")
    (balance,) = gov.balances(tenant=7)
    assert (balance.total, balance.spent, balance.held, balance.left) == (5, 3, 0, 2)
    assert isinstance(balance.left, Decimal) and balance.resets_at == datetime(2027, 2, 1, tzinfo=UTC)
    assert [(each.total, each.left) for each in gov.balances(tenant=7, plan="free")] == [(2, 0)]
    assert gov.balances() == []
    with pytest.raises(ProtocolError, match=r"per tennant.*tenant=\.\.\."):
        gov.balances(tennant=7)


# The report


def test_a_killed_workers_hold_is_reported_as_an_estimate(url, govern):
    def die_in_a_call():
        gov = govern(task("t", QUOTA), url, lease=0.2)
        gov.wrap(writer(1, 4, lambda: os.kill(os.getpid(), signal.SIGKILL))).invoke(
            "Go.", given(tenant="a", plan="pro")
        )

    with workers(die_in_a_call):
        pass
    wait_until(lambda: report(url).rows, "the lease to end")
    (row,) = report(url, "tenant", "model").rows
    assert (row.group, row.amounts.usd, row.amounts.estimated_usd) == (("a", "scripted"), 4, 4)
    assert govern(task("t", QUOTA), url).balances(tenant="a")[0].spent == 4


def test_spending_without_a_hold_in_a_ledger_is_reported_and_outlives_its_run(sqlite_url, govern, drive):
    clock = FakeClock(1_800_000_000)
    rules = {"uncapped": task("uncapped"), "shadow": task("shadow", QUOTA) | {"mode": "shadow"}}
    for each in rules.values():
        gov = govern(each, sqlite_url, clock=clock)
        assert pay(gov, 3, drive.invoke, tenant="a") == 3
        gov.close()
    clock.sleep(30 * 86400)
    assert gov.runs() == []
    assert usd(sqlite_url, "task", "day") == {(name, "2027-01-15"): 3 for name in rules}


@pytest.mark.parametrize("stored", [False, True], ids=["request lost", "reply lost"])
def test_a_batch_that_fails_is_counted_once(url, govern, stored):
    gov = govern(task("t"), url)
    add, failures = gov._engine.store.add_spend, [StoreError("Lost.")]

    def fail_once(*args):
        if stored or not failures:
            add(*args)
        if failures:
            raise failures.pop()

    gov._engine.store.add_spend = fail_once
    pay(gov, 3)
    gov.close()
    assert (failures, usd(url)) == ([], {(): 3})


def test_an_outage_sums_calls_under_their_exact_labels_and_closing_reports_a_loss(
    sqlite_url, govern, monkeypatch, caplog
):
    monkeypatch.setattr(spend, "MAX_SUMS", 2)
    gov = govern(task("t"), sqlite_url)

    def fail(*args):
        raise StoreError("Down.")

    gov._engine.store.add_spend = fail
    for number in range(9):
        pay(gov, request=number)
    gov._engine.recorder.flush(force=True)
    assert len(gov._engine.spend._sums) <= 3
    gov.close()
    assert any("spending of 9 calls could not be stored" in message for message in logged(caplog))


def test_a_label_with_too_many_values_changes_no_total(url, govern, monkeypatch):
    monkeypatch.setattr(base, "MAX_BOUNDED_ROWS", 2)
    gov = govern(task("t", QUOTA), url)
    for number, tenant in enumerate("abcaa"):
        pay(gov, tenant=tenant, plan="pro", request=number)
    pay(gov, tenant="a", plan="pro")
    assert usd(url, "tenant") == {("a",): 4, ("b",): 1, ("c",): 1}
    assert usd(url, "request") == {("0",): 1, ("1",): 1, (None,): 4}
    assert usd(url, "request", label=("tenant", "a")) == {("0",): 1, (None,): 3}
    assert (report(url, "tenant").overflowed, report(url, "request").overflowed) == ([], ["request"])


def test_spend_labels_keeps_only_those_and_pairs_them(sqlite_url, govern):
    gov = govern(task("t", spend_labels=["team", "feature"]), sqlite_url)
    pay(gov, team="x", feature="chat", email="someone@example.com")
    pay(gov, team="x")
    gov.close()
    assert usd(sqlite_url, "team", "feature") == {("x", "chat"): 1, ("x", None): 1}
    assert usd(sqlite_url, "email") == {(None,): 2}
