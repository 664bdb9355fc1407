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

from benchmarks.attribution.simulation import (
    INVENTED_ARGUMENT,
    WRONG_ARGUMENT,
    Rows,
    Simulation,
    number,
    text,
)
from governor.testing import ScriptedModel, call

MODEL = "scripted"


@dataclass
class Scenario:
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


def _subject(sim: Simulation) -> Callable[[random.Random], dict[str, Any]]:
    return lambda rng: {"subject": f"K{rng.randrange(sim.subjects):05}"}


def _writer(sim: Simulation, key: str) -> Callable[[State], State]:
    def reply(messages: list[Any]) -> str:
        given = messages[-1].text
        return (
            "There is nothing to report."
            if len(given) < 5
            else f"{given[:120]} {text(sim.per_run_rng('say'), 30)}"
        )

    model = ScriptedModel(reply)

    def write(state: State) -> State:
        return {"answer": model.invoke(json.dumps(dict(state)[key])).text}

    return write


def _totals(rows: Rows, rate: float = 1) -> dict[str, Any]:
    revenue = sum(number(row.get("amount")) for row in rows) * rate
    return {"revenue": round(float(revenue), 2), "units": sum(number(row.get("quantity")) for row in rows)}


def chain(sim: Simulation) -> Scenario:
    def fetch(state: State) -> Any:
        return sim.respond("fetch", {"rows": sim.sales(sim.per_run_rng(state["subject"]), sim.size)})

    def clean(state: State) -> Any:
        return sim.respond("clean", {"kept": [row for row in state["rows"] if row.get("status") == "paid"]})

    def total(state: State) -> Any:
        return sim.respond("total", {"totals": _totals(state["kept"])})

    graph = StateGraph(State).add_sequence([fetch, clean, total, _writer(sim, "totals")])
    return Scenario(
        graph.add_edge(START, "fetch").compile(), _subject(sim), {"fetch": 1, "clean": 1, "total": 1}
    )


def join(sim: Simulation) -> Scenario:
    @tool
    def query_sales(store: str) -> Any:
        """A store's sales today."""
        return sim.respond("query_sales", sim.sales(sim.per_run_rng(store), sim.size))

    def sales(state: State) -> Any:
        return {"rows": query_sales.invoke({"store": state["subject"]})}

    def rates(state: State) -> Any:
        rng = sim.per_run_rng("rates")
        return sim.respond(
            "rates", {"rates": {"euro": round(rng.gauss(0.92, 0.01), 4), "at": sim.timestamp(rng)}}
        )

    def stock(state: State) -> Any:
        rng = sim.stable_rng("stock", state["subject"])
        rows = [{"item": text(rng, 2), "weight": rng.lognormvariate(0, 1)} for _ in range(sim.count(rng, 12))]
        return sim.respond("stock", {"stock": rows})

    def merge(state: State) -> Any:
        weight = float(sum(number(row.get("weight")) for row in state["stock"]))
        return {"totals": _totals(state["rows"], number(state["rates"].get("euro"))) | {"weight": weight}}

    graph = StateGraph(State).add_sequence([merge, _writer(sim, "totals")])
    for source in (sales, rates, stock):
        graph.add_node(source).add_edge(START, source.__name__)
    graph.add_edge(["sales", "rates", "stock"], "merge")
    return Scenario(graph.compile(), _subject(sim), {"query_sales": 1, "rates": 1, "stock": 1})


def fan_out(sim: Simulation) -> Scenario:
    regions = {"north": 1.0, "south": 0.6, "east": 1.4, "west": 0.8, "centre": 2.0}

    @tool
    def region_sales(region: str, product: str) -> str:
        """A product's sales in a region, as JSON text."""
        rng = sim.per_run_rng(region, product)
        data = {"as_of": sim.timestamp(rng), "sales": sim.sales(rng, sim.size * regions[region])}
        return json.dumps(sim.respond("region_sales", data, {"region": region, "product": product}))

    def spread(state: State) -> list[Send]:
        rng = sim.per_run_rng("regions")
        chosen = rng.sample(list(regions), rng.randint(3, 5))
        return [Send("count", {"query": region, "subject": state["subject"]}) for region in chosen]

    def count(state: State) -> Any:
        found = json.loads(region_sales.invoke({"region": state["query"], "product": state["subject"]}))
        return {"parts": [_totals(found["sales"])]}

    def add_up(state: State) -> Any:
        totals = {key: sum(part[key] for part in state["parts"]) for key in ("revenue", "units")}
        return sim.respond("add_up", {"totals": totals})

    graph = StateGraph(State).add_sequence([count, add_up, _writer(sim, "totals")])
    graph.add_conditional_edges(START, spread)
    return Scenario(
        graph.compile().with_config(max_concurrency=1), _subject(sim), {"region_sales": 3, "add_up": 1}
    )


def agent_loop(sim: Simulation) -> Scenario:
    """A few customers have no orders, and now and then the model mistypes an address and corrects it."""

    @tool
    def find_customer(email: str) -> Any:
        """A customer's record."""
        if not email.endswith("@example.org"):
            return "Error: no such customer"
        rng = sim.stable_rng(email)
        record = {
            "customer_id": f"C{rng.randrange(10**6):06}",
            "name": text(rng, 2),
            "tier": rng.randint(1, 3),
        }
        return sim.respond("find_customer", record | {"credit": round(rng.lognormvariate(6, 0.5), 2)})

    @tool
    def list_orders(customer_id: str, limit: int = 50) -> Any:
        """A customer's orders."""
        rng = sim.stable_rng(customer_id)
        return sim.respond("list_orders", [] if rng.random() < 0.02 else sim.sales(rng, 12))

    @tool
    def track(order_id: str) -> Any:
        """Where a parcel is."""
        rng = sim.per_run_rng(order_id)
        found = {
            "place": text(rng, 2),
            "km": round(rng.lognormvariate(5, 0.6), 1),
            "seen": sim.timestamp(rng),
        }
        return sim.respond("track", found, {"order_id": order_id})

    def maybe_corrupt(value: str, rng: random.Random, other: str) -> str:
        if (fault := sim.due_fault(MODEL)) is None:
            return value
        wrong = {INVENTED_ARGUMENT: f"{value[0]}{rng.randrange(10**6):06}", WRONG_ARGUMENT: other}[fault.kind]
        fault.applied, fault.args = wrong != value, sim.model_calls
        return wrong

    def reply(messages: list[Any]) -> Any:
        sim.model_calls += 1
        rng, email = sim.per_run_rng("reply", len(messages)), messages[0].text.split()[-1]
        results = [each for each in messages if each.type == "tool" and not each.text.startswith("Error")]
        if not results:
            return call("find_customer", email=email[:-1] if rng.random() < 0.05 else email)
        if (customer := json.loads(results[0].text).get("customer_id")) in (None, ""):
            return "I could not find you."
        if len(results) == 1:
            return call(
                "list_orders", customer_id=maybe_corrupt(customer, rng, customer), limit=rng.choice([20, 50])
            )
        orders = [row["id"] for row in json.loads(results[1].text or "[]") if row.get("id")]
        if (done := len(results) - 2) < min(len(orders), sim.per_run_rng("tracked").randint(1, 3)):
            return call("track", order_id=maybe_corrupt(orders[done], rng, orders[-1]))
        return f"You have {len(orders)} orders. {results[-1].text[:80]} {text(rng, 20)}"

    def question(rng: random.Random) -> dict[str, Any]:
        return {
            "messages": [("user", f"{text(rng, 10)}? I am user{rng.randrange(sim.subjects)}@example.org")]
        }

    graph = create_agent(ScriptedModel(reply), [find_customer, list_orders, track])
    return Scenario(graph, question, {"find_customer": 1, "list_orders": 1, "track": 2, MODEL: 2})


def retrieval(sim: Simulation) -> Scenario:
    class Library(BaseRetriever):
        def _get_relevant_documents(self, query: str, **_: Any) -> list[Document]:
            rng = sim.stable_rng(query)
            hits = [
                {
                    "body": text(rng, 80),
                    "source": f"page {rng.randrange(900)}",
                    "score": rng.uniform(0.5, 0.95),
                }
                for _ in range(min(8, sim.count(rng, 8)))
            ]
            hits = [dict(hit) for hit in sim.respond("Library", hits)]
            return [Document(hit.pop("body", ""), metadata=hit) for hit in hits]

    rewriter = ScriptedModel(
        lambda messages: f"{messages[-1].text} {text(sim.stable_rng(messages[-1].text), 4)}"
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
        return sim.respond(
            "grade", {"kept": [row for row in state["rows"] if number(row.get("score")) > 0.6]}
        )

    graph = StateGraph(State).add_sequence([rewrite, retrieve, grade, _writer(sim, "kept")])
    return Scenario(graph.add_edge(START, "rewrite").compile(), _subject(sim), {"Library": 1, "grade": 1})


SCENARIOS = {
    "chain": chain,
    "join": join,
    "fan-out": fan_out,
    "agent loop": agent_loop,
    "retrieval": retrieval,
}
