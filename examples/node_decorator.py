"""Put a contract on one node with @gov.node. The graph is not wrapped, and there is no protocol file."""

import json
from typing import Any, TypedDict

from langgraph.graph import START, StateGraph
from pydantic import BaseModel, PositiveFloat

from governor import Governor, StepFailed
from governor.testing import ScriptedModel

gov = Governor()
model = ScriptedModel(['{"total": 42.5}', '{"total": "see attached"}'])


class Invoice(TypedDict, total=False):
    text: str
    total: float


class Extracted(BaseModel):
    total: PositiveFloat


@gov.node(output=Extracted)
def extract(invoice: Invoice) -> Any:
    return json.loads(model.invoke(f"Give the total as JSON: {invoice['text']}").text)


@gov.node
def pay(invoice: Invoice) -> None:
    print(f"Paid {invoice['total']}")


graph = StateGraph(Invoice).add_sequence([extract, pay]).add_edge(START, "extract").compile()

for text in ("Two lamps, 42.50 in all", "The amount is in the attachment"):
    try:
        graph.invoke({"text": text})
    except StepFailed as error:
        print(f"Not paid. {error}")
