"""What follows a tool's failure."""

import json

import pytest

from governor import RunStopped
from governor.testing import call
from tests.core.engine.rules.support import DOWN, THREAD, assert_valid, defining, limits, merged, on_failure

LOOK = [call("look", key="a"), "done"]
TWICE = {"max_attempts": 2}


def falling_back(action, **more):
    return on_failure("look", "NETWORK_ERROR", fallback_action=action, **more)


def test_an_exception_that_the_protocol_does_not_name_goes_on(agent):
    it = agent(on_failure("look", "TIMEOUT", retry_policy=TWICE), LOOK, look=[DOWN])
    with pytest.raises(ConnectionError) as caught:
        it.say()
    assert caught.value is DOWN
    assert (it.failures, it.report.status) == ([("NETWORK_ERROR", "raise")], "failed")


@pytest.mark.parametrize("action", ["retry_or_degrade", "continue_with_log"])
def test_the_model_is_told_of_the_failure(agent, action):
    it = agent(falling_back(action), LOOK, look=[DOWN]).say()
    assert (it.answers, it.failures) == (["NETWORK_ERROR"], [("NETWORK_ERROR", action)])
    assert "no route" in it.told


def test_continue_with_log_keeps_a_result_but_lets_no_refused_call_run(wrapped):
    protocol = limits("look", ensures="false", max_calls=1)
    protocol["failure_states"] = {"escalation_policy": {"on_error": "continue_with_log"}}
    it = wrapped(protocol, [call("look", key="b"), *LOOK]).say()
    assert (it.answers, it.ran) == (["look b", "TOOL_CALL_INVALID"], [("look", "b")])


def test_retries_back_off_and_then_the_fallback_recovers(agent):
    policy = {"max_attempts": 3, "backoff_seconds": 1, "backoff_factor": 3}
    protocol = falling_back("use_value", target="unknown", retry_policy=policy)
    protocol["failure_states"] = {"transitions": [{"on": "NETWORK_ERROR", "to": "DEGRADED"}]}
    it = agent(protocol, LOOK, look=[DOWN]).say()
    assert [action for _, action in it.failures] == ["retry", "retry", "use_value"]
    assert [int(seconds) for seconds in it.clock.slept] == [1, 3]
    assert (it.answers, it.report.state) == (["unknown"], "RUNNING")


def test_stop_and_report_answers_every_call_and_raises(any_agent):
    script = [[call("look", key="a"), call("pay", amount=1)], "next turn"]
    it = any_agent(falling_back("stop_and_report"), script, look=[DOWN])
    with pytest.raises(RunStopped) as stop:
        it.say()
    assert (stop.value.failure.code, stop.value.report.status) == ("NETWORK_ERROR", "stopped")
    assert it.say("again").messages[-1].content == "next turn"
    assert_valid(it.messages)


def test_finish_returns_the_state_with_a_last_message(any_agent):
    it = any_agent(falling_back("finish"), LOOK, look=[DOWN]).say()
    last = it.output["messages"][-1]
    assert (last.type, "no route" in last.content, it.report.status) == ("ai", True, "stopped")
    assert (it.messages, it.graph.get_state(THREAD).next) == (it.output["messages"], ())
    assert it.say("again").messages[-1].content == "done"
    assert_valid(it.messages)


def test_use_tool_stands_in_under_its_own_rules(agent):
    protocol = merged(falling_back("use_tool", target="backup"), limits("backup", max_calls=1))
    it = agent(protocol, [call("look", key="b"), *LOOK], look=[DOWN]).say()
    assert it.answers == ["backup b", "NETWORK_ERROR"]
    assert_valid(it.messages)


def test_use_tool_takes_arguments_of_its_own(wrapped):
    protocol = falling_back("use_tool", target="escalate", args={"reason": "failure.code + ' ' + args.key"})
    assert wrapped(protocol, LOOK, look=[DOWN]).say().answers == ["escalate NETWORK_ERROR a"]


def test_tools_that_stand_in_for_each_other_do_not_loop(wrapped):
    back = on_failure("backup", "NETWORK_ERROR", fallback_action="use_tool", target="look")
    it = wrapped(
        merged(falling_back("use_tool", target="backup"), back), LOOK, look=[DOWN], backup=[DOWN]
    ).say()
    assert (it.answers, len(it.ran)) == (["NETWORK_ERROR"], 2)


def test_use_value_must_meet_the_output_contract(wrapped):
    protocol = merged(
        falling_back("use_value", target=7), {"tools": {"look": {"spec": {"output": {"type": "array"}}}}}
    )
    assert wrapped(protocol, LOOK, look=[DOWN]).say().answers == ["NETWORK_ERROR"]


def test_the_cache_gives_a_stale_result_for_the_same_arguments_while_it_is_young(agent):
    protocol = merged(
        falling_back("use_cached_if_available"), {"tools": {"look": {"cache": {"max_age_seconds": 60}}}}
    )
    it = agent(protocol, [*LOOK, call("look", key="b"), *LOOK, *LOOK], look=["fresh", DOWN])
    it.say().clock.advance(50)
    it.say().clock.advance(50)
    fresh, other, stale, old = it.say().answers
    assert (fresh, other, old) == ("fresh", "NETWORK_ERROR", "NETWORK_ERROR")
    assert json.loads(stale) == {"stale": True, "age_seconds": 50, "data": "fresh"}


@pytest.mark.parametrize(
    ("scope", "tenant", "shared"),
    [("thread", "a", False), ("task", "b", True), ("tenant", "a", True), ("tenant", "b", False)],
)
def test_another_thread_sees_the_cache_only_within_its_scope(wrapped, scope, tenant, shared):
    protocol = merged(
        falling_back("use_cached_if_available"), {"tools": {"look": {"cache": {"scope": scope}}}}
    )
    it = wrapped(protocol, LOOK * 2, look=["fresh", DOWN])
    for thread, label in enumerate(["a", tenant]):
        it.config = {"configurable": {"thread_id": thread, "governor_labels": {"tenant": label}}}
        it.say()
    assert ("fresh" in it.answers[0]) == shared


def test_pause_and_continue_waits_before_the_model_is_told(agent):
    it = agent(falling_back("pause_and_continue", backoff_seconds=7), LOOK, look=[DOWN]).say()
    assert (it.clock.slept, it.answers) == ([7], ["NETWORK_ERROR"])


def test_unreachable_arguments_are_refused_until_the_run_ends(agent):
    script = [call("look", key="a"), call("look", key="b"), *LOOK, *LOOK]
    it = agent(falling_back("mark_unreachable_and_continue"), script, look=[DOWN, "up"]).say()
    assert it.answers == ["NETWORK_ERROR", "up", "TOOL_UNAVAILABLE"]
    assert it.say().answers[-1] == "up"


def test_call_tool_comes_next_whatever_the_model_would_choose(any_agent):
    protocol = falling_back("call_tool", target="escalate", args={"reason": "failure.code"})
    it = any_agent(protocol, LOOK, look=[DOWN]).say()
    assert it.ran == [("look", "a"), ("escalate", "NETWORK_ERROR")]
    assert it.messages[-1].content == "done"
    assert_valid(it.messages)


def test_each_of_two_parallel_failures_gets_its_own_call_tool(wrapped):
    first = falling_back("call_tool", target="escalate", args={"reason": "'look'"})
    second = on_failure(
        "pay", "NETWORK_ERROR", fallback_action="call_tool", target="backup", args={"key": "'pay'"}
    )
    script = [[call("look", key="a"), call("pay", amount=1)], "done"]
    it = wrapped(merged(first, second), script, look=[DOWN], pay=[DOWN]).say()
    assert sorted(it.ran[2:]) == [("backup", "pay"), ("escalate", "look")]


def test_a_call_tool_whose_target_fails_does_not_loop(wrapped):
    protocol = defining("NETWORK_ERROR", action="call_tool", target="escalate", args={"reason": "'down'"})
    it = wrapped(protocol, LOOK, look=[DOWN], escalate=[DOWN]).say()
    assert it.answers == ["NETWORK_ERROR", "NETWORK_ERROR"]


def test_a_tool_invoked_by_itself_stops_too(wrapped, drive):
    it = wrapped(falling_back("stop_and_report"), [], look=[DOWN])
    for given in ({"key": "a"}, call("look", key="a") | {"id": "1"}):
        with pytest.raises(RunStopped, match="NETWORK_ERROR"):
            drive.invoke(it.gov.wrap(it.tools[0]), given)
