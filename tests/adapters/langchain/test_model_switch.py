"""A cheaper model at a threshold, and BUDGET_LOW, with a real client."""

from decimal import Decimal

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import Governor, RunStopped
from governor.testing import FakeClock, call
from tests.core.engine.pipeline.builders import HELLO, Body, agent, failures, govern, thread
from tests.support.faulty_store import Faults
from tests.support.providers.clients import CLIENTS
from tests.support.providers.clients.openai_sdk import OpenAIChat
from tests.support.providers.reply import Reply

DEAR, CHEAP = "gpt-4o", "gpt-4o-mini"
TO_CHEAP = {"code": "BUDGET_LOW", "fallback_action": "use_model", "target": f"openai:{CHEAP}"}
AT_HALF = [{"share": "50%", "use_model": f"openai:{CHEAP}"}]


@pytest.fixture(autouse=True)
def _half_a_cent_a_call(provider):
    provider.default = Reply(tokens=500)


def shared(**keys):
    return {"budget": {"shared": [{"per": "tenant", "window": "month", "total": 0.02, **keys}]}}


class Worker:
    def __init__(self, provider, protocol, store="sqlite:///fleet.db", clock=None, client="ChatOpenAI"):
        self.provider, self.gov = provider, Governor(protocol, store=store, clock=clock)
        self.model = self.gov.wrap(CLIENTS[client](provider, max_tokens=500).build())

    def asks(self, drive, tenant="a", **labels):
        """The model that one call goes to."""
        before = len(self.provider.requests)
        with self.gov.run(tenant=tenant, **labels):
            assert len(drive.invoke(self.model, "Hi").text) == 2000
        [request] = self.provider.requests[before:]
        return request.body["model"]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
@pytest.mark.parametrize("how", ["at", "BUDGET_LOW"])
def test_every_worker_switches_from_the_next_call_and_stays(drive, provider, store, how, request):
    protocol = shared(at=AT_HALF)
    if how == "BUDGET_LOW":
        protocol = {"budget": shared()["budget"] | {"warn_at": 0.5}, "llm": {"on_failure": [TO_CHEAP]}}
    url = request.getfixturevalue("redis_url") if store == "redis" else "sqlite:///fleet.db"
    first, second, new = (Worker(provider, protocol, url) for _ in range(3))
    asked = [each.asks(drive) for each in (first, second, first, second, new, first)]
    assert asked == [DEAR] * 2 + [CHEAP] * 4
    assert failures(first.gov)[0] == ("MODEL_SWITCHED", "use_model")
    assert first.asks(drive, tenant="b") == DEAR
    balances = first.gov._engine.store.balances()["default"]
    assert (sum(each.spent for each in balances), {each.held for each in balances}) == (
        provider.usd * 10**9,
        {0},
    )


def test_a_switched_call_takes_one_hold_and_one_settlement(drive, provider):
    worker = Worker(provider, shared(at=AT_HALF))
    faults = Faults(worker.gov)
    assert [worker.asks(drive) for _ in range(4)] == [DEAR, DEAR, CHEAP, CHEAP]
    assert [name for name, _ in faults.requests if name in ("hold", "settle")] == ["hold", "settle"] * 4


def test_calls_go_back_after_an_upgrade_and_in_a_new_window(drive, provider):
    clock, total = FakeClock(), {"by": "plan", "values": {"pro": 20}, "default": 0.02}
    worker = Worker(provider, shared(at=AT_HALF, total=total), clock=clock)
    assert [worker.asks(drive) for _ in range(3)] == [DEAR, DEAR, CHEAP]
    assert [worker.asks(drive, plan=plan) for plan in ("pro", "free")] == [DEAR, CHEAP]
    clock.advance(32 * 86400)
    assert [worker.asks(drive) for _ in range(3)] == [DEAR, DEAR, CHEAP]


def test_a_new_worker_switches_where_the_dear_model_is_no_longer_affordable(drive, provider):
    protocol = shared(at=AT_HALF, total=0.011)
    Worker(provider, shared(total=0.011)).model.batch(
        ["Hi"] * 2,
        {"metadata": {}, "configurable": {"governor_labels": {"tenant": "a"}}, "max_concurrency": 1},
    )
    assert Worker(provider, protocol).asks(drive) == CHEAP


def test_the_highest_threshold_applies_even_to_another_provider(drive, provider):
    at = [
        {"share": 0.9},
        {"share": 0.3, "use_model": f"openai:{CHEAP}"},
        {"share": 0.1, "use_model": "claude-haiku-4-5"},
    ]
    worker = Worker(provider, shared(at=at, total=0.03), client="ChatAnthropic")
    worker.gov.wrap(CLIENTS["ChatOpenAI"](provider).build(model=CHEAP))
    assert [worker.asks(drive) for _ in range(4)] == ["claude-sonnet-4-6", "claude-haiku-4-5", CHEAP, CHEAP]


def test_a_runs_own_cap_keeps_the_answer_and_switches_for_the_rest_of_the_run(drive, provider):
    worker = Worker(provider, {"budget": {"total": 0.02, "warn_at": 0.5}, "llm": {"on_failure": [TO_CHEAP]}})
    with worker.gov.run():
        for _ in range(3):
            drive.invoke(worker.model, "Hi")
        assert len([each for each in drive.stream(worker.model, "Hi") if each.text]) > 1
    assert [each.body["model"] for each in provider.requests] == [DEAR, DEAR, CHEAP, CHEAP]
    assert failures(worker.gov) == [("BUDGET_LOW", "use_model")] + [("MODEL_SWITCHED", "use_model")] * 2
    assert not worker.gov.why("last").suspects
    assert worker.asks(drive) == DEAR


@pytest.mark.parametrize(
    "response",
    [
        {"retry_policy": {}},
        {"fallback_action": "use_value", "target": "No."},
        {"fallback_action": "retry_or_degrade"},
    ],
)
def test_no_action_for_budget_low_discards_an_answer(drive, provider, response):
    worker = Worker(
        provider, shared(total=0.006) | {"llm": {"on_failure": [{"code": "BUDGET_LOW", **response}]}}
    )
    assert worker.asks(drive) == DEAR
    [failure] = worker.gov.report("last").failures
    assert (failure.code, failure.action) == ("BUDGET_LOW", "continue_with_log")
    assert "of $0.006 is spent (budget.shared for this tenant and month)" in failure.message


def test_a_failure_of_the_cheaper_model_has_its_own_fallback(drive, provider):
    back = {"code": "NETWORK_ERROR", "fallback_action": "use_model", "target": DEAR}
    worker = Worker(provider, shared(at=AT_HALF) | {"llm": {"on_failure": [back]}})
    assert [worker.asks(drive) for _ in range(2)] == [DEAR] * 2
    provider.script(Reply(status=400), Reply(status=503))
    with worker.gov.run(tenant="a"):
        with pytest.raises(Exception, match="Bad Request"):
            drive.invoke(worker.model, "Hi")
        drive.invoke(worker.model, "Hi")
    assert [each.body["model"] for each in provider.requests[2:]] == [CHEAP, CHEAP, DEAR]


def test_the_cheaper_model_gives_the_last_answer_and_then_the_cap_holds(drive, provider):
    wrap_up = {"code": "BUDGET_EXCEEDED", "fallback_action": "wrap_up"}
    worker = Worker(
        provider, shared(at=[AT_HALF[0] | {"share": 0.1}], total=0.012) | {"llm": {"on_failure": [wrap_up]}}
    )
    with pytest.raises(RunStopped):
        for _ in range(100):
            with worker.gov.run(tenant="a"):
                drive.invoke(worker.model, "Hi")
    assert [each.body["model"] for each in provider.requests].count(DEAR) == 1
    assert Decimal("0.0115") < provider.usd <= Decimal("0.012")


def test_a_call_that_cannot_be_switched_is_warned_of(provider):
    gov = govern(shared(at=AT_HALF))
    with pytest.warns(UserWarning, match="gpt-4o cannot be switched"), gov.run(tenant="a"):
        for _ in range(3):
            OpenAIChat(provider, max_tokens=500).invoke()
    assert len(provider.requests) == 3


@pytest.mark.parametrize("last", [False, True], ids=["a call", "the last call"])
def test_a_target_that_cannot_be_set_up_leaves_the_owner_their_budget(drive, provider, last):
    protocol = shared(at=[AT_HALF[0] | {"share": 0.1}])
    if last:
        wrap_up = {"code": "MAX_ITERATIONS_REACHED", "fallback_action": "wrap_up"}
        protocol |= {"execution": {"max_steps": 1}, "llm": {"on_failure": [wrap_up]}}
    worker = Worker(provider, protocol, client="ChatAnthropic")  # OpenAI's key is not set.
    with pytest.warns(UserWarning, match="gpt-4o-mini cannot be set up.*OPENAI_API_KEY"):
        assert [worker.asks(drive) for _ in range(2)] == ["claude-sonnet-4-6"] * 2
    assert ("MODEL_SWITCHED", "continue_with_log") in failures(worker.gov)


def test_a_loop_of_refusals_is_still_stopped_after_a_switch(drive, provider):
    protocol = {"budget": {"shared": [{"total": 1, "at": [AT_HALF[0] | {"share": 0.00001}]}]}}
    gov = govern(protocol | {"execution": {"max_refusals": 3, "max_steps": 8}, "unlisted_tools": "deny"})
    provider.default = Reply(tool=("find", {}))
    with pytest.raises(RunStopped, match="TOO_MANY_REFUSALS"):
        drive.invoke(
            gov.wrap(create_agent(CLIENTS["ChatOpenAI"](provider).build(), [Body().tool("find")])), HELLO
        )
    assert [each.body["model"] for each in provider.requests] == [DEAR, CHEAP, CHEAP]


def test_a_failure_after_a_switch_takes_its_transition(drive, provider):
    states = {"failure_states": {"transitions": [{"from": "*", "on": "BUDGET_LOW", "to": "SAVING"}]}}
    protocol = shared(at=[AT_HALF[0] | {"share": 0.1}]) | states
    protocol["budget"]["warn_at"] = 0.1
    worker = Worker(provider, protocol)
    for model in (DEAR, CHEAP):
        assert (worker.asks(drive), worker.gov.report("last").state) == (model, "SAVING")


def test_a_switched_call_can_be_topped_up(drive, provider):
    ask = {"definitions": [{"code": "BUDGET_EXCEEDED", "action": "ask_human"}]}
    budget = {"total": 0.0001, "shared": [{"total": 1, "at": [AT_HALF[0] | {"share": 0.00001}]}]}
    Worker(provider, {"budget": {"shared": [{"total": 1}]}}).asks(drive)
    worker = Worker(provider, {"budget": budget, "failure_states": ask})
    app = worker.gov.wrap(create_agent(worker.model, checkpointer=InMemorySaver()))
    assert "__interrupt__" in drive.invoke(app, HELLO, thread("t"))
    state = drive.invoke(app, Command(resume={"decisions": [{"type": "approve"}]}), thread("t"))
    assert (len(state["messages"][-1].text), provider.requests[-1].body["model"]) == (2000, CHEAP)


def test_a_tool_can_bring_a_shared_cap_to_budget_low(drive):
    gov = govern(
        {
            "budget": {
                "shared": [{"total": 1}],
                "allocations": {"tool": {"buy": {"cost_per_call": 0.8}}},
                "prices": {"scripted": {"input": 0, "output": 0}},
            }
        }
    )
    drive.invoke(agent(gov, [call("buy")], [Body().tool("buy")]), HELLO)
    assert [(each.code, each.step) for each in gov.report("last").failures] == [("BUDGET_LOW", "buy#1")]


def test_a_switched_run_can_be_replayed(provider):
    worker = Worker(provider, shared(at=[AT_HALF[0] | {"share": 0.1}]) | {"telemetry": {"capture": "full"}})
    for _ in range(2):
        worker.model.invoke("Hi", {"configurable": {"governor_labels": {"tenant": "a"}}})
    replay = worker.gov.replay("last", worker.model)
    assert (len(replay.output.text), len(provider.requests)) == (2000, 2)
