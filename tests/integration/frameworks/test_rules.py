"""The table of docs/frameworks.md: what each rule does on every framework. The model is scripted."""

import json
import threading
from contextlib import nullcontext, suppress

import pytest

from governor import Governor, RunStopped, StepFailed
from tests.integration.frameworks.agents import FRAMEWORKS, on_agents_sdk, on_langgraph, on_llamaindex
from tests.support.providers.clients.base import API_KEY
from tests.support.providers.reply import Reply

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.__name__),
]

WRAPPED = (on_langgraph, on_llamaindex)
DONE = Reply("Done.")


def calls(*lines):
    """Each is a tool's name and its argument."""
    return [Reply(tool=(name, {"text": text})) for name, text in map(str.split, lines)]


async def run(framework, provider, protocol, replies, **options):
    """The report, and the answer or the `RunStopped`."""
    ended, read_before = threading.Event(), set()

    def read(text: str) -> str:
        """Read a page."""
        if text == "slow":
            ended.wait()
        if text == "down" or text in read_before:
            raise ConnectionError("refused")
        read_before.add(text)
        return f"All about {text}."

    def send(text: str) -> str:
        """Send a message."""
        return "Sent."

    provider.script(*replies, DONE)
    with Governor(protocol, store="memory://", **options) as gov:
        ask = framework(f"{provider.url}/v1", [read, send], gov)
        try:
            async with gov.run() as block:
                answer = await ask("Write to ada.")
        except RunStopped as stopped:
            answer = stopped
        ended.set()
        # Shadow mode changes no request, so a stream may come with no usage.
        assert block.report.spent.usd == provider.usd or protocol.get("mode") == "shadow"
        return block.report, answer


def constrained(name, **constraints):
    return {"tools": {name: {"constraints": constraints}}}


def on_outage(**response):
    return {"tools": {"read": {"on_failure": [{"code": "NETWORK_ERROR", **response}]}}}


TAINT = {"tools": {"read": {"untrusted": True}, "send": {"constraints": {"requires": "!tainted"}}}}
RULES = {
    "input": ({"tools": {"send": {"spec": {"input": {"required": ["to"]}}}}}, ["send a"], "refused"),
    "unlisted": ({"unlisted_tools": "deny", "tools": {"read": {}}}, ["read a", "send a"], "ok refused"),
    "after": (constrained("send", after="read"), ["send a", "read a", "send a"], "refused ok ok"),
    "grounded": (constrained("send", grounded="text"), ["send eve", "send ada"], "refused ok"),
    "tainted": (TAINT, ["send a", "read a", "send a"], "ok ok refused"),
    "content": (constrained("send", deny_content="emails"), ["send eve@example.org"], "refused"),
    "repeats": (constrained("send", max_repeats=2), ["send a"] * 3, "ok ok refused"),
    "rate": (constrained("send", rate_limit="1/hour"), ["send a", "send b"], "ok refused"),
    "timeout": (constrained("read", timeout_seconds=0.01), ["read slow"], "failed"),
    "use_tool": (on_outage(fallback_action="use_tool", target="send"), ["read down"], "failed ok"),
    "shadow": (constrained("send", max_calls=0) | {"mode": "shadow"}, ["send a"], "ok"),
}


@pytest.mark.parametrize(("protocol", "lines", "statuses"), RULES.values(), ids=RULES)
async def test_a_rule_on_tools(framework, provider, protocol, lines, statuses):
    report, answer = await run(framework, provider, protocol, calls(*lines))

    assert " ".join(step.status for step in report.steps if step.kind == "tool") == statuses
    assert answer == "Done." and len(report.failures) == 1


async def test_a_cached_result_replaces_a_failure(framework, provider):
    await run(framework, provider, on_outage(fallback_action="use_cached_if_available"), calls("read a") * 2)

    assert json.dumps(provider.requests[-1].body).count("All about a.") == 2


async def test_a_cap_holds(framework, provider):
    report, answer = await run(framework, provider, {"budget": {"total": 0.01}}, [Reply(tokens=5000)])

    assert provider.requests[0].truncated and report.spent.usd <= 0.01
    if framework is on_agents_sdk:  # It raises on an incomplete reply.
        assert (answer.failure.code, report.status) == ("BUDGET_EXCEEDED_LLM", "stopped")


async def test_a_tool_that_is_down_is_refused_and_a_wrapped_agent_hides_it(framework, provider):
    protocol = on_outage(fallback_action="use_value", target="Nothing.")
    protocol["tools"]["read"]["circuit_breaker"] = {"failures": 1}
    report, _ = await run(framework, provider, protocol, calls("read down", "read a"))

    assert [step.status for step in report.steps if step.kind == "tool"] == ["failed", "refused"]
    assert ("Read a page" not in json.dumps(provider.requests[-1].body["tools"])) == (framework in WRAPPED)


async def test_only_a_wrapped_agent_returns_on_finish(framework, provider):
    report, answer = await run(framework, provider, {"execution": {"max_steps": 1}}, calls("send a"))

    assert report.stopped_by.action == "finish" and isinstance(answer, str) == (framework in WRAPPED)


@pytest.mark.parametrize("action", ["wrap_up", "use_model"])
async def test_only_a_wrapped_agent_has_its_model_call_replaced(framework, provider, monkeypatch, action):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.setenv("OPENAI_API_BASE", f"{provider.url}/v1")
    protocol = {"llm": {"on_failure": [{"code": "LLM_RESPONSE_MALFORMED", "fallback_action": action}]}}
    protocol["llm"]["on_failure"][0] |= {"target": "openai:gpt-4o-mini"} if action == "use_model" else {}
    warns = nullcontext() if framework in WRAPPED else pytest.warns(match=f"{action} cannot be applied")
    with warns, suppress(StepFailed):
        await run(framework, provider, protocol, [Reply(tool=("send", "{text"))])

    assert len(provider.requests) == (2 if framework in WRAPPED else 1)
