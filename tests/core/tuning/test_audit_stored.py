"""Audits of stored runs, which have times, costs and threads, and may lack content."""

from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from governor import Governor, RunStopped
from governor.protocol import load
from governor.testing import FakeClock, ScriptedModel, call, inject
from governor.tuning.audit.auditor import audit
from governor.tuning.audit.missing_data import MissingData
from governor.tuning.history.model import PastRun, PastStep
from governor.tuning.history.sources import from_store
from tests.core.tuning.test_audit import found, limits, undecided
from tests.support.openai_server import Reply

FULL = {"telemetry": {"capture": "full"}}
THREAD = {"configurable": {"thread_id": "t"}}
NOON = 1_800_000_000 - 1_800_000_000 % 86400 + 43200
LOOK_FIRST = limits("refund", after="get_order", requires="args.amount <= results.get_order.total")


@tool
def get_order(id: str) -> dict:
    """Find an order."""
    return {"history": "shipped " * (100 if id == "long" else 1), "total": 50} | (
        {"token": "s3cret"} if id == "secret" else {}
    )


@tool
def refund(amount: int) -> str:
    """Pay back."""
    return "refunded"


def agent_of(protocol, replies, **options):
    gov = Governor(protocol, store="memory://", **options)
    return gov, gov.wrap(
        create_agent(ScriptedModel(replies), [get_order, refund], checkpointer=InMemorySaver())
    )


def recorded(protocol, *turns):
    gov, agent = agent_of(protocol, [reply for turn in turns for reply in (*turn, "Done.")])
    for _ in turns:
        agent.invoke({"messages": [("user", "Go.")]}, THREAD)
    return recordings(gov)


def recordings(gov):
    return list(from_store(gov._engine.store))


def audited(protocol, runs, **options):
    return sorted(
        audit(load(protocol), runs, **options), key=lambda run: [each.id for each in runs].index(run.run)
    )


def timed(name, *calls):
    """A run of calls to `search`, each given as its start after noon and its length."""
    steps = [
        PastStep(f"search#{n}", "tool", "search", args={}, result="ok", started=NOON + at, seconds=seconds)
        for n, (at, seconds) in enumerate(calls, 1)
    ]
    return PastRun(name, "store", steps)


# Content


@pytest.mark.parametrize(
    ("protocol", "order", "gap"),
    [
        (None, "long", MissingData.TRUNCATED),
        ({"telemetry": {"capture": "none"}}, "A1", MissingData.TRUNCATED),
        (FULL, "secret", MissingData.REDACTED),
    ],
)
@pytest.mark.parametrize("amount", [5, 500])
def test_a_result_that_was_not_kept_whole_decides_nothing_that_reads_it(protocol, order, gap, amount):
    (run,) = audited(
        LOOK_FIRST, recorded(protocol, [call("get_order", id=order), call("refund", amount=amount)])
    )
    assert (run.findings, undecided(run)) == ((), {"tools.refund.constraints.requires": gap})


def test_a_later_whole_result_ends_the_doubt():
    turn = [call("get_order", id="long"), call("get_order", id="A1"), call("refund", amount=500)]
    (run,) = audited(LOOK_FIRST, recorded(None, turn))
    assert (found(run), undecided(run)) == ([("refund#1", "requires", "refused")], {})


def test_order_counts_and_repeats_need_no_content():
    protocol = {
        "tools": {"*": {"constraints": {"max_repeats": 1}}, "refund": {"constraints": {"after": "get_order"}}}
    }
    turn = [call("refund", amount=5), call("get_order", id="A1"), call("get_order", id="A1")]
    (run,) = audited(protocol, recorded({"telemetry": {"capture": "none"}}, turn))
    assert found(run) == [("refund#1", "after", "refused"), ("get_order#2", "max_repeats", "refused")]


def test_a_value_may_be_grounded_in_what_was_cut():
    runs = recorded(None, [call("get_order", id="long"), call("refund", amount=50)])
    (run,) = audited(limits("refund", grounded=["amount"]), runs)
    assert (run.findings, undecided(run)) == (
        (),
        {"tools.refund.constraints.grounded": MissingData.TRUNCATED},
    )


def test_a_success_that_is_in_doubt_does_not_satisfy_after():
    protocol = {
        "tools": {**limits("refund", after="get_order")["tools"], "get_order": {"error_when": 'text == ""'}}
    }
    (run,) = audited(protocol, recorded(None, [call("get_order", id="long"), call("refund", amount=5)]))
    assert undecided(run) == {
        "tools.get_order.error_when": MissingData.TRUNCATED,
        "tools.refund.constraints.after": MissingData.TRUNCATED,
    }


# Threads


@pytest.mark.parametrize(("protocol", "partial"), [(FULL, False), (None, True)])
def test_a_thread_whose_start_was_not_read_is_not_blamed_for_it(protocol, partial):
    runs = recorded(protocol, [call("get_order", id="long")], [call("refund", amount=5)])
    rule = limits("refund", after="get_order")
    assert [(found(run), undecided(run)) for run in audited(rule, runs)] == [([], {})] * 2
    (run,) = audited(rule, runs[1:], partial=partial)
    assert (run.findings, undecided(run)) == (
        (),
        {"tools.refund.constraints.after": MissingData.EARLIER_RUNS},
    )


# Runs that were governed at the time


def test_a_call_that_was_refused_then_is_judged_afresh():
    tight = limits("refund", max_calls=1)
    runs = recorded(tight, [call("refund", amount=1), call("refund", amount=2)])
    (same,), (looser,) = audited(tight, runs), audited(limits("refund", max_calls=2), runs)
    assert (found(same), same.saved.tool_calls) == ([("refund#2", "max_calls_per_task", "refused")], 0)
    assert (looser.findings, undecided(looser)) == ((), {"tools.refund": MissingData.NO_OUTCOME})


def test_a_recorded_retry_is_followed_and_its_absence_is_a_stop():
    entry = {"constraints": {"max_repeats": 1}, "on_failure": [{"code": "NETWORK_ERROR", "retry_policy": {}}]}
    fatal = {"failure_states": {"definitions": [{"code": "NETWORK_ERROR", "level": "FATAL"}]}}
    protocol = {"tools": {"refund": entry}, **fatal}
    gov, agent = agent_of(protocol, [call("refund", amount=1), "Done."], clock=FakeClock())
    with inject(gov, "refund", ConnectionError, ConnectionError):
        agent.invoke({"messages": [("user", "Go.")]}, THREAD)
    (same,), (without,) = audited(protocol, recordings(gov)), audited(fatal, recordings(gov))
    assert (same.findings, undecided(same)) == ((), {})
    assert (found(without), without.stopped) == ([("refund#1", "failure_states", "escalated")], True)


def test_the_wait_for_a_person_does_not_count_and_the_approved_call_counts_once():
    gov, agent = agent_of(limits("refund", approval=True), [call("refund", amount=1), "Done."])
    agent.invoke({"messages": [("user", "Go.")]}, THREAD)
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    (recording,) = recordings(gov)
    resumed = [step.id for step in recording.steps].index("tools#2")
    for step in recording.steps[resumed:]:
        step.started += 7200
    (run,) = audited(
        limits("refund", max_calls=1, approval=True) | {"execution": {"timeout_seconds": 600}}, [recording]
    )
    assert (run.findings, undecided(run)) == ((), {"tools.refund.constraints.approval": MissingData.APPROVAL})


def test_a_wait_for_a_turn_is_not_the_calls_own_time():
    runs = recorded(
        limits("refund", rate_limit="1 per 1 second"), [call("refund", amount=1), call("refund", amount=2)]
    )
    (run,) = audited(limits("refund", timeout_seconds=0.5), runs)
    assert run.findings == ()


def test_a_stop_saves_what_the_run_went_on_to_spend():
    prices = {"budget": {"prices": {"scripted": {"input": 10, "output": 40}}}}
    (recording,) = recorded(prices, [call("get_order", id="A1"), call("refund", amount=1)])
    (run,) = audited({"execution": {"max_steps": 1}}, [recording])
    rest = [step.stored.cost for step in recording.steps if step.kind == "model"][1:]
    assert (run.saved.usd, run.saved.tokens) == (
        sum(each.usd for each in rest),
        sum(each.tokens for each in rest),
    )
    assert run.saved.usd > 0 and (run.saved.model_calls, run.saved.tool_calls, run.saved.estimated_calls) == (
        2,
        1,
        0,
    )


@pytest.mark.parametrize("total", [0.0035, 0.007, 0.012])
def test_a_budget_refuses_the_same_call_of_a_real_client_with_cached_tokens(openai_server, total):
    def played(protocol):
        usage = {"prompt_tokens": 900, "prompt_tokens_details": {"cached_tokens": 600}}
        server = openai_server(
            [*(Reply(calls=[call("refund", amount=n)], usage=usage) for n in range(8)), "Done."]
        )
        gov = Governor(protocol, store="memory://")
        with suppress(RunStopped):
            gov.wrap(create_agent(server.model(), [refund])).invoke({"messages": [("user", "Go.")]})
        return gov

    protocol = {"budget": {"total": total}}
    live, (run,) = played(protocol).report("last").stopped_by, audited(protocol, recordings(played(None)))
    assert [(each.step, each.message) for each in run.findings] == [(live.step, live.message)]


# Time


@pytest.fixture
def no_sleep(monkeypatch):
    monkeypatch.setattr("governor.clock.Clock.sleep", lambda *args: pytest.fail("the audit slept"))


def test_calls_that_wait_their_turn_put_off_the_rest_of_their_run(no_sleep):
    (run,) = audited(
        limits("search", rate_limit="1 per 20 seconds"), [timed("a", *((at, 0) for at in range(5)))]
    )
    assert (run.findings, run.waited_seconds) == ((), 4 * 19)


def test_a_rate_limit_is_shared_by_runs_in_the_order_of_their_calls(no_sleep):
    runs = [timed("long", (0, 1), (1000, 1)), timed("between", (500, 1)), timed("soon after", (1010, 1))]
    results = audited(limits("search", rate_limit="1 per 100 seconds"), runs)
    assert list(map(found, results)) == [[], [], [("search#1", "rate_limit", "refused")]]


def test_concurrency_counts_the_calls_in_flight_in_all_runs(no_sleep):
    runs = [timed("holds", (0, 100)), timed("gives up", (10, 1)), timed("waits", (90, 1))]
    holds, gives_up, waits = audited(limits("search", max_concurrent=1), runs)
    assert (holds.findings, waits.findings, found(gives_up)) == (
        (),
        (),
        [("search#1", "max_concurrent", "refused")],
    )
    assert waits.waited_seconds == pytest.approx(10, abs=0.1)


def test_a_shared_cap_starts_afresh_in_each_recorded_window():
    budget = {
        "allocations": {"tool": {"search": {"cost_per_call": 1}}},
        "shared": [{"window": "day", "total": 1}],
    }
    runs = [timed("first", (0, 1)), timed("same day", (3600, 1)), timed("next day", (86400, 1))]
    assert list(map(found, audited({"budget": budget}, runs))) == [
        [],
        [("search#1", "shared", "refused")],
        [],
    ]


def test_timeouts_go_by_recorded_time():
    runs = [timed("a", (0, 2), (2, 8), (10, 2), (12, 2))]
    (own,), (whole,) = (
        audited(limits("search", timeout_seconds=5), runs),
        audited({"execution": {"timeout_seconds": 11}}, runs),
    )
    assert [(each.step, each.code, each.effect) for each in own.findings] == [("search#2", "TIMEOUT", "cut")]
    assert [(each.step, each.rule) for each in whole.findings] == [("search#3", "execution.timeout_seconds")]


def test_an_audit_that_is_left_half_way_ends_cleanly():
    runs = [timed("long", (0, 100), (0, 100)), timed("short", (1, 1)), timed("next", (5, 1))]
    results = audit(load(limits("search", max_concurrent=5)), runs)
    assert next(results).run == "short"
    results.close()


# No trace


def test_the_real_store_and_the_applications_tracer_are_left_alone(monkeypatch):
    protocol = {
        "budget": {"shared": [{"max_tokens": 100_000}]},
        **limits("refund", rate_limit="1 per day", max_wait_seconds=0),
    }
    gov, agent = agent_of(protocol, [call("refund", amount=1), call("refund", amount=2), "Done."])
    agent.invoke({"messages": [("user", "Go.")]}, THREAD)
    store, provider, started = gov._engine.store, TracerProvider(), []
    monkeypatch.setattr(
        provider._active_span_processor, "on_start", lambda *args, **kwargs: started.append(args)
    )
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    before = store.balances(), store.summaries(10)
    with gov.run() as around:
        (run,) = audited(protocol, recordings(gov)[:1])
        assert started == []
    assert found(run) == [("refund#2", "rate_limit", "refused")]
    assert (around.report.steps, (store.balances(), store.summaries(10)[1:])) == ((), before)
