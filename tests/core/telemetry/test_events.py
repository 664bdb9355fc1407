"""`gov.on`: what is emitted, and how it is delivered."""

import asyncio
import json
import logging
import subprocess
import sys
import threading
from decimal import Decimal

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import governor
from governor import ProtocolError, RunStopped
from governor.telemetry import event_bus
from governor.testing import ScriptedModel, call
from tests.core.engine.pipeline.builders import HELLO, Body, agent, govern, thread
from tests.core.telemetry.test_metrics import Measured
from tests.support.faulty_store import WRITES, Faults
from tests.support.redis import wait_until

NO_CALLS = {"task": "sales", "budget": {"allocations": {"llm": {"max_calls": 0}}}}
ASKS = {"tools": {"*": {"constraints": {"approval": True}}}}


def heard(gov, *names):
    events = []
    for name in names:
        gov.on(name, events.append)
    return events


def stop_a_run(gov, **labels):
    with pytest.raises(RunStopped), gov.run(**labels):
        gov.wrap(ScriptedModel(["Hello"])).invoke("Hi")


def test_a_stopped_run_is_an_event_a_log_record_and_a_metric(drive, caplog):
    measured = Measured()
    with govern(NO_CALLS, meter_provider=measured.provider) as gov:
        events = heard(gov, "run_stopped", "run_stopped")
        with pytest.raises(RunStopped) as stop, gov.run(tenant="a"):
            drive.invoke(agent(gov, []), HELLO)

    [event] = events
    assert isinstance(event, governor.RunStoppedEvent)
    assert (event.task, event.run_id, event.labels) == ("sales", stop.value.report.id, {"tenant": "a"})
    assert event.failure == stop.value.failure
    [record] = [each for each in caplog.records if each.governor["event"] == "run_stopped"]
    assert (record.levelname, record.governor["run"]) == ("WARNING", event.run_id)
    assert json.loads(json.dumps(record.governor))["failure"]["code"] == "BUDGET_EXCEEDED_LLM"
    [point] = measured.points("governor.events")
    assert (point.value, point.attributes) == (
        1,
        {"governor.task": "sales", "governor.event.name": "run_stopped"},
    )


def test_a_threshold_has_exact_amounts_and_no_tenant_in_its_metric(caplog):
    measured = Measured()
    amounts = {"total": "0.5", "spent": "0.4", "held": 0, "left": "0.1", "resets_at": None}
    balance = governor.CapBalance(ledger="x", per="tenant", owner="a\nb", window=None, unit="usd", **amounts)
    with govern(meter_provider=measured.provider) as gov:
        events = heard(gov, "threshold")
        gov._engine.events.emit(governor.ThresholdEvent(task="x", cap="0.5", share=0.8, balance=balance))

    assert events[0].balance.left == Decimal("0.1")
    assert caplog.messages == ["tenant a\\nb has reached 80% of its cap: 0.4 of 0.5 usd"]
    assert caplog.records[0].governor["balance"]["spent"] == "0.4"
    assert list(measured.points("governor.events")[0].attributes.values()) == ["x", "threshold", 0.8]


def test_each_question_is_announced_once(drive, caplog):
    caplog.set_level(logging.INFO, "governor.events")
    gov, tools = govern(ASKS), [Body().tool("pay"), Body().tool("ship")]
    events = heard(gov, "approval_waiting")
    app = agent(gov, [[call("pay", to="Ann"), call("ship")]], tools, checkpointer=InMemorySaver())
    first, second = drive.invoke(app, HELLO, thread("t"))["__interrupt__"]
    drive.invoke(app, Command(resume={first.id: {"decisions": [{"type": "approve"}]}}), thread("t"))
    gov.close()

    assert sorted(each.interrupt_id for each in events) == sorted([first.id, second.id])
    assert {each.action: (each.thread, each.args) for each in events} == {
        "pay": ("t", {"to": "Ann"}),
        "ship": ("t", {}),
    }
    assert not any("Ann" in json.dumps(record.governor) for record in caplog.records)


def test_a_callback_can_answer_the_question():
    gov, pay = govern(ASKS), Body()
    app = agent(gov, [call("pay")], [pay.tool("pay")], checkpointer=InMemorySaver())

    def approve(event):
        answer = {event.interrupt_id: {"decisions": [{"type": "approve"}]}}
        app.invoke(Command(resume=answer), thread(event.thread))

    gov.on("approval_waiting", approve)
    app.invoke(HELLO, thread("t"))
    wait_until(lambda: gov.report("last").status == "completed", "the resume")
    assert len(pay.calls) == 1


def test_a_store_that_only_reads_is_down_until_it_writes_again():
    gov = govern(store="sqlite:///runs.db")
    events, faults, client = heard(gov, "store_down", "store_recovered"), Faults(gov), gov._engine.client
    with faults.refusing(WRITES):
        for _ in range(3):
            client.try_call(client.probe)
            client.call(client.store.get, "space", "key")
        client.try_call(client.probe)
    wait_until(lambda: len(events) > 1, "the recovery")
    gov.close()
    assert [each.name for each in events] == ["store_down", "store_recovered"]
    assert "as the test asked" in events[0].reason


def test_a_slow_or_broken_callback_harms_no_run_and_no_other_callback(caplog):
    gov, release, slow, broken = govern(NO_CALLS), threading.Event(), [], []

    def fail(event):
        broken.append(event)
        event.labels.clear()
        raise SystemExit

    gov.on("run_stopped", lambda event: release.wait() and slow.append(event.labels["n"]))
    gov.on("run_stopped", fail)
    events = heard(gov, "run_stopped")
    for number in range(3):
        stop_a_run(gov, n=number)
    wait_until(lambda: len(events) == len(broken) == 3, "the other callbacks")
    assert slow == []
    release.set()
    gov.close()
    assert slow == [each.labels["n"] for each in events] == ["0", "1", "2"]
    assert sum("fail failed on the event run_stopped" in each for each in caplog.messages) == 3


def test_an_async_callback_keeps_one_loop_off_the_runs_thread():
    gov, places = govern(NO_CALLS), []

    async def note(event):
        await asyncio.sleep(0)
        places.append((asyncio.get_running_loop(), threading.current_thread().name))

    gov.on("run_stopped", note)
    for _ in range(2):
        stop_a_run(gov)
        gov.close()
    assert places == [(places[0][0], "governor-events")] * 2


def test_closing_gives_up_on_a_callback_that_hangs(monkeypatch, caplog):
    monkeypatch.setattr(event_bus, "CLOSE_SECONDS", 0.01)
    monkeypatch.setattr(event_bus, "MAX_QUEUED", 2)
    gov, entered, release = govern(NO_CALLS), threading.Event(), threading.Event()
    gov.on("run_stopped", lambda event: (entered.set(), release.wait()))
    for _ in range(5):
        stop_a_run(gov)
        entered.wait()
    gov.close()
    gov.close()
    release.set()
    assert [each.getMessage().split("> ")[1] for each in caplog.records if each.name == "governor"] == [
        "is 2 events behind. New ones are dropped.",
        "did not finish in time. 2 events were dropped.",
    ]


@pytest.mark.slow
def test_queued_events_are_delivered_at_exit():
    script = """
import asyncio
from governor import Governor, StoreDownEvent

async def page(event):
    await asyncio.sleep(0.1)
    await asyncio.to_thread(print, event.reason)

def main():
    gov = Governor(store="memory://")
    gov.on("store_down", page)
    for reason in "abc":
        gov._engine.events.emit(StoreDownEvent(task="x", reason=reason))

main()
import gc; gc.collect()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout.split(), done.stderr) == (["a", "b", "c"], "")


@pytest.mark.parametrize(
    ("name", "fn", "message"),
    [
        ("treshold", print, "no event `treshold`. Did you mean `threshold`?"),
        (None, print, "Events: threshold, run_stopped, "),
        ("threshold", "print", "needs a function that takes the event: 'print' is not a callable"),
        ("threshold", lambda: None, "takes the event: too many positional arguments"),
    ],
)
def test_a_bad_name_or_callback_is_an_error(name, fn, message):
    with pytest.raises(ProtocolError, match=message):
        govern().on(name, fn)
