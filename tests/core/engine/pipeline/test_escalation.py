"""`definitions` and `escalation_policy` decide what follows a failure."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from governor import RunStopped, StepFailed
from governor.testing import ScriptedModel, call
from tests.core.engine.pipeline.builders import (
    HELLO,
    Body,
    agent,
    answers,
    failures,
    govern,
    line,
    thread,
    told,
)

SPECS = {"tools": {"find": {"spec": {"output": {"type": "array"}}}}}


def defining(base, **definition):
    return govern(base | {"failure_states": {"definitions": [definition]}})


def by_way(way, action, base, code):
    """A Governor under which the ERROR `code` is followed by `action`, said in one of several ways."""
    level = {"on_fatal": "FATAL", "on_warning": "WARNING"}.get(way)
    definition = {"code": code, "level": level, "action": action if way == "definition" else None}
    policy = {} if way == "definition" else {way: action}
    return govern(base | {"failure_states": {"definitions": [definition], "escalation_policy": policy}})


WAYS = ["definition", "on_fatal", "on_error", "on_warning"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("action", "answer"), [("retry_or_degrade", "OUTPUT_INVALID"), ("continue_with_log", "no list")]
)
def test_the_run_goes_on(drive, way, action, answer):
    gov = by_way(way, action, SPECS, "OUTPUT_INVALID")
    state = drive.invoke(agent(gov, [call("find")], [Body("no list").tool("find")]), HELLO)
    assert (told(state), state["messages"][-1].text) == ([answer], "Done")
    assert (gov.report("last").status, failures(gov)) == ("completed", [("OUTPUT_INVALID", action)])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("action", ["stop_and_report", "finish"])
def test_the_run_ends_with_every_call_answered_and_the_thread_goes_on(drive, way, action):
    gov = by_way(way, action, SPECS, "OUTPUT_INVALID")
    model = ScriptedModel([[call("find"), call("look")], "Next turn"])
    governed = agent(
        gov, model, [Body("no list").tool("find"), Body().tool("look")], checkpointer=InMemorySaver()
    )
    if action == "finish":
        assert "output contract" in drive.invoke(governed, HELLO, thread("1"))["messages"][-1].text
    else:
        with pytest.raises(RunStopped, match="OUTPUT_INVALID at find#1"):
            drive.invoke(governed, HELLO, thread("1"))
    report = gov.report("last")
    assert (report.status, report.stopped_by.action, len(model.requests)) == ("stopped", action, 1)

    state = drive.invoke(governed, HELLO, thread("1"))
    assert (len(told(state)), told(state)[0]) == (2, "OUTPUT_INVALID")
    assert state["messages"][-1].text == "Next turn"


@pytest.mark.parametrize(
    ("action", "outcome"),
    [
        ("retry_or_degrade", StepFailed),
        ("stop_and_report", RunStopped),
        ("finish", {"n": 1}),
        ("continue_with_log", {"n": 1, "text": "last"}),
    ],
)
def test_what_follows_a_nodes_exception(drive, action, outcome):
    gov = defining({}, code="EXECUTION_ERROR", action=action)
    graph = gov.wrap(line(first=Body({"n": 1}), broken=Body(ValueError()), last=Body({"text": "last"})))
    if isinstance(outcome, dict):
        assert drive.invoke(graph, {}) == outcome
    else:
        with pytest.raises(outcome, match="EXECUTION_ERROR at broken#1"):
            drive.invoke(graph, {})
    assert failures(gov) == [("EXECUTION_ERROR", action)]


def test_no_action_lets_a_refused_call_run(drive):
    look = Body()
    gov = defining({"unlisted_tools": "deny"}, code="TOOL_CALL_INVALID", action="continue_with_log")
    assert told(drive.invoke(agent(gov, [call("look")], [look.tool("look")]), HELLO)) == ["TOOL_CALL_INVALID"]
    assert look.calls == []


def test_a_spent_budget_is_not_passed_by_lowering_its_level(drive):
    model = ScriptedModel(["Fine"])
    gov = defining({"budget": {"max_tokens": 10}}, code="BUDGET_EXCEEDED", level="WARNING")
    with pytest.raises(StepFailed, match="BUDGET_EXCEEDED_LLM"):
        drive.invoke(agent(gov, model), HELLO)
    assert model.requests == []


def test_a_definition_words_the_failure(drive):
    gov = defining(SPECS, code="OUTPUT_INVALID", message="Do not trust {resource}.")
    [answer] = answers(drive.invoke(agent(gov, [call("find")], [Body().tool("find")]), HELLO))
    assert answer["error_message"] == gov.report("last").failures[0].message == "Do not trust find."


def test_a_definition_takes_up_an_exception_but_a_policy_alone_does_not(drive):
    tools = [Body(ConnectionError()).tool("find")]
    gov = defining({}, code="NETWORK_ERROR", level="ERROR")
    assert told(drive.invoke(agent(gov, [call("find")], tools), HELLO)) == ["NETWORK_ERROR"]
    gov = govern({"failure_states": {"escalation_policy": {"on_error": "finish"}}})
    with pytest.raises(ConnectionError):
        drive.invoke(agent(gov, [call("find")], tools), HELLO)


def test_retries_and_the_fallback_come_before_the_codes_action(drive):
    rule = {
        "code": "TIMEOUT",
        "retry_policy": {"max_attempts": 2},
        "fallback_action": "use_cached_if_available",
    }
    gov = defining({"tools": {"find": {"on_failure": [rule]}}}, code="TIMEOUT", level="FATAL")
    with pytest.raises(RunStopped):
        drive.invoke(
            agent(gov, [call("find", q=q) for q in "aab"], [Body("ok", TimeoutError()).tool("find")]), HELLO
        )
    assert [action for _, action in failures(gov)] == [
        "retry",
        "use_cached_if_available",
        "retry",
        "stop_and_report",
    ]


@pytest.mark.parametrize("given", [{}, call("find") | {"id": "1"}], ids=["arguments", "tool call"])
def test_a_stop_is_raised_however_the_tool_was_called(drive, given):
    gov = defining(SPECS, code="OUTPUT_INVALID", level="FATAL")
    find = gov.wrap(Body().tool("find"))
    with pytest.raises(RunStopped, match="OUTPUT_INVALID"):
        drive.invoke(find, given)
    with pytest.raises(RunStopped, match="OUTPUT_INVALID"), gov.run():
        drive.invoke(find, given)


def test_a_stop_that_a_node_swallows_still_ends_the_run(drive):
    gov, last = defining(SPECS, code="OUTPUT_INVALID", level="FATAL"), Body({})
    find = gov.wrap(Body().tool("find"))

    def careless(state):
        try:
            return {"text": find.invoke({})}
        except Exception:
            return {"text": "never mind"}

    with pytest.raises(RunStopped, match="OUTPUT_INVALID"):
        drive.invoke(gov.wrap(line(careless=careless, last=last)), {})
    assert last.calls == []
