from typing import Any, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

from governor import Governor
from governor.testing import ScriptedModel, call
from governor.util.text_index import TextIndex
from tests.core.attribution.parts import converse, find_order, get_order, step_of, suspects


@pytest.fixture
def gov():
    return Governor(store="memory://")


@tool
def act(value: Any) -> str:
    """Takes anything."""
    return "done"


def test_each_argument_is_traced_to_its_source(gov, drive):
    replies = [
        call("find_order", name="ada lovelace"),
        call("get_order", order_id="ORD-7731", detail="brief"),
        call("act", value=[1234.5, "Desk 9", {"code": "ORD-773"}]),
        "Done.",
    ]
    tools = [find_order, get_order, act]
    report = converse(gov, replies, tools, "I am Ada Lovelace.", drive, system_prompt="You work at desk 9.")
    assert {step.id: step.origins for step in report.steps if step.origins} == {
        "find_order#1": {"name": ("user",)},
        "get_order#1": {"order_id": ("find_order#1",), "detail": ("schema",)},
        "act#1": {"value": ("find_order#1", "prompt", "nowhere")},
    }


def test_an_invented_id_is_evidence_against_the_model_that_wrote_it(gov, drive):
    report = converse(gov, [call("act", value="ORD-1009"), "Done."], [act], drive=drive)
    (suspect,) = gov.why(report.id).suspects
    assert suspect.step.id == "scripted#1"
    assert suspect.evidence == (
        "wrote value for act#1, and the value is in no message and no earlier result",
    )


@pytest.mark.parametrize("value", ["cheap flights to Oslo in May", 1481.4, "2031-05-20", "economy"])
def test_prose_sums_and_dates_from_nowhere_are_no_evidence(gov, value):
    report = converse(gov, [call("act", value=value), "Done."], [act])
    assert step_of(report, "act#1").origins == {"value": ("nowhere",)}
    assert gov.why(report.id).suspects == ()


def test_the_baseline_learns_which_arguments_have_a_source(gov):
    def run(city, said, at):
        replies = [call("act", value={"city": city, "file": f"report-{at:04}"}), "Done."]
        return gov.why(converse(gov, replies, [act], said).id)

    assert [bool(run("Oslo", "To Oslo.", at).suspects) for at in range(12)][3:] == [False] * 9
    (evidence,) = run("Bergen", "To Oslo.", 12).suspects[0].evidence
    assert evidence.startswith("wrote value.city for act#1") and evidence.endswith("12 of 12 earlier runs")


def test_the_input_of_a_graph_and_a_node_are_sources_but_a_model_is_not(gov):
    class State(TypedDict, total=False):
        given: str
        made: str
        guessed: str

    def make(state):
        return {"made": "BBB-222"}

    def guess(state):
        return {"guessed": ScriptedModel(["CCC-333"]).invoke("Which?").text}

    def use(state):
        act.invoke({"value": [state["given"], state["made"], state["guessed"]]})

    graph = StateGraph(State).add_sequence([make, guess, use]).add_edge(START, "make").compile()
    gov.wrap(graph).invoke({"given": "AAA-111"})
    assert step_of(gov.report("last"), "act#1").origins == {"value": ("input", "make#1", "nowhere")}
    assert suspects(gov.why("last")) == ["scripted#1"]


def test_what_came_in_an_earlier_turn_or_before_a_pause_is_not_from_nowhere():
    gov = Governor({"tools": {"get_order": {"constraints": {"approval": True}}}}, store="memory://")
    look = call("get_order", order_id="ORD-7731")
    model = ScriptedModel(
        [call("find_order", name="Ada"), "Found.", look, call("act", value="ORD-7731"), "Done."]
    )
    agent = gov.wrap(create_agent(model, [find_order, get_order, act], checkpointer=InMemorySaver()))
    config = {"configurable": {"thread_id": "1"}}
    for said in ("I am Ada.", "Where is it?"):
        agent.invoke({"messages": [("user", said)]}, config)
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    traced = [step.origins for step in gov.report("last").steps if step.kind == "tool"]
    assert traced[0] == {"order_id": ("earlier",)}
    assert traced[-1] == {"value": ("earlier",)}
    assert gov.why("last").suspects == ()


@pytest.mark.parametrize(("size", "origins"), [(100_000, {"value": ("read#1",)}), (2_000_000, {})])
def test_a_value_in_a_long_result_is_never_called_invented(gov, size, origins):
    @tool
    def read() -> str:
        """A long page."""
        return "word " * (size // 5) + "ORD-5555"

    report = converse(gov, [call("read"), call("act", value="ORD-5555"), "Done."], [read, act])
    assert step_of(report, "act#1").origins == origins
    assert gov.why(report.id).suspects == ()


@pytest.mark.parametrize(
    ("text", "value", "found"),
    [
        ("order A-12.", "a-12", True),
        ("order A-12.", "A-1", False),
        ("order XA-12 or A-12", "A-12", True),
        ("请查订单A123的状态", "A123", True),
        ("Straße 5", "STRASSE 5", True),
        ("it costs $1,234.50", 1234.5, True),
        ("it costs $1,234.50", 234.5, False),
        ("1, 234", 234, True),
        ("anything", "--", False),
    ],
)
def test_a_value_is_found_only_as_a_whole(text, value, found):
    origins = TextIndex()
    origins.add("first", text)
    origins.add("second", text)
    assert [origins.find(value) for _ in range(2)] == ["first" if found else None] * 2


def test_an_integer_too_long_to_read_is_recorded_without_logging_an_error(gov, drive, caplog):
    report = converse(gov, [call("act", value=10**400), "Done."], [act], "Go.", drive)
    assert (step_of(report, "act#1").status, suspects(gov.why(report.id)), caplog.text) == ("ok", [], "")
