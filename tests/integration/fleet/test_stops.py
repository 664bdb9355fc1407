"""An operator's order reaches runs in other processes."""

import asyncio
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver

from governor.engine.stop_requests import request_stop
from governor.stores import open_store
from governor.testing import ScriptedModel, call
from tests.integration.fleet.support import (
    APPROVE,
    FORK,
    HELLO,
    PATIENCE,
    TEN,
    given,
    ledger,
    outcome,
    pay_tool,
    protocol,
    shopper,
    stops_with,
    stored,
    workers,
)

STOPPED = "STOPPED_BY_OPERATOR"


def stop(url, run_id=None, **labels):
    with closing(open_store(url)) as store:
        request_stop(store, run_id=run_id, labels=labels, reason="Enough.")


def assert_valid_and_takes_a_next_turn(invoke, agent, config):
    history = agent.get_state(config).values["messages"]
    asked = [each["id"] for message in history for each in getattr(message, "tool_calls", ())]
    assert asked and asked == [
        message.tool_call_id for message in history if isinstance(message, ToolMessage)
    ]
    assert outcome(invoke, agent, HELLO, config) == "ok"


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("order", [{"run_id": "a"}, {"tenant": "acme"}], ids=["one run", "by label"])
def test_a_run_in_another_process_ends_at_its_next_step(url, govern, order, is_async):
    gov, thinking, ordered = govern(protocol(TEN), url), FORK.Semaphore(0), FORK.Event()

    def think(messages):
        thinking.release()
        assert ordered.wait(PATIENCE)
        return [call("pay"), call("pay")]

    model = ScriptedModel([think, "done"], model="free", max_tokens=50)
    agent = gov.wrap(create_agent(model, [pay_tool()], checkpointer=InMemorySaver()))

    def invoke(agent, *args):
        return asyncio.run(agent.ainvoke(*args)) if is_async else agent.invoke(*args)

    def stopped():
        with stops_with(STOPPED), gov.run(id="a"):
            invoke(agent, HELLO, given("one", tenant="acme"))
        assert_valid_and_takes_a_next_turn(invoke, agent, given("one", tenant="acme"))

    def spared():
        with gov.run(id="b"):
            invoke(agent, HELLO, given("two", tenant="zeta"))

    with workers(stopped, spared):
        assert thinking.acquire(timeout=PATIENCE) and thinking.acquire(timeout=PATIENCE)
        stop(url, **order)
        ordered.set()
    runs = {run.id: run for run in stored(url)}
    assert (runs["a"].status, runs["a"].stopped_by.message, runs["b"].status) == (
        "stopped",
        "Enough.",
        "completed",
    )
    assert ledger(url) == {"shop": (2, 0)}


@pytest.mark.parametrize("by_label", [False, True])
def test_a_waiting_run_ends_when_it_is_resumed(url, govern, drive, by_label):
    ran, saver, config = [], InMemorySaver(), given("one", tenant="acme")
    before, after = (
        shopper(govern(protocol(approval=True), url), lambda: ran.append(1), checkpointer=saver)
        for _ in range(2)
    )
    drive.invoke(before, HELLO, config)
    stop(url, tenant="acme") if by_label else stop(url, stored(url)[0].id)
    with stops_with(STOPPED):
        drive.invoke(after, APPROVE, given("one"))
    assert (ran, [run.status for run in stored(url)]) == ([], ["stopped"])
    assert_valid_and_takes_a_next_turn(drive.invoke, after, config)


@pytest.mark.parametrize("rules", [None, {"mode": "shadow"}], ids=["no protocol", "shadow"])
def test_an_order_binds_a_run_that_is_only_watched(url, govern, rules):
    agent = shopper(govern(rules, url), lambda: stop(url, tenant="acme"))
    assert outcome(agent.invoke, HELLO, given(tenant="acme")) == STOPPED


def test_an_order_needs_all_its_labels(url, govern):
    agent = shopper(govern(None, url), lambda: stop(url, tenant="acme", user="ann"))
    assert outcome(agent.invoke, HELLO, given(tenant="acme", user="bob")) == "ok"
    assert outcome(agent.invoke, HELLO, given(tenant="acme", user="ann", plan="free")) == STOPPED


def test_an_order_for_one_run_binds_though_the_operators_clock_is_behind(url, govern, monkeypatch):
    gov, now = govern(None, url), time.time()

    def from_a_slow_clock():
        run_id = gov.runs()[0].id
        with monkeypatch.context() as patch:
            patch.setattr(
                "governor.engine.stop_requests.time",
                SimpleNamespace(**vars(time) | {"time": lambda: now - 60}),
            )
            stop(url, run_id)

    assert outcome(shopper(gov, from_a_slow_clock).invoke, HELLO) == STOPPED
