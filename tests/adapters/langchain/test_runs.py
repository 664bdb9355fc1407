"""What makes one run, how it is labelled, and that nothing is left of it afterwards."""

import asyncio
import gc
import threading
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from governor import ProtocolError, RunStopped
from governor.engine.run import Run
from governor_langchain.callbacks import observer, root_tracker
from governor_langchain.testing import call
from tests.adapters.langchain.parts import (
    GENEROUS,
    THREAD,
    add,
    calling,
    governor,
    line,
    model_calls,
    only_run,
    question,
    scripted,
    steps,
    tokens_in,
)
from tests.adapters.langchain.ways import WAYS, every_way, react_agent


@tool
def confirm() -> str:
    """Ask a person."""
    return interrupt("sure?")


def calls_in(report):
    return [step.id for step in report.steps if step.kind != "node"]


@every_way
def test_an_invocation_is_one_run_with_each_call_once(way, drive):
    gov = governor(GENEROUS)
    result = drive.invoke(way(gov, calling(), [add]), question())
    assert [m.content for m in result["messages"]] == ["hi", "", "3", "all done"]
    report = only_run(gov)
    assert (report.status, calls_in(report)) == ("completed", ["scripted#1", "add#1", "scripted#2"])
    assert report.spent.tokens == tokens_in(result["messages"])


@every_way
def test_each_input_of_a_batch_is_a_run(way, drive):
    gov, together = governor(GENEROUS), threading.Barrier(3, timeout=10)

    @tool
    def meet() -> int:
        """Wait for the others."""
        return together.wait()

    configs = [{"configurable": {"governor_labels": {"user": name}}} for name in "abc"]
    drive.batch(way(gov, calling(call("meet")), [meet]), [question()] * 3, configs)
    assert {run.labels["user"]: calls_in(run) for run in gov.runs()} == {
        name: ["scripted#1", "meet#1", "scripted#2"] for name in "abc"
    }
    assert len(gov.runs()) == 3


@every_way
def test_a_resume_continues_its_run_and_new_input_starts_another(way, drive):
    gov = governor(GENEROUS)
    agent = way(gov, calling(call("confirm")), [confirm], checkpointer=InMemorySaver())
    drive.invoke(agent, question("first"), THREAD)
    assert only_run(gov).status == "waiting"
    result = drive.invoke(agent, Command(resume="yes"), THREAD)
    assert (only_run(gov).status, only_run(gov).spent.tokens) == ("completed", tokens_in(result["messages"]))
    drive.invoke(agent, question("second"), THREAD)
    assert [run.status for run in gov.runs()] == ["waiting", "completed"]


@pytest.mark.parametrize("way", [way for way in WAYS if way is not react_agent])  # It rejects an open call.
def test_new_input_cancels_the_run_that_waits(way, drive):
    gov = governor()
    agent = way(gov, scripted([call("confirm"), "ok"]), [confirm], checkpointer=InMemorySaver())
    for text in ("first", "second"):
        drive.invoke(agent, question(text), THREAD)
    assert [run.status for run in gov.runs()] == ["completed", "cancelled"]


def test_a_governed_tool_alone_gathers_its_calls_in_one_run(drive):
    gov = governor()
    agent = create_agent(
        scripted([[call("add", a=1, b=b) for b in (1, 2)], call("add", a=1, b=3), "ok"]), [gov.tool(add)]
    )
    drive.invoke(agent, question())
    assert sorted(calls_in(only_run(gov))) == ["add#1", "add#2", "add#3"]


def test_decorated_nodes_share_a_run_across_a_breakpoint(drive):
    gov = governor()
    nodes = [(name, gov.node(lambda state: {"log": [1]})) for name in "ab"]
    graph = line(*nodes, checkpointer=InMemorySaver(), interrupt_before=["b"])
    drive.invoke(graph, {}, THREAD)
    assert only_run(gov).status == "waiting"
    drive.invoke(graph, None, THREAD)
    assert (only_run(gov).status, [step.id for step in only_run(gov).steps]) == ("completed", ["a#1", "b#1"])


@every_way
def test_a_block_makes_one_run_of_all_that_is_in_it(way, drive):
    gov = governor(GENEROUS)
    agent = way(gov, calling(), [add])
    with gov.run(id="order-7", tenant="acme", seats=3) as run:
        results = [drive.invoke(agent, question()), *drive.batch(agent, [question()] * 2)]
        plain = drive.invoke(scripted(["ungoverned"]), "hi")
    report = only_run(gov)
    assert report == run.report
    assert (run.id, report.status, report.labels) == (
        "order-7",
        "completed",
        {"tenant": "acme", "seats": "3"},
    )
    assert report.spent.tokens == tokens_in([plain, *(m for each in results for m in each["messages"])])


def test_a_plain_model_in_a_block_is_refused_when_the_budget_is_spent(drive):
    gov, model = governor(model_calls(1)), scripted(["ok"])
    with pytest.raises(RunStopped), gov.run():
        for _ in range(2):
            drive.invoke(model, "hi")
    drive.invoke(model, "outside")
    assert [request.messages[0].text for request in model.requests] == ["hi", "outside"]
    assert only_run(gov).status == "stopped"


async def test_concurrent_blocks_keep_apart():
    gov = governor()
    agent = gov.wrap(create_agent(calling(), [add]))

    async def serve(turns):
        async with gov.run(turns=turns) as run:
            await asyncio.gather(*(agent.ainvoke(question()) for _ in range(turns)))
        return len(steps(gov.report(run.id), "tool"))

    assert await asyncio.gather(*map(serve, (1, 2, 3))) == [1, 2, 3]


def test_a_block_inside_a_block_is_a_run_of_its_own():
    gov = governor()
    governed = gov.wrap(add)
    with gov.run() as outer:
        with gov.run() as inner:
            governed.invoke({"a": 1, "b": 1})
        governed.batch([{"a": 1, "b": 2}] * 2)
    assert [len(run.report.steps) for run in (outer, inner)] == [2, 1]


def test_a_block_inside_a_step_is_no_way_round_the_budget(drive):
    gov, model = governor(model_calls(1)), scripted(["ok"])

    def twice(state):
        for _ in range(2):
            with gov.run():
                model.invoke("hi")

    with pytest.raises(RunStopped):
        drive.invoke(gov.wrap(line(twice)), {})
    assert (len(model.requests), only_run(gov).status) == (1, "stopped")


def test_a_block_that_raises_is_a_failed_run():
    gov = governor()
    with pytest.raises(KeyError), gov.run():
        raise KeyError("k")
    assert only_run(gov).status == "failed"


@every_way
def test_the_application_s_labels_outrank_the_caller_s(way, drive):
    gov = governor(labels=lambda config: {"tenant": config["configurable"]["signed_in"]})
    config = {"configurable": {"signed_in": "acme", "governor_labels": {"tenant": "other", "page": 2}}}
    drive.invoke(way(gov, calling(), [add]), question(), config)
    assert only_run(gov).labels == {"tenant": "acme", "page": "2"}


@every_way
def test_labels_that_are_no_mapping_are_refused_before_any_call(way, drive):
    model = calling()
    with pytest.raises(ProtocolError, match="governor_labels must be a mapping"):
        drive.invoke(way(governor(), model, [add]), question(), {"configurable": {"governor_labels": "acme"}})
    assert model.requests == []


def test_nothing_is_kept_of_a_run_however_it_ends(drive):
    gov = governor(model_calls(2))

    def run(way, *replies):
        agent = way(gov, scripted(replies), [add, confirm], checkpointer=InMemorySaver())
        with suppress(RunStopped, KeyError):
            drive.invoke(agent, question(), {"configurable": {"thread_id": len(gov.runs(100))}})

    tables = {*root_tracker._roots, *observer._observations}
    for way in WAYS:
        run(way, call("add", a=1, b=2), "done")
        run(way, call("add", a=1, b=2))
        run(way, call("confirm"))
        run(way, lambda messages: {}["missing"])
    assert [run.status for run in gov.runs(100)] == ["failed", "waiting", "stopped", "completed"] * len(WAYS)
    assert {*root_tracker._roots, *observer._observations} <= tables
    ids = {run.id for run in gov.runs(100)}
    gov.close()
    for _ in range(3):  # A traceback's generators are closed in one pass, and freed in the next.
        gc.collect()
    assert [each.status for each in gc.get_objects() if type(each) is Run and each.id in ids] == []
