"""An agent that reports each day's sales. On the last day its query returns three rows, and nothing raises."""

import json
import random
from typing import Any, NamedTuple

from langchain.agents import create_agent
from langchain_core.messages import BaseMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool

from governor import Diagnosis, Governor, RunReport
from governor_langchain.testing import ScriptedModel, call

DAYS = 25


class Day(NamedTuple):
    number: int
    answer: str
    report: RunReport


@tool
def query_orders(day: int) -> list[dict[str, Any]]:
    """The orders of one day of the month."""
    shop = random.Random(day)
    orders = [
        {"item": shop.choice(["tea", "pot", "cup"]), "usd": shop.randint(10, 90)}
        for _ in range(shop.randint(55, 70))
    ]
    return orders[:3] if day == DAYS else orders


def _analyst(messages: list[BaseMessage]) -> Any:
    last = messages[-1]
    if not isinstance(last, ToolMessage):
        return call("query_orders", day=int(last.text.split()[-1]))
    return f"Sales came to ${sum(order['usd'] for order in json.loads(last.text)):,}."


def run(store: str | None) -> tuple[list[Day], Diagnosis]:
    """Each day's run, and what `why` says of the last."""
    days = []
    with Governor({"task": "demo_sales"}, store=store) as gov:
        agent = gov.wrap(create_agent(ScriptedModel(_analyst), [query_orders]))
        for day in range(1, DAYS + 1):
            with gov.run() as this:
                state = agent.invoke({"messages": [HumanMessage(f"Report the sales of day {day}")]})
            days.append(Day(day, state["messages"][-1].text, gov.report(this.id)))
        return days, gov.why(this.id)
