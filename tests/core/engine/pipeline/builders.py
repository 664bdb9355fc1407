"""Small governed agents and graphs, and ways to read what became of them."""

import json
from typing import Any, TypedDict

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolMessage
from langchain_core.tools import StructuredTool
from langgraph.graph import START, StateGraph

from governor import Governor
from governor.testing import FakeClock, ScriptedModel

HELLO = {"messages": [("user", "Hello")]}


def govern(protocol=None, **options):
    return Governor(protocol, **{"store": "memory://", "clock": FakeClock()} | options)


def thread(name, **configurable):
    return {"configurable": {"thread_id": name, **configurable}}


def agent(gov, model, tools=(), **options):
    """`model` may be a list of scripted turns, which a last "Done" is added to."""
    if not isinstance(model, BaseChatModel):
        model = ScriptedModel([*model, "Done"], repeat=True)
    return gov.wrap(create_agent(model, tools, **options))


class State(TypedDict, total=False):
    n: Any
    text: Any


def line(checkpointer=None, **nodes):
    """An ungoverned graph that runs `nodes` one after another."""
    builder = StateGraph(State).add_sequence(list(nodes.items()))
    return builder.add_edge(START, next(iter(nodes))).compile(checkpointer)


class Body:
    """A node's or a tool's body. It gives `outcomes` in turn, then the last for ever; exceptions are raised."""

    def __init__(self, *outcomes):
        self.outcomes, self.calls = outcomes or ("ok",), []

    def __call__(self, given):
        self.calls.append(given)
        outcome = self.outcomes[min(len(self.calls), len(self.outcomes)) - 1]
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome() if callable(outcome) else outcome

    def tool(self, name, schema=None, **options):
        return StructuredTool(
            name=name,
            description="A tool under test.",
            args_schema=schema or {"type": "object", "properties": {}},
            func=lambda **args: self(args),
            **options,
        )


def answers(state):
    """What the model was told of each tool call: the content, parsed if it is JSON."""
    contents = [each.content for each in state["messages"] if isinstance(each, ToolMessage)]
    return [json.loads(each) if str(each[:1]) in ("{", "[") else each for each in contents]


def told(state):
    """The same, with a code in place of each error."""
    return [each["code"] if isinstance(each, dict) and "code" in each else each for each in answers(state)]


def steps(gov, kind):
    return [step for step in gov.report("last").steps if step.kind == kind]


def failures(gov):
    return [(failure.code, failure.action) for failure in gov.report("last").failures]
