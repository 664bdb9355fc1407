"""A run keeps its version when another process resumes it."""

import json
import os
import signal
import sqlite3
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from governor import Governor, PlanPaused, ProtocolError
from governor.stores.keys import make_key
from governor.testing import FakeClock
from tests.core.live_protocol.parts import hash_of, paid, parts, payer, payments, push, rules
from tests.integration.fleet.support import APPROVE, HELLO, given, logged, workers

FIRST, SECOND = rules(2, "approval: args.number == 0"), rules(3)
FILE = Path("protocol.yaml")


@pytest.fixture(params=["pushed", "watched"])
def deploy(request, url, closed):
    """Makes a text the current version, and gives a Governor that has known no other."""

    def start(text):
        if request.param == "pushed":
            push(text, url)
            return closed(Governor.from_store("shop", store=url))
        FILE.write_text(text)
        return closed(Governor(FILE, watch=True, store=url))

    return start


def on_disk():
    return SqliteSaver(sqlite3.connect("checkpoints.db", check_same_thread=False))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_run_that_waited(deploy):
    def ask():
        assert payer(deploy(FIRST), checkpointer=on_disk()).invoke(HELLO, given("1"))["__interrupt__"]
        die()

    with workers(ask):
        pass
    agent = payer(gov := deploy(SECOND), checkpointer=on_disk())
    assert paid(agent.invoke(APPROVE, given("1"))) == 2
    assert paid(agent.invoke(HELLO, given("2"))) == 3
    assert [run.protocol_hash for run in gov.runs()] == [hash_of(SECOND), hash_of(FIRST)]


def test_a_run_whose_process_died_in_a_call(deploy):
    def work():
        payer(deploy(rules(2)), die, checkpointer=on_disk()).invoke(HELLO, given("1"), durability="sync")

    with workers(work):
        pass
    agent = payer(gov := deploy(rules(9)), checkpointer=on_disk())
    answers = [each.text for each in agent.invoke(None, given("1"))["messages"] if each.type == "tool"]
    assert "max_calls_per_task of 2" in answers[-1]
    assert gov.report("last").protocol_hash == hash_of(rules(2))


def test_a_plan_that_waited(deploy):
    plan, tools = 'digraph { A [label=pay, args="{\\"number\\": 0}"] }', parts()[1]
    with pytest.raises(PlanPaused):
        (gov := deploy(FIRST)).execute(plan, tools)
    run_id, gov = gov.report("last").id, deploy(rules(0))
    gov.execute(plan, tools, resume=run_id, answer=APPROVE.resume)
    assert (gov.report(run_id).status, gov.report(run_id).protocol_hash) == ("completed", hash_of(FIRST))


def test_a_named_run(deploy):
    for text in (rules(1), rules(9)):
        with (gov := deploy(text)).run(id="order-7") as run:
            assert payments(payer(gov)) == 1
        assert run.report.protocol_hash == hash_of(rules(1))


def test_the_version_lasts_as_long_as_its_run(closed, drive):
    clock, saver, hour = FakeClock(), InMemorySaver(), "telemetry: {retention: 1 hour}\n"

    def agent_under(text):
        FILE.write_text(text + hour)
        return payer(closed(Governor(FILE, watch=True, clock=clock)), checkpointer=saver)

    agent = agent_under(FIRST)
    drive.invoke(agent, HELLO, given("early"))
    clock.sleep(5 * 3600)
    drive.invoke(agent, HELLO, given("late"))
    clock.sleep(3500)
    assert paid(drive.invoke(agent_under(SECOND), APPROVE, given("late"))) == 2


@pytest.mark.parametrize("follows", [False, True])
def test_a_fixed_protocol_is_not_kept_so_a_deploy_binds_its_runs(closed, caplog, follows):
    saver, second = InMemorySaver(), rules(3, "approval: args.number == 0")
    FILE.write_text(FIRST)
    payer(closed(Governor(FILE)), checkpointer=saver).invoke(HELLO, given("1"))
    FILE.write_text(second)
    gov = closed(Governor(FILE, watch=follows))
    assert paid(payer(gov, checkpointer=saver).invoke(APPROVE, given("1"))) == 3
    (run,) = gov.runs()
    assert run.protocol_hash == hash_of(second)
    assert logged(caplog) == [
        f"The run {run.id} began under the protocol {hash_of(FIRST)}, and goes on under {hash_of(second)}."
    ]


def test_a_worker_that_cannot_load_the_version_leaves_the_run_waiting(follow, drive):
    saver = InMemorySaver()
    push(FIRST)
    able = payer(follow(), checkpointer=saver)
    drive.invoke(able, HELLO, given("1"))
    push(SECOND)
    gov, name = follow(), make_key("protocol used", hash_of(FIRST))
    kept = gov._engine.store.get(name, "")
    gov._engine.store.put(name, {"": json.dumps(json.loads(kept) | {"text": "teleport: true"}).encode()})
    with pytest.raises(ProtocolError, match="still waits"):
        drive.invoke(payer(gov, checkpointer=saver), APPROVE, given("1"))
    assert gov.report("last").status == "waiting"
    gov._engine.store.put(name, {"": kept})
    assert paid(drive.invoke(able, APPROVE, given("1"))) == 2
