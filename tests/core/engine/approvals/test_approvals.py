"""A person approves, edits, rejects or answers a call."""

from contextlib import aclosing, closing

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import ProtocolError, RunStopped
from governor.engine.approvals import pending_approvals
from governor.stores import open_store
from governor.testing import ScriptedModel, call
from tests.core.engine.rules.support import (
    APPROVE,
    REJECT,
    THREAD,
    Agent,
    assert_valid,
    defining,
    edit,
    limits,
    make_tools,
    merged,
    respond,
)

ASKS = limits("pay", approval=True)
PAY = [call("pay", amount=5), "done"]


def test_the_request_has_the_shape_of_langchains_own(wrapped, drive):
    middleware = HumanInTheLoopMiddleware({"pay": True})
    theirs = create_agent(
        ScriptedModel(PAY), make_tools([]), middleware=[middleware], checkpointer=InMemorySaver()
    )
    expected = drive.invoke(theirs, {"messages": [("user", "hello")]}, THREAD)["__interrupt__"][0].value
    request = wrapped(ASKS, PAY).say().questions[0].value
    assert "approval" in request["action_requests"][0]["description"]
    expected["action_requests"][0]["description"] = request["action_requests"][0]["description"]
    assert request == expected


@pytest.mark.parametrize(
    ("decision", "ran", "answer"),
    [
        (APPROVE, [("pay", 5)], "pay 5"),
        (edit("pay", amount=3), [("pay", 3)], "pay 3"),
        (REJECT, [], "APPROVAL_DENIED"),
        (respond("paid by hand"), [], "paid by hand"),
    ],
    ids=["approve", "edit", "reject", "respond"],
)
def test_each_decision(any_agent, decision, ran, answer):
    it = any_agent(ASKS, PAY).say()
    assert (it.ran, it.report.status, it.failures) == ([], "waiting", [])
    it.decide(decision)
    assert it.ran == ran
    assert it.answers[0].endswith(answer)
    assert [run.status for run in it.gov.runs()] == ["completed"]
    assert_valid(it.messages)


def test_only_calls_that_meet_the_condition_wait(agent):
    it = agent(
        limits("pay", approval="args.amount > 100"), [call("pay", amount=5), call("pay", amount=500)]
    ).say()
    assert it.ran == [("pay", 5)]
    assert it.asked[0]["args"] == {"amount": 500}
    assert "args.amount > 100" in it.asked[0]["description"]


def test_a_condition_that_cannot_be_evaluated_lets_nothing_through(wrapped):
    it = wrapped(limits("pay", approval="args.total > 100"), PAY).say()
    assert (it.ran, it.answers) == ([], ["TOOL_CALL_INVALID"])


def test_the_model_reads_why_a_call_was_rejected(wrapped):
    assert "too dear" in wrapped(ASKS, PAY).say().decide({**REJECT, "message": "too dear"}).told


def test_a_rejection_is_a_failure_like_any_other(agent):
    it = agent(merged(ASKS, defining("APPROVAL_DENIED", level="FATAL")), PAY).say()
    with pytest.raises(RunStopped, match="APPROVAL_DENIED"):
        it.decide(REJECT)
    assert_valid(it.messages)


@pytest.mark.parametrize("amount", [50, "much"])
def test_edited_arguments_are_checked_again(wrapped, amount):
    it = wrapped(limits("pay", approval=True, requires="args.amount < 10"), PAY).say()
    assert (it.decide(edit("pay", amount=amount)).answers, it.ran) == (["TOOL_CALL_INVALID"], [])


def test_what_a_person_types_into_an_edit_is_grounded(wrapped):
    it = wrapped(limits("look", approval=True, grounded=["key"]), [call("look", key="A-17"), "done"])
    assert it.say("Find A-17").decide(edit("look", key="B-42")).ran == [("look", "B-42")]


def test_an_approval_covers_one_call(agent):
    it = agent(ASKS, [call("pay", amount=5), *PAY]).say().decide(APPROVE)
    assert (it.ran, len(it.questions)) == ([("pay", 5)], 1)


def test_nobody_is_asked_about_a_call_that_is_over_its_limit(wrapped):
    it = (
        wrapped(limits("pay", approval=True, max_calls=1), [call("pay", amount=1), *PAY])
        .say()
        .decide(APPROVE)
    )
    assert (it.questions, it.answers) == ([], ["pay 1", "TOOL_CALL_INVALID"])


@pytest.mark.parametrize("at_once", [False, True])
def test_a_call_limit_holds_across_approvals(any_agent, at_once):
    calls = [call("pay", amount=n) for n in range(5)]
    it = any_agent(limits("pay", approval=True, max_calls=1), [*([calls] if at_once else calls), "done"])
    it.say().decide_all(lambda asked: APPROVE)
    assert len(it.ran) == 1
    assert it.answers.count("TOOL_CALL_INVALID") == 4


@pytest.mark.parametrize(
    "answer",
    [
        "yes",
        {"decisions": []},
        {"decisions": [{"type": "approve"}, {"type": "approve"}]},
        {"decisions": [{"type": "aprove"}]},
        {"decisions": [{"type": "edit"}]},
        {"decisions": [{"type": "respond"}]},
        {"decisions": [edit("look", key="a")]},
    ],
)
def test_each_kind_of_bad_answer_is_refused(wrapped, answer):
    it = wrapped(ASKS, PAY).say()
    with pytest.raises(ProtocolError, match="still waits"):
        it.send(Command(resume=answer))
    assert it.ran == []


def test_a_bad_answer_leaves_the_run_waiting(any_agent):
    it = any_agent(ASKS, PAY).say()
    with pytest.raises(ProtocolError, match="decisions"):
        it.send(Command(resume=True))
    assert it.report.status == "waiting"
    assert it.decide(APPROVE).ran == [("pay", 5)]
    assert [run.status for run in it.gov.runs()] == ["completed"]


def test_a_resume_without_an_answer_asks_again(any_agent):
    it = any_agent(ASKS, PAY).say()
    first = it.questions
    assert (it.send(None).questions, it.ran) == (first, [])
    assert it.decide(APPROVE).ran == [("pay", 5)]


def test_a_graph_that_cannot_pause_gets_a_clear_error(any_agent):
    it = any_agent(ASKS, PAY, saver=False)
    with pytest.raises(ProtocolError, match=r"pay may need a person.*checkpointer"):
        it.say()
    assert it.ran == []


def test_time_spent_waiting_does_not_count(any_agent):
    script = [call("look", key="a"), call("pay", amount=5), call("look", key="b")]
    protocol = {**ASKS, "execution": {"timeout_seconds": 60}}
    it = any_agent(protocol, script, look=lambda key: it.clock.advance(40) or "slow")
    it.say().clock.advance(3600)
    with pytest.raises(RunStopped, match="RUN_TIMEOUT"):
        it.decide(APPROVE)
    assert it.ran == [("look", "a"), ("pay", 5), ("look", "b")]


def test_new_input_cancels_the_waiting_run(any_agent):
    it = any_agent(ASKS, PAY).say().say("never mind")
    assert [run.status for run in it.gov.runs()] == ["completed", "cancelled"]
    assert it.ran == []
    assert_valid(it.model.requests[-1].messages)


def test_new_input_leaves_the_thread_of_a_wrapped_graph_valid(wrapped):
    it = wrapped(ASKS, [[call("look", key="a"), call("pay", amount=5)], "done"]).say().say("never mind")
    assert_valid(it.messages)
    assert it.answers[0] == "look a"


def test_questions_are_listed_while_they_wait(drive, tmp_path):
    url = f"sqlite:///{tmp_path}/governor.db"
    it = Agent(drive, "wrap", ASKS, [[call("pay", amount=n) for n in (1, 2)], "done"], store=url).say()
    store = open_store(url, clock=it.clock)
    listed = {each["interrupt"]: each for each in pending_approvals(store)}
    assert listed.keys() == {question.id for question in it.questions}
    first, second = it.questions
    expected = {"run": it.report.id, "thread": "1", **it.asked[0]}
    assert expected.items() <= listed[first.id].items()
    it.decide(APPROVE, first)
    assert [each["interrupt"] for each in pending_approvals(store)] == [second.id]
    it.say("never mind")
    assert pending_approvals(store) == []


def test_a_stream_can_be_left_at_its_interrupt(agent, drive):
    it = agent(ASKS, PAY)
    given = ({"messages": [("user", "hello")]}, THREAD)

    async def leave():
        async with aclosing(it.graph.astream(*given)) as chunks:
            return await anext(chunk async for chunk in chunks if "__interrupt__" in chunk)

    if drive.is_async:
        drive.run(leave())
    else:
        with closing(it.graph.stream(*given)) as chunks:
            next(chunk for chunk in chunks if "__interrupt__" in chunk)
    assert it.report.status == "waiting"
    assert it.decide(APPROVE).ran == [("pay", 5)]
