"""The tau-bench airline conversations, played through `create_agent`, a real ChatOpenAI and a real Redis."""

import json

import pytest
import redis
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool

from governor import Governor
from tests.adapters.langchain.parts import comparable, steps
from tests.support.openai_server import Reply

PROTOCOL = {"task": "airline", "budget": {"total": 100}, "execution": {"max_steps": 200}}


@pytest.fixture(scope="module")
def recorded(shared_data):
    """The conversations, and the tools' definitions."""
    folder = shared_data / "tau-bench"
    runs, tools = (
        json.loads((folder / name).read_bytes()) for name in ("gpt-4o-airline.json", "airline-tools.json")
    )
    return [run["traj"] for run in runs], [tool["function"] for tool in tools]


class Stage:
    """Gives the recorded replies and tool results, by their place: call ids repeat."""

    def __init__(self, openai_server, definitions):
        self.server = openai_server(self._reply)
        tools = [
            StructuredTool(
                name=each["name"],
                description=each["description"],
                args_schema=each["parameters"],
                func=self._result,
            )
            for each in definitions
        ]
        self.agent = create_agent(self.server.model(max_tokens=4096), tools)

    def play(self, agent, conversation, drive):
        """Returns the last history, and the requests that were sent."""
        self._conversation, history = conversation, [conversation[0]]
        self._results = (message["content"] for message in conversation if message["role"] == "tool")
        self.server.requests.clear()
        for message in conversation[:-1]:
            if message["role"] == "user":
                history = drive.invoke(agent, {"messages": [*history, message]})["messages"]
        return history, list(self.server.requests)

    def _reply(self, body):
        at = len(body["messages"])
        message = self._conversation[at] if at < len(self._conversation) else {"content": "Goodbye."}
        calls = [
            {"id": each["id"], "name": each["function"]["name"], "args": each["function"]["arguments"]}
            for each in message.get("tool_calls") or ()
        ]
        return Reply(message["content"], calls)

    def _result(self, **args):
        return next(self._results)


@pytest.mark.timeout(600)
def test_wrapped_equals_bare_and_each_tool_call_is_in_the_stored_graph(
    recorded, openai_server, redis_url, drive
):
    conversations, definitions = recorded
    stage, gov = Stage(openai_server, definitions), Governor(PROTOCOL, store=redis_url)
    wrapped, client = gov.wrap(stage.agent), redis.Redis.from_url(redis_url, decode_responses=True)
    assert len(conversations) == 100
    assert sum(message["role"] == "tool" for each in conversations for message in each) == 621

    for conversation in conversations[drive.is_async :: 2]:  # Half are played sync, and half async.
        history, requests = stage.play(stage.agent, conversation, drive)
        billed = stage.server.billed.total
        with gov.run() as run:
            governed_history, governed_requests = stage.play(wrapped, conversation, drive)
        assert governed_requests == requests
        assert comparable(governed_history) == comparable(history)

        report, stored = gov.report(run.id), client.hgetall(f"attribution:exec_{run.id}")
        assert (report.status, report.failures) == ("completed", ())
        assert report.spent.tokens == stage.server.billed.total - billed
        answers = [(m["name"], m["tool_call_id"]) for m in conversation if m["role"] == "tool"]
        assert [(step.name, step.call_id) for step in steps(report, "tool")] == answers
        calls = [step for step in report.steps if step.kind != "node"]
        for asker, step, reader in zip(calls, calls[1:], calls[2:], strict=False):
            if step.kind == "tool":
                assert (step.upstream, step.id in reader.upstream) == ((asker.id,), True)
                assert asker.id in stored[f"{step.id}:upstream"]
                assert stored[f"{step.id}:output_hash"] == step.output_hash
    gov.close()
