"""With the store down, limits fail as `on_store_error` says, records wait, and both recover."""

import asyncio
import threading

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph

from governor import GovernorError, StoreError
from governor.stores.client import MAX_PROBE_IDLE_SECONDS
from tests.integration.fleet.support import (
    APPROVE,
    HELLO,
    TEN,
    given,
    ledger,
    logged,
    outcome,
    pay_tool,
    payer,
    protocol,
    shopper,
    stops_with,
    stored,
    writer,
)
from tests.support.faulty_store import Faults
from tests.support.redis import wait_until

only_refusing = pytest.mark.parametrize("fallible", ["refusing"], indirect=True)
only_silent = pytest.mark.parametrize("fallible", ["silent"], indirect=True)


def test_limits_fail_closed_and_recover(fallible, govern, drive, caplog):
    ran = []
    gov = govern(protocol(TEN), fallible.url)
    pay = gov.wrap(pay_tool(lambda: ran.append(1)))
    drive.invoke(pay, {})
    with fallible.down():
        assert [outcome(drive.invoke, pay, {}) for _ in range(2)] == ["STORE_UNAVAILABLE"] * 2
    wait_until(lambda: outcome(drive.invoke, pay, {}) == "ok", "the limit to work again")
    wait_until(lambda: ledger(fallible.url) == {"shop": (2, 0)}, "the refused holds to be released")
    assert len(ran) == 2
    assert len(logged(caplog)) == 1


def test_limits_fail_open_where_the_protocol_allows_it(fallible, govern, drive):
    gov = govern(protocol({"per": "task", "total": 1}, on_store_error="allow"), fallible.url)
    pay = gov.wrap(pay_tool())
    drive.invoke(pay, {})
    with fallible.down(), gov.run() as run:
        drive.invoke(pay, {})
    assert "unchecked" in run.report.steps[0].marks
    assert run.report.spent.usd == 1
    wait_until(lambda: outcome(drive.invoke, pay, {}) == "BUDGET_EXCEEDED_TOOL", "the cap to hold again")


@only_refusing
@pytest.mark.parametrize("limit", [{"max_concurrent": 5}, {"rate_limit": "99/second"}], ids=str)
def test_pacing_follows_on_store_error_too(fallible, govern, drive, limit):
    tools = [
        govern(protocol(on_store_error=way, **limit), fallible.url).wrap(pay_tool())
        for way in ("deny", "allow")
    ]
    with fallible.down():
        assert [outcome(drive.invoke, tool, {}) for tool in tools] == ["STORE_UNAVAILABLE", "ok"]
    assert [outcome(drive.invoke, tool, {}) for tool in tools] == ["ok", "ok"]


@only_refusing
def test_a_runs_own_budget_holds_without_the_store(fallible, govern, drive):
    rules = protocol(TEN, on_store_error="allow")
    rules["budget"]["total"] = 2
    gov = govern(rules, fallible.url)
    ran = []
    pay = gov.wrap(pay_tool(lambda: ran.append(1)))
    with fallible.down(), stops_with("BUDGET_EXCEEDED_TOOL"), gov.run():
        for _ in range(3):
            drive.invoke(pay, {})
    assert len(ran) == 2


@only_silent
async def test_a_crowd_does_not_queue_for_a_silent_store(fallible, govern):
    gov, asked = govern(protocol(TEN), fallible.url), []
    pay, hold = gov.wrap(pay_tool()), gov._engine.store.hold
    await pay.ainvoke({})
    gov._engine.store.hold = lambda *args: (asked.append(1), hold(*args))[1]
    with fallible.down():
        ends = await asyncio.gather(*(pay.ainvoke({}) for _ in range(200)), return_exceptions=True)
    assert {end.failure.code for end in ends} == {"STORE_UNAVAILABLE"}
    assert len(asked) < 50


def test_a_run_without_shared_limits_stops_asking_and_is_recorded_later(fallible, govern, drive):
    rules, askers = protocol(), []
    rules["tools"]["pay"]["idempotent"] = True  # Any other call has to be claimed in the store.
    gov = govern(rules, fallible.url)
    agent, server = shopper(gov, checkpointer=InMemorySaver()), gov._engine.store._server
    client = server._client
    with fallible.down():
        drive.invoke(agent, HELLO, given("one"))
        server._client = lambda: (askers.append(threading.current_thread().name), client())[1]
        for _ in range(3):
            assert drive.invoke(agent, HELLO, given("one"))["messages"][-1].content == "done"
        assert set(askers) <= {"governor-probe", "governor-records", "governor-baselines"}
    whole = [("completed", 6)] * 4
    wait_until(lambda: [(run.status, len(run.steps)) for run in stored(fallible.url)] == whole, "the records")


@only_refusing
def test_records_past_the_buffer_are_dropped_counted_and_logged(fallible, govern, caplog):
    gov = govern(None, fallible.url)
    gov._engine.recorder.records.limit = 20
    pay = gov.wrap(pay_tool())
    with fallible.down(), gov.run():
        for _ in range(50):
            pay.invoke({})
    wait_until(lambda: len(logged(caplog)) == 3, "the count")
    (run,) = stored(fallible.url)
    assert (run.status, run.step_count) == ("completed", 50)
    assert 0 < len(run.steps) <= 20
    assert any("buffer of 20 records is full" in line for line in logged(caplog))
    assert logged(caplog)[-1].startswith(f"{50 - len(run.steps)} records were dropped")


def test_a_settlement_that_did_not_get_through_is_made_later(fallible, govern, drive):
    model = govern(protocol(TEN), fallible.url).wrap(writer(3, 8, fallible.fail))
    assert drive.invoke(model, "hello").content == "ok"
    fallible.recover()
    wait_until(lambda: ledger(fallible.url) == {"shop": (3, 0)}, "the settlement", seconds=20)


@only_refusing
def test_closing_says_what_is_lost(fallible, govern, caplog):
    gov = govern(protocol(TEN), fallible.url)
    gov.wrap(writer(3, 8, fallible.fail)).invoke("hello")
    gov.close()
    gov.close()
    for loss in "1 holds could not be settled", "records were dropped":
        assert sum(loss in line for line in logged(caplog)) == 1


@only_refusing
def test_a_run_that_began_in_an_outage_keeps_its_budget_when_resumed(fallible, govern):
    gov = govern(protocol(approval=True), fallible.url)
    fallible.fail()

    def back(state):
        fallible.recover()
        return {}

    graph = StateGraph(MessagesState).add_sequence(
        [("back", back), ("shop", create_agent(payer(), [pay_tool()]))]
    )
    agent = gov.wrap(graph.set_entry_point("back").compile(InMemorySaver()))
    assert "__interrupt__" in agent.invoke(HELLO, given("one"))
    agent.invoke(APPROVE, given("one"))
    assert [(run.status, run.spent.usd) for run in gov.runs()] == [("completed", 1)]


@only_refusing
def test_a_resume_waits_for_the_store_rather_than_forget_what_was_spent(fallible, govern, drive):
    ran = []
    gov = govern(protocol(approval=True), fallible.url)
    agent = shopper(gov, lambda: ran.append(1), checkpointer=InMemorySaver())
    drive.invoke(agent, HELLO, given("one"))
    with fallible.down(), pytest.raises(StoreError):
        drive.invoke(agent, APPROVE, given("one"))
    assert not ran
    drive.invoke(agent, APPROVE, given("one"))
    assert (ran, [run.status for run in gov.runs()]) == ([1], ["completed"])


@only_refusing
def test_a_condition_on_what_the_thread_remembers_fails_closed(fallible, govern, drive):
    rules, ran = protocol(requires="!has(vars.paid)"), []
    rules["tools"]["pay"]["sets"] = {"paid": "true"}
    agent = shopper(govern(rules, fallible.url), lambda: ran.append(1), checkpointer=InMemorySaver())
    drive.invoke(agent, HELLO, given("one"))
    with fallible.down(), pytest.raises(GovernorError):
        drive.invoke(agent, HELLO, given("one"))
    assert ran == [1]


def test_closing_a_governor_ends_the_probing_of_its_store(govern):
    before = set(threading.enumerate())
    gov = govern(protocol(TEN), "memory://")
    faults = Faults(gov)
    faults.refuse()
    assert outcome(gov.wrap(pay_tool()).invoke, {}) == "STORE_UNAVAILABLE"
    (prober,) = (each for each in set(threading.enumerate()) - before if each.name == "governor-probe")
    gov.close()
    prober.join(MAX_PROBE_IDLE_SECONDS / 2)
    assert not prober.is_alive()
