"""Small applications whose data a test controls."""

import random
from itertools import count
from typing import Any, TypedDict

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from governor import Governor
from governor.testing import ScriptedModel

_seeds = count()


class State(TypedDict, total=False):
    day: int
    rows: Any
    count: int


def sales(size=None, **fields):
    """Rows that are new each time. A field is given its value, or is left out if that is `...`."""
    rng = random.Random(next(_seeds))
    rows = (
        {"id": f"S{rng.randrange(10**12)}", "price": round(rng.uniform(10, 30), 2), "city": "Oslo"} | fields
        for _ in range(rng.randint(55, 70) if size is None else size)
    )
    return [{key: value for key, value in row.items() if value is not ...} for row in rows]


class Shop:
    """The tool `query` inside the node `fetch`, and then the node `tally`."""

    def __init__(self, protocol=None, **options):
        self.gov, self._days = Governor(protocol, **{"store": "memory://"} | options), count()

        @tool
        def query(day: int) -> Any:
            """The day's sales."""
            return self._result() if callable(self._result) else self._result

        def fetch(state):
            return {"rows": query.invoke({"day": state["day"]})}

        def tally(state):
            return {"count": len(state["rows"] or ())}

        graph = StateGraph(State).add_sequence([fetch, tally]).add_edge(START, "fetch")
        self.graph = self.gov.wrap(graph.compile())

    def run(self, result=sales, drive=None):
        self._result, given = result, {"day": next(self._days)}
        with self.gov.run() as run:
            drive.invoke(self.graph, given) if drive else self.graph.invoke(given)
        return run.report

    def warm(self, runs=20, result=sales):
        for _ in range(runs):
            self.run(result)
        return self

    def why(self, result=sales):
        return self.gov.why(self.run(result).id)


def converse(gov, replies, tools, said="Go.", drive=None, **options):
    """One run of an agent on a scripted model."""
    agent, given = (
        gov.wrap(create_agent(ScriptedModel(replies), tools, **options)),
        {"messages": [("user", said)]},
    )
    drive.invoke(agent, given) if drive else agent.invoke(given)
    return gov.report("last")


@tool
def find_order(name: str) -> dict:
    """A customer's open order."""
    return {"order_id": "ORD-7731", "total": 1234.5}


@tool
def get_order(order_id: str, detail: str = "brief") -> str:
    """An order's state."""
    return "shipped" if order_id == "ORD-7731" else f"Error: there is no order {order_id}"


def step_of(report, step_id):
    return next(step for step in report.steps if step.id == step_id)


def suspects(diagnosis):
    return [suspect.step.id for suspect in diagnosis.suspects]
