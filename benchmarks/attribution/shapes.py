"""Real graphs of five shapes. The models are scripted, and what they write depends on what they are given."""

import json
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from benchmarks.attribution.world import INVENTED, MIXED_UP, Rows, World, number, text
from governor.testing import ScriptedModel, call

MODEL = "scripted"


@dataclass
class Shape:
    graph: Any
    question: Callable[[random.Random], dict[str, Any]]
    sites: dict[str, int]
    """The steps that can get a fault, each with the number of its calls to choose among."""


class State(TypedDict, total=False):
    subject: str
    query: str
    rows: Rows
    kept: Rows
    stock: Rows
    rates: dict[str, Any]
    totals: dict[str, Any]
    parts: Annotated[Rows, operator.add]
    answer: str


def _subject(world: World) -> Callable[[random.Random], dict[str, Any]]:
    return lambda rng: {"subject": f"K{rng.randrange(world.subjects):05}"}


def _writer(world: World, key: str) -> Callable[[State], State]:
    def reply(messages: list[Any]) -> str:
        given = messages[-1].text
        return (
            "There is nothing to report."
            if len(given) < 5
            else f"{given[:120]} {text(world.lately('say'), 30)}"
        )

    model = ScriptedModel(reply)

    def write(state: State) -> State:
        return {"answer": model.invoke(json.dumps(dict(state)[key])).text}

    return write


def _totals(rows: Rows, rate: float = 1) -> dict[str, Any]:
    revenue = sum(number(row.get("amount")) for row in rows) * rate
    return {"revenue": round(float(revenue), 2), "units": sum(number(row.get("quantity")) for row in rows)}


def chain(world: World) -> Shape:
    def fetch(state: State) -> Any:
        return world.gives("fetch", {"rows": world.sales(world.lately(state["subject"]), world.size)})

    def clean(state: State) -> Any:
        return world.gives("clean", {"kept": [row for row in state["rows"] if row.get("status") == "paid"]})

    def total(state: State) -> Any:
        return world.gives("total", {"totals": _totals(state["kept"])})

    graph = StateGraph(State).add_sequence([fetch, clean, total, _writer(world, "totals")])
    return Shape(
        graph.add_edge(START, "fetch").compile(), _subject(world), {"fetch": 1, "clean": 1, "total": 1}
    )


def join(world: World) -> Shape:
    @tool
    def query_sales(store: str) -> Any:
        """A store's sales today."""
        return world.gives("query_sales", world.sales(world.lately(store), world.size))

    def sales(state: State) -> Any:
        return {"rows": query_sales.invoke({"store": state["subject"]})}

    def rates(state: State) -> Any:
        rng = world.lately("rates")
        return world.gives(
            "rates", {"rates": {"euro": round(rng.gauss(0.92, 0.01), 4), "at": world.stamp(rng)}}
        )

    def stock(state: State) -> Any:
        rng = world.about("stock", state["subject"])
        rows = [
            {"item": text(rng, 2), "weight": rng.lognormvariate(0, 1)} for _ in range(world.count(rng, 12))
        ]
        return world.gives("stock", {"stock": rows})

    def merge(state: State) -> Any:
        weight = float(sum(number(row.get("weight")) for row in state["stock"]))
        return {"totals": _totals(state["rows"], number(state["rates"].get("euro"))) | {"weight": weight}}

    graph = StateGraph(State).add_sequence([merge, _writer(world, "totals")])
    for source in (sales, rates, stock):
        graph.add_node(source).add_edge(START, source.__name__)
    graph.add_edge(["sales", "rates", "stock"], "merge")
    return Shape(graph.compile(), _subject(world), {"query_sales": 1, "rates": 1, "stock": 1})


def fan_out(world: World) -> Shape:
    regions = {"north": 1.0, "south": 0.6, "east": 1.4, "west": 0.8, "centre": 2.0}

    @tool
    def region_sales(region: str, product: str) -> str:
        """A product's sales in a region, as JSON text."""
        rng = world.lately(region, product)
        data = {"as_of": world.stamp(rng), "sales": world.sales(rng, world.size * regions[region])}
        return json.dumps(world.gives("region_sales", data, {"region": region, "product": product}))

    def spread(state: State) -> list[Send]:
        rng = world.lately("regions")
        chosen = rng.sample(list(regions), rng.randint(3, 5))
        return [Send("count", {"query": region, "subject": state["subject"]}) for region in chosen]

    def count(state: State) -> Any:
        found = json.loads(region_sales.invoke({"region": state["query"], "product": state["subject"]}))
        return {"parts": [_totals(found["sales"])]}

    def add_up(state: State) -> Any:
        totals = {key: sum(part[key] for part in state["parts"]) for key in ("revenue", "units")}
        return world.gives("add_up", {"totals": totals})

    graph = StateGraph(State).add_sequence([count, add_up, _writer(world, "totals")])
    graph.add_conditional_edges(START, spread)
    return Shape(
        graph.compile().with_config(max_concurrency=1), _subject(world), {"region_sales": 3, "add_up": 1}
    )


def agent_loop(world: World) -> Shape:
    """A few customers have no orders, and now and then the model mistypes an address and corrects it."""

    @tool
    def find_customer(email: str) -> Any:
        """A customer's record."""
        if not email.endswith("@example.org"):
            return "Error: no such customer"
        rng = world.about(email)
        record = {
            "customer_id": f"C{rng.randrange(10**6):06}",
            "name": text(rng, 2),
            "tier": rng.randint(1, 3),
        }
        return world.gives("find_customer", record | {"credit": round(rng.lognormvariate(6, 0.5), 2)})

    @tool
    def list_orders(customer_id: str, limit: int = 50) -> Any:
        """A customer's orders."""
        rng = world.about(customer_id)
        return world.gives("list_orders", [] if rng.random() < 0.02 else world.sales(rng, 12))

    @tool
    def track(order_id: str) -> Any:
        """Where a parcel is."""
        rng = world.lately(order_id)
        found = {"place": text(rng, 2), "km": round(rng.lognormvariate(5, 0.6), 1), "seen": world.stamp(rng)}
        return world.gives("track", found, {"order_id": order_id})

    def copied(value: str, rng: random.Random, other: str) -> str:
        if (fault := world.strikes(MODEL)) is None:
            return value
        wrong = {INVENTED: f"{value[0]}{rng.randrange(10**6):06}", MIXED_UP: other}[fault.kind]
        fault.struck, fault.args = wrong != value, world.model_calls
        return wrong

    def reply(messages: list[Any]) -> Any:
        world.model_calls += 1
        rng, email = world.lately("reply", len(messages)), messages[0].text.split()[-1]
        results = [each for each in messages if each.type == "tool" and not each.text.startswith("Error")]
        if not results:
            return call("find_customer", email=email[:-1] if rng.random() < 0.05 else email)
        if (customer := json.loads(results[0].text).get("customer_id")) in (None, ""):
            return "I could not find you."
        if len(results) == 1:
            return call(
                "list_orders", customer_id=copied(customer, rng, customer), limit=rng.choice([20, 50])
            )
        orders = [row["id"] for row in json.loads(results[1].text or "[]") if row.get("id")]
        if (done := len(results) - 2) < min(len(orders), world.lately("tracked").randint(1, 3)):
            return call("track", order_id=copied(orders[done], rng, orders[-1]))
        return f"You have {len(orders)} orders. {results[-1].text[:80]} {text(rng, 20)}"

    def question(rng: random.Random) -> dict[str, Any]:
        return {
            "messages": [("user", f"{text(rng, 10)}? I am user{rng.randrange(world.subjects)}@example.org")]
        }

    graph = create_agent(ScriptedModel(reply), [find_customer, list_orders, track])
    return Shape(graph, question, {"find_customer": 1, "list_orders": 1, "track": 2, MODEL: 2})


def retrieval(world: World) -> Shape:
    class Library(BaseRetriever):
        def _get_relevant_documents(self, query: str, **_: Any) -> list[Document]:
            rng = world.about(query)
            hits = [
                {
                    "body": text(rng, 80),
                    "source": f"page {rng.randrange(900)}",
                    "score": rng.uniform(0.5, 0.95),
                }
                for _ in range(min(8, world.count(rng, 8)))
            ]
            hits = [dict(hit) for hit in world.gives("Library", hits)]
            return [Document(hit.pop("body", ""), metadata=hit) for hit in hits]

    rewriter = ScriptedModel(
        lambda messages: f"{messages[-1].text} {text(world.about(messages[-1].text), 4)}"
    )

    def rewrite(state: State) -> Any:
        return {"query": rewriter.invoke(state["subject"]).text}

    def retrieve(state: State) -> Any:
        return {
            "rows": [
                {"text": each.page_content, **each.metadata} for each in Library().invoke(state["query"])
            ]
        }

    def grade(state: State) -> Any:
        return world.gives(
            "grade", {"kept": [row for row in state["rows"] if number(row.get("score")) > 0.6]}
        )

    graph = StateGraph(State).add_sequence([rewrite, retrieve, grade, _writer(world, "kept")])
    return Shape(graph.add_edge(START, "rewrite").compile(), _subject(world), {"Library": 1, "grade": 1})


SHAPES = {"chain": chain, "join": join, "fan-out": fan_out, "agent loop": agent_loop, "retrieval": retrieval}
