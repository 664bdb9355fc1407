"""Log records, and the run graph as it reaches the store."""

import json
import logging
import re

import redis

from governor import Governor
from governor.testing import call
from tests.core.engine.pipeline.builders import HELLO, Body, agent, govern, line
from tests.support.openai_server import Reply
from tests.support.redis import wait_until


def test_each_charge_failure_and_change_of_state_is_a_log_record(drive, caplog):
    caplog.set_level(logging.INFO, "governor.events")
    gov = govern(
        {
            "budget": {"allocations": {"tool": {"find": {"cost_per_call": 0.25}}}},
            "failure_states": {
                "definitions": [{"code": "NETWORK_ERROR", "level": "ERROR"}],
                "transitions": [{"on": "NETWORK_ERROR", "to": "DEGRADED"}],
            },
        }
    )
    drive.invoke(agent(gov, [call("find")], [Body(ConnectionError("one\ntwo")).tool("find")]), HELLO)
    report = gov.report("last")

    def logged(event, *fields):
        found = [record.governor for record in caplog.records if record.governor["event"] == event]
        return [tuple(each[field] for field in fields) for each in found]

    assert logged("charge", "step", "usd", "tokens") == [
        (step.id, str(step.cost.usd), step.cost.tokens) for step in report.steps if step.kind != "node"
    ]
    assert logged("failure", "step", "code", "action") == [("find#1", "NETWORK_ERROR", "retry_or_degrade")]
    assert logged("state", "step", "previous", "state") == [("find#1", "RUNNING", "DEGRADED")]
    assert logged("status", "status") == [("completed",)]
    assert [record.levelname for record in caplog.records if record.levelname != "INFO"] == ["ERROR"]
    for record in caplog.records:
        assert json.loads(json.dumps(record.governor))["run"] == report.id
        assert "\n" not in record.getMessage()


def test_a_charge_above_its_hold_is_a_warning(drive, caplog, openai_server):
    server = openai_server([Reply("Fine", usage={"completion_tokens": 5000})])
    drive.invoke(govern({"budget": {"max_tokens": 10**5}}).wrap(server.model(max_tokens=10)), "Hello")
    [record] = caplog.records
    assert (record.levelname, record.governor["event"], record.governor["over_hold"]) == (
        "WARNING",
        "charge",
        True,
    )


def test_in_redis_a_run_is_one_readable_hash_that_expires(drive, redis_url):
    gov = govern({"telemetry": {"retention": "2 hours"}}, store=redis_url)
    with gov.run() as run:
        drive.invoke(gov.wrap(line(fetch=Body({"n": 1}), use=lambda state: {"text": state["n"]})), {})
    client, key = redis.Redis.from_url(redis_url, decode_responses=True), f"attribution:exec_{run.id}"
    fields = client.hgetall(key)

    for step in run.report.steps:
        assert re.fullmatch("sha256:[0-9a-f]{64}", step.input_hash)
        for name in ("input_hash", "output_hash", "status", "duration_ms", "cpu_percent"):
            assert fields[f"{step.id}:{name}"] == str(getattr(step, name))
    assert [json.loads(fields[f"{step}:upstream"]) for step in ("fetch#1", "use#1")] == [[], ["fetch#1"]]
    assert fields["format"] == "1"
    assert 7000 < client.ttl(key) <= 7200


def test_the_steps_of_a_live_run_reach_the_store_unasked(drive):
    reader, seen = Governor(store="sqlite:///runs.db"), []

    def watch(state):
        wait_until(lambda: any(report.steps for report in reader.runs()), "the first step", seconds=10)
        seen.extend(reader.runs())

    drive.invoke(govern(store="sqlite:///runs.db").wrap(line(first=Body({"n": 1}), watch=watch)), {})
    assert [(report.status, [step.id for step in report.steps]) for report in seen] == [
        ("running", ["first#1"])
    ]
    [report] = reader.runs()
    assert (report.status, len(report.steps)) == ("completed", 2)
