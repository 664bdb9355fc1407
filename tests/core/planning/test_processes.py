"""A plan outlives a process that is killed."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from governor import Governor, PlanFailed, StoreError
from governor.planning.execution.checkpoint import Checkpoint, CheckpointEntry
from governor.stores import lock, open_store
from governor.stores.client import StoreClient
from tests.core.planning.running import ORDER, PEN, Shop, dot, wait_for
from tests.core.planning.worker import PLAN, PROTOCOL, Mortal
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

BOOKED = ["book flight", "book room", "book car"]


@pytest.fixture(autouse=True)
def _short_lapse(monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 0.1)


@pytest.fixture(params=["sqlite", "redis"])
def url(request):
    return request.getfixturevalue("redis_url") if request.param == "redis" else "sqlite:///governor.db"


def killed(*args):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.core.planning.worker", *args],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr


def effects():
    return Path("effects").read_text().splitlines()


def test_a_step_that_its_process_died_in_is_charged_and_not_run_again_unasked(url):
    killed(url, "pay 9")
    gov, operations = Governor(PROTOCOL, store=url), Mortal().operations
    with pytest.raises(PlanFailed, match="already run as pay#1, and its outcome is unknown") as caught:
        gov.execute(PLAN, operations, resume="trip")
    assert (list(caught.value.outputs), effects()) == (["flight", "room", "car"], [*BOOKED, "pay 9"])
    assert gov.execute(PLAN, operations, resume="trip", rerun=["D"])["parcel"] == "shipped for 9"
    assert effects() == [*BOOKED, "pay 9", "pay 9", "ship"]
    report = gov.report("trip")
    steps = {step.id: step for step in report.steps}
    assert (report.status, report.spent.usd, steps["ship#1"].upstream) == ("completed", 2, ("pay#2",))
    assert all(source in steps for step in report.steps for source in step.upstream)


def test_a_plan_whose_process_died_at_once_can_be_found(url):
    killed(url, "pay 9", "unnamed")
    gov = Governor(PROTOCOL, store=url)
    assert gov.abandon("last", Mortal().operations).status == "cancelled"
    assert effects()[-3:] == ["cancel car-1", "cancel room-1", "cancel flight-1"]


def test_no_undo_runs_twice_when_the_process_dies_among_them(url):
    gov = Governor(PROTOCOL, store=url)
    with pytest.raises(PlanFailed), gov.run(id="trip"):
        gov.execute(PLAN, Shop("pay 9").operations)
    killed(url, "cancel room-1", "abandon")
    with pytest.raises(PlanFailed, match=r"step B.*outcome of undo_book#2 is unknown"):
        gov.abandon("trip", Mortal().operations)
    assert effects() == ["cancel car-1", "cancel room-1", "cancel flight-1"]


def test_a_process_that_was_taken_for_dead_begins_no_further_step(url, monkeypatch):
    monkeypatch.setattr(lock.DistributedLock, "_heartbeat", lambda self: None)
    shop, began, go, ended = Shop(), threading.Event(), threading.Event(), []

    def price(item):
        began.set()
        wait_for(go)
        return 3

    def frozen():
        gov = Governor({"tools": {"price": {"idempotent": True}}}, store=url)
        with pytest.raises(PlanFailed) as caught, gov.run(id="order"):
            gov.execute(dot(*ORDER), [price, *shop.operations[1:]], PEN)
        ended.append(str(caught.value))

    thread = threading.Thread(target=frozen)
    thread.start()
    wait_for(began)
    Governor({}, store=url).execute(dot(*ORDER), shop.operations, PEN, resume="order")
    go.set()
    thread.join()
    assert "taken the plan over" in ended[0]
    assert shop.calls == ["price pen", "pay 3", "ship"]
    assert Governor(store=url)._engine.store.spaces('["plans"') == []


def test_a_process_that_was_taken_for_dead_changes_nothing_that_the_next_relies_on(url, monkeypatch):
    monkeypatch.setattr(lock.DistributedLock, "_heartbeat", lambda self: None)
    frozen, next_one, last = (Checkpoint(StoreClient(open_store(url)), "run", "plan", 60) for _ in range(3))
    pay, ship = (CheckpointEntry(mark=name, step=name, operation=name) for name in ("pay", "ship"))
    frozen.lock()
    frozen.begin(pay)
    next_one.lock()
    next_one.put([paid := pay.model_copy(update={"finished": True})])
    with pytest.raises(StoreError, match="taken the plan over"):
        frozen.put(without=["pay"])
    with pytest.raises(StoreError, match="taken the plan over"):
        frozen.begin(ship)
    frozen.unlock()
    last.lock()
    assert last.entries == {"pay": paid}
