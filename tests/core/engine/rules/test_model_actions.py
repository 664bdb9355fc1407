"""What follows a model's failure."""

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from pydantic import BaseModel

from governor import RunStopped, StepFailed
from governor.testing import ScriptedModel, call
from tests.core.engine.rules.support import DOWN, Agent, assert_valid, chain, defining, limits, merged
from tests.support.openai_server import Reply

BROKEN = {"name": "look", "args": '{"key": "a'}
ESCALATE = {"target": "escalate", "args": {"reason": "failure.code"}}
HANDING_OVER = {
    "tools": {"escalate": {"enters": "OVER"}},
    "failure_states": {"states": {"OVER": {"final": True}}},
}


class Verdict(BaseModel):
    score: int


def llm(code, **rule):
    return {"llm": {"on_failure": [{"code": code, **rule}]}}


@pytest.mark.parametrize("action", ["retry_or_degrade", "continue_with_log"])
def test_a_failure_that_nothing_recovers_is_raised_as_it_was(agent, action):
    it = agent(llm("NETWORK_ERROR", retry_policy={"max_attempts": 2}, fallback_action=action), [DOWN, DOWN])
    with pytest.raises(ConnectionError):
        it.say()
    assert it.failures == [("NETWORK_ERROR", "retry"), ("NETWORK_ERROR", action)]


def test_use_model_follows_the_retries(agent, openai_server):
    busy = Reply("busy", status=429, headers={"retry-after": "3"})
    server = openai_server([busy, busy, call("look", key="a"), "done"])
    rule = {
        "retry_policy": {"max_attempts": 2},
        "fallback_action": "use_model",
        "target": "openai:gpt-4o-mini",
    }
    it = agent(llm("RATE_LIMITED", **rule), server.model()).say()
    assert [request["model"] for request in server.requests] == ["gpt-4o", "gpt-4o", "gpt-4o-mini", "gpt-4o"]
    assert (it.clock.slept, it.answers) == ([3], ["look a"])


def test_use_model_does_not_get_round_a_limit(wrapped):
    protocol = llm("BUDGET_EXCEEDED", fallback_action="use_model", target="spare")
    it = wrapped({**protocol, "budget": {"allocations": {"llm": {"max_calls": 1}}}}, [call("look", key="a")])
    spare = it.gov.wrap(ScriptedModel(["done"], model="spare"))
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        it.say()
    assert spare.requests == []


def test_use_value_is_the_reply(agent):
    it = agent(llm("NETWORK_ERROR", fallback_action="use_value", target="Try later."), [DOWN]).say()
    assert (it.messages[-1].content, it.report.status) == ("Try later.", "completed")


def test_stop_and_report(any_agent):
    it = any_agent(llm("NETWORK_ERROR", fallback_action="stop_and_report"), [DOWN, "done"])
    with pytest.raises(RunStopped, match="NETWORK_ERROR"):
        it.say()
    assert it.say().messages[-1].content == "done"


def test_finish(any_agent):
    it = any_agent(llm("NETWORK_ERROR", fallback_action="finish"), [DOWN]).say()
    assert "no route" in it.output["messages"][-1].content
    assert it.report.status == "stopped"


def test_a_reply_that_cannot_be_parsed_is_recorded_and_left_alone(agent, openai_server):
    it = agent({}, openai_server([BROKEN, "done"]).model()).say()
    assert it.failures == [("LLM_RESPONSE_MALFORMED", "continue_with_log")]
    assert it.messages[1].invalid_tool_calls


def test_a_reply_that_cannot_be_parsed_is_asked_for_again(agent, openai_server):
    it = agent(llm("LLM_RESPONSE_MALFORMED", retry_policy={}), openai_server([BROKEN, "done"]).model()).say()
    assert [message.content for message in it.messages] == ["hello", "done"]


def test_a_reply_that_stays_broken_fails_the_step(agent, openai_server):
    it = agent(
        llm("LLM_RESPONSE_MALFORMED", retry_policy={"max_attempts": 2}), openai_server([BROKEN] * 2).model()
    )
    with pytest.raises(StepFailed, match="LLM_RESPONSE_MALFORMED"):
        it.say()


def test_a_reply_that_cannot_be_parsed_can_hand_over(any_agent, openai_server):
    protocol = merged(defining("LLM_RESPONSE_MALFORMED", action="call_tool", **ESCALATE), HANDING_OVER)
    it = any_agent(protocol, openai_server([BROKEN]).model()).say()
    assert it.ran == [("escalate", "LLM_RESPONSE_MALFORMED")]
    assert (it.report.status, it.report.state) == ("completed", "OVER")
    assert_valid(it.messages)


@pytest.mark.parametrize("bad", ["no JSON", '{"score": "high"}'])
@pytest.mark.parametrize("asked_by", ["chain", "agent"])
def test_structured_output_that_does_not_parse_is_asked_for_again(drive, openai_server, asked_by, bad):
    def way(gov, model, tools, saver):
        if asked_by == "agent":
            return gov.wrap(create_agent(model, response_format=ProviderStrategy(Verdict)))
        judge = gov.wrap(model).with_structured_output(Verdict)
        return gov.wrap(
            chain(("judge", lambda state: {"structured_response": judge.invoke("rate")}), state=dict)
        )

    model = openai_server([bad, '{"score": 3}']).model()
    it = Agent(drive, way, llm("LLM_RESPONSE_MALFORMED", retry_policy={}), model).say()
    assert (it.output["structured_response"], it.failures) == (
        Verdict(score=3),
        [("LLM_RESPONSE_MALFORMED", "retry")],
    )


def test_structured_output_by_tool_that_does_not_parse_has_the_same_code(drive):
    def way(gov, model, tools, saver):
        return gov.wrap(create_agent(model, response_format=ToolStrategy(Verdict, handle_errors=False)))

    it = Agent(drive, way, defining("LLM_RESPONSE_MALFORMED", level="FATAL"), [call("Verdict", score="high")])
    with pytest.raises(RunStopped, match="LLM_RESPONSE_MALFORMED"):
        it.say()


def test_max_steps_ends_the_run_even_after_a_call_tool(agent):
    protocol = defining("MAX_ITERATIONS_REACHED", action="call_tool", **ESCALATE)
    it = agent({**protocol, "execution": {"max_steps": 1}}, [call("look", key="a")]).say()
    assert it.answers == ["look a", "escalate MAX_ITERATIONS_REACHED"]
    assert (len(it.model.requests), it.report.status) == (1, "stopped")


def test_max_refusals_counts_turns_in_a_row_in_which_nothing_ran(any_agent):
    refused, unknown, good = call("pay", amount=1), call("nothing"), call("look", key="a")
    protocol = {**limits("pay", requires="false"), "execution": {"max_refusals": 2}}
    it = any_agent(protocol, [refused, [refused, good], [refused, refused], [unknown, refused], "done"])
    with pytest.raises(RunStopped, match="TOO_MANY_REFUSALS"):
        it.say()
    assert len(it.model.requests) == 4
    assert_valid(it.say().messages)
