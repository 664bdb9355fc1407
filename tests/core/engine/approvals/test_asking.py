"""`ask_human`: a person is asked about a failure, or for more budget."""

from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import Governor, ProtocolError, RunStopped
from governor.testing import ScriptedModel, call
from tests.core.engine.rules.support import (
    APPROVE,
    DOWN,
    REJECT,
    Agent,
    assert_valid,
    chain,
    defining,
    edit,
    limits,
    merged,
    on_failure,
    respond,
)

LOOK = call("look", key="a")
TOP_UP = defining("BUDGET_EXCEEDED", action="ask_human")
COSTLY = merged(TOP_UP, {"budget": {"allocations": {"tool": {"look": {"cost_per_call": 1, "total": 1}}}}})
BUDGETS = {
    "USD": {"total": "0.00001", "prices": {"scripted": {"input": 1, "output": 1}}},
    "tokens": {"max_tokens": 10},
    "credits": {"credits": {"total": 1, "per_1k_input": 100, "per_1k_output": 100}},
}


@pytest.mark.parametrize(
    ("decision", "keys", "answer"),
    [
        (APPROVE, "aa", "up"),
        (edit("look", key="b"), "ab", "up"),
        (REJECT, "a", "NETWORK_ERROR"),
        (respond("by hand"), "a", "by hand"),
    ],
    ids=["approve", "edit", "reject", "respond"],
)
def test_a_person_decides_about_a_failed_tool(agent, decision, keys, answer):
    it = agent(
        on_failure("look", "NETWORK_ERROR", fallback_action="ask_human"), [LOOK, "done"], look=[DOWN, "up"]
    )
    assert "no route" in it.say().asked[0]["description"]
    assert it.decide(decision).answers[0].endswith(answer)
    assert it.ran == [("look", key) for key in keys]


def test_a_person_lifts_only_the_rule_that_they_were_asked_about(wrapped):
    protocol = merged(
        limits("look", after=["pay"], requires="false"), defining("TOOL_CALL_INVALID", action="ask_human")
    )
    it = wrapped(protocol, [LOOK, "done"]).say().decide(APPROVE)
    assert (it.ran, "requires" in it.asked[0]["description"]) == ([], True)
    assert it.decide(APPROVE).ran == [("look", "a")]


@pytest.mark.parametrize(("decision", "reply"), [(APPROVE, "second try"), (respond("by hand"), "by hand")])
def test_a_person_decides_about_a_failed_model_call(agent, decision, reply):
    it = agent(defining("NETWORK_ERROR", action="ask_human"), [DOWN, "second try"]).say()
    assert it.decide(decision).messages[-1].content == reply


def test_a_rule_that_asks_keeps_the_result_and_pauses_before_the_next_call(agent):
    protocol = {**defining("SEEN", action="ask_human"), "rules": [{"after": "look", "raise": "SEEN"}]}
    it = agent(protocol, [LOOK, "done"]).say()
    assert (it.answers, len(it.model.requests), "SEEN" in it.asked[0]["description"]) == (["look a"], 1, True)
    assert it.decide(APPROVE).report.status == "completed"


@pytest.mark.parametrize("unit", BUDGETS)
def test_a_spent_budget_can_be_topped_up(any_agent, unit):
    it = any_agent({**TOP_UP, "budget": BUDGETS[unit]}, ["done"]).say()
    (asked,) = it.asked
    assert (asked["name"], list(asked["args"]), it.model.requests) == ("raise_budget", ["amount"], [])
    assert unit in asked["description"]
    assert it.decide(APPROVE).messages[-1].content == "done"


def test_a_top_up_adds_just_its_amount_to_just_this_run(agent):
    it = agent(COSTLY, [*[LOOK] * 4, "done", LOOK, LOOK]).say().decide(edit("raise_budget", amount="$2"))
    assert (it.report.spent.usd, it.report.status) == (Decimal(3), "waiting")
    it.decide(APPROVE).say()
    assert (it.report.spent.usd, it.report.status) == (Decimal(1), "waiting")


def test_a_top_up_counts_when_the_run_is_resumed_in_shadow_mode(tmp_path):
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "1"}}

    def invoke(mode, given):
        protocol = {**TOP_UP, "budget": BUDGETS["tokens"], "mode": mode}
        with Governor(protocol, store=f"sqlite:///{tmp_path}/governor.db") as gov:
            model = ScriptedModel(["done"], max_tokens=50)
            gov.wrap(create_agent(model, checkpointer=saver)).invoke(given, thread)
            return gov.report("last")

    assert invoke("enforce", {"messages": ["Hello"]}).status == "waiting"
    report = invoke("shadow", Command(resume={"decisions": [edit("raise_budget", amount=10_000)]}))
    assert report.status == "completed"
    assert [failure for failure in report.failures if failure.shadow] == []


def test_a_top_up_that_is_rejected_stops_the_run(any_agent):
    it = any_agent(COSTLY, [LOOK, LOOK, "next turn"]).say()
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_TOOL"):
        it.decide(REJECT)
    assert_valid(it.say().messages)


@pytest.mark.parametrize("amount", [0, -1, "lots", None, float("inf")])
def test_a_top_up_must_be_an_amount(wrapped, amount):
    it = wrapped(COSTLY, [LOOK, LOOK]).say()
    with pytest.raises(ProtocolError, match="above 0"):
        it.decide(edit("raise_budget", amount=amount))


def test_a_top_up_also_pays_for_the_calls_that_its_node_makes_again(drive):
    def way(gov, model, tools, saver):
        def think(state):
            return {"messages": [model.invoke("one"), model.invoke("two")]}

        return gov.wrap(chain(think, checkpointer=saver))

    it = Agent(drive, way, {**TOP_UP, "budget": {"max_tokens": 150}}, ["x" * 200] * 3).say()
    assert len(it.model.requests) == 1
    assert it.decide(edit("raise_budget", amount=1000)).report.status == "completed"


def test_an_answer_to_a_question_that_was_never_asked_does_nothing(wrapped):
    it = wrapped(COSTLY, [LOOK, LOOK]).say().send(Command(resume={"0" * 32: {"decisions": [APPROVE]}}))
    assert (it.report.spent.usd, it.report.status) == (Decimal(1), "waiting")


@pytest.mark.parametrize(("decision", "state"), [(APPROVE, "RUNNING"), (REJECT, "DEGRADED")])
def test_a_person_who_recovers_a_call_spares_the_run_its_transition(wrapped, decision, state):
    protocol = on_failure("look", "NETWORK_ERROR", fallback_action="ask_human")
    protocol["failure_states"] = {"transitions": [{"on": "NETWORK_ERROR", "to": "DEGRADED"}]}
    assert wrapped(protocol, [LOOK, "done"], look=[DOWN, "up"]).say().decide(decision).report.state == state


def test_the_model_still_learns_that_a_call_may_have_taken_effect(wrapped):
    it = wrapped(
        defining("TIMEOUT", action="ask_human"), [call("pay", amount=5), "done"], pay=[TimeoutError()]
    )
    assert "outcome is unknown" in it.say().decide(REJECT).told


def test_a_rule_on_a_node_pauses_the_next_node(drive):
    def way(gov, model, tools, saver):
        nodes = [("draft", lambda state: {}), ("send", lambda state: {"messages": [("ai", "sent")]})]
        return gov.wrap(chain(*nodes, checkpointer=saver))

    protocol = {**defining("SEEN", action="ask_human"), "rules": [{"after": "draft", "raise": "SEEN"}]}
    it = Agent(drive, way, protocol, []).say()
    assert (it.messages[-1].content, it.decide(APPROVE).messages[-1].content) == ("hello", "sent")
