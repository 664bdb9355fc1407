from typing import Any, TypedDict

import numpy
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from governor import Governor


class Frame:
    shape, columns = (1, 2), ("a", "b")

    def __init__(self, n):
        self.n = n

    def __array__(self):
        return numpy.array([[self.n, "text"]], object)


def cycle(n):
    value = {"n": n}
    value["self"] = [value, value]
    return value


MAKERS = {
    "frame": Frame,
    "cycle": cycle,
    "array": lambda n: numpy.full(5000, n),
    "bytes": lambda n: bytes([n]) * 5000,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_resume_repeats_no_call_and_mistakes_none_for_another(kind):
    gov, sent, orders = Governor({"task": "t"}, store="memory://"), [], [[3, 2, 1], [1, 2]]

    class State(TypedDict):
        results: list

    @gov.tool
    def send(data: Any) -> int:
        """Send it."""
        sent.append(data)
        return len(sent)

    def work(state):
        results = [send.invoke({"data": MAKERS[kind](n)}) for n in orders.pop()]
        interrupt("Go on?")
        return {"results": results}

    graph = StateGraph(State).add_node(work).add_edge(START, "work").compile(InMemorySaver())
    app, config = gov.wrap(graph), {"configurable": {"thread_id": "t"}}
    app.invoke({"results": []}, config)

    assert app.invoke(Command(resume=True), config) == {"results": [3, 2, 1]}
    assert len(sent) == 3


@pytest.mark.parametrize("kind", MAKERS)
def test_only_equal_arguments_are_unreachable(kind):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "mark_unreachable_and_continue"}
    gov = Governor({"tools": {"send": {"on_failure": [rule]}}}, store="memory://")

    @gov.tool
    def send(data: Any) -> int:
        """Send it."""
        raise ConnectionError

    with gov.run() as run:
        for n in (1, 2, 1):
            send.invoke(
                {"type": "tool_call", "id": "call", "name": "send", "args": {"data": MAKERS[kind](n)}}
            )

    assert [each.code for each in run.report.failures] == [
        "NETWORK_ERROR",
        "NETWORK_ERROR",
        "TOOL_UNAVAILABLE",
    ]


@pytest.mark.parametrize("kind", MAKERS)
def test_a_replay_answers_only_equal_arguments(kind):
    gov, numbers = Governor({"telemetry": {"capture": "full"}}, store="memory://"), [1, 2]
    sent, results = [], {}

    @gov.function
    def send(data: Any) -> int:
        sent.append(data)
        return len(sent)

    def work():
        results.clear()
        results.update((n, send(MAKERS[kind](n))) for n in numbers)

    with gov.run() as run:
        work()
    numbers[:] = 2, 1, 3
    replay = gov.replay(run.id, work)

    assert (results, len(sent)) == ({1: 1, 2: 2}, 2)
    assert replay.stopped.startswith("The recording cannot answer send#3")
