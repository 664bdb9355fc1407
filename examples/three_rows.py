"""A query returns 3 rows where it usually returns about 60. Nothing raises, and `why` names the step.

The database is a real SQLite one, in memory. The model is scripted.
"""

import random
import sqlite3
from typing import Any, TypedDict

from langgraph.graph import START, StateGraph

from governor import Governor
from governor.testing import ScriptedModel

db = sqlite3.connect(":memory:", check_same_thread=False)
db.execute("CREATE TABLE orders (day, usd)")
shop = random.Random(0)
for day in range(1, 26):
    loaded = 3 if day == 25 else shop.randint(55, 70)  # On the last night, the import died early.
    db.executemany("INSERT INTO orders VALUES (?, ?)", [(day, shop.randint(10, 90)) for _ in range(loaded)])

model = ScriptedModel(lambda messages: f"Sales came to ${messages[-1].text.split()[-1]}.")


class Sales(TypedDict, total=False):
    day: int
    rows: list[dict[str, Any]]
    total: int
    summary: str


def query(sales: Sales) -> Sales:
    return {
        "rows": [
            {"usd": usd} for (usd,) in db.execute("SELECT usd FROM orders WHERE day = ?", [sales["day"]])
        ]
    }


def add_up(sales: Sales) -> Sales:
    return {"total": sum(row["usd"] for row in sales["rows"])}


def summarise(sales: Sales) -> Sales:
    return {"summary": model.invoke(f"Report this total in a sentence: {sales['total']}").text}


gov = Governor({"task": "daily_sales"})
graph = gov.wrap(
    StateGraph(Sales).add_sequence([query, add_up, summarise]).add_edge(START, "query").compile()
)

for day in range(1, 26):
    print(f"Day {day}: {graph.invoke({'day': day})['summary']}")

diagnosis = gov.why("last")
for suspect in diagnosis.suspects:
    print(f"Suspect {suspect.step.id}: {'; '.join(suspect.evidence)}")
print(f"Path: {' > '.join(diagnosis.path)}")
