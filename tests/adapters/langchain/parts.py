"""What the adapter's tests build their agents from, and how they compare and read the results."""

import dataclasses
import operator
import re
from collections import deque
from collections.abc import Mapping
from typing import Annotated

from langchain_classic.agents import AgentExecutor, create_tool_calling_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from pydantic import BaseModel
from typing_extensions import TypedDict

from governor import Governor
from governor_langchain.testing import ScriptedModel, call

PRICES = {"scripted": {"input": 1, "output": 2}}
GENEROUS = {
    "execution": {"max_steps": 1000, "timeout_seconds": 600},
    "budget": {"total": 1000, "prices": PRICES},
    "tools": {"*": {"constraints": {"max_calls": 1000, "max_repeats": 1000, "timeout_seconds": 60}}},
}
THREAD = {"configurable": {"thread_id": "thread"}}


class Counting(TypedDict, total=False):
    n: int
    log: Annotated[list, operator.add]


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def governor(protocol=None, **options):
    return Governor(protocol, store="memory://", **options)


def model_calls(limit, action="stop_and_report"):
    """A protocol whose budget runs out after `limit` model calls."""
    return {
        "budget": {"allocations": {"llm": {"max_calls": limit}}},
        "failure_states": {"escalation_policy": {"on_fatal": action}},
    }


def question(text="hi"):
    return {"messages": [HumanMessage(text, id=text)]}


def scripted(replies, **fields):
    """With `max_tokens` of its own, so that its hold is known wherever it is called."""
    return ScriptedModel(replies, repeat=True, max_tokens=500, **fields)


def calling(*calls, **fields):
    """A scripted model that makes `calls` after each message of the user's, and then says that it is done."""
    calls = list(calls) or [call("add", a=1, b=2)]
    return scripted(lambda messages: "all done" if messages[-1].type == "tool" else calls, **fields)


def line(*nodes, state=Counting, **options):
    """A compiled graph that runs `nodes`, each a function or a name and a Runnable, one after another."""
    builder = StateGraph(state).add_sequence(nodes)
    return builder.add_edge(START, next(iter(builder.nodes))).compile(**options)


def executor(model, tools, **options):
    prompt = ChatPromptTemplate([("user", "{input}"), ("placeholder", "{agent_scratchpad}")])
    return AgentExecutor(agent=create_tool_calling_agent(model, tools, prompt), tools=tools, **options)


def only_run(gov):
    [report] = gov.runs()
    return report


def steps(report, kind):
    return [step for step in report.steps if step.kind == kind]


def tokens_in(messages):
    return sum(m.usage_metadata["total_tokens"] for m in messages if getattr(m, "usage_metadata", None))


def assert_valid(history):
    """Each tool call is answered once, straight after the message that made it."""
    waiting = []
    for message in history:
        if isinstance(message, ToolMessage):
            assert message.tool_call_id in waiting, f"{message!r} answers no open call"
            waiting.remove(message.tool_call_id)
        else:
            assert not waiting, f"{waiting} have no answer"
            waiting = [each["id"] for each in message.tool_calls] if isinstance(message, AIMessage) else []
    assert not waiting, f"{waiting} have no answer"


_CHANCE = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b|\d{4}-\d\d-\d\dT[\d:.+]+|0x[0-9a-f]+"
)


def comparable(value):
    """`value` with its types spelt out, and without the ids and times that differ between any two runs."""
    if isinstance(value, str):
        return _CHANCE.sub("*", value)
    if isinstance(value, BaseModel):
        parts = comparable(dict(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: comparable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    elif isinstance(value, Mapping):
        parts = {comparable(str(key)): comparable(value[key]) for key in sorted(value, key=str)}
    elif isinstance(value, list | tuple | deque):
        parts = [comparable(each) for each in value]
    else:
        return comparable(repr(value))
    return parts if isinstance(value, dict | list) else {type(value).__name__: parts}
