"""Runs of several shapes, from real graphs on scripted models. Each builder gives the run's report."""

import operator
from contextlib import closing, suppress
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool, tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from governor import Governor, RunStopped
from governor.testing import ScriptedModel, call

ASK = {"messages": [("user", "Go on")]}
PRICED = {
    "budget": {
        "prices": {"scripted": {"input": 10, "output": 20}},
        "allocations": {"tool": {"add": {"cost_per_call": 0.002}}},
    }
}
MARKUP = (
    '</script><img id=pwned src=x onerror="window.pwned=1"> "]; x -> y [label="\\N &lt; '
    "`**b**` $$x$$ fa:fa-car direction LR {{7*7}} \x1b[31m[red]\n%% é世"
)


@tool
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


class Shop(TypedDict, total=False):
    day: int
    rows: list[int]
    rate: float
    weather: str
    total: float
    answer: str


def shop_graph(rows=60):
    """`weather` is beside the way to `answer`, and not upstream of it."""
    nodes = {
        "query": lambda shop: {"rows": [10 + n % 7 for n in range(rows)]},
        "rates": lambda shop: {"rate": 1.1},
        "weather": lambda shop: {"weather": "dry"},
        "total": lambda shop: {"total": round(sum(shop["rows"]) * shop["rate"])},
        "answer": lambda shop: {"answer": f"Sales came to {shop['total']}."},
    }
    graph = StateGraph(Shop)
    for name, function in nodes.items():
        graph.add_node(name, function)
    for name in ("query", "rates", "weather"):
        graph.add_edge(START, name)
    return graph.add_edge(["query", "rates"], "total").add_edge("total", "answer").compile()


def three_rows(store, **options):
    """After healthy runs, one whose query gives 3 rows."""
    with closing(Governor({"task": "sales"}, store=store, **options)) as gov:
        for day, rows in enumerate([*range(55, 71), *range(55, 61), 3]):
            gov.wrap(shop_graph(rows)).invoke({"day": day})
        return gov.report("last")


def agent(store, protocol=PRICED, *, tools=(add,), script=None, options=None, **run):
    """By default, two calls of which one is refused, then its correction."""
    script = script or [[call("add", a=1, b=2), call("add", a="x", b=2)], call("add", a=3, b=2), "Done"]
    with closing(Governor(protocol, store=store, **options or {})) as gov:
        with suppress(RunStopped), gov.run(**run) as this:
            gov.wrap(create_agent(ScriptedModel(script), tools)).invoke(ASK, {"recursion_limit": 100_000})
        return gov.report(this.id)


def stopped(store, **run):
    spec = {"spec": {"output": {"maximum": 1}}}
    fatal = {"definitions": [{"code": "OUTPUT_INVALID", "level": "FATAL"}]}
    protocol = {**PRICED, "tools": {"add": spec}, "failure_states": fatal}
    return agent(store, protocol, script=[call("add", a=1, b=2)], **run)


def full_of_markup(store):
    """In the task, the run's id, a label, and a tool's name, arguments, result and error."""

    def echo(text: str) -> str:
        if text == "fail":
            raise ValueError(MARKUP)
        return text

    named = StructuredTool.from_function(echo, name=MARKUP, description="Echoes.")
    fatal = {"definitions": [{"code": "EXECUTION_ERROR", "level": "FATAL"}]}
    protocol = {"task": "<i id=pwned>task", "failure_states": fatal}
    script = [call(MARKUP, text=MARKUP), call(MARKUP, text="fail")]
    return agent(store, protocol, tools=[named], script=script, id=f"../{MARKUP}?#", tenant=MARKUP)


class Parts(TypedDict, total=False):
    part: int
    found: Annotated[list[int], operator.add]
    total: int


def wide(store, width):
    graph = StateGraph(Parts)
    graph.add_node("plan", lambda parts: {"total": 0})
    graph.add_node("work", lambda parts: {"found": [parts["part"]]})
    graph.add_node("join", lambda parts: {"total": sum(parts["found"])})
    graph.add_edge(START, "plan").add_edge("work", "join")
    graph.add_conditional_edges("plan", lambda parts: [Send("work", {"part": n}) for n in range(width)])
    with closing(Governor({"task": "wide"}, store=store)) as gov:
        gov.wrap(graph.compile()).invoke({})
        return gov.report("last")
