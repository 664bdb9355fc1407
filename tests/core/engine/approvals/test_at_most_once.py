"""A call that is not idempotent runs at most once, through races, cancellations, crashes and store faults."""

import asyncio
import contextlib
import contextvars
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from governor import Governor, ResumeConflict, RunStopped, StepFailed, StoreError
from governor.engine import invocation, run_lock
from governor.engine.run import PROGRESS_KEY, state_space
from governor.testing import FakeClock, ScriptedModel, call
from tests.conftest import SyncDriver
from tests.core.engine.pipeline.builders import line
from tests.core.engine.rules.support import (
    ALL_WAYS,
    APPROVE,
    REJECT,
    THREAD,
    WAYS,
    Agent,
    assert_valid,
    chain,
    edit,
    hand_built,
    limits,
    make_tools,
    merged,
)
from tests.core.planning.running import dot
from tests.support.faulty_store import WRITES, Faults, is_claim
from tests.support.redis import Proxy

PAY, LOOK = call("pay", amount=5), call("look", key="a")
COSTS = {"budget": {"allocations": {"tool": {"pay": {"cost_per_call": 1}}}}}
ASKS = merged(COSTS, limits("pay", approval=True))
PATIENCE = 30


@pytest.fixture(autouse=True)
def _quick_heartbeat(monkeypatch):
    """A duplicate gives up at the holder's next heartbeat."""
    monkeypatch.setattr(run_lock, "HEARTBEAT_SECONDS", 0.02)


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path):
    return request.getfixturevalue("redis_url") if request.param == "redis" else f"sqlite:///{tmp_path}/g.db"


def replying(*script):
    """A model that any worker can continue."""
    return ScriptedModel(lambda messages: [*script, "done"][min(len(script), count_replies(messages))])


def count_replies(messages):
    return sum(each.type == "ai" for each in messages)


def resume(decision=APPROVE):
    return Command(resume={"decisions": [decision]})


class Gate:
    """A tool's behaviour, which waits in its first call until the test lets it go on."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, value=None):
        if not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(PATIENCE)
        return "paid"

    def holding(self, selected):
        """For `Faults.decide`: the first request to the store that is selected waits here, and then succeeds."""

        def decide(*request):
            if selected(*request):
                self()

        return decide


@contextlib.contextmanager
def held_at(gate, work):
    """Runs `work` in a thread, up to the gate for the length of the block."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        try:
            assert gate.reached.wait(PATIENCE)
            yield future
        finally:
            gate.opened.set()


def workers(drive, way, protocol, script, url, **behaviours):
    """Two Governors on one store and checkpointer. The first is driven in sync, so that it can have a thread."""
    saver = InMemorySaver()
    first, second = (
        Agent(each, way, protocol, replying(*script), store=url, saver=saver, **behaviours)
        for each in (SyncDriver(), drive)
    )
    return first, second


def statuses(report, name="pay"):
    return [step.status for step in report.steps if step.name == name]


# Simultaneous resumes


@pytest.mark.parametrize("way", ALL_WAYS)
def test_a_resume_that_meets_another_is_not_applied(drive, way, url):
    gate = Gate()
    winner, loser = workers(drive, way, ASKS, [PAY], url, pay=lambda amount: gate())
    winner.say()
    with held_at(gate, lambda: winner.decide(APPROVE)) as won:
        for decision in APPROVE, REJECT, edit("pay", amount=9):
            with pytest.raises(ResumeConflict, match="was not applied"):
                loser.decide(decision)
    assert (won.result().answers, winner.ran, loser.ran) == (["paid"], [("pay", 5)], [])
    assert_valid(winner.messages)
    (report,) = loser.gov.runs()
    assert (report.status, report.spent.usd) == ("completed", Decimal(1))
    assert statuses(report) == ["interrupted", "ok"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", ["threads", "tasks"])
def test_of_resumes_that_disagree_one_decides(way, mode, store_url):
    it = Agent(SyncDriver(), way, ASKS, replying(PAY), store=store_url).say()
    inputs = [resume(each) for each in (APPROVE, edit("pay", amount=9), REJECT) * 2]

    async def gather():
        calls = (
            it.graph.ainvoke(each, THREAD)
            if mode == "tasks"
            else asyncio.to_thread(it.graph.invoke, each, THREAD)
            for each in inputs
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    ends = asyncio.run(gather())
    assert all(isinstance(end, dict | ResumeConflict) for end in ends), ends
    assert_valid(it.messages)
    (answer,) = it.answers
    assert it.ran == ([] if answer == "APPROVAL_DENIED" else [("pay", int(answer[-1]))])
    assert [(run.status, run.spent.usd) for run in it.gov.runs()] == [("completed", len(it.ran))]


def test_a_duplicate_that_read_a_later_checkpoint_and_opens_after_the_end_is_not_applied(url):
    paying, sending, starting, sent = Gate(), Gate(), Gate(), []

    def send(_):
        sent.append(1)
        return sending()

    winner, loser = workers(SyncDriver(), "middleware", ASKS, [PAY, LOOK], url, pay=paying, look=send)
    paying.opened.set()
    winner.say()
    Faults(loser.gov).decide = starting.holding(lambda method, args: method == "get_all")
    durable = {"durability": "sync"}
    with (
        held_at(sending, lambda: winner.graph.invoke(resume(), THREAD, **durable)) as won,
        held_at(starting, lambda: loser.graph.invoke(resume(), THREAD, **durable)) as lost,
    ):
        sending.opened.set()
        won.result()
    with pytest.raises(ResumeConflict, match="was not applied"):
        lost.result()
    assert len(sent) == 1
    assert_valid(winner.messages)


def test_an_answer_that_waited_is_not_taken_for_the_next_question(drive, url, monkeypatch):
    monkeypatch.setattr(run_lock, "HEARTBEAT_SECONDS", PATIENCE)
    gate = Gate()
    winner, loser = workers(drive, "wrap", ASKS, [PAY, call("pay", amount=900)], url, pay=lambda _: gate())
    winner.say()
    with held_at(gate, lambda: winner.decide(APPROVE)) as won:
        looks = []

        def let_the_winner_pause(method, args):
            if method == "get" and len(looks) == 1:
                gate.opened.set()
                won.result()
            looks.extend([args] * (method == "get"))

        Faults(loser.gov).decide = let_the_winner_pause
        with pytest.raises(ResumeConflict):
            loser.decide(APPROVE)
    assert loser.decide(REJECT).answers == ["paid", "APPROVAL_DENIED"]


def test_an_answer_is_not_taken_for_a_question_that_was_asked_after_it_was_sent(drive, url):
    gate, looks = Gate(), []
    first, second = workers(drive, "wrap", ASKS, [LOOK, PAY], url, look=gate)
    with held_at(gate, first.say) as paused:

        def let_it_pause(method, args):
            looks.extend([args] * (method == "get"))
            if len(looks) == 2:
                gate.opened.set()
                paused.result()

        Faults(second.gov).decide = let_it_pause
        with pytest.raises(ResumeConflict):
            second.decide(APPROVE)
    assert (second.ran, second.report.status) == ([], "waiting")
    assert second.decide(APPROVE).ran == [("pay", 5)]


def test_resumes_of_the_applications_own_question_exclude_each_other(drive, url):
    def way(gov, model, tools, saver):
        review = HumanInTheLoopMiddleware({"pay": True})
        return create_agent(model, tools, middleware=[gov.middleware(), review], checkpointer=saver)

    gate = Gate()
    winner, loser = workers(drive, way, COSTS, [PAY], url, pay=lambda _: gate())
    winner.say()
    paused = winner.graph.get_state(THREAD).config
    with held_at(gate, lambda: winner.decide(APPROVE)), pytest.raises(ResumeConflict):
        drive.invoke(loser.graph, resume(), paused)
    assert (winner.answers, loser.ran) == (["paid"], [])
    assert [run.status for run in winner.gov.runs()] == ["completed"]


def test_resumes_of_a_thread_with_no_run_exclude_each_other(drive, url):
    def way(gov, model, tools, saver):
        def ask(state):
            return {"messages": [("user", interrupt("sure?"))]}

        def work(state):
            return {"messages": [("ai", gov.wrap(tools[2]).invoke({"amount": 5}))]}

        return chain(ask, work, checkpointer=saver)

    gate = Gate()
    winner, loser = workers(drive, way, COSTS, [], url, pay=lambda _: gate())
    winner.say()
    with held_at(gate, lambda: winner.send(Command(resume="yes"))), pytest.raises(ResumeConflict):
        loser.send(Command(resume="yes"))
    assert (len(winner.ran), loser.ran, len(winner.gov.runs())) == (1, [], 1)


def test_a_resume_does_not_interrupt_a_first_invocation_that_is_in_its_call(drive, url, monkeypatch):
    monkeypatch.setattr(run_lock, "EXPIRY_SECONDS", 0.5)
    gate = Gate()
    first, second = workers(drive, "wrap", COSTS, [PAY], url, pay=lambda _: gate())
    with held_at(gate, first.say), pytest.raises(ResumeConflict):
        second.send(None)
    assert (first.answers, second.ran) == (["paid"], [])


def test_new_input_does_not_stop_an_invocation_that_is_under_way(drive, url):
    gate = Gate()
    first, second = workers(drive, "wrap", COSTS, [PAY, LOOK], url, pay=lambda _: gate())
    with held_at(gate, first.say) as done:
        second.say()
    assert done.result().output["messages"][-1].content == "done"


def test_a_loser_in_a_block_with_the_runs_id_leaves_the_run_alone(drive, url):
    gate = Gate()
    winner, loser = workers(drive, "wrap", ASKS, [PAY], url, pay=lambda _: gate())
    run_id = winner.say().report.id
    with held_at(gate, lambda: winner.decide(APPROVE)):
        with pytest.raises(ResumeConflict), loser.gov.run(id=run_id):
            loser.decide(APPROVE)
        assert loser.gov.report(run_id).status in ("waiting", "running")


def test_a_block_that_is_left_late_does_not_reopen_a_run_that_another_worker_has_finished(drive, url):
    first, second = workers(drive, "wrap", ASKS, [PAY], url)
    with first.gov.run():
        first.say()
        contextvars.Context().run(second.decide, APPROVE)
    assert [(run.status, run.spent.usd) for run in first.gov.runs()] == [("completed", 1)]


def test_two_governors_around_one_graph_do_not_exclude_each_other(drive, url):
    def way(gov, model, tools, saver):
        return Governor({}, store=url).wrap(gov.wrap(create_agent(model, tools, checkpointer=saver)))

    it = Agent(drive, way, {}, replying(LOOK, PAY), store=url, look=interrupt).say()
    assert it.send(Command(resume="found")).answers == ["found", "pay 5"]


# Late duplicates


@pytest.mark.parametrize("way", WAYS)
def test_a_late_duplicate_changes_nothing(drive, way, url):
    it = Agent(drive, way, ASKS, replying(PAY), store=url).say().decide(APPROVE).decide(APPROVE)
    assert (it.ran, it.output["messages"][-1].content, len(it.gov.runs())) == ([("pay", 5)], "done", 1)
    assert it.gov._engine.store.spaces('["run"') == it.gov._engine.store.spaces('["open"') == []


@pytest.mark.parametrize("way", [*WAYS, "parts"])
@pytest.mark.parametrize("then", ["ends", "asks again"])
def test_a_duplicate_from_the_old_checkpoint_is_refused(drive, way, then, url):
    protocol = merged(limits("look", approval=True), ASKS)
    it = Agent(drive, way, protocol, replying(PAY, *[LOOK] * (then != "ends")), store=url).say()
    paused = it.graph.get_state(THREAD).config
    before = it.decide(APPROVE).messages, list(it.ran), [run.status for run in it.gov.runs()]
    with pytest.raises(ResumeConflict, match="already been resumed"):
        drive.invoke(it.graph, resume(), paused)
    assert (it.messages, it.ran, [run.status for run in it.gov.runs()]) == before
    if then != "ends":
        assert it.decide(APPROVE).answers[-1] == "look a"


def test_time_travel_runs_the_call_again_and_asks_again(agent):
    it = agent(ASKS, replying(PAY)).say()
    paused = it.graph.get_state(THREAD).config
    it.decide(APPROVE)
    assert "__interrupt__" in it.drive.invoke(it.graph, None, paused)
    assert it.decide(APPROVE).ran == [("pay", 5)] * 2


def test_questions_of_one_checkpoint_can_each_be_answered_at_that_checkpoint(drive):
    it = Agent(drive, "graph", ASKS, replying([PAY, call("pay", amount=6)])).say()
    paused = it.graph.get_state(THREAD).config
    for _ in range(2):
        drive.invoke(it.graph, resume(), paused)
    assert it.answers == ["pay 5", "pay 6"]


# Calls whose outcome is unknown


def assert_reported_unknown(it):
    assert "outcome is unknown" in it.told
    assert_valid(it.messages)
    assert it.ran == [("pay", 5)]
    assert (it.report.status, statuses(it.report)[-1]) == ("completed", "refused")
    assert "outcome is unknown" in it.report.failures[-1].message


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("protocol", [ASKS, COSTS], ids=["approved", "unasked"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_a_call_that_the_process_was_stopped_in_is_not_repeated(way, protocol, error, url):
    it = Agent(SyncDriver(), way, protocol, replying(PAY), store=url, pay=[error(), "paid"])
    with pytest.raises(error):
        it.say().decide(APPROVE)
    assert_reported_unknown(it.send(None))
    assert it.report.spent.usd == 1


@pytest.mark.parametrize("way", WAYS)
async def test_a_cancelled_call_is_not_repeated(way, url):
    gate = Gate()
    it = Agent(SyncDriver(), way, ASKS, replying(PAY), store=url, pay=lambda _: gate()).say()
    task = asyncio.create_task(it.graph.ainvoke(resume(), THREAD))
    await asyncio.to_thread(gate.reached.wait, PATIENCE)
    task.cancel()
    await asyncio.wait([task])
    await it.graph.ainvoke(resume(), THREAD)
    gate.opened.set()
    assert_reported_unknown(it)


@pytest.mark.parametrize("way", ["wrap", "graph"])
def test_new_input_after_a_cancelled_call_says_that_its_outcome_is_unknown(way):
    it = Agent(SyncDriver(), way, ASKS, replying(PAY), pay=[KeyboardInterrupt()]).say()
    with pytest.raises(KeyboardInterrupt):
        it.decide(APPROVE)
    assert "outcome is unknown" in it.say("well?").told
    assert_valid(it.messages)


async def test_a_resume_that_is_cancelled_as_it_starts_leaves_its_question_waiting(url):
    it, gate = Agent(SyncDriver(), "wrap", ASKS, replying(PAY), store=url).say(), Gate()
    Faults(it.gov).decide = gate.holding(lambda method, args: method == "report")
    task = asyncio.create_task(it.graph.ainvoke(resume(), THREAD))
    await asyncio.to_thread(gate.reached.wait, PATIENCE)
    task.cancel()
    gate.opened.set()
    await asyncio.wait([task])
    assert it.report.status == "waiting"
    assert it.decide(REJECT).answers == ["APPROVAL_DENIED"]


def test_a_cancelled_call_that_is_idempotent_is_repeated():
    protocol = merged(ASKS, {"tools": {"pay": {"idempotent": True}}})
    it = Agent(SyncDriver(), "wrap", protocol, replying(PAY), pay=[KeyboardInterrupt(), "paid"])
    with pytest.raises(KeyboardInterrupt):
        it.say().decide(APPROVE)
    assert it.send(None).answers == ["paid"]


def paying_in_a_node(before=lambda: None, after=lambda: None, handled=()):
    def way(gov, model, tools, saver):
        pay = gov.wrap(tools[2])

        def work(state):
            before()
            with contextlib.suppress(*handled):
                pay.invoke({"amount": 5})
            after()
            return {"messages": [("ai", "done")]}

        return gov.wrap(chain(work, checkpointer=saver))

    return way


async def test_a_node_that_runs_on_after_its_cancellation_starts_no_call(url):
    gate, refused = Gate(), threading.Event()
    way = paying_in_a_node(gate, lambda: gate.opened.is_set() and refused.set(), [ResumeConflict])
    it = Agent(SyncDriver(), way, COSTS, [], store=url)
    task = asyncio.create_task(it.graph.ainvoke({"messages": []}, THREAD))
    await asyncio.to_thread(gate.reached.wait, PATIENCE)
    task.cancel()
    await asyncio.wait([task])
    await it.graph.ainvoke(None, THREAD)
    gate.opened.set()
    assert await asyncio.to_thread(refused.wait, PATIENCE)
    assert (it.ran, it.report.status) == ([("pay", 5)], "completed")


def test_a_call_that_timed_out_and_runs_on_is_not_repeated(drive):
    gate = Gate()
    it = Agent(drive, paying_in_a_node(), limits("pay", timeout_seconds=0.05), [], pay=lambda _: gate())
    with pytest.raises(StepFailed, match="TIMEOUT"):
        it.say()
    with pytest.raises(StepFailed, match="already run as pay#1, and its outcome is unknown"):
        it.send(None)
    gate.opened.set()
    assert it.ran == [("pay", 5)]


def test_a_call_whose_result_was_rejected_is_not_repeated(drive):
    it = Agent(drive, paying_in_a_node(), limits("pay", ensures="text == 'never'"), [])
    for given in {"messages": []}, None, None:
        with pytest.raises(StepFailed):
            it.send(given)
    assert it.ran == [("pay", 5)]


def test_a_call_whose_error_was_handled_is_not_repeated_when_its_node_fails_later(drive):
    errors = [ZeroDivisionError()]

    def fail_once():
        if errors:
            raise errors.pop()

    it = Agent(drive, paying_in_a_node(after=fail_once, handled=[OSError]), COSTS, [], pay=[OSError()])
    with pytest.raises(ZeroDivisionError):
        it.say()
    assert (it.send(None).report.status, it.ran) == ("completed", [("pay", 5)])


def test_an_approved_call_that_failed_its_run_needs_another_approval(agent):
    it = agent(ASKS, replying(PAY), pay=[ValueError(), "paid"]).say()
    with pytest.raises(ValueError):
        it.decide(APPROVE)
    assert (len(it.send(None).asked), len(it.ran)) == (1, 1)
    assert it.decide(APPROVE).answers == ["paid"]


def test_an_approved_tool_that_pauses_itself_goes_on_without_another_approval(agent):
    it = agent(ASKS, replying(PAY), pay=lambda _: interrupt("code?")).say().decide(APPROVE)
    assert it.send(Command(resume="1234")).answers == ["1234"]


# Workers that die or freeze


def kill(it):
    """Nothing more reaches the store from this worker."""
    Faults(it.gov).refuse()
    raise SystemExit


def test_a_kill_that_loses_the_last_checkpoint_does_not_repeat_the_call(drive, url):
    """Checkpoints are written in the background, so the call may start before its own is saved."""

    class Lagging(InMemorySaver):
        lags = True

        def put(self, config, checkpoint, metadata, new_versions):
            if self.lags and metadata["step"] > 0:
                return {"configurable": {**config["configurable"], "checkpoint_id": checkpoint["id"]}}
            return super().put(config, checkpoint, metadata, new_versions)

    saver = Lagging()
    dead = Agent(SyncDriver(), "wrap", COSTS, replying(PAY), store=url, saver=saver, pay=lambda _: kill(dead))
    with pytest.raises(SystemExit):
        dead.say()
    saver.lags, it = False, Agent(drive, "wrap", COSTS, replying(PAY), store=url, saver=saver)
    it.clock.advance(60)
    assert ("outcome is unknown" in it.send(None).told, it.ran) == (True, [])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("frozen", ["before its claim", "in its call"])
def test_a_worker_that_wakes_after_a_takeover_changes_nothing(drive, way, frozen, url, monkeypatch):
    monkeypatch.setattr(run_lock, "HEARTBEAT_SECONDS", PATIENCE)
    gate, in_call = Gate(), frozen == "in its call"
    old, new = workers(drive, way, ASKS, [PAY], url, pay=lambda _: gate() if in_call else "paid")
    old.say()
    Faults(old.gov).decide = gate.holding(lambda *request: not in_call and is_claim(*request))
    with held_at(gate, lambda: old.decide(APPROVE)) as woken:
        new.clock.advance(60)
        messages = new.decide(APPROVE).messages
    with pytest.raises(ResumeConflict, match="taken over"):
        woken.result()
    old.gov.close()
    assert (old.ran + new.ran, new.messages) == ([("pay", 5)], messages)
    assert [(run.status, run.spent.usd) for run in new.gov.runs()] == [("completed", 1)]


def test_a_stream_that_nobody_reads_does_not_keep_its_thread_locked(monkeypatch):
    monkeypatch.setattr(run_lock, "EXPIRY_SECONDS", 0.2)
    it = Agent(SyncDriver(), "wrap", ASKS, replying(PAY)).say()
    unread = it.graph.stream(resume(), THREAD)
    next(unread)
    assert it.send(None).messages[-1].content == "done"
    unread.close()
    assert (it.ran, it.report.status) == ([("pay", 5)], "completed")


@pytest.mark.parametrize("way", WAYS)
async def test_a_caller_can_stop_reading_at_a_question_and_answer_at_once(way, url):
    it, given = Agent(SyncDriver(), way, ASKS, replying(PAY, PAY), store=url), {"messages": [("user", "hi")]}
    for _ in range(2):
        async for chunk in it.graph.astream(given, THREAD):
            if "__interrupt__" in chunk:
                break
        given = resume()
    await it.graph.ainvoke(given, THREAD)
    assert it.answers == ["pay 5"] * 2


# A store that fails


@pytest.mark.parametrize("fault", ["refuse", "lose reply"])
@pytest.mark.parametrize("protocol", [ASKS, COSTS], ids=["approved", "unasked"])
def test_a_call_that_cannot_be_claimed_does_not_run(agent, fault, protocol, url):
    it = agent(protocol, replying(PAY), store=url)
    Faults(it.gov).decide = lambda *request: fault if is_claim(*request) else None
    with pytest.raises(RunStopped, match="STORE_UNAVAILABLE"):
        it.say().decide(APPROVE)
    assert (it.ran, it.report.spent.usd, it.answers) == ([], 0, ["STORE_UNAVAILABLE"])
    assert_valid(it.messages)


def test_a_resume_that_cannot_write_leaves_its_question_waiting(agent, url):
    it = agent(ASKS, replying(PAY), store=url).say()
    with Faults(it.gov).refusing(WRITES), pytest.raises(StoreError):
        it.decide(APPROVE)
    assert it.ran == []
    assert it.decide(APPROVE).answers == ["pay 5"]


def test_the_protocol_can_let_an_unclaimed_call_run(agent):
    it = agent(merged(ASKS, {"budget": {"on_store_error": "allow"}}), replying(PAY)).say()
    with Faults(it.gov).refusing(WRITES):
        assert it.decide(APPROVE).answers == ["pay 5"]
    assert "unchecked" in next(step for step in it.report.steps if step.id == "pay#2").marks


def test_a_claim_whose_reply_redis_lost_counts_once(drive, redis_server, redis_url):
    with Proxy(redis_server) as proxy:
        it = Agent(drive, "wrap", ASKS, replying(PAY), store=proxy.url).say()
        proxy.drop_reply(b'"ended": false')
        assert (it.decide(APPROVE).answers, proxy.dropped) == (["pay 5"], 1)


def test_a_run_that_began_in_an_outage_claims_where_a_resume_will_look(drive, url):
    def recover(key):
        faults.recover()

    protocol = merged(COSTS, {"tools": {"look": {"idempotent": True}}})
    dead, it = workers(drive, "wrap", protocol, [LOOK, PAY], url, look=recover, pay=lambda _: kill(dead))
    (faults := Faults(dead.gov)).refuse()
    with pytest.raises(SystemExit):
        dead.say()
    it.clock.advance(60)
    assert "outcome is unknown" in it.send(None).told


def test_a_store_that_loses_its_data_does_not_stop_a_run(drive, redis_server, redis_url):
    it = Agent(
        drive, "wrap", COSTS, replying(LOOK, PAY), store=redis_url, look=lambda _: redis_server.flush()
    )
    assert it.say().answers[-1] == "pay 5"


@pytest.fixture
def count_saves(monkeypatch):
    """Counts the writes of a run's state in a turn of three nodes, each with one call."""
    monkeypatch.setattr(run_lock, "HEARTBEAT_SECONDS", PATIENCE)
    monkeypatch.setattr(invocation, "MAX_UNSAVED_SECONDS", PATIENCE)

    def count(protocol, checkpointed=True):
        gov = Governor(protocol, store="memory://", clock=FakeClock())
        graph = gov.wrap(hand_built(replying(PAY), make_tools([]), InMemorySaver() if checkpointed else None))
        faults = Faults(gov)
        graph.invoke({"messages": []}, THREAD)
        return sum(name in WRITES and str(args[0]).startswith('["run"') for name, args in faults.requests)

    return count


COUNTED = {"execution": {"max_steps": 9}, "tools": {"pay": {"constraints": {"max_calls_per_task": 9}}}}


@pytest.mark.parametrize(("idempotent", "checkpointed"), [(True, True), (False, True), (False, False)])
def test_a_claim_takes_no_round_trip_of_its_own(idempotent, checkpointed, count_saves):
    protocol = merged(COUNTED, {"tools": {"pay": {"idempotent": idempotent}}})
    # One before and one after each call, and the deletion. The nodes change nothing.
    assert count_saves(protocol, checkpointed) == 7 * checkpointed


def test_a_node_whose_calls_are_counted_is_saved(count_saves):
    assert count_saves(COUNTED | {"nodes": {"*": {"constraints": {"max_calls_per_task": 5}}}}) == 10


def test_the_state_that_a_node_enters_is_stored_before_the_next_node_runs():
    def read(state):
        stored.append(json.loads(gov._engine.store.get(state_space(gov.runs()[0].id), PROGRESS_KEY)))
        return {}

    protocol = {"nodes": {"lock": {"enters": "LOCKED"}}, "failure_states": {"states": {"LOCKED": {}}}}
    gov, stored = Governor(protocol, store="memory://"), []
    graph = line(InMemorySaver(), first=lambda state: {}, lock=lambda state: {}, read=read)
    gov.wrap(graph).invoke({}, THREAD)
    assert [each["states"] for each in stored] == [["LOCKED"]]


@pytest.mark.parametrize(
    ("module", "interval"), [(run_lock, "HEARTBEAT_SECONDS"), (invocation, "MAX_UNSAVED_SECONDS")]
)
def test_a_node_is_saved_once_the_lock_or_the_stored_time_is_old(module, interval, count_saves, monkeypatch):
    monkeypatch.setattr(module, interval, 0)
    assert count_saves(COUNTED) >= 10  # A stale lock is also renewed.


def test_a_plan_whose_end_could_not_be_stored_is_not_run_again(drive, url):
    def way(gov, model, tools, saver):
        def work(state):
            gov.execute(dot(("A: pay()", {"amount": 5})), tools)
            faults.recover()
            return {"messages": [("ai", interrupt("fine?"))]}

        return gov.wrap(chain(work, checkpointer=saver))

    it = Agent(drive, way, COSTS, [], store=url)
    faults = Faults(it.gov)
    faults.decide = lambda method, args: (
        "refuse" if it.ran and method == "put_if" and "run" in args[0][:6] else None
    )
    it.say().send(Command(resume="yes"))
    assert it.ran == [("pay", 5)]
