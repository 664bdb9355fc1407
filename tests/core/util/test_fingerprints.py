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
