"""Resumes that are no duplicates: a retry after a failure, time travel, and an answer inside a stream's loop."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.types import Command, interrupt

from governor import ResumeConflict
from governor.engine import run_lock
from governor.testing import ScriptedModel, call
from tests.conftest import SyncDriver
from tests.core.engine.approvals.test_at_most_once import (
    ASKS,
    COSTS,
    LOOK,
    PAY,
    Gate,
    count_replies,
    held_at,
    replying,
    resume,
)
from tests.core.engine.rules.support import (
    ALL_WAYS,
    APPROVE,
    THREAD,
    WAYS,
    Agent,
    assert_valid,
    chain,
    limits,
    merged,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing:UserWarning")


class Overloaded(Exception):
    status_code = 503


def failing(times, *script, after=None):
    """As `replying`, but so many of the requests that follow `after` replies fail. By default, the last."""
    errors = [Overloaded() for _ in range(times)]

    def reply(messages):
        made = count_replies(messages)
        if errors and made == (len(script) if after is None else after):
            raise errors.pop()
        return [*script, "done"][made]

    return ScriptedModel(reply)


def reviewed(gov, model, tools, saver):
    review = HumanInTheLoopMiddleware({"pay": True})
    return create_agent(model, tools, middleware=[gov.middleware(), review], checkpointer=saver)


# After a failure


@pytest.mark.parametrize("way", [*ALL_WAYS, reviewed])
@pytest.mark.parametrize("checkpoint", ["of the question", "latest"])
def test_a_resume_that_failed_can_be_sent_again(drive, way, checkpoint):
    it = Agent(drive, way, COSTS if way is reviewed else ASKS, failing(2, PAY)).say()
    config = it.graph.get_state(THREAD).config
    for _ in range(2):
        with pytest.raises(Overloaded):
            drive.invoke(it.graph, resume(), config)
        config = it.graph.get_state(THREAD).config if checkpoint == "latest" else config
    assert drive.invoke(it.graph, resume(), config)["messages"][-1].content == "done"
    assert (it.ran, it.answers) == ([("pay", 5)], ["pay 5"])
    assert [(run.status, run.spent.usd) for run in it.gov.runs()] == [("completed", 1)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("by", ["the same resume", "None"])
def test_it_is_a_duplicate_again_once_the_run_has_gone_on(drive, way, by):
    protocol = merged(ASKS, limits("look", approval=True))
    it = Agent(drive, way, protocol, failing(1, PAY, LOOK, after=1)).say()
    paused = it.graph.get_state(THREAD).config
    with pytest.raises(Overloaded):
        it.decide(APPROVE)
    drive.invoke(it.graph, *((None, THREAD) if by == "None" else (resume(), paused)))
    with pytest.raises(ResumeConflict):
        drive.invoke(it.graph, resume(), paused)
    assert it.decide(APPROVE).ran == [("pay", 5), ("look", "a")]


def test_it_cannot_go_back_past_an_effect_that_the_model_would_ask_for_again(agent):
    it = agent(ASKS, failing(1, PAY, LOOK)).say()
    paused = it.graph.get_state(THREAD).config
    with pytest.raises(Overloaded):
        it.decide(APPROVE)
    with pytest.raises(ResumeConflict, match="leave out the checkpoint_id"):
        it.drive.invoke(it.graph, resume(), paused)
    assert it.decide(APPROVE).ran == [("pay", 5), ("look", "a")]


# Time travel


def asking_then_paying(wrapped, before_paying=lambda: None):
    def way(gov, model, tools, saver):
        def ask(state):
            return {"amount": interrupt("how much?")}

        def work(state):
            before_paying()
            return {"paid": gov.wrap(tools[2]).invoke(state)}

        graph = chain(ask, work, state=dict, checkpointer=saver)
        return gov.wrap(graph) if wrapped else graph

    return way


@pytest.mark.parametrize("wrapped", [True, False])
def test_the_applications_own_interrupt_can_be_resumed_again_from_its_checkpoint(drive, wrapped):
    it = Agent(drive, asking_then_paying(wrapped), COSTS, []).send({})
    paused = it.graph.get_state(THREAD).config
    for _ in range(3):
        assert drive.invoke(it.graph, Command(resume=5), paused) == {"paid": "pay 5"}
    assert it.ran == [("pay", 5)] * 3


@pytest.mark.parametrize("way", [*WAYS, "parts"])
def test_its_answer_is_not_taken_for_a_question_of_a_later_checkpoint(drive, way):
    own = {"pay": lambda _: str(interrupt("sure?"))}
    it = Agent(drive, way, limits("look", approval=True), replying(PAY, LOOK), **own).say()
    paused = it.graph.get_state(THREAD).config
    it.decide(APPROVE)
    for answer in resume(), Command(resume="yes"):
        assert "__interrupt__" in drive.invoke(it.graph, answer, paused)
    assert ("look", "a") not in it.ran
    assert it.decide(APPROVE).answers[-1] == "look a"


def test_a_resume_that_read_the_checkpoint_before_another_had_ended_is_no_time_travel(drive):
    gate = Gate()
    it = Agent(SyncDriver(), asking_then_paying(False, gate), COSTS, []).send({})
    with held_at(gate, lambda: it.send(Command(resume=5))) as slow:
        paused = next(each for each in it.graph.get_state_history(THREAD) if each.next == ("ask",)).config
        drive.invoke(it.graph, Command(resume=5), paused)
    with pytest.raises(ResumeConflict):
        slow.result()
    assert it.ran == [("pay", 5)]


# Inside the loop over a stream


def answer_in_the_loop(drive, graph, given, answer):
    def read(given):
        for chunk in graph.stream(given, THREAD):
            if "__interrupt__" in chunk:
                read(answer)

    async def aread(given):
        async for chunk in graph.astream(given, THREAD):
            if "__interrupt__" in chunk:
                await aread(answer)

    read(given) if isinstance(drive, SyncDriver) else asyncio.run(aread(given))


@pytest.fixture
def _no_waiting(monkeypatch):
    monkeypatch.setattr(run_lock.RunLock, "_has_expired", lambda *_: pytest.fail("It waited for the lock."))


@pytest.mark.usefixtures("_no_waiting")
@pytest.mark.parametrize("way", [*ALL_WAYS, reviewed])
def test_a_caller_can_answer_inside_its_loop(drive, way):
    it = Agent(drive, way, COSTS if way is reviewed else ASKS, replying(PAY, call("pay", amount=6)))
    answer_in_the_loop(drive, it.graph, {"messages": [("user", "hi")]}, resume())
    assert it.ran == [("pay", 5), ("pay", 6)]
    assert_valid(it.messages)
    assert [(run.status, run.spent.usd) for run in it.gov.runs()] == [("completed", 2)]
    assert it.gov._engine.store.spaces('["run"') == it.gov._engine.store.spaces('["open"') == []


@pytest.mark.usefixtures("_no_waiting")
def test_a_caller_can_pass_a_breakpoint_inside_its_loop(drive):
    def way(gov, model, tools, saver):
        options = {"middleware": [gov.middleware()], "interrupt_before": ["tools"]}
        return create_agent(model, tools, checkpointer=saver, **options)

    it = Agent(drive, way, COSTS, replying(PAY, LOOK))
    answer_in_the_loop(drive, it.graph, {"messages": [("user", "hi")]}, None)
    assert (it.answers, [run.status for run in it.gov.runs()]) == (["pay 5", "look a"], ["completed"])


def test_new_input_inside_the_loop_cancels_the_run_that_waits(drive):
    model = ScriptedModel(lambda seen: PAY if len(seen) == 1 else "done")
    it = Agent(drive, "middleware", ASKS, model)
    answer_in_the_loop(drive, it.graph, {"messages": [("user", "hi")]}, {"messages": [("user", "stop")]})
    assert (it.ran, sorted(run.status for run in it.gov.runs())) == ([], ["cancelled", "completed"])
