import pytest

from governor import PlanError, PlanFailed, PlanPaused, RunStopped
from governor.engine.approvals import pending_approvals
from tests.core.planning.running import Runner, Shop, dot

TRIP = (
    ("C: book -> car", {"what": "car", "after": "$room"}),
    ("A: book -> flight", {"what": "flight"}),
    ("B: book -> room", {"what": "room", "after": "$flight"}),
    ("P: pay -> receipt", {"amount": 9}),
)
PLAN = dot(*TRIP, arrows="C -> P")
CANCELLED = ["cancel car-1", "cancel room-1", "cancel flight-1"]


def booked(runner, *broken, ends=PlanFailed):
    shop = Shop("pay 9", *broken)
    runner.raises(ends, PLAN, shop.operations)
    shop.calls.clear()
    return shop, runner.report.id


def test_undos_run_in_reverse_order_as_steps_of_the_run(drive, store_url):
    runner = Runner(drive, {}, store_url)
    shop, run_id = booked(runner)
    report = runner.abandon(run_id, shop.operations)
    assert shop.calls == CANCELLED
    assert (report.id, report.status, runner.report.status) == (run_id, "cancelled", "cancelled")
    undos = [(step.id, step.upstream, step.control) for step in report.steps[4:]]
    assert undos == [
        ("undo_book#1", ("book#3",), ()),
        ("undo_book#2", ("book#2", "undo_book#1"), ("undo_book#1",)),
        ("undo_book#3", ("book#1", "undo_book#2"), ("undo_book#2",)),
    ]
    assert runner.checkpoints == []
    with pytest.raises(PlanError, match="no unfinished plan"):
        runner.abandon(run_id, shop.operations)


def test_an_undo_that_fails_keeps_no_other_from_running_and_alone_is_tried_again(drive):
    runner = Runner(drive)
    shop, run_id = booked(runner, "cancel room-1")
    with pytest.raises(PlanFailed, match=r"step B.*cannot cancel room-1"):
        runner.abandon(run_id, shop.operations)
    assert shop.calls == CANCELLED
    runner.raises(PlanError, PLAN, shop.operations, resume=run_id, match="given up")
    shop.broken.clear()
    assert runner.abandon(run_id, shop.operations).status == "cancelled"
    assert shop.calls == [*CANCELLED, "cancel room-1"]


@pytest.mark.parametrize("idempotent", [False, True])
def test_what_every_version_of_the_plan_did_is_undone_once(drive, idempotent):
    runner = Runner(drive, {"tools": {"book": {"idempotent": idempotent}}})
    shop, run_id = booked(runner)
    renamed, changed = ("X: book -> seat", {"what": "flight"}), ("B: book -> room", {"what": "tent"})
    runner.fails(dot(renamed, changed, TRIP[3], arrows="X -> B -> P"), shop.operations, resume=run_id)
    runner.abandon(run_id, shop.operations)
    assert shop.calls == ["book tent", "pay 9", "cancel tent-1", *CANCELLED]


def test_a_step_whose_value_a_fallback_gave_is_not_undone(drive):
    rule = {"code": "EXECUTION_ERROR", "fallback_action": "use_value", "target": {"ref": "none"}}
    runner = Runner(drive, {"tools": {"book": {"on_failure": [rule]}}})
    shop, run_id = booked(runner, "book room")
    runner.abandon(run_id, shop.operations)
    assert shop.calls == ["cancel car-1", "cancel flight-1"]


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"idempotent": True},
        {"on_failure": [{"code": "OUTPUT_INVALID", "fallback_action": "use_value", "target": []}]},
    ],
)
def test_a_step_that_may_have_had_its_effect_is_named(drive, rule):
    runner = Runner(drive, {"tools": {"book": {"spec": {"output": {"type": "array"}}, **rule}}})
    shop = Shop("pay 9")
    failed = runner.fails(dot(TRIP[1], TRIP[3], arrows="A -> P"), shop.operations)
    with pytest.raises(PlanFailed, match=r"step A.*outcome of book#1 is unknown"):
        runner.abandon(failed.run_id, shop.operations)
    assert "cancel flight-1" not in shop.calls


def test_nothing_is_undone_without_the_operations(drive):
    runner = Runner(drive)
    shop, run_id = booked(runner)
    with pytest.raises(PlanError, match="Give the operation `book`"):
        runner.abandon(run_id, shop.operations[:2])
    shop.broken.clear()
    assert runner.execute(PLAN, shop.operations, resume=run_id)["receipt"] == {"paid": 9}


def test_the_undos_of_a_stopped_run_are_a_run_of_their_own(drive):
    runner = Runner(
        drive, {"failure_states": {"definitions": [{"code": "EXECUTION_ERROR", "level": "FATAL"}]}}
    )
    with runner.gov.run(tenant="acme"):
        shop, run_id = booked(runner, ends=RunStopped)
    report = runner.abandon(run_id, shop.operations)
    assert shop.calls == CANCELLED
    assert (report.labels, report.status) == ({"tenant": "acme", "undoes": run_id}, "completed")
    assert runner.gov.report(run_id).status == "stopped"


def test_a_waiting_plan_can_be_given_up_and_an_undo_can_need_approval(drive):
    rules = {"pay": {"constraints": {"approval": True}}}
    rules["undo_book"] = {"constraints": {"approval": "args.args.what == 'room'"}}
    runner = Runner(drive, {"tools": rules})
    shop, run_id = booked(runner, ends=PlanPaused)
    with pytest.raises(PlanPaused):
        runner.abandon(run_id, shop.operations)
    assert shop.calls == CANCELLED[:1]
    assert [each["name"] for each in pending_approvals(runner.gov._engine.store)] == ["undo_book"]
    runner.abandon(run_id, shop.operations, answer={"decisions": [{"type": "approve"}]})
    assert (shop.calls, pending_approvals(runner.gov._engine.store)) == (CANCELLED, [])
