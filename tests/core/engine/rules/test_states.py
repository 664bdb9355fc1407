"""Definitions, levels, transitions, states and rules."""

import pytest

from governor import RunStopped
from governor.testing import call
from tests.core.engine.rules.support import DOWN, assert_valid, defining, merged, on_failure

LOOK, PAY = call("look", key="a"), call("pay", amount=1)
TOLD = on_failure("look", "NETWORK_ERROR", retry_policy={"max_attempts": 2})
WORSENING = {
    "failure_states": {
        "transitions": [
            {"from": "RUNNING", "on": "NETWORK_ERROR", "to": "DEGRADED"},
            {"from": "DEGRADED", "on": "NETWORK_ERROR", "to": "BROKEN"},
        ]
    }
}
UNSURE = {
    "rules": [{"after": "look", "when": "result.confidence < 0.6", "consecutive": 2, "raise": "UNSURE"}]
}


def states(**named):
    return {"failure_states": {"states": named}}


def confidences(*values):
    return [{"confidence": value} for value in values]


def test_a_transition_fires_once_for_a_failure_that_was_not_recovered(agent):
    it = agent(merged(TOLD, WORSENING), [LOOK, LOOK, "done"], look=[DOWN, "up", DOWN]).say()
    assert (it.answers, it.report.states) == (["up", "NETWORK_ERROR"], ("DEGRADED",))


def test_a_transition_starts_from_the_runs_state_and_a_new_run_from_running(wrapped):
    it = wrapped(merged(TOLD, WORSENING), [LOOK, LOOK, LOOK, "done", "done"], look=[DOWN]).say()
    assert (it.report.states, it.say().report.state) == (("DEGRADED", "BROKEN"), "RUNNING")


def test_a_fallback_that_cannot_recover_gives_way_to_transitions_and_the_codes_action(wrapped):
    fallback = on_failure("look", "NETWORK_ERROR", fallback_action="use_cached_if_available")
    it = wrapped(
        merged(fallback, WORSENING, defining("NETWORK_ERROR", action="finish")), [LOOK], look=[DOWN]
    ).say()
    assert (it.failures, it.report.states) == ([("NETWORK_ERROR", "finish")], ("DEGRADED",))


def test_a_stand_in_that_fails_too_is_one_step_down_not_two(wrapped):
    fallback = on_failure("look", "NETWORK_ERROR", fallback_action="use_tool", target="backup")
    it = wrapped(merged(fallback, WORSENING), [LOOK, "done"], look=[DOWN], backup=[DOWN]).say()
    assert it.report.states == ("DEGRADED",)


def test_a_state_allows_only_its_tools(agent):
    protocol = merged(TOLD, WORSENING, states(DEGRADED={"allow_tools": ["esc*"]}))
    it = agent(protocol, [PAY, LOOK, [PAY, call("escalate", reason="x")], "done"], look=[DOWN]).say()
    assert it.answers == ["pay 1", "NETWORK_ERROR", "TOOL_CALL_INVALID", "escalate x"]
    assert "DEGRADED" in it.told
    assert "esc*" in it.told


def test_a_final_state_completes_the_run(any_agent):
    protocol = merged({"tools": {"pay": {"enters": "PAID"}}}, states(PAID={"final": True}))
    it = any_agent(protocol, [call("pay", amount="x"), PAY, "next turn"]).say()
    assert (it.report.status, it.report.state, it.answers[-1]) == ("completed", "PAID", "pay 1")
    assert "PAID" in it.output["messages"][-1].content
    assert it.say().messages[-1].content == "next turn"
    assert_valid(it.messages)


def test_a_transition_can_lead_to_a_final_state(agent):
    it = agent(merged(TOLD, WORSENING, states(DEGRADED={"final": True})), [LOOK], look=[DOWN]).say()
    assert (it.report.status, it.report.state, it.answers) == ("completed", "DEGRADED", ["NETWORK_ERROR"])


@pytest.mark.parametrize(
    ("level", "key"), [("FATAL", "on_fatal"), ("ERROR", "on_error"), ("WARNING", "on_warning")]
)
def test_a_level_chooses_the_policy(wrapped, level, key):
    protocol = defining("NETWORK_ERROR", level=level, message="{resource} is down.")
    protocol["failure_states"]["escalation_policy"] = {key: "finish"}
    (failure,) = wrapped(protocol, [LOOK], look=[DOWN]).say().report.failures
    assert (failure.level, failure.action, failure.message) == (level, "finish", "look is down.")


def test_a_rule_needs_its_results_in_a_row(agent):
    results = confidences(0.1, 0.9, 0.1, 0.1)
    it = agent(merged(UNSURE, defining("UNSURE", level="FATAL")), [LOOK, LOOK, LOOK, PAY, LOOK], look=results)
    with pytest.raises(RunStopped, match="UNSURE at look#4"):
        it.say()
    assert_valid(it.messages)


def test_a_rule_counts_within_one_run(wrapped):
    it = wrapped(
        merged(UNSURE, defining("UNSURE")), [LOOK, "done", LOOK, LOOK, "done"], look=confidences(0.1)
    )
    assert it.say().say().answers == ['{"confidence": 0.1}', '{"confidence": 0.1}', "UNSURE"]


def test_a_rule_that_warns_leaves_the_result_and_moves_the_state(wrapped):
    protocol = merged(UNSURE, defining("UNSURE", level="WARNING"))
    protocol["failure_states"]["transitions"] = [{"on": "UNSURE", "to": "CONFUSED"}]
    it = wrapped(protocol, [LOOK, LOOK, "done"], look=confidences(0.1)).say()
    assert (set(it.answers), it.report.state) == ({'{"confidence": 0.1}'}, "CONFUSED")


def test_a_tool_that_is_owed_is_called_even_where_no_model_follows(wrapped):
    protocol = defining("SEEN", action="call_tool", target="escalate", args={"reason": "text"})
    it = wrapped({**protocol, "rules": [{"after": "look", "raise": "SEEN"}]}, [])
    it.drive.invoke(it.gov.wrap(it.tools)[0], {"key": "a"})
    assert it.ran == [("look", "a"), ("escalate", "look a")]
