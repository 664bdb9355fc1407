"""A store that a release wrote opens whole, and all that was left unfinished in it can be continued.

`generate.py` shows how each item was written. `CALLS` counts only what runs in the test.
"""

import json
import sqlite3
from contextlib import closing
from datetime import date
from decimal import Decimal

import pytest
import redis
from langgraph.types import Command

from governor import PlanFailed, PlanPaused, RunStopped, StepFailed
from governor.util import typed_json
from tests.compat import app as shop
from tests.compat.app import APPROVE, BROKEN, CALLS, OPERATIONS, PLAN, thread, tool_results
from tests.compat.dumps import open_released_app
from tests.compat.outputs import run_command

# The warning is about tools that a graph's own code calls, as the application's nodes do.
pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing:UserWarning")

SHIPPED = "shipped from shelf 4 for 12.50 until 2031-05-06"


@pytest.fixture(params=["sqlite", "redis"])
def app(request, tmp_path):
    url = request.getfixturevalue("redis_url") if request.param == "redis" else None
    with open_released_app(tmp_path, url) as opened:
        yield opened


def query(app, *arguments):
    app.close()
    return run_command(*arguments, "--json", "--store", app.store).json


def waiting_runs(app):
    return {question["run"] for question in query(app, "approvals")}


def approve(graph, name):
    return graph.invoke(Command(resume=APPROVE), thread(name))


# Runs and baselines


def read_raw_runs(store):
    """Each run's summary and steps as the store holds them, read without Governor."""
    if store.startswith("sqlite"):
        with closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as database:
            steps = database.execute("SELECT run, id, step FROM steps").fetchall()
            return {
                run_id: (
                    json.loads(summary),
                    {id: json.loads(step) for run, id, step in steps if run == number},
                )
                for number, run_id, summary in database.execute("SELECT number, id, summary FROM runs")
            }
    runs = {}
    with redis.Redis.from_url(store, decode_responses=True) as client:
        for key in client.keys("attribution:exec_*"):
            fields, steps = client.hgetall(key), {}
            for name, value in fields.items():
                step, _, field = name.rpartition(":")
                if step and field != "fields":
                    steps.setdefault(step, {})[field] = value
            runs[key.removeprefix("attribution:exec_")] = (json.loads(fields["run"]), steps)
    return runs


def assert_contains(read, stored):
    """Stored records leave out defaults, and on Redis a step's values are JSON text unless they are strings."""
    if isinstance(stored, str) and not isinstance(read, str):
        stored = json.loads(stored)
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(read[key], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_contains(*pair)
    else:
        assert read == stored


def test_every_field_of_every_run_is_read(app):
    stored = read_raw_runs(app.store)
    reports = {report.id: report for report in app.gov("sales").runs(limit=100)}
    assert (len(reports), reports.keys()) == (39, stored.keys())
    for run_id, (summary, steps) in stored.items():
        report = reports[run_id].model_dump(mode="json")
        assert_contains(report, summary)
        assert sorted(step["id"] for step in report["steps"]) == sorted(steps)
        assert_contains({step["id"]: step for step in report["steps"]}, steps)


def test_runs_are_found_by_task_and_by_span(app):
    listed = [run["id"] for run in query(app, "runs", "--task", "sales")]
    assert listed == ["sales-bad", *(f"sales-{number}" for number in reversed(range(12)))]
    gov = app.gov("sales")
    assert gov.report(gov.report("sales-3").steps[-1].span_id).id == "sales-3"


def test_why_explains_a_stored_run(app):
    assert app.gov("sales").why("sales-bad").suspects[0].step.id == "read_sales#1"
    assert app.gov("sales").why("sales-11").suspects == ()


@pytest.mark.parametrize("broken", [True, False])
def test_a_new_run_is_compared_with_the_stored_baselines(app, broken):
    gov = app.gov("sales")
    if broken:
        BROKEN.add("read_sales")
    with gov.run() as run:
        app.sales().invoke({})
    assert [step.baseline_runs for step in gov.report(run.id).steps] == [12, 12]
    assert [suspect.step.id for suspect in gov.why(run.id).suspects[:1]] == ["read_sales#1"] * broken


# Shared limits


def test_spending_continues_from_the_stored_balances(app):
    """A search costs 0.30. North has spent 0.60 of its 1.00, and the task 0.60 of this month's 1.60."""
    app.charge("north")
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_TOOL"):
        app.charge("north")
    app.charge("south")
    app.charge("south")
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_TOOL"):
        app.charge("south")
    assert CALLS == {"search": 3}
    spent = sorted(Decimal(cap["spent"]) for cap in query(app, "budget", "--task", "billing"))
    assert spent == [Decimal("0.6"), Decimal("0.9"), Decimal("1.5")]


def test_a_stored_balance_can_be_read_refunded_and_overridden(app):
    assert [each.spent for each in app.gov("billing").balances(tenant="north")] == [Decimal("0.6")] * 2
    query(app, "budget", "adjust", "--label", "tenant=north", "--usd", "-0.1")
    query(app, "budget", "set", "--label", "tenant=north", "--total", "0.8")
    app.charge("north")
    with pytest.raises(RunStopped, match=r"\$0 left of \$0.8"):
        app.charge("north")


def test_a_stored_turn_counts_against_the_rate_limit(app):
    gov = app.gov("billing")
    with pytest.raises(StepFailed, match="RATE_LIMITED"), gov.run(tenant="north"):
        gov.wrap(shop.notify).invoke({"customer": "c1"})
    assert not CALLS


# Approvals


def test_pending_questions_are_listed(app):
    assert [(each["run"], each["name"]) for each in query(app, "approvals")] == [
        ("in-node", "refund"),
        ("in-tool-node", "refund"),
        ("in-agent", "refund"),
        ("top-up", "raise_budget"),
        ("waived", "raise_budget"),
        ("forced-call", "refund"),
        ("repeating", "refund"),
        ("told-to-stop", "refund"),
        ("under-version-1", "refund"),
        ("paused-plan", "ship"),
    ]


def assert_completed(app, task, run_id, usd):
    report = app.gov(task).report(run_id)
    assert (report.status, report.spent.usd) == ("completed", Decimal(usd))
    assert run_id not in waiting_runs(app)


def test_an_approved_call_runs_once_and_the_call_before_it_is_not_repeated(app):
    assert approve(app.refund_in_node(), "in-node") == {"results": [{"ticket": 71}, "refunded A-17"]}
    assert CALLS == {"refund": 1}
    assert_completed(app, "approvals", "in-node", "0.50")


@pytest.mark.parametrize(
    ("name", "build"),
    [("in-tool-node", shop.App.refund_in_tool_node), ("in-agent", shop.App.refund_in_agent)],
)
def test_an_approved_call_runs_once_and_its_parallel_call_is_not_repeated(app, name, build):
    state = approve(build(app), name)
    assert "__interrupt__" not in state
    assert tool_results(state) == {"notify": '{"ticket": 71}', "refund": "refunded A-17"}
    assert CALLS == {"refund": 1}
    assert_completed(app, "approvals", name, "0.50")


def test_a_question_is_rejected_by_its_listed_id(app):
    (question,) = (each for each in query(app, "approvals") if each["run"] == "in-agent")
    answer = {question["interrupt"]: {"decisions": [{"type": "reject"}]}}
    state = app.refund_in_agent().invoke(Command(resume=answer), thread("in-agent"))
    assert "APPROVAL_DENIED" in tool_results(state)["refund"]
    assert not CALLS
    assert_completed(app, "approvals", "in-agent", "0.25")


def test_a_resumed_run_keeps_its_call_counts(app):
    with pytest.raises(StepFailed, match="TOOL_CALL_INVALID"):
        approve(app.refund_in_node((shop.notify, {"customer": "c2"})), "in-node")
    assert CALLS == {"refund": 1}


def test_a_resumed_run_keeps_its_state_its_repeats_and_its_unreachable_calls(app):
    results = tool_results(approve(app.repeating_agent(), "repeating"))
    codes = {name: json.loads(results[name])["code"] for name in ("search", "notify", "find_order")}
    assert codes == {
        "search": "TOOL_UNAVAILABLE",
        "notify": "LOOP_DETECTED",
        "find_order": "TOOL_CALL_INVALID",
    }
    assert CALLS == {"refund": 1}


def test_a_call_that_the_protocol_forced_runs_when_it_is_approved(app):
    assert tool_results(approve(app.escalating_agent(), "forced-call"))["refund"] == "refunded A-17"
    assert CALLS == {"refund": 1}
    assert_completed(app, "follow_ups", "forced-call", "0")


@pytest.mark.parametrize(
    ("name", "build", "asked_about", "calls"),
    [
        ("before-forced-call", shop.App.escalating_agent, "refund", {"refund": 1}),
        ("before-review", shop.App.reviewed_agent, "model", {}),
    ],
)
def test_an_action_that_was_due_at_a_breakpoint_is_taken(app, name, build, asked_about, calls):
    (question,) = build(app).invoke(None, thread(name))["__interrupt__"]
    assert question.value["action_requests"][0]["name"] == asked_about
    assert approve(build(app), name)["messages"][-1].content == "Done."
    assert dict(CALLS) == calls
    assert_completed(app, "follow_ups", name, "0")


def test_a_pending_top_up_is_granted(app):
    state = approve(app.over_budget_agent(), "top-up")
    assert "__interrupt__" not in state
    assert state["messages"][-1].content == "Done."
    assert_completed(app, "top_up", "top-up", "0")


def test_guards_that_a_person_waived_do_not_ask_again(app):
    """`after`, `grounded`, `requires` and `approval` were each approved. Only the top-up is pending."""
    assert approve(app.refund_against_the_rules(), "waived") == {"results": ["refunded A-17"]}
    assert CALLS == {"refund": 1}
    assert_completed(app, "waivers", "waived", "0.25")


@pytest.mark.parametrize("name", ["stopped", "told-to-stop"])
def test_a_stop_holds_when_the_run_is_resumed(app, name):
    with pytest.raises(RunStopped, match="STOPPED_BY_OPERATOR") as stopped:
        approve(app.refund_in_node(), name)
    assert (stopped.value.report.id, stopped.value.report.spent.usd) == (name, Decimal("0.25"))
    assert not CALLS


# Thread state


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        pytest.param(shop.notify, {"customer": "c1"}, id="after"),
        pytest.param(shop.refund, {"order": "A-17"}, id="sets and results"),
        pytest.param(shop.recall_parcel, {"parcel": "P-9931"}, id="grounded"),
    ],
)
def test_rules_see_what_happened_earlier_on_the_thread(app, tool, arguments):
    graph = app.calls("threads", (tool, arguments))
    with pytest.raises(StepFailed, match="TOOL_CALL_INVALID"):
        graph.invoke({}, thread("another customer"))
    graph.invoke({}, thread("customer"))
    assert dict(CALLS) == {tool.name: 1}


@pytest.mark.parametrize(
    ("tool", "arguments", "name", "cached"),
    [
        pytest.param(shop.find_order, {"order": "A-17"}, "customer", "P-9931", id="thread"),
        pytest.param(shop.search, {"query": "returns"}, "another customer", "All about returns", id="task"),
    ],
)
def test_a_cached_result_replaces_a_failed_call(app, tool, arguments, name, cached):
    BROKEN.add(tool.name)
    state = app.calls("threads", (tool, arguments)).invoke({}, thread(name))
    assert cached in str(state["results"][-1])
    assert "stale" in app.gov("threads").report("last").steps[-1].marks


# Pushed protocols


def test_pushed_versions_are_listed_and_rolled_back(app):
    history = query(app, "protocol", "history")
    assert [(each["number"], each["note"]) for each in history] == [(2, "tighter"), (1, "first")]
    assert query(app, "protocol", "show")["text"] == shop.pushed_protocol(1)
    rolled_back = query(app, "protocol", "rollback")
    assert (rolled_back["number"], rolled_back["hash"]) == (3, history[1]["hash"])


def test_a_new_run_is_under_the_current_version(app):
    searches = [(shop.search, {"query": "fees"})] * 2
    with pytest.raises(StepFailed, match="TOOL_CALL_INVALID"):
        app.calls("support", *searches).invoke({}, thread("new"))
    assert CALLS == {"search": 1}


def test_a_resumed_run_keeps_the_version_that_it_began_under(app):
    approve(app.refund_and_search_twice(), "under-version-1")
    assert CALLS == {"refund": 1, "search": 2}
    report = app.gov("support").report("under-version-1")
    assert report.protocol_hash == query(app, "protocol", "show", "--version", "1")["hash"]


def test_a_pending_amendment_is_accepted(app):
    (amendment,) = query(app, "protocol", "amendments")
    assert (amendment["run"], amendment["reason"]) == ("asks-for-more", "One is too few.")
    assert run_command("protocol", "accept", amendment["id"], "--yes", "--store", app.store).code == 0
    assert query(app, "protocol", "show")["text"] == shop.pushed_protocol(3)
    assert query(app, "protocol", "amendments") == []


# Tool health


def test_tools_are_compared_with_their_stored_pins(app):
    def refund(order: str, reason: str) -> str:
        """Refunds an order."""

    gov = app.gov("health")
    verdicts = gov.check_tools([shop.find_order, gov.tool(refund), shop.recall_parcel])
    assert {name: each.verdict for name, each in verdicts.items()} == {
        "find_order": "ok",
        "refund": "breaking",
        "recall_parcel": "new",
    }


def test_a_stored_change_to_a_tool_is_accepted(app):
    assert len(query(app, "tools", "--task", "health", "--accept", "find_order")["accepted"]) == 2
    assert app.gov("health").check_tools([shop.find_order])["find_order"].verdict == "breaking"


def test_an_open_circuit_breaker_stays_open(app):
    with pytest.raises(StepFailed, match="TOOL_UNAVAILABLE"):
        app.gov("health").wrap(shop.search).invoke({"query": "fees"})
    assert not CALLS


def test_a_circuit_breaker_continues_its_count(app):
    BROKEN.add("notify")
    notify = app.gov("health").wrap(shop.notify)
    with pytest.raises(ConnectionError):
        notify.invoke({"customer": "c1"})
    with pytest.raises(StepFailed, match="TOOL_UNAVAILABLE"):
        notify.invoke({"customer": "c1"})
    assert CALLS == {"notify": 1}


# Recordings


def replay_unchanged(app, run_id, target):
    gov = app.gov("recordings")
    replay = gov.replay(run_id, target if target is OPERATIONS else gov.wrap(target))
    assert (replay.error, replay.stopped, replay.changes, replay.live) == (None, None, (), ())
    assert not CALLS
    return replay.output


def test_a_recorded_agent_replays(app):
    results = tool_results(replay_unchanged(app, "recorded-agent", shop.recorded_agent()))
    assert results["search"] == '["All about returns"]'
    assert "TOOL_CALL_INVALID" in results["refund"]


def test_recorded_results_and_exceptions_keep_their_types(app):
    quote = shop.Quote(Decimal("12.50"), date(2031, 5, 6))
    assert replay_unchanged(app, "recorded-graph", shop.recorded_graph()) == {
        "results": [quote, "notify is down"]
    }


@pytest.mark.parametrize(
    "name", ["governor_langchain.meter:ToolCallFailed", "governor_langchain.operations:_Failed"]
)
def test_a_recorded_exception_whose_class_has_moved_is_still_a_step_failure(app, name):
    error = typed_json.load_error({"error": name, "text": "failed", "code": "TIMEOUT", "failure": None})
    assert isinstance(error, StepFailed)


def test_a_recorded_plan_replays(app):
    assert replay_unchanged(app, "recorded-plan", OPERATIONS)["parcel"] == SHIPPED


# Plans


def test_a_failed_plan_resumes_without_repeating_finished_steps(app):
    outputs = app.gov("plans").execute(PLAN, OPERATIONS, {"item": "mug"}, resume="failed-plan")
    assert (outputs["reserved"], outputs["parcel"]) == ({"item": "mug", "shelf": 4}, SHIPPED)
    assert CALLS == {"ship": 1}
    assert_completed(app, "plans", "failed-plan", "0.25")


def test_a_step_that_took_effect_is_not_repeated_although_its_result_was_rejected(app):
    with pytest.raises(PlanFailed) as failed:
        app.gov("checked_plans").execute(PLAN, OPERATIONS, {"item": "mug"}, resume="rejected-result")
    assert (failed.value.step, set(failed.value.outputs)) == ("C", {"reserved", "quote"})
    assert not CALLS


def test_abandoning_a_failed_plan_undoes_its_finished_step(app):
    assert app.gov("plans").abandon("failed-plan", OPERATIONS).status == "cancelled"
    assert CALLS == {"release mug from shelf 4": 1}


def test_a_paused_plan_asks_the_same_question_and_continues_when_it_is_approved(app):
    (question,) = (each["interrupt"] for each in query(app, "approvals") if each["run"] == "paused-plan")
    gov = app.gov("approved_plans")
    with pytest.raises(PlanPaused) as paused:
        gov.execute(PLAN, OPERATIONS, {"item": "mug"}, resume="paused-plan")
    assert list(paused.value.questions) == [question]
    outputs = gov.execute(PLAN, OPERATIONS, {"item": "mug"}, resume="paused-plan", answer={question: APPROVE})
    assert (outputs["parcel"], CALLS) == (SHIPPED, {"ship": 1})
    assert_completed(app, "approved_plans", "paused-plan", "0")
