"""A new version binds new runs wholly, and runs under way not at all."""

import gc
import json
import threading
from contextlib import closing
from pathlib import Path
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph

from governor import Governor, ProtocolError, StepFailed
from governor.live_protocol.document import ProtocolDocument
from governor.live_protocol.versions import Versions
from governor.stores import open_store
from governor.stores.keys import make_key
from governor.testing import ScriptedModel, call
from tests.core.live_protocol.parts import arrived, hash_of, looked, paid, parts, payer, payments, push, rules
from tests.integration.fleet.support import APPROVE, HELLO, given, ledger, logged, outcome, workers
from tests.support.redis import wait_until

WAYS = {
    "wrap": lambda gov, model, tools: gov.wrap(create_agent(model, tools)),
    "agent": lambda gov, model, tools: gov.agent(model, tools),
    "middleware": lambda gov, model, tools: create_agent(model, tools, middleware=[gov.middleware()]),
    "parts": lambda gov, model, tools: create_agent(gov.wrap(model), gov.wrap(tools)),
}


def followers():
    return [thread for thread in threading.enumerate() if thread.name == "governor-watcher"]


def push_from_the_future(url=None):
    """A version with a key that this Governor does not know."""
    known = ProtocolDocument.of("test", rules(3), {})
    with closing(open_store(url)) as store:
        Versions(store, "shop").push(
            ProtocolDocument("test", rules(3) + "teleport: true\n", {}, known.protocol)
        )


@pytest.mark.parametrize("way", WAYS)
def test_a_run_keeps_its_version_and_the_next_has_the_new_one(follow, drive, way):
    push(rules(2))
    gov = follow()
    agent = WAYS[way](gov, *parts(lambda: push(rules(1), None, gov)))
    assert [paid(drive.invoke(agent, HELLO)) for _ in range(2)] == [2, 1]
    assert [run.protocol_hash for run in gov.runs()] == [hash_of(rules(1)), hash_of(rules(2))]


def test_a_block_keeps_its_version_across_invocations(follow):
    push(rules(4))
    agent = payer(gov := follow())
    with gov.run():
        assert payments(agent) == 3
        push(rules(9), None, gov)
        assert payments(agent) == 1


def test_a_decorated_node_is_named_by_the_version_of_its_run(follow, drive):
    class State(TypedDict):
        n: int

    strict = "task: shop\nnodes: {second: {spec: {output: {required: [never]}}}}\n"
    push(strict)
    gov = follow()
    change = gov.node(lambda state: push("task: shop\n", None, gov) and None)

    @gov.node
    def count(state):
        return {"n": 1}

    graph = StateGraph(State).add_sequence([("first", change), ("second", count)]).set_entry_point("first")
    with pytest.raises(StepFailed, match="second#1"):
        drive.invoke(graph.compile(), {"n": 0})
    assert drive.invoke(graph.compile(), {"n": 0}) == {"n": 1}


def test_spending_on_a_shared_cap_carries_over(follow, url):
    def capped(*caps):
        pools = {"tool": {"pay": {"cost_per_call": 1}}}
        prices = {"scripted": {"input": 0, "output": 0}}
        return json.dumps(
            {"task": "shop", "budget": {"shared": caps, "allocations": pools, "prices": prices}}
        )

    tokens = {"per": "task", "max_tokens": 10**9}
    push(capped({"per": "tenant", "total": 4}, tokens), url)
    agent = payer(gov := follow(url))
    assert outcome(agent.invoke, HELLO, given(tenant="acme")) == "ok"
    push(capped(tokens, {"per": "tenant", "total": 5}), url, gov)
    assert outcome(agent.invoke, HELLO, given(tenant="acme")) == "BUDGET_EXCEEDED_TOOL"
    assert ledger(url)["acme"] == (5, 0)


def test_rate_limits_carry_over(follow, url):
    push(rules(9, "rate_limit: 3/hour"), url)
    agent = payer(gov := follow(url))
    assert payments(agent) == 3
    push(rules(9, "rate_limit: 4/hour"), url, gov)
    assert payments(agent) == 1


def test_an_open_breaker_carries_over_and_binds_the_versions_that_have_one(follow):
    @tool
    def pay() -> str:
        """Pay."""
        if len(tried) == 1:
            push("task: shop\n", None, gov)
        tried.append(1)
        return "Error"

    def breaking(seconds):
        entry = {"error_when": "true", "circuit_breaker": {"failures": 1, "reset_seconds": seconds}}
        return json.dumps({"task": "shop", "tools": {"pay": entry}})

    def offered(_):
        push("task: shop\n", None, gov)
        return call("pay")

    push(breaking(600))
    gov, tried = follow(), []
    model = ScriptedModel([call("pay"), "done", offered, "done", "done"])
    agent = gov.wrap(create_agent(model, [pay]))
    agent.invoke(HELLO)
    push(breaking(900), None, gov)
    agent.invoke(HELLO)
    agent.invoke(HELLO)
    assert tried == [1]
    assert ["tools" in request.kwargs for request in model.requests] == [True, False, False, False, True]


def test_pins_carry_over(follow):
    push(rules(1))
    gov, tools = follow(), parts()[1]
    assert gov.check_tools(tools)["pay"].verdict == "new"
    push(rules(2), None, gov)
    assert gov.check_tools(tools)["pay"].verdict == "ok"


def test_a_name_that_matches_nothing_is_logged(follow, caplog):
    push(rules(1))
    gov = follow()
    with pytest.warns(UserWarning, match="'pay' matches nothing in this graph"):
        gov.agent(ScriptedModel([]))
    payer(gov)
    push(rules(2) + "  pya: {idempotent: true}\n", None, gov)
    looked(gov)
    assert logged(caplog) == [
        "version 2 of shop: tools: 'pya' matches nothing in any wrapped graph. Did you mean 'pay'?"
    ]


# People


def test_a_new_version_can_ask_a_person(follow, drive):
    push(rules(9))
    agent = payer(gov := follow(), calls=1, checkpointer=InMemorySaver())
    push(rules(9, "approval: true"), None, gov)
    assert drive.invoke(agent, HELLO, given("1"))["__interrupt__"]
    assert paid(drive.invoke(agent, APPROVE, given("1"))) == 1


def test_it_can_ask_from_inside_a_graph_that_is_not_wrapped(follow, drive):
    push(rules(9))
    inner = payer(gov := follow(), calls=1)
    outer = (
        StateGraph(MessagesState).add_node("inner", inner).set_entry_point("inner").compile(InMemorySaver())
    )
    push(rules(9, "approval: true"), None, gov)
    assert drive.invoke(outer, HELLO, given("1"))["__interrupt__"]
    assert paid(drive.invoke(outer, APPROVE, given("1"))) == 1


def test_a_worker_that_never_knew_the_version_that_asked_keeps_the_history_valid(follow, drive):
    saver, prompts = InMemorySaver(), []

    def turn(text, model):
        push(text)
        agent = create_agent(model, parts()[1], middleware=[follow().middleware()], checkpointer=saver)
        drive.invoke(agent, HELLO, given("1"))

    turn(rules(9, "approval: true"), parts()[0])
    turn(rules(9), ScriptedModel(lambda messages: prompts.append(messages) or "done"))
    assert [message.type for message in prompts[0]] == ["human", "ai", "tool", "human"]


@pytest.mark.filterwarnings("ignore:.*matches nothing")
@pytest.mark.parametrize("way", [*WAYS, "subgraph"])
def test_where_nobody_can_be_asked_only_that_call_is_refused(follow, drive, way, caplog):
    push(rules(9))
    gov = follow()
    if way == "subgraph":
        graph = StateGraph(MessagesState).add_node("inner", create_agent(*parts(), checkpointer=False))
        agent = gov.wrap(graph.set_entry_point("inner").compile(InMemorySaver()))
    else:
        agent = WAYS[way](gov, *parts())
    push(rules(9, "approval: args.number == 1"), None, gov)
    assert [paid(drive.invoke(agent, HELLO, given(thread))) for thread in "ab"] == [2, 2]
    report = gov.report("last")
    assert (report.status, [failure.code for failure in report.failures]) == (
        "completed",
        ["APPROVAL_DENIED"],
    )
    assert "no checkpointer" in report.failures[0].message
    assert sum("checkpointer" in message for message in logged(caplog)) == 1


def test_where_nobody_can_be_asked_the_next_action_is_taken(follow, drive):
    push(rules(1) + "failure_states: {escalation_policy: {on_error: ask_human}}\n")
    assert paid(drive.invoke(payer(gov := follow()), HELLO)) == 1
    assert {failure.action for failure in gov.report("last").failures} == {"retry_or_degrade"}


# Trouble


def test_nothing_pushed_says_what_to_run(url):
    with pytest.raises(ProtocolError, match="Run `governor protocol push FILE`"):
        Governor.from_store("shop", store=url)
    push(rules(1), url)
    with pytest.raises(ProtocolError, match="Did you mean `shop`"):
        Governor.from_store("shpo", store=url)


def test_a_version_that_cannot_be_loaded_is_passed_over_by_old_and_new_workers(follow, caplog):
    push(rules(1))
    running = follow()
    push_from_the_future()
    for gov in (running, started := follow()):
        looked(gov)
        assert payments(payer(gov)) == 1
    first, second = logged(caplog)
    assert first == second
    assert "version 2 of shop:5: teleport: Unknown key" in first
    assert "New runs stay under version 1 of shop" in first
    push(rules(2), None, running, started)


@pytest.mark.parametrize("entry", [b'{"format": 2}', b"\xff", None])
def test_a_damaged_or_emptied_store_leaves_the_last_version(follow, caplog, entry):
    push(rules(1))
    gov = follow()
    gov._engine.store.put(make_key("protocol", "shop"), {"current": entry})
    looked(gov)
    assert (payments(payer(gov)), len(logged(caplog))) == (1, 1)
    gov._engine.store.drop(make_key("protocol", "shop"))
    assert push(rules(2), None, gov).number == 1


def test_an_outage_is_logged_once_and_following_goes_on(follow, fallible, caplog):
    push(rules(1), fallible.url)
    agent = payer(gov := follow(fallible.url))
    with fallible.down():
        looked(gov)
        assert payments(agent) == 1
    push(rules(2), fallible.url, gov)
    assert payments(agent) == 2
    assert sum("New runs stay under version 1" in message for message in logged(caplog)) == 1


# The thread


def test_no_run_asks_the_store_for_the_version(follow, drive, monkeypatch):
    push(rules(1))
    agent, askers = payer(gov := follow()), set()
    current = Versions.current
    monkeypatch.setattr(
        Versions, "current", lambda self: askers.add(threading.current_thread().name) or current(self)
    )
    drive.invoke(agent, HELLO)
    looked(gov)
    assert askers == {"governor-watcher"}


def test_close_ends_the_thread_and_a_later_run_looks_at_once(follow, monkeypatch):
    """Else a worker that closes after each short job would never see a change."""
    monkeypatch.setattr("governor.live_protocol.watcher.POLL_SECONDS", 3600)
    push(rules(1))
    agent = payer(gov := follow())
    gov.close()
    wait_until(lambda: not followers(), "the thread to end", 30)
    push(rules(2))
    agent.invoke(HELLO)
    arrived(gov, rules(2))
    assert (payments(agent), len(followers())) == (2, 1)


@pytest.mark.parametrize("watch", [False, True])
def test_a_dropped_governor_leaves_no_thread(watch):
    push(rules(1))
    Path("protocol.yaml").write_text(rules(1))
    gov = Governor("protocol.yaml", watch=True) if watch else Governor.from_store("shop")
    assert (payments(payer(gov)), len(followers())) == (1, 1)
    del gov
    wait_until(lambda: gc.collect() < 0 or not followers(), "the thread to end", 30)


def test_a_forked_worker_follows_before_its_first_run(follow, url):
    push(rules(1), url)
    agent = payer(gov := follow(url))

    def work():
        push(rules(2), url, gov)
        assert payments(agent) == 2

    with workers(work):
        pass
