"""Every client in every mode, and the ways of running one under Governor."""

from dataclasses import dataclass
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

from governor import Governor
from tests.support.providers.clients import CLIENTS, is_async, run_and_close
from tests.support.providers.models import SELF_HOSTED_PRICES


class State(TypedDict):
    question: str


@dataclass(frozen=True)
class Case:
    name: str
    mode: str
    wrapped: bool = False  # The LangChain model goes through `gov.wrap` too.

    def __str__(self):
        return f"{self.name}-{self.mode}" + ("-wrapped" if self.wrapped else "")

    @property
    def client(self):
        return CLIENTS[self.name]

    @property
    def signed(self):
        """Its requests are signed before Governor sees them, so they cannot be changed."""
        return self.name == "Anthropic SDK, Bedrock"

    def connect(self, provider, gov=None, **options):
        return self.client(provider, wrap=gov.wrap if gov and self.wrapped else None, **options)

    def run_graph(self, client, gov=None, *, calls=1):
        """Runs a graph whose one node makes the calls, and returns their results. With no `gov` it runs bare."""
        call, results = getattr(client, self.mode), []

        def node(state):
            results.extend(call() for _ in range(calls))

        async def async_node(state):
            results.extend([await call() for _ in range(calls)])

        builder = StateGraph(State).add_node("work", async_node if is_async(self.mode) else node)
        graph = builder.add_edge(START, "work").compile()
        graph = gov.wrap(graph) if gov else graph
        if is_async(self.mode):
            run_and_close(client, graph.ainvoke({"question": "Weather?"}))
        else:
            graph.invoke({"question": "Weather?"})
        return results


CASES = [
    Case(name, mode, wrapped)
    for name, client in CLIENTS.items()
    for wrapped in ((False, True) if client.wrappable else (False,))
    for mode in client.modes()
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def governor(**budget):
    return Governor({"budget": {"prices": SELF_HOSTED_PRICES, **budget}}, store="memory://")


def model_steps(report):
    return [step for step in report.steps if step.kind == "model"]


def sent_steps(report):
    return [step for step in model_steps(report) if step.status != "refused"]


def charges(steps):
    return [(step.cost.usd, step.cost.input_tokens, step.cost.output_tokens) for step in steps]


def bill(requests):
    return [(request.usd, request.input_tokens, request.output_tokens) for request in requests]
