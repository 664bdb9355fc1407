"""A tool with `return_direct` ends the agent only if it has a result of its own."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException, tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from governor import Governor
from governor.testing import ScriptedModel, call
from tests.adapters.langchain import ways
from tests.adapters.langchain.graphs import react
from tests.adapters.langchain.parts import executor
from tests.core.engine.arguments.parts import make, own_agent, own_code
from tests.core.engine.rules.support import REJECT, assert_valid, limits, on_failure

NO_DRAFTS = limits("answer", requires="args.text != 'draft'")
SCRIPT = [call("answer", text="draft"), call("answer", text="final"), "unused"]


@tool(return_direct=True)
def answer(text: str) -> str:
    """Answers the user."""
    if text == "offline":
        raise ConnectionError
    if text == "wrong":
        raise ToolException("no such answer")
    return text


@tool
def look() -> str:
    """Looks."""
    return "seen"


def react_with_parts(gov, model, tools, **options):
    return react(gov.wrap(model), gov.wrap(tools), **options)


def react_with_one_task(gov, model, tools, **options):
    return gov.wrap(react(model, tools, version="v1", **options))


PREBUILT = [way for way in ways.WAYS if way not in (ways.graph, ways.decorators)]
every_way = pytest.mark.parametrize(
    "way", [*PREBUILT, own_agent, own_code, react_with_parts, react_with_one_task]
)


@every_way
def test_a_refused_call_goes_back_to_the_model(drive, way):
    agent = make(drive, NO_DRAFTS, SCRIPT, answer, way=way).say()
    assert (agent.answers, len(agent.model.requests)) == (["TOOL_CALL_INVALID", "final"], 2)


@every_way
def test_a_rejected_call_goes_back_to_the_model_beside_another_call(drive, way):
    script = [[call("answer", text="draft"), call("look")], "Sorry."]
    agent = (
        make(drive, limits("answer", approval=True), by_turn(script), answer, look, way=way)
        .say()
        .decide(REJECT)
    )
    assert agent.messages[-1].content == "Sorry."
    assert_valid(agent.messages)


def by_turn(script):
    return ScriptedModel(lambda messages: script[sum(each.type == "ai" for each in messages)])


def test_a_failure_that_the_protocol_reports_goes_back_to_the_model(drive):
    script = [call("answer", text="offline"), "Sorry."]
    agent = make(drive, on_failure("answer", "NETWORK_ERROR"), script, answer).say()
    assert agent.messages[-1].content == "Sorry."


def test_the_tools_own_error_message_still_ends_the_agent(drive):
    handled = answer.model_copy(update={"handle_tool_error": True})
    agent = make(drive, NO_DRAFTS, [SCRIPT[0], call("answer", text="wrong")], handled).say()
    assert agent.messages[-1].content == "no such answer"


def test_the_way_back_leads_through_the_agents_middleware(drive):
    hooks = []

    class Hooks(AgentMiddleware):
        def before_model(self, state, runtime):
            hooks.append("before model")

        def after_agent(self, state, runtime):
            hooks.append("after agent")

    middleware = [Hooks(), Governor(NO_DRAFTS, store="memory://").middleware()]
    drive.invoke(create_agent(ScriptedModel(SCRIPT), [answer], middleware=middleware), {"messages": "Go."})
    assert hooks == ["before model", "before model", "after agent"]


def test_a_graphs_own_router_decides_for_itself(drive):
    def build(gov, model, tools, **options):
        builder = (
            StateGraph(MessagesState)
            .add_node("tools", ToolNode(tools))
            .add_node("other", lambda state: 1 / 0)
        )
        builder.add_edge(START, "tools").add_conditional_edges("tools", lambda state: END, ["other", END])
        return gov.wrap(builder.compile(**options))

    request = AIMessage("", tool_calls=[{"name": "answer", "args": {"text": "draft"}, "id": "1"}])
    assert make(drive, NO_DRAFTS, [], answer, way=build).send({"messages": [request]}).answers == [
        "TOOL_CALL_INVALID"
    ]


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_executor_goes_back_to_its_model(drive, streams):
    agent = Governor(NO_DRAFTS, store="memory://").wrap(executor(ScriptedModel(SCRIPT), [answer]))
    output = drive.stream(agent, {"input": "Go."})[-1] if streams else drive.invoke(agent, {"input": "Go."})
    assert output["output"] == "final"
