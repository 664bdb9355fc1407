"""However a run is stopped, its history is valid and its thread takes a next turn."""

from contextlib import nullcontext

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware, ToolRetryMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

from governor import RunStopped
from governor_langchain.testing import call
from tests.adapters.langchain.parts import (
    THREAD,
    Counting,
    add,
    assert_valid,
    calling,
    executor,
    governor,
    model_calls,
    only_run,
    question,
    scripted,
)
from tests.adapters.langchain.ways import agent, every_way, subgraph

ACTIONS = pytest.mark.parametrize("action", ["stop_and_report", "finish"])


def one_tool_call(action):
    return {
        "budget": {"allocations": {"tool": {"add": {"cost_per_call": 1, "total": 1}}}},
        "failure_states": {"escalation_policy": {"on_fatal": action}},
    }


def busy():
    """Calls `add` twice at a time for ever, unless the user says "enough"."""
    calls = [call("add", a=1, b=2), call("add", a=3, b=4)]
    return scripted(lambda messages: "as you wish" if messages[-1].text == "enough" else calls)


def ending(action):
    return pytest.raises(RunStopped) if action == "stop_and_report" else nullcontext()


def assert_takes_a_next_turn(graph, drive):
    assert_valid(graph.get_state(THREAD).values["messages"])
    history = drive.invoke(graph, question("enough"), THREAD)["messages"]
    assert_valid(history)
    assert history[-1].text == "as you wish"


@every_way
@ACTIONS
@pytest.mark.parametrize(
    "protocol", [lambda action: model_calls(1, action), one_tool_call], ids=["model", "tool"]
)
@pytest.mark.parametrize("mode", [None, ["updates", "messages"]], ids=["invoke", "stream"])
def test_the_thread_goes_on_after_a_stop(way, action, protocol, mode, drive):
    gov, model = governor(protocol(action)), busy()
    graph = way(gov, model, [add], checkpointer=InMemorySaver())
    with ending(action) as stopped:
        if mode is None:
            result = drive.invoke(graph, question(), THREAD)
        else:
            drive.stream(graph, question(), THREAD, stream_mode=mode)
    report, saved = only_run(gov), graph.get_state(THREAD).values
    assert (report.status, len(model.requests)) == ("stopped", 1)
    if way is not subgraph:  # One that is stopped hands nothing to its parent.
        assert {"3", "7"} & {message.text for message in saved["messages"]}
    if stopped:
        assert (stopped.value.failure, stopped.value.report.status) == (report.stopped_by, "stopped")
    else:
        assert saved["messages"][-1].type == "ai"
        assert report.stopped_by.message in saved["messages"][-1].text
        assert mode or result == saved
    assert_takes_a_next_turn(graph, drive)


@ACTIONS
@pytest.mark.parametrize(
    "mode", ["values", "updates", "messages", "checkpoints", "tasks", "debug", "custom", "tools"]
)
@pytest.mark.parametrize("options", [{"subgraphs": True}, {"version": "v2"}], ids=["subgraphs", "v2"])
def test_the_thread_goes_on_after_a_stop_in_any_stream(action, mode, options, drive):
    graph = agent(governor(one_tool_call(action)), busy(), [add], checkpointer=InMemorySaver())
    with ending(action):
        drive.stream(graph, question(), THREAD, stream_mode=mode, **options)
    assert_takes_a_next_turn(graph, drive)


@ACTIONS
def test_the_thread_of_a_bare_agent_goes_on_after_a_block_is_stopped(action, drive):
    gov, graph = governor(one_tool_call(action)), create_agent(busy(), [add], checkpointer=InMemorySaver())
    with ending(action), gov.run():
        drive.invoke(graph, question(), THREAD)
    assert only_run(gov).status == "stopped"
    assert_takes_a_next_turn(graph, drive)


@every_way
def test_finish_returns_a_valid_history_without_a_checkpointer(way, drive):
    gov = governor(one_tool_call("finish"))
    history = drive.invoke(way(gov, busy(), [add]), question())["messages"]
    assert_valid(history)
    assert history[-1].text == only_run(gov).stopped_by.message


@pytest.mark.parametrize("subgraphs", [False, True])
def test_finish_streams_its_last_message(drive, subgraphs):
    gov = governor(model_calls(1, "finish"))
    modes = ["values", "updates", "messages"]
    chunks = drive.stream(agent(gov, busy(), [add]), question(), stream_mode=modes, subgraphs=subgraphs)
    last = {mode: data for *_, mode, data in chunks}
    [update] = last["updates"].values()
    assert only_run(gov).stopped_by.message in last["messages"][0].text
    assert last["values"]["messages"][-1].text == update["messages"][-1].text == last["messages"][0].text


@ACTIONS
def test_an_executor_is_stopped(action, drive):
    gov, model = governor(model_calls(1, action)), busy()
    with ending(action):
        result = drive.invoke(gov.wrap(executor(model, [add])), {"input": "hi"})
        assert only_run(gov).stopped_by.message in result["output"]
    assert (only_run(gov).status, len(model.requests)) == ("stopped", 1)


def test_middleware_cannot_retry_its_way_past_a_stop(drive):
    gov, model, spare = governor(model_calls(1)), calling(), calling()
    middleware = [
        ModelRetryMiddleware(initial_delay=0),
        ModelFallbackMiddleware(spare),
        ToolRetryMiddleware(),
    ]
    with pytest.raises(RunStopped):
        drive.invoke(gov.wrap(create_agent(model, [add], middleware=middleware)), question())
    assert (len(model.requests), len(spare.requests)) == (1, 0)


@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "decorated"])
def test_a_node_cannot_swallow_a_stop(wrapped, drive):
    gov, model, reached = governor(model_calls(1)), scripted(["ok"]), []

    def stubborn(state):
        for _ in range(3):
            try:
                model.invoke("hi")
            except Exception:
                continue
        return {"n": 1}

    node = (lambda function: function) if wrapped else gov.node
    builder = StateGraph(Counting).add_edge(START, "stubborn").add_edge("stubborn", "next")
    policy = RetryPolicy(initial_interval=0, retry_on=Exception)
    builder.add_node(
        node(stubborn), retry_policy=policy, error_handler=lambda state: reached.append("handler")
    )
    graph = builder.add_node("next", node(lambda state: reached.append("next"))).compile()
    with pytest.raises(RunStopped):
        drive.invoke(gov.wrap(graph) if wrapped else graph, {})
    assert (len(model.requests), reached, only_run(gov).status) == (1, [], "stopped")
