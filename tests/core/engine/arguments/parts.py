"""Tools that note what they are given, and the ways of governing one."""

import itertools

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from pydantic import BaseModel, Field, field_validator

from governor.testing import call
from tests.adapters.langchain import ways
from tests.core.engine.rules.support import Agent, chain, limits


def tool_of(schema, got, name="act", **options):
    def act(**args):
        got.append(args)
        return "done"

    return StructuredTool.from_function(act, name=name, description="Acts.", args_schema=schema, **options)


def unstable_schema():
    """A model that never parses the same input in the same way, and the inputs that its validator has seen."""
    numbers, seen = itertools.count(1), []

    class Transfer(BaseModel):
        amount: int
        reference: int = Field(default_factory=numbers.__next__)
        urgent: bool = False

        @field_validator("amount")
        @classmethod
        def double(cls, amount):
            seen.append(amount)
            return amount * 2

    return Transfer, seen


def own_agent(gov, model, tools, **options):
    return gov.agent(model, tools, **options)


def own_code(gov, model, tools, **options):
    """A node calls an agent that nobody has wrapped, so its calls are only observed."""
    inner = create_agent(model, tools)

    def work(state):
        return inner.invoke(state)

    async def awork(state):
        return await inner.ainvoke(state)

    return gov.wrap(chain(("work", RunnableLambda(work, awork)), **options))


GOVERNED = [*ways.WAYS, own_agent]
every_way = pytest.mark.parametrize("way", [*GOVERNED, own_code])
every_governed_way = pytest.mark.parametrize("way", GOVERNED)


def start(drive, protocol, tool, *sent, way=ways.agent, text="hello", **options):
    """An agent whose model has called `tool` with each of `sent`. A protocol may be just the tool's constraints."""
    protocol = protocol if "tools" in protocol or "task" in protocol else limits(tool.name, **protocol)
    script = [*(call(tool.name, **args) for args in sent), "Done."]
    return make(drive, protocol, script, tool, way=way, **options).say(text)


def make(drive, protocol, script, *tools, way=ways.agent, **options):
    def build(gov, model, _, checkpointer):
        return way(gov, model, list(tools), checkpointer=checkpointer)

    return Agent(drive, build, protocol, script, **options)
