"""What each way of wrapping enforces: the table in docs/wrapping.md."""

import threading
from contextlib import suppress

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.types import Command, interrupt

from governor import RunStopped, StepFailed
from governor_langchain.testing import call
from tests.adapters.langchain import ways
from tests.adapters.langchain.parts import (
    THREAD,
    add,
    calling,
    executor,
    governor,
    line,
    only_run,
    question,
    scripted,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(matches nothing|cannot be applied)")

RETRY = {"on_failure": [{"code": "NETWORK_ERROR", "retry_policy": {"backoff_seconds": 0}}]}


def in_an_executor(gov, model, tools, checkpointer=None):
    return gov.wrap(executor(model, tools))


def own_code(gov, model, tools, **options):
    def work(state):
        for asked in model.invoke(state["messages"]).tool_calls:
            next(each for each in tools if each.name == asked["name"]).invoke(asked)

    return gov.wrap(line(work, state=MessagesState, **options))


def own_code_with_wrapped_parts(gov, model, tools, **options):
    return own_code(gov, gov.wrap(model), gov.wrap(tools), **options)


def play(way, drive, protocol, model, tools, *resumes):
    gov = governor(protocol)
    agent = way(gov, model, tools, checkpointer=InMemorySaver())
    with suppress(RunStopped, StepFailed, ConnectionError):
        for input in (question() | {"input": "hi"}, *resumes):
            drive.invoke(agent, input, THREAD)
    return [failure.code for failure in only_run(gov).failures]


def working(body):
    return calling(call("work")), [tool("work", description="Work.")(lambda: body())]


def contracts(play):
    ran = []
    refused = play({"tools": {"work": {"spec": {"input": False}}}}, *working(lambda: ran.append(1)))
    caught = play({"tools": {"work": {"spec": {"output": {"type": "array"}}}}}, *working(lambda: 1))
    return not ran and "TOOL_CALL_INVALID" in refused and "OUTPUT_INVALID" in caught


def budgets(play):
    model, ran = calling(), []
    play({"budget": {"max_tokens": 1}}, model, [add])
    costly = {
        "budget": {
            "total": 1,
            "allocations": {"tool": {"work": {"cost_per_call": 2}}},
            "prices": {"scripted": {"input": 0, "output": 0}},
        }
    }
    return "BUDGET_EXCEEDED_TOOL" in play(costly, *working(lambda: ran.append(1))) and not (
        model.requests or ran
    )


def clamping(play):
    model = scripted(["ok"])
    play({"budget": {"allocations": {"llm": {"max_output_tokens": 7}}}}, model, [add])
    return model.requests[0].kwargs.get("max_tokens") == 7


def model_retries(play):
    model = scripted([ConnectionError("reset"), "ok"])
    play({"llm": RETRY}, model, [add])
    return len(model.requests) == 2


def tool_retries(play):
    ran = []

    def fail():
        ran.append(1)
        raise ConnectionError("reset")

    play({"tools": {"work": RETRY}}, *working(fail))
    return len(ran) == 3


def tool_timeouts(play):
    over, finished = threading.Event(), []
    protocol = {"tools": {"work": {"constraints": {"timeout_seconds": 0.01}}}}
    play(protocol, *working(lambda: finished.append(over.wait(0.3))))
    abandoned = not finished
    over.set()
    return abandoned


def replay(play):
    ran = []
    _, [work] = working(lambda: ran.append(1) or "done")
    confirm = tool("confirm", description="Ask.")(lambda: interrupt("sure?"))
    play({}, calling(call("work"), call("confirm")), [work, confirm], Command(resume="yes"))
    return ran == [1]


ALL = [contracts, budgets, clamping, model_retries, tool_retries, tool_timeouts, replay]
LACKS = {
    ways.agent: [],
    ways.react_agent: [],
    ways.subgraph: [],
    ways.middleware: [],
    ways.model_and_tools: [],
    own_code_with_wrapped_parts: [],
    ways.graph: [clamping, model_retries],
    ways.decorators: [clamping, model_retries],
    own_code: [clamping, model_retries, tool_retries, tool_timeouts, replay],
    in_an_executor: [],
}


@pytest.mark.parametrize("way", LACKS)
def test_what_it_enforces(way, drive):
    probes = [probe for probe in ALL if not (way is in_an_executor and probe is replay)]  # It cannot pause.
    lacking = [probe for probe in probes if not probe(lambda *args: play(way, drive, *args))]
    assert lacking == LACKS[way]
