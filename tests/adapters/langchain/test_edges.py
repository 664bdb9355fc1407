"""The run graph says which step fed which."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

from governor_langchain.testing import call
from tests.adapters.langchain.parts import (
    THREAD,
    Counting,
    add,
    calling,
    governor,
    line,
    only_run,
    question,
    scripted,
    steps,
)
from tests.adapters.langchain.ways import every_way


class State(Counting, total=False):
    x: int
    y: int


def node(name, reads=(), **writes):
    def body(state):
        for key in reads:
            state.get(key)
        return writes

    body.__name__ = name
    return body


def edges(gov):
    """For each step, the steps that gave it data, and those that only led to it."""
    return {
        step.id: (sorted({*step.upstream} - {*step.control}), sorted(step.control))
        for step in only_run(gov).steps
    }


@pytest.fixture(params=["wrapped", "decorated"])
def run(request, drive):
    """Adds `nodes` to a builder, invokes it with each input, and gives the edges."""

    def run(builder, nodes, inputs=({},)):
        gov, wrapped = governor(), request.param == "wrapped"
        for each in nodes:
            builder.add_node(each if wrapped else gov.node(each))
        graph = builder.compile(checkpointer=InMemorySaver())
        for each in inputs:
            drive.invoke(gov.wrap(graph) if wrapped else graph, each, THREAD)
        return edges(gov)

    return run


def path(*names):
    builder = StateGraph(State)
    for source, target in zip((START, *names), names, strict=False):
        builder.add_edge(source, target)
    return builder


def test_a_node_is_fed_by_the_last_writer_of_each_key_that_it_reads(run):
    nodes = [node("a", x=1, y=1), node("b", x=2), node("c", n=1), node("d", reads="xy")]
    assert run(path(*"abcd"), nodes) == {
        "a#1": ([], []),
        "b#1": ([], ["a#1"]),
        "c#1": ([], ["b#1"]),
        "d#1": (["a#1", "b#1"], ["c#1"]),
    }


def test_a_key_with_a_reducer_has_many_writers(run):
    nodes = [node("a", log=[1]), node("b", log=[2]), node("c", reads=["log"])]
    assert run(path(*"abc"), nodes)["c#1"] == (["a#1", "b#1"], [])


def test_a_join_follows_all_its_branches_and_siblings_do_not_feed_each_other(run):
    builder = path("a", "b").add_edge(START, "c")
    nodes = [node("a", x=1), node("b"), node("c", reads="x", y=1), node("d", reads="y")]
    for each in nodes:
        builder.add_node(each.__name__, each)
    builder.add_edge(["b", "c"], "d").nodes.clear()  # A join can only be declared between known nodes.
    found = run(builder, nodes)
    assert (found["c#1"], found["d#1"]) == (([], []), (["c#1"], ["b#1"]))


def test_a_send_is_an_edge_from_its_own_sender(run):
    def sender(name):
        def send(state):
            return Command(goto=Send(f"{name}_sent", {"by": name}))

        send.__name__ = name
        return send

    builder = path("a").add_edge(START, "b").add_edge("each", "sum")
    builder.add_conditional_edges("b", lambda state: [Send("each", {"x": x}) for x in (1, 2)])
    found = run(
        builder, [sender("a"), node("a_sent"), node("b"), node("each", log=[1]), node("sum", reads=["log"])]
    )
    assert [found[step][0] for step in ("a_sent#1", "each#1", "each#2")] == [["a#1"], ["b#1"], ["b#1"]]
    assert found["sum#1"] == (["each#1", "each#2"], [])


def test_each_turn_of_a_loop_is_fed_by_the_one_before(run):
    def count(state):
        return {"n": state["n"] + 1, "log": [len(state["log"])]}

    builder = path("count").add_conditional_edges("count", lambda s: "count" if s["n"] < 12 else END)
    found = run(builder, [count], [{"n": 0}])
    assert [found[f"count#{n + 1}"] for n in range(1, 12)] == [([f"count#{n}"], []) for n in range(1, 12)]


def test_edges_cross_a_resume(run):
    def ask(state):
        return {"y": interrupt(state["x"])}

    found = run(path("a", "ask", "b"), [node("a", x=1), ask, node("b", reads="xy")], [{}, Command(resume=1)])
    assert (found["ask#2"][0], found["b#1"][0]) == (["a#1"], ["a#1", "ask#2"])


def test_a_subgraph_s_steps_lie_between_its_neighbours(drive):
    gov, child = governor(), line(node("b", reads="x", y=1), node("c", reads="y", n=1), state=State)
    drive.invoke(gov.wrap(line(node("a", x=1), ("child", child), node("d", reads="n"), state=State)), {})
    found = {step.id: step for step in only_run(gov).steps}
    assert (found["b#1"].parent, found["c#1"].parent) == ("child#1", "child#1")
    assert [found[step].upstream for step in ("b#1", "c#1", "d#1")] == [("a#1",), ("b#1",), ("child#1",)]
    assert {"a#1", "c#1"} <= {*found["child#1"].upstream}


@every_way
def test_a_tool_call_lies_between_two_model_calls(way, drive):
    gov = governor()
    drive.invoke(way(gov, calling(call("add", a=1, b=2), call("add", a=3, b=4)), [add]), question())
    found = edges(gov)
    assert found["add#1"][0] == found["add#2"][0] == ["scripted#1"]
    assert {"scripted#1", "add#1", "add#2"} <= {*found["scripted#2"][0]}


@every_way
def test_edges_do_not_grow_with_the_history(way):
    def widest(rounds):
        gov, model = governor(), scripted([*(call("add", a=1, b=b) for b in range(rounds)), "done"])
        way(gov, model, [add]).invoke(question(), {"recursion_limit": 100})
        assert len(steps(only_run(gov), "tool")) == rounds
        return max(len(step.upstream) for step in only_run(gov).steps if step.name != "child")

    assert widest(20) == widest(4)
