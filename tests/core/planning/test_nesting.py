"""Plans beside and inside other governed things."""

from typing import Any, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from governor import PlanError, PlanFailed, PlanPaused, ProtocolError, RunStopped
from governor.testing import ScriptedModel, call
from tests.core.planning.running import ORDER, PEN, Runner, Shop, dot

THREAD = {"configurable": {"thread_id": "1"}}
APPROVE = {"decisions": [{"type": "approve"}]}
pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing in this graph")
CALLS = ["price pen", "pay 3", "ship"]


class State(TypedDict, total=False):
    outputs: Any


def graph_around(runner, drive, shop, *, checkpointer=None, then=lambda: None, wrap=True):
    def order(state):
        outputs = runner.gov.execute(dot(*ORDER), shop.operations, PEN)
        then()
        return {"outputs": outputs}

    async def aorder(state):
        outputs = await runner.gov.aexecute(dot(*ORDER), shop.operations, PEN)
        then()
        return {"outputs": outputs}

    builder = (
        StateGraph(State).add_node("order", aorder if drive.is_async else order).add_edge(START, "order")
    )
    graph = builder.compile(checkpointer=checkpointer)
    return runner.gov.wrap(graph) if wrap else graph


def test_two_plans_in_one_run_both_run_and_share_its_budget(drive):
    runner = Runner(drive, {"budget": {"total": 1, "allocations": {"tool": {"pay": {"cost_per_call": 0.4}}}}})
    shop = Shop()
    with runner.gov.run(tenant="acme"):
        for _ in range(2):
            runner.execute(dot(*ORDER), shop.operations, PEN)
        runner.raises(PlanError, dot(*ORDER), shop.operations, PEN, match=r"\$0.20 left")
    assert (shop.calls, len(runner.gov.runs()), runner.report.status) == (CALLS * 2, 1, "completed")
    assert runner.steps["price#2"].control == ("ship#1",)
    assert runner.gov._engine.store.spaces('["run"') == runner.checkpoints == []


def test_each_of_a_runs_failed_plans_can_be_resumed(drive):
    runner, shop = Runner(drive), Shop("ship", "post")
    posted = dot(*ORDER[:2], "C: post(receipt) -> parcel")
    plans = (dot(*ORDER), PEN), (dot(*ORDER), {"item": "paper"}), (posted, PEN)
    with runner.gov.run() as run:
        for plan, inputs in plans:
            runner.fails(plan, shop.operations, inputs)
        shop.broken.clear()
        shop.calls.clear()
        for plan, inputs in plans:
            runner.execute(plan, shop.operations, inputs, resume=run.id)
    assert shop.calls == ["ship", "ship", "post"]
    assert (runner.report.status, runner.checkpoints) == ("completed", [])


@pytest.mark.parametrize("checkpointer", [None, InMemorySaver])
def test_inside_a_node_its_steps_are_the_nodes(drive, checkpointer):
    runner, saver = Runner(drive, {}), checkpointer and checkpointer()
    chunks = drive.stream(graph_around(runner, drive, Shop(), checkpointer=saver), {}, THREAD)
    assert [chunk["order"]["outputs"]["parcel"] for chunk in chunks] == ["shipped for 3"]
    assert [step.parent for step in runner.report.steps] == [None, "order#1", "order#1", "order#1"]
    assert (len(runner.gov.runs()), runner.checkpoints) == (1, [])
    assert saver is None or list(saver.storage["1"]) == [""]


def test_a_graph_with_a_plan_inside_it_and_one_beside_it_is_replayed(drive):
    runner, shop = Runner(drive, {"telemetry": {"capture": "full"}}), Shop()
    graph = graph_around(runner, drive, shop)
    with runner.gov.run():
        state = drive.invoke(graph, {})
        runner.execute(dot(("A: pay", {"amount": 1})), shop.operations)
    replay = runner.gov.replay("last", graph)
    assert (replay.output, replay.changes, shop.calls) == (state, (), [*CALLS, "pay 1"])


def test_inside_a_graph_that_is_not_governed(drive):
    runner = Runner(drive)
    graph = graph_around(runner, drive, Shop(), checkpointer=InMemorySaver(), wrap=False)
    assert drive.invoke(graph, {}, THREAD)["outputs"]["parcel"] == "shipped for 3"
    assert (list(runner.steps), runner.report.status) == (["price#1", "pay#1", "ship#1"], "completed")


def test_inside_an_agents_tool(drive):
    runner, shop = Runner(drive, {}), Shop()
    order = StructuredTool.from_function(
        lambda: runner.gov.execute(dot(*ORDER), shop.operations, PEN)["parcel"],
        name="order",
        description="Orders.",
    )
    agent = runner.gov.wrap(create_agent(ScriptedModel([call("order"), "Done."]), [order]))
    assert drive.invoke(agent, {"messages": [("user", "Go.")]})["messages"][2].text == "shipped for 3"
    assert runner.steps["ship#1"].parent == "order#1"


def test_a_node_that_runs_again_repeats_no_step(drive):
    """After a failure, after an approval, and after a pause that came when the plan had completed."""
    runner, shop = Runner(drive, {"tools": {"ship": {"constraints": {"approval": True}}}}), Shop("pay 3")
    graph = graph_around(runner, drive, shop, checkpointer=InMemorySaver(), then=lambda: interrupt("Fine?"))
    with pytest.raises(PlanFailed):
        drive.invoke(graph, {}, THREAD)
    assert [each.step for each in runner.report.failures] == ["pay#1"]
    shop.broken.clear()
    (asked,) = drive.invoke(graph, None, THREAD)["__interrupt__"]
    assert asked.value["action_requests"][0]["name"] == "ship"
    assert drive.invoke(graph, Command(resume=APPROVE), THREAD)["__interrupt__"][0].value == "Fine?"
    assert drive.invoke(graph, Command(resume="yes"), THREAD)["outputs"]["parcel"] == "shipped for 3"
    assert shop.calls == ["price pen", "pay 3", "pay 3", "ship"]
    assert (len(runner.gov.runs()), runner.checkpoints) == (1, [])
    drive.invoke(graph, {}, THREAD)
    assert shop.calls[4:] == ["price pen", "pay 3"]


def test_a_plan_that_could_not_pause_is_refused_before_it_begins(drive):
    runner, shop = Runner(drive, {"tools": {"pay": {"constraints": {"approval": True}}}}), Shop()
    with pytest.raises(ProtocolError, match="pay may need a person"):
        drive.invoke(graph_around(runner, drive, shop), {})
    assert shop.calls == []


def test_a_stop_leaves_the_graph_around_the_plan(drive):
    runner = Runner(
        drive, {"failure_states": {"definitions": [{"code": "EXECUTION_ERROR", "level": "FATAL"}]}}
    )
    with pytest.raises(RunStopped, match="pay#1"):
        drive.invoke(graph_around(runner, drive, Shop("pay 3")), {})


def test_a_plan_inside_a_plan_is_resumed_with_it(drive):
    runner, shop = Runner(drive, {"tools": {"pay": {"constraints": {"approval": True}}}}), Shop("ship")
    operations = {"order": lambda: runner.gov.execute(dot(*ORDER), shop.operations, PEN)["parcel"]}
    plan = dot("A: order -> parcel")
    run_id = runner.raises(PlanPaused, plan, operations).run_id
    runner.fails(plan, operations, resume=run_id, answer=APPROVE, match="cannot ship")
    shop.broken.clear()
    assert runner.execute(plan, operations, resume=run_id) == {"parcel": "shipped for 3"}
    assert (shop.calls, runner.checkpoints) == ([*CALLS, "ship"], [])


def test_the_calls_inside_a_step_are_metered(drive):
    runner, model = Runner(drive), ScriptedModel(["Fine."])
    assert runner.execute(dot("A: write -> text"), {"write": lambda: model.invoke("Hi").text}) == {
        "text": "Fine."
    }
    assert [(step.kind, step.parent) for step in runner.report.steps] == [
        ("tool", None),
        ("model", "write#1"),
    ]


def test_a_pause_that_could_never_be_answered_is_a_failure(drive):
    runner, shop = Runner(drive, {"tools": {"pay": {"constraints": {"approval": True}}}}), Shop()
    runner.fails(dot("A: ask"), {"ask": lambda: interrupt("Sure?")}, match="paused inside its own code")
    pay = StructuredTool.from_function(shop.operations[1], description="Pays.")
    agent = runner.gov.wrap(create_agent(ScriptedModel([call("pay", amount=1)]), [pay]))
    delegate = {"delegate": lambda: agent.invoke({"messages": [("user", "Pay.")]})}
    runner.fails(dot("A: delegate"), delegate, match="paused inside its own code")
    assert shop.calls == []
