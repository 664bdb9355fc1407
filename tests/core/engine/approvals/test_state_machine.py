"""Whatever people, workers, the store and the clock do: no effect twice or unapproved, and a valid history.

The tools count their own effects, and the machine its own approvals, apart from anything that Governor stores.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import tempfile
import threading
from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import Governor, GovernorError
from governor.engine import run_lock
from governor.engine.journal import Journal
from governor.telemetry import batch_queue
from governor.testing import FakeClock, ScriptedModel, call
from tests.core.engine.rules.support import APPROVE, REJECT, THREAD, assert_valid, build
from tests.support.faulty_store import WRITES, Faults, is_claim

EXAMPLES = int(os.environ.get("GOVERNOR_TEST_EXAMPLES", "40"))
PROTOCOL = {"tools": {"refund": {"constraints": {"approval": True}}}}
ENDS = (GovernorError, SystemExit, KeyboardInterrupt, asyncio.CancelledError)
TURNS = st.sampled_from(
    ["refund", "notify", "refund notify", "refund refund", "notify,refund", "refund,notify"]
)
"""The calls of one reply are separated by spaces, and replies by commas."""
MISHAPS = st.sampled_from(
    [
        None,
        "cancelled",
        "exit",
        "killed in call",
        "killed at claim",
        "claim refused",
        "reply lost",
        "down",
        "full",
    ]
)


class Approvals(RuleBasedStateMachine):
    """One thread. Each invocation but a duplicate's is made by the same worker, until that is killed."""

    def __init__(self, redis_server=None):
        super().__init__()
        self.resources = contextlib.ExitStack()
        if redis_server is None:
            self.url = f"sqlite:///{self.resources.enter_context(tempfile.TemporaryDirectory())}/g.db"
        else:
            redis_server.flush()
            self.url = redis_server.url
        self.clock, self.saver, self.orders = FakeClock(), InMemorySaver(), itertools.count()
        self.effects, self.approved, self.in_call = Counter(), set(), lambda: None

    @initialize(way=st.sampled_from(["wrap", "graph", "middleware"]))
    def start(self, way):
        self.way = way
        self.start_worker()

    def start_worker(self):
        gov = self.resources.enter_context(Governor(PROTOCOL, store=self.url, clock=self.clock))
        self.faults = Faults(gov)
        self.graph = build(gov, self.way, ScriptedModel(self.reply), self.tools(), self.saver)

    def teardown(self):
        self.resources.close()

    def tools(self):
        def tool(name):
            def act(order: int) -> str:
                self.effects[name, order] += 1
                self.in_call()
                return "ok"

            return StructuredTool.from_function(
                act, name=name, description="Has an effect.", args_schema=SCHEMA
            )

        return [tool("refund"), tool("notify")]

    def reply(self, messages):
        """Each call that the model asks for is about an order of its own."""
        start = max(at for at, each in enumerate(messages) if each.type == "human")
        replies, made = messages[start].text.split(","), sum(each.type == "ai" for each in messages[start:])
        return (
            [call(name, order=next(self.orders)) for name in replies[made].split()]
            if made < len(replies)
            else "done"
        )

    # What happens

    @property
    def state(self):
        return self.graph.get_state(THREAD)

    def invoke(self, inputs, mishap, is_async):
        """Gives the graph all the inputs at once."""
        # A kill must not reach the event loop, which would take it for its own.
        is_async = mishap == "cancelled" or (
            is_async and mishap not in ("exit", "killed in call", "killed at claim")
        )
        self.killed, self.in_call = False, lambda: None
        self.arrange(mishap)
        if is_async:
            asyncio.run(self.gather(inputs, cancel=mishap == "cancelled"))
        else:
            threads = [threading.Thread(target=self.invoke_once, args=[each]) for each in inputs]
            for action in threading.Thread.start, threading.Thread.join:
                list(map(action, threads))
        if self.killed:
            self.start_worker()
        else:
            self.faults.recover()
        if mishap is not None:
            self.clock.advance(
                run_lock.EXPIRY_SECONDS
            )  # So that nobody waits for a lock that was not released.

    def invoke_once(self, input):
        try:
            self.graph.invoke(input, THREAD)
        except ENDS:
            pass
        except Exception as error:
            self.crash = error

    async def gather(self, inputs, cancel):
        loop, tasks = (
            asyncio.get_running_loop(),
            [asyncio.create_task(self.graph.ainvoke(each, THREAD)) for each in inputs],
        )
        ended = threading.Event()

        def cancel_all():
            for task in tasks:
                loop.call_soon_threadsafe(task.cancel)
            ended.wait(30)

        if cancel:
            self.in_call = cancel_all
        for end in await asyncio.gather(*tasks, return_exceptions=True):
            self.crash = end if isinstance(end, BaseException) and not isinstance(end, ENDS) else self.crash
        ended.set()

    def arrange(self, mishap):
        faults = self.faults

        def leave():
            raise SystemExit

        def kill():
            self.killed = True
            faults.refuse()
            leave()

        def kill_after_the_claim(method, args):
            if is_claim(method, args):
                self.killed = True
                faults.refuse()
                faults.store.put_if.args[1](*args)
                leave()

        match mishap:
            case "exit" | "killed in call":
                self.in_call = leave if mishap == "exit" else kill
            case "killed at claim":
                faults.decide = kill_after_the_claim
            case "claim refused" | "reply lost":
                fault = "refuse" if mishap == "claim refused" else "lose reply"
                faults.decide = lambda *request: fault if is_claim(*request) else None
            case "down":
                self.in_call = faults.refuse
            case "full":
                faults.refuse(WRITES)

    @rule(
        turn=TURNS,
        decisions=st.lists(st.sampled_from([APPROVE, APPROVE, REJECT]), min_size=1, max_size=3),
        mishap=MISHAPS,
        is_async=st.booleans(),
    )
    def go_on(self, turn, decisions, mishap, is_async):
        """Answers the question that waits, several times at once; or resumes after a failure; or takes a turn."""
        state = self.state
        if state.interrupts:
            question = state.interrupts[0]
            if APPROVE in decisions:
                self.approved.add(question.value["action_requests"][0]["args"]["order"])
            self.answers = [Command(resume={question.id: {"decisions": [each]}}) for each in decisions]
            inputs = self.answers
        else:
            inputs = [None] * len(decisions) if state.next else [{"messages": [("user", turn)]}]
        self.invoke(inputs, mishap, is_async)

    @rule(mishap=MISHAPS, is_async=st.booleans())
    def send_an_old_answer_again(self, mishap, is_async):
        if self.answers:
            self.invoke(self.answers[:1], mishap, is_async)

    @rule(seconds=st.sampled_from([1, 3600, 8 * 86400, 400 * 86400]), restart=st.booleans())
    def let_time_pass(self, seconds, restart):
        self.clock.advance(seconds)
        if restart:
            self.start_worker()

    # What must hold

    answers, crash = (), None

    @invariant()
    def no_effect_happens_twice(self):
        assert [effect for effect, times in self.effects.items() if times > 1] == [], "an effect was repeated"

    @invariant()
    def no_refund_happens_without_its_approval(self):
        assert {order for name, order in self.effects if name == "refund"} <= self.approved

    @invariant()
    def only_governors_own_errors_are_raised(self):
        if self.crash is not None:
            raise self.crash

    @invariant()
    def the_history_is_valid_and_true(self):
        state = self.state
        messages = state.values.get("messages", [])
        replies = [at for at, each in enumerate(messages) if each.type == "ai"]
        unfinished = replies and (state.next or state.interrupts)
        assert_valid(messages[: replies[-1]] if unfinished else messages)
        self.assert_true(messages)

    def assert_true(self, messages):
        """No answer says that a call ran which did not, or the reverse."""
        calls = {each["id"]: each for message in messages for each in getattr(message, "tool_calls", ())}
        for answer in (each for each in messages if each.type == "tool"):
            effects = self.effects[
                calls[answer.tool_call_id]["name"], calls[answer.tool_call_id]["args"]["order"]
            ]
            if answer.content == "ok":
                assert effects == 1
            elif "APPROVAL_DENIED" in answer.content or "did not run" in answer.content:
                assert effects == 0


SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}


def run_machine(redis_server=None, examples=EXAMPLES):
    options = settings(
        max_examples=examples,
        stateful_step_count=15,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Approvals(redis_server), settings=options)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch, caplog):
    monkeypatch.setattr(run_lock, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(batch_queue, "RETRY_INTERVAL", 0.02)
    caplog.set_level(logging.CRITICAL + 1, "governor")


@pytest.mark.slow
def test_on_sqlite():
    run_machine()


@pytest.mark.slow
def test_on_redis(redis_server):
    run_machine(redis_server, EXAMPLES // 2)


@pytest.mark.slow
def test_it_fails_when_the_claim_is_removed(monkeypatch):
    async def no_claim(self, attempt):
        return True

    monkeypatch.setattr(Journal, "claim", no_claim)
    monkeypatch.setattr(Approvals, "assert_true", lambda *_: None)  # It fails too, and may be the first to.
    with pytest.raises(AssertionError, match="an effect was repeated"):
        run_machine()
