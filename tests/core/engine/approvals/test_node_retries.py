"""LangGraph's own `RetryPolicy` runs a node again. Of its calls, those that had their effect are not repeated."""

import threading
from datetime import date

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import RetryPolicy

from governor.engine.journal import Journal
from governor.testing import call
from tests.conftest import SyncDriver
from tests.core.engine.approvals.test_at_most_once import ASKS, COSTS, LOOK, PATIENCE, PAY
from tests.core.engine.rules.support import APPROVE, DOWN, Agent, limits, merged
from tests.core.planning.running import dot

pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing:UserWarning")

RETRY = RetryPolicy(initial_interval=0, jitter=False)
WRAPPED = pytest.mark.parametrize("wrapped", [True, False], ids=["graph", "tools"])
SAVED = pytest.mark.parametrize("saved", [True, False], ids=["checkpointed", "not checkpointed"])


def retried(make_node, wrapped=True, saved=True):
    def way(gov, model, tools, saver):
        builder = StateGraph(MessagesState).add_edge(START, "work")
        builder.add_node("work", make_node(gov.wrap(tools)), retry_policy=RETRY)
        graph = builder.compile(saver if saved else None)
        return gov.wrap(graph) if wrapped else graph

    return way


def requesting(*calls):
    return {
        "messages": [AIMessage("", tool_calls=[{**each, "id": f"c{at}"} for at, each in enumerate(calls)])]
    }


def results(it):
    return [each.content for each in it.output["messages"][1:]]


@WRAPPED
@SAVED
def test_only_the_call_that_raised_is_made_again(drive, wrapped, saved):
    it = Agent(drive, retried(ToolNode, wrapped, saved), COSTS, [], look=[DOWN, DOWN, "found"])
    assert results(it.send(requesting(PAY, PAY, LOOK))) == ["pay 5", "pay 5", "found"]
    assert sorted(it.ran) == [("look", "a")] * 3 + [("pay", 5)] * 2
    assert (it.report.status, it.report.spent.usd) == ("completed", 2)


def test_an_approved_call_is_neither_repeated_nor_asked_about_again(drive):
    def node(tools):
        return lambda state: {"messages": [tools[2].invoke({"amount": 5}), tools[0].invoke({"key": "a"})]}

    it = Agent(drive, retried(node), ASKS, [], look=[DOWN, "found"]).say().decide(APPROVE)
    assert (results(it), it.ran.count(("pay", 5))) == (["pay 5", "found"], 1)


def test_an_approved_call_that_raised_needs_another_approval(drive):
    it = Agent(drive, retried(ToolNode), ASKS, [], pay=[DOWN, "paid"]).send(requesting(PAY)).decide(APPROVE)
    assert (len(it.asked), len(it.ran)) == (1, 1)
    assert results(it.decide(APPROVE)) == ["paid"]


@WRAPPED
@SAVED
def test_a_result_that_is_not_json_is_returned_as_it_was(drive, wrapped, saved):
    receipt, got = {date(2030, 1, 1)}, []

    def node(tools):
        def work(state):
            got.append(tools[2].invoke({"amount": 5}))
            tools[1].invoke({"key": "b"})
            tools[0].invoke({"key": "a"})

        return work

    protocol = merged(COSTS, {"tools": {"backup": {"idempotent": True}}})
    it = Agent(drive, retried(node, wrapped, saved), protocol, [], pay=[receipt], look=[DOWN, "found"]).say()
    assert [name for name, _ in it.ran] == ["pay", "backup", "look", "backup", "look"]
    assert got == [receipt] * 2


def test_a_plan_that_has_completed_is_not_run_again(drive):
    def way(gov, model, tools, saver):
        def work(state):
            gov.execute(dot(("A: pay()", {"amount": 5})), tools)
            gov.wrap(tools[0]).invoke({"key": "a"})

        return retried(lambda _: work)(gov, model, tools, saver)

    it = Agent(drive, way, COSTS, [], look=[DOWN, "found"]).say()
    assert [name for name, _ in it.ran] == ["pay", "look", "look"]


def test_a_call_whose_result_was_rejected_is_not_repeated(drive):
    protocol = limits("pay", ensures="text == 'never'")
    it = Agent(drive, retried(ToolNode), protocol, [], look=[DOWN, "found"]).send(requesting(PAY, LOOK))
    assert (it.answers, it.ran.count(("pay", 5))) == (["OUTPUT_INVALID", "found"], 1)


@WRAPPED
async def test_the_retry_waits_for_a_call_that_is_still_running(wrapped, monkeypatch):
    entered, is_repeated, enter = [], threading.Event(), Journal.__aenter__

    async def note(journal):
        entered.append(journal.key)
        if journal._call.name == "pay" and entered.count(journal.key) == 2:
            is_repeated.set()
        return await enter(journal)

    monkeypatch.setattr(Journal, "__aenter__", note)
    behaviours = {"pay": lambda _: is_repeated.wait(PATIENCE) and "paid", "look": [DOWN, "found"]}
    it = Agent(SyncDriver(), retried(ToolNode, wrapped), COSTS, [], **behaviours)
    await it.graph.ainvoke(requesting(call("pay", amount=5), LOOK), it.config)
    assert (it.answers, it.ran.count(("pay", 5))) == (["paid", "found"], 1)
