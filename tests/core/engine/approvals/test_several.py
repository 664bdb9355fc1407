"""An answer reaches the call that it was given for, and no other."""

import asyncio
import itertools
import threading
import time
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from governor import ProtocolError, RunStopped
from governor.testing import ScriptedModel, call
from tests.conftest import AsyncDriver, SyncDriver
from tests.core.engine.rules.support import (
    APPROVE,
    DOWN,
    REJECT,
    Agent,
    assert_valid,
    chain,
    edit,
    hand_built,
    limits,
    merged,
    on_failure,
    respond,
)

ASKS = limits("pay", approval=True)
TWO = [[call("pay", amount=1), call("pay", amount=2)], "done"]
DECISIONS = {1: REJECT, 2: APPROVE, 3: edit("pay", amount=30), 4: respond("by hand")}


def by_amount(asked):
    return DECISIONS[asked["args"]["amount"]]


def asking(key):
    return f"heard {interrupt(key)}"


def test_parallel_calls_each_get_their_own_answer(any_agent):
    it = any_agent(ASKS, [[call("pay", amount=n) for n in DECISIONS], "done"]).say().decide_all(by_amount)
    assert sorted(it.ran) == [("pay", 2), ("pay", 30)]
    answers = {each.tool_call_id: each.content for each in it.messages if each.type == "tool"}
    for asked, expected in zip(
        it.messages[1].tool_calls, ["DENIED", "pay 2", "pay 30", "by hand"], strict=True
    ):
        assert expected in answers[asked["id"]]
    assert [code for code, _ in it.failures] == ["APPROVAL_DENIED"]


def test_several_questions_are_answered_in_one_resume(wrapped):
    it = wrapped(ASKS, TWO).say()
    answers = {
        q.id: {"decisions": [by_amount(asked)]} for q, asked in zip(it.questions, it.asked, strict=True)
    }
    assert it.send(Command(resume=answers)).answers == ["APPROVAL_DENIED", "pay 2"]


@pytest.mark.parametrize("way", ["wrap", "middleware"])
def test_one_answer_to_two_questions_is_given_to_neither(drive, way):
    it = Agent(drive, way, ASKS, TWO).say()
    first, second = sorted(it.questions, key=lambda each: each.value["action_requests"][0]["args"]["amount"])
    with pytest.raises(Exception, match="interrupt"):
        it.decide(APPROVE)
    assert (it.ran, it.report.status) == ([], "waiting")
    assert it.decide(REJECT, first).decide(APPROVE, second).ran == [("pay", 2)]


@pytest.mark.parametrize("amounts", [(1, 2), (2, 2)], ids=["different", "equal"])
def test_the_order_of_threads_in_a_tool_node_does_not_matter(amounts):
    """The two calls take turns at going first, from one resume to the next."""
    passes, served, both = itertools.count(), [], threading.Barrier(2)
    turns = [threading.Event() for _ in range(4)]

    def in_turn(request, execute):
        number = next(passes) // 2
        both.wait(10)
        if request.tool_call["id"] != "ab"[number % 2]:
            assert turns[number].wait(5)
        before = len(it.ran)
        try:
            return execute(request)
        finally:
            served.extend(request.tool_call["id"] for _ in it.ran[before:])
            turns[number].set()

    def way(gov, model, tools, saver):
        return gov.wrap(hand_built(model, tools, saver, wrap_tool_call=in_turn))

    script = [[call("pay", amount=n) | {"id": name} for n, name in zip(amounts, "ab", strict=True)], "done"]
    it = Agent(SyncDriver(), way, ASKS, script)
    assert (it.say().decide(APPROVE).ran, served) == ([("pay", amounts[0])], ["a"])
    assert (it.decide(REJECT).answers, served) == ([f"pay {amounts[0]}", "APPROVAL_DENIED"], ["a"])


def test_an_answer_is_not_used_again_for_the_next_question(drive):
    def way(gov, model, tools, saver):
        return chain(("inner", gov.wrap(hand_built(model, tools))), checkpointer=saver)

    it = Agent(drive, way, ASKS, TWO).say().decide(APPROVE)
    assert (len(it.send(None).ran), len(it.questions)) == (1, 1)


@pytest.mark.parametrize("by_id", [False, True])
def test_a_tool_that_was_approved_can_then_ask_for_itself(any_agent, by_id):
    it = any_agent(limits("look", approval=True), [call("look", key="colour?"), "done"], look=asking).say()
    it.decide(APPROVE, it.questions[0] if by_id else None)
    assert [question.value for question in it.questions] == ["colour?"]
    it.send(Command(resume={it.questions[0].id: "red"} if by_id else "red"))
    assert it.answers == ["heard red"]


BESIDE = [call("look", key="colour?"), call("pay", amount=5)]


def answer_each(it):
    """Returns who asked, in order."""
    askers = []
    while it.questions and len(askers) < 3:
        question = it.questions[0]
        askers.append("look" if question.value == "colour?" else "pay")
        answer = "red" if askers[-1] == "look" else {"decisions": [APPROVE]}
        it.send(Command(resume=answer if len(it.questions) == 1 else {question.id: answer}))
    assert sorted(it.answers) == ["heard red", "pay 5"] and it.ran.count(("pay", 5)) == 1
    return askers


@pytest.mark.parametrize("order", [1, -1])
def test_a_question_beside_a_siblings_own_interrupt(any_agent, order):
    askers = answer_each(any_agent(ASKS, [BESIDE[::order], "done"], look=asking).say())
    assert askers.count("pay") == 1


def test_a_sibling_asks_again_if_the_node_paused_before_it_took_its_answer():
    """An async ToolNode ends at the first interrupt of any call, and LangGraph keeps only answers that were taken."""
    late = iter(["pay", "look", None, None])

    async def delay_one(request, execute):
        if request.tool_call["name"] == "look":  # the first call of each pass
            delay_one.late = next(late)
        if request.tool_call["name"] == delay_one.late:
            await asyncio.Event().wait()
        return await execute(request)

    def way(gov, model, tools, saver):
        return gov.wrap(hand_built(model, tools, saver, awrap_tool_call=delay_one))

    with asyncio.Runner() as runner:
        it = Agent(AsyncDriver(runner), way, ASKS, [BESIDE, "done"], look=asking)
        assert answer_each(it.say()) == ["look", "pay", "look"]


def test_a_question_between_a_nodes_own_interrupts(drive):
    def way(gov, model, tools, saver):
        pay = gov.wrap(tools[2])

        def work(state):
            said = [interrupt("before?"), pay.invoke({"amount": 5}), interrupt("after?")]
            return {"messages": [("ai", " ".join(said))]}

        return gov.wrap(chain(work, checkpointer=saver))

    it = Agent(drive, way, ASKS, []).say().send(Command(resume="one")).decide(APPROVE)
    assert it.send(Command(resume="two")).messages[-1].content == "one pay 5 two"
    assert it.ran == [("pay", 5)]


def delegating(*, wrapped, **options):
    def way(gov, model, tools, saver):
        script = [call("look", key="a"), call("pay", amount=5), "paid"]
        helper = create_agent(ScriptedModel(script), tools, **options)
        helper = gov.wrap(helper) if wrapped else helper

        @tool
        def delegate() -> str:
            """Hands the work on."""
            return helper.invoke({"messages": [("user", "pay")]})["messages"][-1].content

        return gov.wrap(create_agent(model, [delegate], checkpointer=saver))

    return way


@pytest.mark.parametrize("inner", ["bare", "wrapped"])
def test_a_subagent_asks_through_its_parent(drive, inner):
    protocol = merged(ASKS, limits("delegate", max_calls=1))
    it = Agent(drive, delegating(wrapped=inner == "wrapped"), protocol, [call("delegate"), "done"])
    assert it.say().decide(APPROVE).answers == ["paid"]
    assert it.ran == [("look", "a"), ("pay", 5)]
    assert [run.status for run in it.gov.runs()] == ["completed"]


def test_a_subagent_that_cannot_pause_gets_a_clear_error(drive):
    with pytest.raises(ProtocolError, match="checkpointer"):
        Agent(drive, delegating(wrapped=True, checkpointer=False), ASKS, [call("delegate")]).say()


def test_a_subgraph_asks_through_its_parent(drive):
    def way(gov, model, tools, saver):
        return gov.wrap(chain(("inner", hand_built(model, tools)), checkpointer=saver))

    it = Agent(drive, way, ASKS, TWO).say().decide_all(by_amount)
    assert (it.ran, it.report.status) == ([("pay", 2)], "completed")
    assert_valid(it.messages)


@pytest.mark.parametrize("action", ["finish", "stop_and_report"])
def test_a_question_does_not_outlive_a_siblings_stop(any_agent, action):
    def look(key):
        time.sleep(0.03)  # so that its sibling has asked by then
        raise DOWN

    protocol = merged(ASKS, on_failure("look", "NETWORK_ERROR", fallback_action=action))
    it = any_agent(protocol, [[call("look", key="a"), call("pay", amount=5)], "done", "done"], look=look)
    with suppress(RunStopped):
        it.say()
    stopped = bool(it.ran)  # A ToolNode drops the calls that have not begun when one pauses.
    with suppress(RunStopped):
        it.decide_all(lambda asked: APPROVE)
    assert it.ran == [("look", "a")] or not stopped
    assert [run.status for run in it.gov.runs()] == ["stopped"]
    it.say()
    assert_valid(it.model.requests[-1].messages)


def test_a_stand_in_that_needs_approval_does_not_repeat_the_call_that_failed(agent):
    fallback = on_failure("pay", "TIMEOUT", fallback_action="use_tool", target="backup", args={"key": "'b'"})
    protocol = merged(fallback, limits("backup", approval=True))
    it = agent(protocol, [call("pay", amount=5), "done"], pay=[TimeoutError()]).say().decide(APPROVE)
    assert (it.ran, it.answers) == ([("pay", 5), ("backup", "b")], ["backup b"])


def test_a_tool_that_call_tool_names_can_need_approval(any_agent):
    owing = on_failure("pay", "TIMEOUT", fallback_action="call_tool", target="backup", args={"key": "'b'"})
    protocol = merged(owing, limits("backup", approval=True))
    it = any_agent(protocol, [call("pay", amount=5), "done"], pay=[TimeoutError()]).say().decide(APPROVE)
    assert it.ran == [("pay", 5), ("backup", "b")]
