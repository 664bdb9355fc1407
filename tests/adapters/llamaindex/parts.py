"""Agents, tools and ways to run them, for the tests of the LlamaIndex adapter."""

import json

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.types import ToolCallBlock
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.workflow import Context, InputRequiredEvent
from llama_index.llms.openai import OpenAI

from governor import Governor
from tests.support.llamaindex import ScriptedLLM

APPROVAL = {"tools": {"pay": {"constraints": {"approval": True}}}}


class Shop:
    def __init__(self):
        self.calls, self.rows = [], [1, 2]

        def look(order: int) -> dict:
            """Look up an order."""
            self.calls.append(("look", order))
            return {"rows": self.rows}

        def pay(amount: int, currency: str = "USD") -> str:
            """Pay."""
            self.calls.append(("pay", amount))
            return "paid"

        self.look, self.pay, self.tools = look, pay, [look, pay]

    def agent(self, *replies, kind=FunctionAgent, **options):
        return kind(**{"llm": ScriptedLLM(*replies), "tools": self.tools, **options})


class Articles(BaseRetriever):
    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=TextNode(text="Lamps ship in a week.", id_="lamps"), score=1.0)]


def governor(protocol=None, **options):
    return Governor({} if protocol is None else protocol, **{"store": "memory://", **options})


def openai(provider, model="gpt-4o", **options):
    return OpenAI(model, api_key="test", api_base=f"{provider.url}/v1", **options)


def react(tool, **args):
    return f"Thought: I need a tool.\nAction: {tool}\nAction Input: {json.dumps(args)}"


def calls_in(gov, run="last"):
    return [step for step in gov.report(run).steps if step.kind != "node"]


def outline(gov):
    return [(step.name, step.status) for step in calls_in(gov)]


async def questions(handler, count=1):
    """The next questions in its stream."""
    found = []
    events = handler.stream_events()
    async for event in events:
        found += [event] if isinstance(event, InputRequiredEvent) else []
        if len(found) == count:
            await events.aclose()
            return found
    await handler
    raise AssertionError(f"only {len(found)} questions were asked")


async def save(handler):
    """Its context as JSON. The workflow is then cancelled."""
    saved = json.dumps(handler.ctx.to_dict())
    await handler.cancel_run()
    return saved


def resume(workflow, saved, *answers):
    handler = workflow.run(ctx=Context.from_dict(workflow, json.loads(saved)))
    for answer in answers:
        handler.ctx.send_event(answer)
    return handler


def tool_results(messages):
    """For each tool call, the text of each of its answers."""
    blocks = [block for each in messages for block in each.blocks if isinstance(block, ToolCallBlock)]
    answers = [each for each in messages if each.role == "tool"]
    return [
        [each.content for each in answers if each.additional_kwargs["tool_call_id"] == block.tool_call_id]
        for block in blocks
    ]
