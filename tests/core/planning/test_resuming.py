import asyncio
import pickle
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import pytest
from langchain_core.tools import InjectedToolCallId
from pydantic import BaseModel

from governor import Governor, GovernorError, PlanError, PlanFailed, PlanPaused, ProtocolError, StoreError
from governor.engine.approvals import pending_approvals
from governor.planning.execution.checkpoint import unfinished_plans
from governor.testing import FakeClock, ScriptedModel
from tests.core.planning.running import ORDER, PEN, Runner, Shop, dot, wait_for

PRICED = {"budget": {"total": 1, "allocations": {"tool": {"pay": {"cost_per_call": 0.6}}}}}
DONE = {"amount": 3, "receipt": {"paid": 3}, "parcel": "shipped for 3"}


def broken_at_shipping(runner):
    shop = Shop("ship")
    failed = runner.fails(dot(*ORDER), shop.operations, PEN)
    shop.broken.clear()
    shop.calls.clear()
    return shop, failed.run_id


def test_a_resume_continues_the_run_and_repeats_nothing(drive, store_url):
    runner = Runner(drive, PRICED, store_url)
    shop, run_id = broken_at_shipping(runner)
    runner = runner if store_url == "memory://" else Runner(drive, PRICED, store_url)
    assert runner.execute(dot(*ORDER), shop.operations, PEN, resume=run_id) == DONE
    assert shop.calls == ["ship"]
    (report,) = runner.gov.runs()
    assert (report.id, report.status, report.spent.usd) == (run_id, "completed", Decimal("0.6"))
    assert list(runner.steps) == ["price#1", "pay#1", "ship#1", "ship#2"]
    assert runner.steps["ship#2"].upstream == ("pay#1",)
    assert runner.gov.why(run_id).suspects == ()
    assert runner.checkpoints == runner.gov._engine.store.spaces('["run"') == []
    runner.raises(PlanError, dot(*ORDER), shop.operations, PEN, resume=run_id, match="no unfinished plan")


def test_counts_go_on_even_if_the_error_was_caught_in_a_run_that_completed(drive):
    runner = Runner(drive, {"tools": {"ship": {"constraints": {"max_calls_per_task": 1}}}})
    with runner.gov.run():
        shop, run_id = broken_at_shipping(runner)
    runner.fails(dot(*ORDER), shop.operations, PEN, resume=run_id, match="max_calls_per_task")
    assert shop.calls == []


@pytest.mark.parametrize(
    ("steps", "inputs", "calls"),
    [
        pytest.param(["X: post(receipt) -> parcel"], {}, ["post"], id="only what is left"),
        pytest.param([*ORDER[:2], "C: post(receipt) -> parcel"], PEN, ["post"], id="another last step"),
        pytest.param(["C: price({item}) -> amount", "A: pay(amount) -> receipt"], PEN, [], id="other ids"),
        pytest.param(
            ["A: pay(amount) -> paid", "B: ship(paid) -> parcel"], {}, ["ship"], id="another output"
        ),
        pytest.param(ORDER, {"item": "paper"}, ["price paper", "pay 5", "ship"], id="another input"),
        pytest.param(ORDER, {"item": "ink"}, ["price ink", "ship"], id="another input, the same payment"),
        pytest.param([("B: pay -> receipt", {"amount": 9}), ORDER[2]], {}, ["pay 9", "ship"], id="changed"),
        pytest.param(["B: pay(amount) -> second", "C: ship(receipt)"], {}, ["pay 3", "ship"], id="once more"),
    ],
)
def test_a_new_plan_runs_what_is_new_or_changed_and_nothing_else(drive, steps, inputs, calls):
    runner = Runner(drive)
    shop, run_id = broken_at_shipping(runner)
    outputs = runner.execute(dot(*steps), shop.operations, inputs, resume=run_id)
    assert sorted(shop.calls) == sorted(calls)
    assert "amount" in outputs
    assert runner.report.status == "completed"


def test_the_second_of_two_equal_calls_is_not_taken_for_the_first(drive):
    runner, shop = Runner(drive), Shop("price pen")
    first, second = ("A: pay", {"amount": 1}), ("C: pay", {"amount": 1})
    failed = runner.fails(dot(first, "B: price", second, arrows="A -> B -> C"), shop.operations)
    runner.fails(dot("B: price", second, arrows="B -> C"), shop.operations, resume=failed.run_id)
    runner.execute(dot(second), shop.operations, resume=failed.run_id)
    assert shop.calls == ["pay 1", "price pen", "price pen", "pay 1"]


def test_a_finished_call_is_still_known_when_the_new_plan_has_failed_before_reaching_it(drive):
    runner, ink = Runner(drive), {"item": "ink"}
    shop, run_id = broken_at_shipping(runner)
    runner.fails(dot(*ORDER), Shop("price ink").operations, ink, resume=run_id)
    runner.execute(dot(*ORDER), shop.operations, ink, resume=run_id)
    assert shop.calls == ["price ink", "ship"]


def test_a_call_with_an_argument_that_has_no_hash_is_known_under_another_id(drive):
    runner, shop, inputs = Runner(drive), Shop("price pen"), {"client": threading.Lock()}
    operations = {"send": lambda client: shop.note("send"), "price": shop.operations[0]}
    failed = runner.fails(dot("A: send({client})", "B: price", arrows="A -> B"), operations, inputs)
    runner.execute(dot("X: send({client})"), operations, inputs, resume=failed.run_id)
    assert shop.calls == ["send", "price pen"]


def test_a_new_plan_is_held_to_what_is_left_of_the_budget(drive):
    runner = Runner(drive, PRICED)
    shop, run_id = broken_at_shipping(runner)
    dearer = dot(*ORDER, ("D: pay", {"amount": 1}))
    runner.raises(PlanError, dearer, shop.operations, PEN, resume=run_id, match=r"\$0.40 left")
    runner.execute(dot(*ORDER[:2], "C: post(receipt)"), shop.operations, PEN, resume="last")
    assert shop.calls == ["post"]


def test_the_planner_goes_on_from_the_checkpoint(drive):
    runner = Runner(drive, {})
    shop, run_id = broken_at_shipping(runner)
    planner = runner.gov.planner(ScriptedModel([dot("A: post(receipt) -> parcel")]), shop.operations)
    plan = planner.plan("Send a pen.", PEN, resume=run_id)
    assert runner.execute(plan, shop.operations, PEN, resume=run_id) == DONE | {"parcel": "posted for 3"}
    assert shop.calls == ["post"]


def test_a_calls_id_is_the_same_at_a_resume_and_new_in_another_run(drive):
    runner, ids = Runner(drive), []

    def send(id: Annotated[str, InjectedToolCallId]):
        ids.append(id)
        return 1 / (len(ids) - 1)

    runner.execute(dot("A: send"), [send], resume=runner.fails(dot("A: send"), [send]).run_id)
    runner.execute(dot("A: send"), [send])
    assert ids[0] == ids[1] != ids[2]


# What is kept


class Quote(BaseModel):
    at: datetime
    usd: Decimal


@dataclass
class Point:
    xy: tuple


def kept_through_a_failure(runner, make, **options):
    made, tries = [], []

    def source():
        made.append(1)
        return make()

    def use(value):
        tries.append(value)
        return 1 / (len(tries) - 1)

    operations, plan = (
        [runner.gov.tool(_described(source), **options), use],
        dot("A: source -> a", "B: use(a)"),
    )
    run_id = runner.fails(plan, operations).run_id
    return made, tries, lambda **more: runner.execute(plan, operations, resume=run_id, **more)


def _described(function):
    function.__doc__ = "Gives a value."
    return function


def test_types_come_back_as_they_were(drive):
    value = {
        1: [
            Quote(at=datetime(2026, 1, 2, tzinfo=UTC), usd=Decimal("1.10")),
            Point((1, 2)),
            {date(2026, 1, 2)},
        ],
        "usage": {"$input": 1, "token_usage": Counter("aab")},
        "$type": (b"\xff\x00", timedelta(days=1, microseconds=1), Path("a"), float("inf"), 2**70, "\ud800é"),
    }
    made, tries, resume = kept_through_a_failure(Runner(drive), lambda: value)
    assert resume() == {"a": value}
    assert (len(made), tries) == (1, [value, value])
    assert tries[1] is not value


def test_a_result_that_could_not_be_kept_is_made_again_only_if_that_is_harmless_or_asked_for(drive):
    made, _, resume = kept_through_a_failure(Runner(drive), threading.Lock, idempotent=True)
    assert (list(resume()), len(made)) == (["a"], 2)
    made, _, resume = kept_through_a_failure(Runner(drive), threading.Lock)
    with pytest.raises(GovernorError, match=r"already run as source#1.*could not be kept.*rerun=\['A'\]"):
        resume()
    with pytest.raises(PlanError, match="no step"):
        resume(rerun=["source"])
    assert len(made) == 1
    assert (list(resume(rerun=["A"])), len(made)) == (["a"], 2)


def test_a_lost_result_that_nothing_needs_is_done_without(drive):
    runner, shop = Runner(drive), Shop("price pen")
    operations = {"send": lambda: shop.note("send", threading.Lock()), "price": shop.operations[0]}
    plan = dot("A: send -> handle", "B: price -> amount", arrows="A -> B")
    run_id = runner.fails(plan, operations).run_id
    shop.broken.clear()
    assert runner.execute(plan, operations, resume=run_id) == {"amount": 3}
    assert shop.calls.count("send") == 1


@pytest.mark.parametrize(
    "rule", [{"constraints": {"timeout_seconds": 0.05}}, {"spec": {"output": {"type": "array"}}}]
)
def test_a_call_that_failed_and_may_have_had_its_effect_is_not_made_again_unasked(drive, rule):
    runner, paid = Runner(drive, {"tools": {"pay": rule}}), []

    def pay():
        paid.append(1)
        time.sleep(0.2 if len(paid) == 1 else 0)
        return [] if len(paid) > 1 else "paid"

    run_id = runner.fails(dot("A: pay -> a"), [pay]).run_id
    for plan in (dot("A: pay -> a"), dot("Z: pay -> renamed")):
        runner.fails(plan, [pay], resume=run_id, match="outcome is unknown")
    assert len(paid) == 1
    assert runner.execute(dot("Z: pay -> renamed"), [pay], resume=run_id, rerun=["Z"]) == {"renamed": []}


def test_an_unknown_outcome_is_not_forgotten_when_a_later_try_fails_outright(drive):
    retry = {"code": "TIMEOUT", "retry_policy": {"max_attempts": 2, "backoff_seconds": 0}}
    runner, tries = Runner(drive, {"tools": {"pay": {"on_failure": [retry]}}}), []

    def pay():
        tries.append(1)
        raise TimeoutError if len(tries) == 1 else ValueError

    plan = dot("A: pay")
    run_id = runner.fails(plan, [pay], match="ValueError").run_id
    runner.fails(plan, [pay], resume=run_id, match="outcome is unknown")
    runner.fails(plan, [pay], resume=run_id, rerun=["A"], match="ValueError")
    runner.fails(plan, [pay], resume=run_id, match="outcome is unknown")
    assert len(tries) == 3


def test_after_ctrl_c_no_step_starts_and_the_one_in_flight_is_kept(request):
    gov, shop = Governor(store="memory://"), Shop()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def price(item):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
        return 3

    with pytest.raises(KeyboardInterrupt):
        gov.execute(dot(*ORDER), [price, *shop.operations[1:]], PEN)
    assert (shop.calls, gov.report("last").status) == ([], "cancelled")
    assert gov.execute(dot(*ORDER), shop.operations, PEN, resume="last") == DONE
    assert shop.calls == ["pay 3", "ship"]


def test_a_cancelled_plan_can_be_resumed():
    gov, shop = Governor(store="memory://"), Shop()

    async def main():
        began = asyncio.Event()

        async def ship(receipt):
            began.set()
            await asyncio.Event().wait()

        running = asyncio.create_task(gov.aexecute(dot(*ORDER), [*shop.operations[:2], ship], PEN))
        await began.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    assert gov.report("last").status == "cancelled"
    with pytest.raises(GovernorError, match="outcome is unknown"):
        gov.execute(dot(*ORDER), shop.operations, PEN, resume="last")
    assert gov.execute(dot(*ORDER), shop.operations, PEN, resume="last", rerun=["C"]) == DONE
    assert shop.calls == ["price pen", "pay 3", "ship"]


def test_of_two_resumes_at_once_one_is_refused(drive, store_url):
    first = Runner(drive, None, store_url)
    shop, run_id = broken_at_shipping(first)
    second = first if store_url == "memory://" else Runner(drive, None, store_url)
    began, go = threading.Event(), threading.Event()
    slow = {"ship": lambda receipt: (began.set(), wait_for(go), shop.note("ship"))}
    other = threading.Thread(target=lambda: first.gov.execute(dot(ORDER[2]), slow, resume=run_id))
    other.start()
    wait_for(began)
    second.raises(PlanError, dot(*ORDER), shop.operations, PEN, resume=run_id, match="is running now")
    go.set()
    other.join()
    assert (shop.calls, first.report.status) == (["ship"], "completed")


def test_with_the_store_down_no_step_begins_that_could_not_be_known_of(drive, monkeypatch):
    runner, shop = Runner(drive), Shop()
    store = runner.gov._engine.store

    def down(*args):
        raise StoreError("The store is down.")

    def price(item):
        monkeypatch.setattr(store, "swap", down)
        return 3

    failed = runner.fails(dot(*ORDER), [price, *shop.operations[1:]], PEN, match="STORE_UNAVAILABLE")
    assert (failed.outputs, shop.calls) == ({"amount": 3}, [])


def test_a_checkpoint_expires_with_retention():
    clock = FakeClock()
    gov, shop = Governor({"telemetry": {"retention": "1 hour"}}, store="memory://", clock=clock), Shop("ship")
    with pytest.raises(GovernorError) as caught:
        gov.execute(dot(*ORDER), shop.operations, PEN)
    copy = pickle.loads(pickle.dumps(caught.value))  # as between the workers of a pool
    assert (str(copy), copy.outputs) == (str(caught.value), caught.value.outputs)
    assert gov._engine.store.spaces('["plan')
    clock.sleep(3601)
    assert gov._engine.store.spaces('["plan') == []


def test_a_plan_does_not_outlive_what_it_knew_of_its_finished_steps():
    clock, shop = FakeClock(), Shop("ship", "post")
    gov = Governor({"telemetry": {"retention": "1 hour"}}, store="memory://", clock=clock)
    old, new = dot(*ORDER), dot(("A: post", {"receipt": {"paid": 1}}))
    for plan in (old, new):
        with pytest.raises(PlanFailed), gov.run(id="order"):
            gov.execute(plan, shop.operations, PEN)
        clock.sleep(2000)
    assert [each.dot.count("label") for each in unfinished_plans(gov._engine.store, "order")[1].values()] == [
        1
    ]


# People

APPROVED = {"tools": {"pay": {"constraints": {"approval": True}}}}


def decision(kind, **more):
    return {"decisions": [{"type": kind, **more}]}


@pytest.mark.parametrize(
    ("answer", "parcel", "calls"),
    [
        (decision("approve"), "shipped for 3", ["pay 3", "ship"]),
        (
            decision("edit", edited_action={"name": "pay", "args": {"amount": 2}}),
            "shipped for 2",
            ["pay 2", "ship"],
        ),
    ],
)
def test_a_step_waits_for_its_approval_while_the_others_go_on(drive, tmp_path, answer, parcel, calls):
    store, shop = f"sqlite:///{tmp_path}/runs.db", Shop()
    plan = dot(*ORDER, ("D: book -> room", {"what": "room", "after": "$amount"}))
    runner = Runner(drive, APPROVED, store)
    paused = runner.raises(PlanPaused, plan, shop.operations, PEN, match="decide on pay")
    assert (list(paused.outputs), runner.report.status) == (["amount", "room"], "waiting")
    (question,) = pending_approvals(runner.gov._engine.store)
    assert (list(paused.questions), question["args"]) == ([question["interrupt"]], {"amount": 3})

    runner, resume = Runner(drive, APPROVED, store), {"resume": paused.run_id}
    shop.calls.clear()
    assert runner.raises(PlanPaused, plan, shop.operations, PEN, **resume).questions == paused.questions
    runner.raises(ProtocolError, plan, shop.operations, PEN, answer="yes", match="still waits", **resume)
    assert runner.execute(plan, shop.operations, PEN, answer=answer, **resume)["parcel"] == parcel
    assert (shop.calls, runner.report.status) == (calls, "completed")
    assert pending_approvals(runner.gov._engine.store) == []


def test_each_question_has_its_own_answer(drive):
    runner, shop = Runner(drive, APPROVED), Shop()
    plan = dot(("A: pay -> a", {"amount": 1}), ("B: pay -> b", {"amount": 2}))
    paused = runner.raises(PlanPaused, plan, shop.operations)
    ids = {each["action_requests"][0]["args"]["amount"]: id for id, each in paused.questions.items()}
    options = {"resume": paused.run_id}
    again = runner.raises(PlanPaused, plan, shop.operations, answer={ids[2]: decision("approve")}, **options)
    assert (list(again.questions), again.outputs) == ([ids[1]], {"b": {"paid": 2}})
    runner.fails(plan, shop.operations, answer=decision("reject"), match="APPROVAL_DENIED", **options)
    assert shop.calls == ["pay 2"]


def test_an_approval_does_not_cover_other_arguments(drive):
    runner, shop = Runner(drive, APPROVED), Shop()
    run_id = runner.raises(PlanPaused, dot(*ORDER), shop.operations, PEN).run_id
    runner.raises(
        PlanPaused, dot(*ORDER), shop.operations, {"item": "piano"}, resume=run_id, answer=decision("approve")
    )
    assert shop.calls == ["price pen", "price piano"]


def test_a_run_block_waits_with_its_plan(drive):
    runner, shop = Runner(drive, APPROVED), Shop()
    with pytest.raises(PlanPaused), runner.gov.run(id="order-1"):
        runner.execute(dot(*ORDER), shop.operations, PEN)
    assert runner.report.status == "waiting"
    with runner.gov.run() as run:
        assert (
            runner.execute(dot(*ORDER), shop.operations, PEN, resume="order-1", answer=decision("approve"))
            == DONE
        )
    assert (run.id, run.report.status, len(runner.gov.runs())) == ("order-1", "completed", 1)
