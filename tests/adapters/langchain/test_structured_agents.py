"""An agent with a `response_format` ends properly, whatever its model answers."""

import json
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentState, ModelRetryMiddleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from pydantic import BaseModel

from governor import RunStopped, StepFailed
from governor.testing import ScriptedModel, call
from tests.adapters.langchain import ways
from tests.adapters.langchain.test_return_direct import look
from tests.core.engine.arguments.parts import make, own_agent
from tests.core.engine.rules.support import THREAD, assert_valid, chain, defining, limits, merged


class Rating(BaseModel):
    stars: int


def by_tool(stars):
    return call("Rating", stars=stars)


def by_text(stars):
    return json.dumps({"stars": stars})


def inside_wrapped(gov, model, tools, checkpointer, **options):
    return gov.wrap(
        chain(("inner", create_agent(model, tools, **options)), state=AgentState, checkpointer=checkpointer)
    )


def inside_unwrapped(gov, model, tools, checkpointer, **options):
    return chain(
        ("inner", ways.agent(gov, model, tools, **options)), state=AgentState, checkpointer=checkpointer
    )


STRATEGIES = {"tool": (ToolStrategy(Rating), by_tool), "provider": (ProviderStrategy(Rating), by_text)}
WAYS = [ways.agent, ways.middleware, own_agent, inside_wrapped, inside_unwrapped]
every_way = pytest.mark.parametrize("way", [*WAYS, ways.model_and_tools])
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
FINISHING = {"budget": {"max_tokens": 2000}, "failure_states": {"escalation_policy": {"on_fatal": "finish"}}}
TOO_LONG = "word " * 3000


def rater(drive, protocol, script, *tools, way=ways.agent, strategy="tool", **options):
    """A script's numbers and other words become answers in the strategy's form."""
    response_format, write = STRATEGIES[strategy]
    script = [each if isinstance(each, dict) else write(each) for each in script]
    model = ScriptedModel(script, max_tokens=50, repeat=True)
    return make(
        drive,
        {"task": "rate", **protocol},
        model,
        *tools,
        way=partial(way, response_format=response_format, **options),
    )


def malformed(**rule):
    return {"llm": {"on_failure": [{"code": "LLM_RESPONSE_MALFORMED", **rule}]}}


@pytest.mark.parametrize("way", WAYS)
@every_strategy
@pytest.mark.parametrize("tools", [(), (look,)], ids=["no tools", "tools"])
def test_a_turn_that_is_finished_does_not_return_the_last_response(drive, way, strategy, tools):
    agent = rater(drive, FINISHING, [4], *tools, way=way, strategy=strategy)
    assert agent.say().output["structured_response"] == Rating(stars=4)
    assert agent.say(TOO_LONG).output["structured_response"] is None
    assert agent.graph.get_state(THREAD).values["structured_response"] is None
    assert [each.type for each in agent.messages[-2:]] == ["human", "ai"]
    assert "max_tokens" in agent.messages[-1].text


def test_a_turn_that_is_stopped_leaves_no_response_on_the_thread(drive):
    agent = rater(drive, {"budget": {"max_tokens": 2000}}, [4]).say()
    with pytest.raises(RunStopped):
        agent.say(TOO_LONG)
    assert agent.graph.get_state(THREAD).values["structured_response"] is None


def test_a_react_agent_that_reaches_its_step_limit_returns_no_response(drive):
    model = ScriptedModel(["Good.", by_tool(4), call("look"), call("look")])
    way = partial(ways.react_agent, response_format=Rating)
    agent = make(drive, {"task": "rate", "execution": {"max_steps": 2}}, model, look, way=way)
    assert agent.say().output["structured_response"] == Rating(stars=4)
    *_, updates, values = drive.stream(
        agent.graph, {"messages": "Again."}, THREAD, stream_mode=["updates", "values"]
    )
    assert values[1]["structured_response"] is updates[1]["agent"]["structured_response"] is None
    assert_valid(agent.messages)


def test_a_response_of_the_turn_itself_is_kept_when_it_is_finished(drive):
    protocol = merged(limits("look", requires="false"), defining("TOOL_CALL_INVALID", action="finish"))
    model = ScriptedModel([by_tool(4), [by_tool(2), call("look")]])
    agent = make(drive, protocol, model, look, way=partial(ways.agent, response_format=ToolStrategy(Rating)))
    assert agent.say().say().output["structured_response"] == Rating(stars=2)


@every_way
@every_strategy
def test_an_invalid_answer_is_retried(drive, way, strategy):
    agent = rater(drive, malformed(retry_policy={}), ["many", 4], way=way, strategy=strategy).say()
    assert agent.output["structured_response"] == Rating(stars=4)
    assert agent.failures == [("LLM_RESPONSE_MALFORMED", "retry")]


@every_strategy
def test_use_value_gives_a_structured_response(drive, strategy):
    agent = rater(
        drive, malformed(fallback_action="use_value", target={"stars": 0}), ["many"], strategy=strategy
    )
    assert agent.say().output["structured_response"] == Rating(stars=0)
    assert_valid(agent.messages)


def test_the_agents_own_correction_goes_on_where_the_protocol_is_silent(drive):
    agent = rater(drive, {}, ["many", "4"]).say()
    assert agent.output["structured_response"] == Rating(stars=4)
    assert agent.failures == [("LLM_RESPONSE_MALFORMED", "continue_with_log")]


@every_way
def test_invalid_answers_in_a_row_count_as_refusals(drive, way):
    agent = rater(
        drive, {"execution": {"max_refusals": 3}}, ["a", "b", call("look"), "c", "d", "e"], look, way=way
    )
    with pytest.raises(RunStopped, match="answer was invalid in 3 model turns"):
        agent.say()
    assert len(agent.model.requests) == 6


def test_replies_with_no_answer_at_all_count_too(drive):
    way = partial(ways.agent, response_format=ToolStrategy(Rating))
    agent = make(drive, {"task": "rate"}, ScriptedModel(lambda messages: "Very good!"), way=way)
    with pytest.raises(RunStopped, match="max_refusals"):
        agent.say()
    assert len(agent.model.requests) == 10


@every_way
@pytest.mark.parametrize("name", ["*", "Rating"])
@pytest.mark.filterwarnings("ignore:tools")
def test_the_same_invalid_answer_is_a_loop(drive, way, name):
    agent = rater(drive, limits(name, max_repeats=2), ["a", "b", "a", "a"], way=way)
    with pytest.raises(StepFailed, match="same invalid Rating 3 times") as failed:
        agent.say()
    assert (failed.value.failure.code, len(agent.model.requests)) == ("LOOP_DETECTED", 4)


def test_a_provider_strategy_that_middleware_retries_is_a_loop_too(drive):
    retry = ModelRetryMiddleware(max_retries=50, initial_delay=0, jitter=False)
    agent = rater(drive, {"execution": {"max_refusals": 3}}, ["a"], strategy="provider", middleware=[retry])
    with pytest.raises(RunStopped, match="max_refusals"):
        agent.say()
    assert len(agent.model.requests) == 3


def test_shadow_mode_only_records_the_loop(drive):
    agent = rater(drive, {"mode": "shadow", **limits("*", max_repeats=1)}, ["a", "a", 4]).say()
    assert agent.output["structured_response"] == Rating(stars=4)
    assert "LOOP_DETECTED" in dict(agent.failures)
