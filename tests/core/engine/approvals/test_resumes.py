"""A run that is resumed goes on with what it had, and does nothing twice."""

import asyncio
import sqlite3
import time
from contextlib import closing, nullcontext, suppress
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from governor import Governor, RunStopped, StepFailed
from governor.testing import ScriptedModel, call
from tests.core.engine.rules.support import (
    APPROVE,
    DOWN,
    REJECT,
    THREAD,
    Agent,
    chain,
    defining,
    hand_built,
    limits,
    make_tools,
    merged,
)

LOOK, PAY = call("look", key="a"), call("pay", amount=5)
COSTS = {"budget": {"allocations": {"tool": {"*": {"cost_per_call": 1}}}}}
ASKS = merged(COSTS, limits("look", approval=True))


def outline(report):
    calls = [step for step in report.steps if step.kind != "node" and step.status != "interrupted"]
    names = {step.id: step.name for step in calls}
    return [
        ((step.name, step.status), {names.get(each) for each in step.upstream} - {None}) for step in calls
    ]


@pytest.mark.parametrize("blocks", ["none", "around both", "around each"])
def test_a_resumed_run_is_the_run_that_never_paused(any_agent, blocks):
    protocol = merged(COSTS, {"tools": {"pay": {"enters": "PAID", "constraints": {"max_calls": 1}}}})
    straight = any_agent(protocol, [PAY, LOOK, PAY, "done"]).say().report
    it = any_agent(merged(protocol, ASKS), [PAY, LOOK, PAY, "done"])

    def block(where):
        return it.gov.run(tenant="acme") if blocks == where else nullcontext()

    with block("around both"):
        with block("around each"):
            it.say()
        with block("around each"):
            it.decide(APPROVE)
    (report,) = it.gov.runs()
    assert (report.status, report.state, report.spent) == ("completed", "PAID", straight.spent)
    for (step, sources), (expected, needed) in zip(outline(report), outline(straight), strict=True):
        assert (step, sources >= needed) == (expected, True)


@pytest.mark.parametrize("way", ["wrap", "middleware"])
@pytest.mark.parametrize("breakpoint", ["interrupt_before", "interrupt_after"])
def test_a_static_breakpoint_is_a_pause_too(drive, way, breakpoint):
    def stopping(gov, model, tools, saver):
        middleware = [gov.middleware()] if way == "middleware" else []
        graph = create_agent(
            model, tools, middleware=middleware, checkpointer=saver, **{breakpoint: ["tools"]}
        )
        return graph if middleware else gov.wrap(graph)

    it = Agent(drive, stopping, limits("pay", max_calls=1), [PAY, PAY, "done"]).say()
    assert it.report.status == "waiting"
    assert it.send(None).send(None).answers == ["pay 5", "TOOL_CALL_INVALID"]
    assert [run.status for run in it.gov.runs()] == ["completed"]


def test_a_run_that_failed_is_resumed_with_its_spending(any_agent):
    it = any_agent(COSTS, [[PAY, LOOK], "done"], look=[DOWN, "up"])
    with pytest.raises(ConnectionError):
        it.say()
    assert (it.send(None).answers, it.ran.count(("pay", 5))) == (["pay 5", "up"], 1)
    assert [(run.status, run.spent.usd) for run in it.gov.runs()] == [("completed", Decimal(3))]


@pytest.mark.parametrize("in_block", [False, True])
def test_a_call_that_finished_beside_an_interrupt_is_not_run_or_charged_again(any_agent, in_block):
    def slow(amount):
        time.sleep(0.03)  # so that it is still running when its sibling pauses
        return "paid"

    it = any_agent(COSTS, [[LOOK, PAY], "done"], look=interrupt, pay=slow)
    with it.gov.run() if in_block else nullcontext():
        it.say().send(Command(resume="found"))
    assert (it.answers, it.ran.count(("pay", 5)), it.report.spent.usd) == (["found", "paid"], 1, Decimal(2))


def test_a_call_whose_error_the_tool_node_handled_is_not_run_again(drive):
    def way(gov, model, tools, saver):
        return gov.wrap(hand_built(model, tools, saver, handle_tool_errors=True))

    it = (
        Agent(drive, way, ASKS, [[PAY, LOOK], "done"], pay=[TimeoutError("no receipt")]).say().decide(APPROVE)
    )
    assert it.ran == [("pay", 5), ("look", "a")]


def paying_then_asking(governed):
    def way(gov, model, tools, saver):
        pay = gov.wrap(tools[2]) if governed else tools[2]

        def work(state):
            receipts = [pay.invoke({"amount": 5}), pay.invoke({"amount": 5})]
            return {"messages": [("ai", f"{receipts} {interrupt('sure?')}")]}

        return gov.wrap(chain(work, checkpointer=saver))

    return way


def test_a_node_that_runs_again_gets_the_results_that_it_had(drive):
    it = Agent(drive, paying_then_asking(True), {}, [], pay=[{"n": 1}, {"n": 2}, {"n": 3}]).say()
    assert it.send(Command(resume="yes")).messages[-1].content == "[{'n': 1}, {'n': 2}] yes"


def test_a_result_that_cannot_be_kept_is_reported_as_having_run(drive):
    it = Agent(drive, paying_then_asking(True), {}, [], pay=[object()]).say()
    with pytest.raises(StepFailed, match="pay has already run"):
        it.send(Command(resume="yes"))
    assert len(it.ran) == 2


def test_the_model_is_told_of_a_call_whose_result_could_not_be_kept(drive):
    def pay(amount):
        answer = {"role": "tool", "content": "paid", "tool_call_id": "p"}
        return Command(update={"messages": [answer], "receipt": object()})

    it = Agent(drive, "graph", ASKS, [[PAY | {"id": "p"}, LOOK], "done"], pay=pay).say().decide(APPROVE)
    assert ("already run" in it.told, it.ran.count(("pay", 5))) == (True, 1)


def test_a_reused_call_id_is_not_taken_for_a_replay(agent):
    it = agent(
        ASKS, [PAY | {"id": "1"}, LOOK | {"id": "1"}, PAY | {"id": "1"}, "done"], pay=["first", "second"]
    )
    assert it.say().decide(APPROVE).answers == ["first", "look a", "second"]


def stored():
    with closing(sqlite3.connect("governor.db")) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return repr([database.execute(f"SELECT * FROM {name}").fetchall() for (name,) in tables])


@pytest.mark.parametrize("ending", ["completed", "cancelled", "stopped"])
def test_working_records_end_with_their_run(agent, ending):
    protocol = merged(ASKS, {"telemetry": {"capture": "none"}}, defining("APPROVAL_DENIED", action="finish"))
    script = [[PAY, call("look", key="private key")], "done"]
    it = agent(protocol, script, store="sqlite:///governor.db", pay=["private receipt"]).say()
    assert "private key" in stored()
    assert "private receipt" in stored()
    if ending == "cancelled":
        it.say("never mind")
    else:
        it.decide(APPROVE if ending == "completed" else REJECT)
    assert it.gov.runs()[-1].status == ending
    assert "private" not in stored()


def test_a_resume_does_not_get_round_a_stop(any_agent):
    it = any_agent({"budget": {"allocations": {"llm": {"max_calls": 1}}}}, [PAY, PAY])
    with pytest.raises(RunStopped):
        it.say()
    with suppress(RunStopped):
        it.send(None)
    assert it.ran == [("pay", 5)]


@pytest.mark.parametrize("whole", [True, False], ids=["wrapped graph", "wrapped parts"])
async def test_a_sibling_that_starts_after_the_pause_runs_only_on_the_resume(whole):
    """An async ToolNode does not wait for its other calls once one of them has paused."""
    paused, ended, ran = asyncio.Event(), asyncio.Event(), []

    async def late(request, execute):
        if request.tool_call["name"] != "pay" or paused.is_set():
            return await execute(request)
        await paused.wait()
        try:
            return await execute(request)
        finally:
            ended.set()

    gov, model, tools = (
        Governor(ASKS, store="memory://"),
        ScriptedModel([[LOOK, PAY], "done"]),
        make_tools(ran),
    )
    graph = hand_built(model, tools if whole else gov.wrap(tools), InMemorySaver(), awrap_tool_call=late)
    graph = gov.wrap(graph) if whole else graph
    await graph.ainvoke({"messages": [("user", "hello")]}, THREAD)
    paused.set()
    await ended.wait()
    assert ran == []
    await graph.ainvoke(Command(resume={"decisions": [APPROVE]}), THREAD)
    assert (sorted(ran), len(gov.runs())) == ([("look", "a"), ("pay", 5)], 1)


def failing_once(then):
    """A graph whose node has a payment approved, fails once, and goes on with `then`."""
    gov = Governor(
        merged(limits("pay", approval=True), {"nodes": {"node": {"spec": {"output": {"required": ["n"]}}}}}),
        store="memory://",
    )
    paid, turns = [], []

    @gov.tool
    def pay() -> int:
        """Pay."""
        paid.append(1)
        return 1

    def node(state):
        pay.invoke({})
        turns.append(1)
        return then(len(turns))

    builder = StateGraph(dict).add_node(node).add_edge(START, "node")
    return gov.wrap(builder.compile(checkpointer=InMemorySaver())), paid


def test_an_approval_is_no_answer_to_a_later_question_after_a_failure(drive):
    graph, paid = failing_once(lambda turn: {"n": 1 // (turn - 1) and interrupt("Fine?")})
    drive.invoke(graph, {}, THREAD)
    with pytest.raises(ZeroDivisionError):
        drive.invoke(graph, Command(resume={"decisions": [APPROVE]}), THREAD)
    assert [each.value for each in drive.invoke(graph, None, THREAD)["__interrupt__"]] == ["Fine?"]
    assert paid == [1]


def test_a_step_that_fails_after_an_approval_can_be_resumed(drive):
    graph, paid = failing_once(lambda turn: {"n": turn} if turn > 1 else {})
    drive.invoke(graph, {}, THREAD)
    with pytest.raises(StepFailed):
        drive.invoke(graph, Command(resume={"decisions": [APPROVE]}), THREAD)
    assert (drive.invoke(graph, None, THREAD), paid) == ({"n": 2}, [1])
