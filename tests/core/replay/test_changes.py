"""Replays of an application that has changed since it was recorded."""

from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import Governor, GovernorError
from governor.testing import ScriptedModel, call, inject
from tests.core.replay.parts import ASK, FULL, THREAD, adding_model, one_node

APPROVAL = {**FULL, "tools": {"sales": {"constraints": {"approval": True}}}}
EDIT = {"type": "edit", "edited_action": {"name": "sales", "args": {"region": "south"}}}


@tool
def costs() -> int:
    """The costs."""
    return 4


def decide(decision):
    return Command(resume={"decisions": [decision]})


def test_a_changed_prompt_is_quoted(drive, gov, sales):
    drive.invoke(gov.wrap(create_agent(adding_model(), [sales], system_prompt="Be brief.")), ASK)

    replay = gov.replay("last", gov.wrap(create_agent(adding_model(), [sales], system_prompt="Be kind.")))

    now, then = replay.stopped.split(" in place of ")
    assert ("Be kind." in now, "Be brief." in then) == (True, True)


@pytest.mark.parametrize("way", ["agent", "own code"])
def test_a_changed_added_or_removed_tool_is_named(drive, gov, sales, way):
    def build(*tools):
        if way == "agent":
            return gov.wrap(create_agent(ScriptedModel(["None."]), tools))
        return gov.wrap(
            one_node(lambda state: {"value": ScriptedModel(["None."]).bind_tools(tools).invoke("?")})
        )

    drive.invoke(build(sales, costs), ASK)
    reworded = sales.model_copy(update={"description": "Never call this."})

    assert gov.replay("last", build(costs, sales)).stopped is None
    assert gov.replay("last", build(reworded, costs)).stopped.endswith("the tool sales has changed")
    renamed = costs.model_copy(update={"name": "fees"})
    assert gov.replay("last", build(sales, renamed)).stopped.endswith(
        "costs is gone and the tool fees is new"
    )


def test_a_call_that_is_no_longer_made_is_listed(drive, gov, sales):
    def build(times):
        return gov.wrap(
            one_node(lambda state: {"value": bool([sales.invoke("north") for _ in range(times)])})
        )

    drive.invoke(build(2), {})

    assert [[step.id for step in gov.replay("last", build(n)).unused] for n in (2, 1)] == [[], ["sales#2"]]
    assert "fewer times" in gov.replay("last", build(3)).stopped


def test_the_calls_of_a_fallback_and_inside_a_tool_are_not_unused(sales):
    @tool
    def archive(region: str) -> int:
        """Older sales."""
        return costs.invoke({})

    fallback = {"code": "NETWORK_ERROR", "fallback_action": "use_tool", "target": "archive"}
    gov = Governor({**FULL, "tools": {"sales": {"on_failure": [fallback]}}}, store="memory://")
    agent = gov.wrap(create_agent(adding_model(), [sales, archive]))
    with inject(gov, "sales", ConnectionError()):
        assert agent.invoke(ASK)["messages"][-1].content == "It is 4."

    replay = gov.replay("last", agent)

    assert (replay.stopped, replay.changes, replay.unused) == (None, (), ())


@pytest.mark.parametrize("prompt", ["Be brief.", "Be kind."])
def test_live_models_asks_the_model_and_gives_it_the_recorded_results(drive, gov, sales, effects, prompt):
    drive.invoke(gov.wrap(create_agent(adding_model(), [sales], system_prompt="Be brief.")), ASK)
    model = ScriptedModel(["unused", call("sales", region="north"), "Six."])
    model.invoke("So that its call gets another id than the recorded one.")

    replay = gov.replay("last", gov.wrap(create_agent(model, [sales], system_prompt=prompt)), live="models")

    *_, request, result = model.requests[-1].messages
    assert (result.content, result.tool_call_id) == ("[1, 2, 3]", request.tool_calls[0]["id"])
    assert (replay.output["messages"][-1].content, replay.live) == ("Six.", ("scripted#1", "scripted#2"))
    assert effects == ["north"]


def test_a_recorded_command_answers_the_new_call_id(gov):
    @tool
    def note(runtime: ToolRuntime) -> Command:
        """Takes a note."""
        return Command(update={"messages": [ToolMessage("noted", tool_call_id=runtime.tool_call_id)]})

    def build(call_id):
        request = AIMessage("", tool_calls=[{"name": "note", "args": {}, "id": call_id}])
        return gov.wrap(create_agent(ScriptedModel([request, "Done."]), [note]))

    build("old").invoke(ASK)

    assert gov.replay("last", build("new"), live="models").output["messages"][2].tool_call_id == "new"


def test_live_models_stops_at_a_tool_call_that_was_not_recorded(drive, gov, sales, effects):
    drive.invoke(gov.wrap(create_agent(adding_model(), [sales])), ASK)

    replay = gov.replay("last", gov.wrap(create_agent(adding_model("south"), [sales])), live="models")

    assert replay.stopped.endswith('sales#1: no recorded call had this input, {"region":"south"}')
    assert (replay.live, effects) == (("scripted#1",), ["north"])


@pytest.mark.parametrize("governed", [True, False])
def test_live_models_runs_no_tool_that_a_model_or_ungoverned_code_calls(gov, sales, effects, governed):
    gov.wrap(one_node(lambda state: {})).invoke({})
    model = ScriptedModel(lambda messages: str(sales.invoke("north")))
    graph = one_node(lambda state: {"value": model.invoke("?")})

    replay = gov.replay("last", gov.wrap(graph) if governed else graph, live="models")

    assert ("sales" in replay.stopped, effects) == (True, [])


def test_another_word_for_live_is_refused(gov):
    (graph := gov.wrap(one_node(lambda state: {}))).invoke({})
    with pytest.raises(GovernorError, match='"models"'):
        gov.replay("last", graph, live="model")


@pytest.mark.parametrize("live", [False, "models"])
@pytest.mark.parametrize("decision", [{"type": "approve"}, {"type": "reject"}, EDIT], ids=lambda d: d["type"])
def test_a_persons_decision_on_a_tool_stands(drive, sales, effects, decision, live):
    gov = Governor(APPROVAL, store="memory://")
    agent = gov.wrap(create_agent(adding_model(), [sales], checkpointer=InMemorySaver()))
    drive.invoke(agent, ASK, THREAD)
    original, made = drive.invoke(agent, decide(decision), THREAD), list(effects)

    replay = gov.replay("last", agent, live=live)

    assert (replay.stopped, replay.changes, replay.unused, effects) == (None, (), (), made)
    assert replay.output["messages"][-1].content == original["messages"][-1].content


@pytest.mark.parametrize(("decision", "runs"), [("approve", 2), ("reject", 0)])
def test_a_node_runs_again_only_if_it_was_approved(drive, effects, decision, runs):
    gov = Governor({**FULL, "nodes": {"work": {"constraints": {"approval": True}}}}, store="memory://")
    graph = gov.wrap(one_node(lambda state: effects.append("work"), InMemorySaver()))
    drive.invoke(graph, {"value": 1}, THREAD)
    with suppress(GovernorError):
        drive.invoke(graph, decide({"type": decision}), THREAD)

    assert (gov.replay("last", graph).stopped, len(effects)) == (None, runs)


def test_a_live_call_that_needs_approval_stops_the_replay_and_does_not_run(drive, sales, effects):
    gov = Governor(APPROVAL, store="memory://")
    agent = gov.wrap(create_agent(adding_model(), [sales], checkpointer=InMemorySaver()))
    drive.invoke(agent, ASK, THREAD)
    drive.invoke(agent, decide({"type": "approve"}), THREAD)
    changed = create_agent(adding_model("south"), [sales], system_prompt="New.", checkpointer=InMemorySaver())

    replay = gov.replay("last", gov.wrap(changed), live=True)

    assert "sales needs a person's approval" in replay.stopped
    assert (replay.error, replay.live, effects) == (None, ("scripted#1",), ["north"])


def test_a_question_that_the_run_did_not_ask_stops_the_replay(drive, gov, sales, effects):
    def build(region):
        review = HumanInTheLoopMiddleware({"sales": True})
        return gov.wrap(
            create_agent(adding_model(region), [sales], middleware=[review], checkpointer=InMemorySaver())
        )

    drive.invoke(agent := build("north"), ASK, THREAD)
    assert gov.replay("last", agent).stopped is None  # It is left at the question that the run is waiting at.
    drive.invoke(agent, decide({"type": "approve"}), THREAD)

    assert gov.replay("last", agent, live="models").output["messages"][-1].content == "It is [1, 2, 3]."
    assert "did not ask" in gov.replay("last", build("south"), live="models").stopped
    assert effects == ["north"]
