"""Rules on calls, what their conditions see, and how long each remembers."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from governor.testing import call
from tests.conftest import SyncDriver
from tests.core.engine.rules.support import Agent, limits, merged

LOOK, PAY = call("look", key="a"), call("pay", amount=5)
REFUSED = "TOOL_CALL_INVALID"
ORDER = [{"id": "B-42", "total": 10}]
SETS = {"tools": {"look": {"sets": {"total": "result.total"}}}}


def test_requires_refuses_before_the_call_and_quotes_the_condition(agent):
    it = agent(limits("pay", requires="args.amount < 10"), [[call("pay", amount=50), PAY], "done"]).say()
    assert (it.answers, it.ran) == ([REFUSED, "pay 5"], [("pay", 5)])
    assert "args.amount < 10" in it.told


def test_a_condition_that_cannot_be_evaluated_fails_with_the_reason(wrapped):
    it = wrapped(limits("pay", requires="args.amount <= results.look.total"), [PAY, "done"]).say()
    assert it.ran == []
    assert "look" in it.told.partition("cannot be evaluated")[2]


def test_ensures_rejects_a_result_and_says_that_the_call_ran(agent):
    it = agent(
        limits("pay", ensures="result.paid"), [PAY, PAY, "done"], pay=['{"paid": true}', {"paid": False}]
    )
    assert it.say().answers == ['{"paid": true}', "OUTPUT_INVALID"]
    assert "did run" in it.told


def test_error_when_makes_a_failure_of_a_result(wrapped):
    protocol = {"tools": {"look": {"error_when": "text.startsWith('Error')"}}}
    it = wrapped(protocol, [LOOK, LOOK, "done"], look=["fine", "Error: gone"]).say()
    assert it.answers == ["fine", "EXECUTION_ERROR"]
    assert "gone" in it.told


@pytest.mark.parametrize(
    "condition",
    [
        "args.amount == 5 && result == 'pay 5' && text == 'pay 5'",
        "results.look.total == 10 && vars.total == 10",
        "calls.look == 1 && calls.pay == 0 && calls.backup == 0",
        "spent.usd == 0.25 && spent.tokens > 0 && spent.pools['tool.look'].usd == 0.25",
        "labels.tenant == 'acme' && state == 'SEEN'",
    ],
)
def test_what_a_condition_sees(agent, condition):
    protocol = merged(SETS, limits("pay", ensures=condition), {"tools": {"look": {"enters": "SEEN"}}})
    protocol["budget"] = {"allocations": {"tool": {"look": {"cost_per_call": 0.25}}}}
    it = agent(protocol, [LOOK, PAY, "done"], look=ORDER)
    with it.gov.run(tenant="acme"):
        assert it.say().answers[1] == "pay 5"


def test_after_needs_a_success(agent):
    protocol = merged(limits("pay", after=["look"]), limits("look", ensures="text == 'good'"))
    it = agent(protocol, [LOOK, PAY, LOOK, PAY, "done"], look=["bad", "good"]).say()
    assert it.answers == ["OUTPUT_INVALID", REFUSED, "good", "pay 5"]
    assert "look" in it.told


def test_grounded_takes_values_from_the_user_and_from_results_only(any_agent):
    asked = [call("backup", key=key) for key in ("A-17", "B-42", "C-99", "C-99", "A-1")]
    it = any_agent(limits("backup", grounded=["key"]), [LOOK, *asked, "done"], look=ORDER).say(
        "Where is A-17?"
    )
    assert it.answers[1:] == ["backup A-17", "backup B-42", REFUSED, REFUSED, REFUSED]
    assert "key" in it.told


def test_grounded_hears_the_user_where_only_the_tools_are_wrapped(drive):
    def way(gov, model, tools, saver):
        return create_agent(model, gov.wrap(tools), checkpointer=saver)

    script = [[call("look", key="A-17"), call("look", key="C-99")], "done"]
    it = Agent(drive, way, limits("look", grounded=["key"]), script).say("Where is A-17?")
    assert it.answers == ["look A-17", REFUSED]


def test_grounded_hears_what_was_on_the_thread_before(agent):
    it = agent(limits("look", grounded=["key"]), ["Yes?", call("look", key="A-17"), "done"]).say()
    it.graph.update_state(it.config, {"messages": [("user", "It is A-17.")]})
    assert it.say("Find it.").answers == ["look A-17"]


def test_a_loop_is_refused_while_its_siblings_and_polling_pass(agent):
    script = [[LOOK, call("backup", key="job"), call("pay", amount=n)] for n in range(3)]
    it = agent(limits("*", max_repeats=2), [*script, "done"], backup=["10%", "50%", "90%"]).say()
    assert (it.answers[6:], len(it.failures)) == (["LOOP_DETECTED", "90%", "pay 2"], 1)


def test_unlisted_tools_can_be_denied(agent):
    protocol = {"unlisted_tools": "deny", "tools": {"look": {"idempotent": True}}}
    assert agent(protocol, [[LOOK, PAY], "done"]).say().answers == ["look a", REFUSED]


@pytest.mark.parametrize(
    "constraints",
    [
        {"after": ["look"]},
        {"requires": "results.look.total > 0"},
        {"requires": "vars.total > 0"},
        {"grounded": ["key"]},
    ],
    ids=["after", "results", "vars", "grounded"],
)
def test_a_thread_remembers_across_turns_and_governors_and_no_other_thread_does(
    wrapped, tmp_path, constraints
):
    protocol = merged(SETS, limits("backup", **constraints))
    shared = {"store": f"sqlite:///{tmp_path}/governor.db", "saver": InMemorySaver()}
    wrapped(protocol, [LOOK, "done"], look=ORDER, **shared).say()
    it = wrapped(protocol, [call("backup", key="B-42"), "done"] * 2, **shared)
    assert it.say().answers[-1] == "backup B-42"
    it.config = {"configurable": {"thread_id": "other"}}
    assert it.say().answers == [REFUSED]


def test_a_thread_that_was_deleted_is_forgotten(agent):
    it = agent(limits("pay", after=["look"]), [LOOK, "done", PAY, "done"]).say()
    it.graph.checkpointer.delete_thread("1")
    assert it.say().answers == [REFUSED]


def test_without_a_thread_a_run_remembers_for_itself(agent):
    it = agent(limits("pay", after=["look"]), [LOOK, PAY, "done", PAY, "done"], saver=False)
    it.config = {}
    assert it.say().say().ran == [("look", "a"), ("pay", 5)]


@pytest.mark.parametrize("constraints", [{"max_calls": 1}, {"max_repeats": 1}, {"requires": "calls.pay < 1"}])
def test_counts_start_afresh_with_each_run(wrapped, constraints):
    it = wrapped(limits("pay", **constraints), [PAY, PAY, "done"] * 2)
    assert (len(it.say().ran), len(it.say().ran)) == (1, 2)


def test_max_concurrent_makes_calls_take_turns(agent):
    pair, lock, running, seen = threading.Barrier(2), threading.Lock(), set(), []

    def look(key):
        with lock:
            running.add(key)
        pair.wait(5)
        with lock:
            seen.append(len(running))
        pair.wait(5)
        with lock:
            running.remove(key)

    it = agent(
        limits("look", max_concurrent=2), [[call("look", key=key) for key in "abcd"], "done"], look=look
    )
    assert (it.say().failures, seen) == ([], [2] * 4)


def test_max_concurrent_is_shared_by_the_runs_of_a_task(wrapped):
    protocol, store = limits("look", max_concurrent=1, max_wait_seconds=0), "sqlite:///governor.db"
    second = Agent(SyncDriver(), "wrap", protocol, [LOOK, "done"] * 2, store=store)

    def look(key):
        with ThreadPoolExecutor() as apart:
            apart.submit(second.say).result()

    wrapped(protocol, [LOOK, "done"], store=store, look=look).say()
    assert second.say().answers == ["RATE_LIMITED", "look a"]


def test_a_tool_that_hangs_times_out_and_its_siblings_finish(agent):
    released = threading.Event()

    @tool
    async def hang() -> str:
        """Never returns."""
        await asyncio.Event().wait()

    hang.func = released.wait
    it = agent(limits("hang", timeout_seconds=0.05), [[call("hang"), PAY], "done"], more=[hang])
    assert it.say().answers == ["TIMEOUT", "pay 5"]
    released.set()
