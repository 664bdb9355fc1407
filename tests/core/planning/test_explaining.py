"""A plan's run in `why` and in a replay."""

import threading
import time

import pytest

from governor import GovernorError
from governor.testing import ScriptedModel
from tests.core.planning.running import ORDER, PEN, Runner, Shop, dot, wait_for

FULL = {"telemetry": {"capture": "full"}}


def test_edges_and_origins_are_the_plans_own(drive):
    runner, shop = Runner(drive), Shop()
    plan = dot(
        "A: price({item}) -> amount",
        ("B: price -> same", {"item": "ink"}),
        ("C: book -> room", {"what": "ORD-12345", "after": ["$same", "$item", "for $item"]}),
        arrows="A -> B; A -> C; B -> C",
    )
    with runner.gov.run():
        plan = runner.gov.planner(ScriptedModel([plan]), shop.operations).plan("Book it.", PEN)
        runner.execute(plan, shop.operations, PEN)
    first, second, last = (runner.steps[id] for id in ("price#1", "price#2", "book#1"))
    assert (first.control, first.origins) == (("planner#1",), {"item": ("input",)})
    assert (second.upstream, second.control, second.origins) == (
        ("price#1",),
        ("price#1",),
        {"item": ("plan",)},
    )
    assert (last.upstream, last.control) == (("price#2", "price#1"), ("price#1",))
    assert last.origins == {"what": ("plan",), "after": ("price#2", "input", "plan")}
    assert last.call_id.startswith("C-")
    assert runner.gov.why("last").suspects == ()


def test_why_tells_two_queries_of_one_plan_apart(drive):
    runner = Runner(drive)

    def query(table: str, day: int):
        size = 1 if table == "targets" else 3 if day == 15 else 55 + day % 7
        return [{"usd": 10 + day + n} for n in range(size)]

    operations = {"query": query, "report": lambda sales, targets: "sent"}
    plan = dot(
        ("A: query -> targets", {"table": "targets", "day": "$day"}),
        ("B: query -> sales", {"table": "sales", "day": "$day"}),
        "C: report(sales, targets) -> done",
    )
    for day in range(15):
        runner.execute(plan, operations, {"day": day})
    assert runner.gov.why("last").suspects == ()
    runner.execute(plan, operations, {"day": 15})
    diagnosis = runner.gov.why("last")
    (suspect,) = diagnosis.suspects
    assert (suspect.step.call_id[0], diagnosis.path[-1]) == ("B", "report#1")
    assert "3 rows" in suspect.evidence[0]


def test_a_replay_makes_no_call_and_shows_what_a_change_would_do(drive):
    runner, shop = Runner(drive, FULL), Shop()
    outputs = runner.execute(dot(*ORDER), shop.operations, PEN)
    shop.calls.clear()
    same = runner.gov.replay("last", shop.operations)
    assert (same.output, same.changes, same.stopped, shop.calls) == (outputs, (), None, [])
    assert "pay#1" in runner.gov.replay("last", shop.operations, set={"price#1": 8}).stopped
    changed = runner.gov.replay("last", shop.operations, set={"price#1": 8}, live=True)
    assert (changed.output["parcel"], shop.calls) == ("shipped for 8", ["pay 8", "ship"])
    assert (len(runner.gov.runs()), runner.checkpoints) == (1, [])
    with pytest.raises(GovernorError, match="list of operations"):
        runner.gov.replay("last", ScriptedModel(["Hi"]))


def test_a_replay_follows_a_failure_and_the_plan_that_came_after_it(drive):
    runner, shop = Runner(drive, FULL), Shop("ship")
    run_id = runner.fails(dot(*ORDER), shop.operations, PEN).run_id
    assert "cannot ship" in runner.gov.replay(run_id, shop.operations).error
    outputs = runner.execute(dot("X: post(receipt) -> parcel"), shop.operations, resume=run_id)
    shop.calls.clear()
    replay = runner.gov.replay(run_id, shop.operations)
    assert (replay.output, replay.error, shop.calls) == (outputs, None, [])


def test_a_replay_takes_the_steps_that_had_begun_whatever_their_timing(drive):
    runner, shop, reached = Runner(drive, FULL), Shop(), threading.Event()

    def late():
        while not runner.gov.runs() or not runner.report.failures:
            time.sleep(0.01)

    def broken(after):
        wait_for(reached)
        raise ValueError("broken")

    operations = {"late": lambda: (reached.set(), late()), "broken": broken, "price": shop.operations[0]}
    plan = dot("A: late", "B: price", "C: price -> after", "D: broken(after)", arrows="A -> B")
    runner.fails(plan, operations)
    replay = runner.gov.replay("last", operations)
    assert (replay.stopped, len(replay.steps)) == (None, 3)
    assert "broken" in replay.error
