"""Shadow mode changes nothing, and records what enforcement would have done."""

import threading
import time

import pytest
from langchain.agents import create_agent

from governor import Governor
from governor.testing import ScriptedModel, call
from tests.core.engine.rules.support import (
    DOWN,
    Agent,
    defining,
    hand_built,
    limits,
    make_tools,
    merged,
    on_failure,
)
from tests.support.openai_server import Reply

LOOK, PAY = call("look", key="a"), call("pay", amount=5)
SCRIPT = [LOOK, [LOOK, PAY], PAY, "That is all done now, and nothing is left over."]
FOUND = [[{"url": "https://example.org"}, {"url": "https://example.com"}]]
SHADOW = {"mode": "shadow"}
TOLD, STOP = "retry_or_degrade", "stop_and_report"
TOP_UP = defining("BUDGET_EXCEEDED", action="ask_human")
RETRY = on_failure("pay", "OUTPUT_INVALID", retry_policy={})
RULE = {"rules": [{"after": "look", "raise": "SEEN"}]}


def pay(**entry):
    return {"tools": {"pay": entry}}


def spending(**allocations):
    return {"budget": {"allocations": allocations}}


def entering(**state):
    return {"tools": {"look": {"enters": "SEEN"}}, "failure_states": {"states": {"SEEN": state}}}


RULES = {
    "max_steps": ({"execution": {"max_steps": 1}}, "MAX_ITERATIONS_REACHED", "finish"),
    "max_refusals": (
        {**limits("*", max_calls=0), "execution": {"max_refusals": 1}},
        "TOO_MANY_REFUSALS",
        STOP,
    ),
    "max_tokens": ({"budget": {"max_tokens": 5}}, "BUDGET_EXCEEDED_LLM", STOP),
    "no price": ({"budget": {"total": 1}}, "PRICE_UNKNOWN", STOP),
    "tool cost": (spending(tool={"pay": {"cost_per_call": 1, "total": 1}}), "BUDGET_EXCEEDED_TOOL", STOP),
    "clamp": (spending(llm={"max_output_tokens": 8}), "OUTPUT_CLAMPED", "continue_with_log"),
    "top-up": ({**TOP_UP, "budget": {"max_tokens": 5}}, "BUDGET_EXCEEDED_LLM", "ask_human"),
    "unlisted": ({"unlisted_tools": "deny"}, "TOOL_CALL_INVALID", TOLD),
    "input": (pay(spec={"input": {"required": ["to"]}}), "TOOL_CALL_INVALID", TOLD),
    "output": (pay(spec={"output": {"type": "array"}}), "OUTPUT_INVALID", TOLD),
    "error_when": (pay(error_when="true"), "EXECUTION_ERROR", TOLD),
    "max_calls": (limits("pay", max_calls=1), "TOOL_CALL_INVALID", TOLD),
    "max_repeats": (limits("pay", max_repeats=1), "LOOP_DETECTED", TOLD),
    "rate_limit": (limits("pay", rate_limit="1/minute"), "RATE_LIMITED", TOLD),
    "after": (limits("look", after=["pay"]), "TOOL_CALL_INVALID", TOLD),
    "grounded": (limits("pay", grounded=["amount"]), "TOOL_CALL_INVALID", TOLD),
    "requires": (limits("pay", requires="false"), "TOOL_CALL_INVALID", TOLD),
    "ensures": (limits("pay", ensures="false"), "OUTPUT_INVALID", TOLD),
    "approval": (limits("pay", approval=True), "APPROVAL_NEEDED", "ask_human"),
    "allow_tools": (entering(allow_tools=[]), "TOOL_CALL_INVALID", TOLD),
    "retry": (merged(limits("pay", ensures="false"), RETRY), "OUTPUT_INVALID", "retry"),
    "call_tool": ({**RULE, **defining("SEEN", action="call_tool", target="escalate")}, "SEEN", "call_tool"),
}


def observed(drive, govern):
    """All that the caller, the model and the tools can see of a run."""
    model, ran = ScriptedModel(SCRIPT), []
    graph = govern(model, make_tools(ran, look=FOUND))
    chunks = drive.stream(graph, {"messages": [("user", "hello")]}, stream_mode=["values", "messages"])
    states = [[each.content for each in chunk["messages"]] for mode, chunk in chunks if mode == "values"]
    tokens = sorted(str(chunk[0].content) for mode, chunk in chunks if mode == "messages")
    return (
        states,
        tokens,
        sorted(ran),
        [([m.content for m in each.messages], each.kwargs) for each in model.requests],
    )


def shadowed(drive, protocol):
    it = Agent(drive, "wrap", {**protocol, **SHADOW}, [])
    assert observed(drive, lambda *parts: it.gov.wrap(create_agent(*parts))) == observed(drive, create_agent)
    assert (it.report.status, it.clock.slept) == ("completed", [])
    return it


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_changes_nothing_and_is_recorded(drive, rule):
    protocol, code, action = RULES[rule]
    failures = shadowed(drive, protocol).report.failures
    assert (code, action, True) in [(each.code, each.action, each.shadow) for each in failures]


def test_results_are_not_filtered_and_a_final_state_ends_nothing(drive):
    it = shadowed(drive, merged(limits("look", allowed_domains=["example.org"]), entering(final=True)))
    assert it.report.failures[0].shadow


@pytest.mark.parametrize("way", ["middleware", "graph", "agent"])
def test_all_the_rules_at_once_change_nothing(drive, way):
    gov = Governor(merged(*(protocol for protocol, *_ in RULES.values()), SHADOW), store="memory://")
    governed = {
        "middleware": lambda *parts: create_agent(*parts, middleware=[gov.middleware()]),
        "graph": lambda *parts: gov.wrap(hand_built(*parts)),
        "agent": gov.agent,
    }
    assert observed(drive, governed[way]) == observed(drive, hand_built if way == "graph" else create_agent)


def test_an_exception_goes_on_and_its_fallback_is_recorded(agent):
    protocol = on_failure("look", "NETWORK_ERROR", fallback_action="use_tool", target="backup")
    it = agent({**protocol, **SHADOW}, SCRIPT, look=[DOWN])
    with pytest.raises(ConnectionError):
        it.say()
    assert (it.ran, it.failures) == ([("look", "a")], [("NETWORK_ERROR", "use_tool")])


def test_no_call_is_cut_short_or_kept_waiting(wrapped):
    protocol = merged(
        limits("look", timeout_seconds=0.01, max_concurrent=1), {"execution": {"timeout_seconds": 60}}
    )

    both = threading.Barrier(2)

    def slow(key):
        both.wait(10)
        it.clock.advance(40)
        time.sleep(0.02)
        return "found"

    it = wrapped({**protocol, **SHADOW}, [[LOOK, LOOK], "done"], look=slow)
    assert it.say().answers == ["found", "found"]
    assert {code for code, _ in it.failures} == {"TIMEOUT", "RATE_LIMITED", "RUN_TIMEOUT"}


def test_a_provider_gets_the_same_requests(drive, openai_server):
    protocol = merged(
        SHADOW,
        {"budget": {"total": "0.0001"}},
        {"llm": {"on_failure": [{"code": "RATE_LIMITED", "fallback_action": "finish"}]}},
    )
    replies = [Reply("busy", status=429, headers={"retry-after-ms": "1"}), LOOK, "done"]
    bare, governed = openai_server(replies), openai_server(replies)
    Agent(drive, lambda gov, *parts: create_agent(*parts[:2]), {}, bare.model(streaming=True)).say()
    Agent(drive, "wrap", protocol, governed.model(streaming=True)).say()
    assert governed.requests == bare.requests
