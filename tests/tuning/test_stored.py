"""Stored runs as recordings, and what `suggest` learns from them."""

import random
import threading
from decimal import Decimal

import pytest
from langchain_core.tools import tool

from governor import RunStopped
from governor.protocol import parse
from governor.testing import ScriptedModel, call
from governor.tuning import stored
from governor.tuning.recordings import UNKNOWN, RecordedStep, Recording
from governor.tuning.sources import Where, from_store
from governor.tuning.suggesting import suggest
from tests.cli.conftest import cli  # noqa: F401
from tests.steps.builders import HELLO, Body, agent, govern
from tests.tuning.chats import prose

LONG = {"total": 5, "lines": ["x" * 300]}


def recorded(gov, **options):
    gov._engine.recorder.flush(insist=True)
    return list(from_store(gov._engine.store, **options))


def tools_in(run):
    return [step for step in run.steps if step.kind == "tool"]


@pytest.mark.parametrize(
    ("capture", "expected"),
    [
        ("none", [UNKNOWN] * 4),
        ("preview", [{"z": 1, "a": None}, UNKNOWN, UNKNOWN, None]),
        ("full", [{"z": 1, "a": None}, LONG, UNKNOWN, None]),
    ],
)
def test_content_is_known_only_where_it_was_kept_whole(capture, expected, drive):
    gov = govern({"telemetry": {"capture": capture}})
    body = Body({"z": 1, "a": None}, LONG, {"password": "hunter2"}, None)
    drive.invoke(agent(gov, [call("look")] * 4, [body.tool("look")]), HELLO)
    [run] = recorded(gov)
    assert [step.result for step in tools_in(run)] == expected
    assert all(step.output_hash and step.seconds is not None for step in tools_in(run))
    first = next(step for step in run.steps if step.kind == "model")
    assert first.heard == (None if capture == "none" else [("user", "Hello")])
    assert first.usage.input > 0
    if capture == "full":
        assert tools_in(run)[0].text == '{"z": 1, "a": null}'


def test_a_calls_own_failure_is_told_from_a_broken_rule():
    entry = {"spec": {"output": {"type": "object"}}, "constraints": {"max_calls": 2}}
    gov = govern({"tools": {"look": {**entry, "on_failure": [{"code": "NETWORK_ERROR"}]}}})
    agent(gov, [call("look")] * 3, [Body(ConnectionError("down"), [1]).tool("look")]).invoke(HELLO)
    assert [(step.status, step.error, step.result) for step in tools_in(recorded(gov)[0])] == [
        ("failed", "NETWORK_ERROR", UNKNOWN),
        ("failed", None, [1]),
        ("refused", None, UNKNOWN),
    ]


def test_runs_come_oldest_first_by_task_label_and_number(store_url, monkeypatch):
    monkeypatch.setattr(stored, "_PAGE", 2)
    gov = govern({"task": "shop"}, store=store_url, clock=None)
    for number in range(5):
        with gov.run(id=f"r{number}", tenant="ab"[number % 2]):
            agent(gov, []).invoke(HELLO)

    def ids(**options):
        return "".join(run.id[1] for run in recorded(gov, **options))

    assert (ids(), ids(task="shop", last=3), ids(task="other")) == ("01234", "234", "")
    assert ids(where=[Where.parse("tenant=b")]) == "13"
    gov.close()


def shop(gov, number, *, looks=1, model="gpt-4o"):
    @tool
    def get_order(id: int) -> dict:
        """An order, too long for a preview."""
        return {"id": id, "total": Decimal("1.50"), "lines": ["x" * 300]}

    turns = [call("get_order", id=100 * number + each) for each in range(looks)]
    return agent(gov, ScriptedModel([*turns, "Done"], model=model), [get_order])


def learned(protocol=None, **options):
    gov = govern(protocol, clock=None)
    for number in range(8):
        shop(gov, number, looks=1 + number % 2, **options).invoke(HELLO)
    text = suggest(recorded(gov)).text()
    return text, parse(text, name="suggested")


@pytest.mark.parametrize("capture", ["preview", "full"])
def test_a_protocol_from_the_store_lets_good_runs_through_and_stops_a_runaway(capture, drive):
    text, protocol = learned({"telemetry": {"capture": capture}})
    entry = protocol.entry("tool", "get_order")
    assert entry.spec.output["required"] == ["id", "lines", "total"]
    assert ("Only the type and keys were kept" in prose(text)) == (capture == "preview")
    assert entry.constraints.timeout_seconds >= 10
    assert protocol.execution.timeout_seconds >= 60
    assert 0 < protocol.budget.total < Decimal("0.2")

    gov = govern(protocol, clock=None)
    drive.invoke(shop(gov, 50, looks=3), HELLO)
    assert (gov.report("last").status, gov.report("last").failures) == ("completed", ())
    drive.invoke(shop(gov, 50, looks=40), HELLO)
    assert gov.report("last").stopped_by.code == "MAX_ITERATIONS_REACHED"
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        drive.invoke(shop(gov, 50), {"messages": [("user", "word " * 50_000)]})


def test_results_that_were_not_kept_give_no_contract():
    text, protocol = learned({"telemetry": {"capture": "none"}})
    assert protocol.entry("tool", "get_order").spec.output is None
    assert "not kept whole (see `telemetry.capture`): get_order." in prose(text)


def test_a_model_with_no_price_is_budgeted_in_tokens_alone():
    text, protocol = learned(model="homemade")
    assert (protocol.budget.total, protocol.budget.max_tokens > 0) == (None, True)
    assert "no price is known for homemade" in prose(text)


def test_the_command_learns_one_task_from_its_completed_runs(cli):  # noqa: F811
    gov = govern({"task": "shop", "execution": {"max_steps": 20}}, store=None, clock=None)
    for number in range(6):
        shop(gov, number, looks=1 if number else 30).invoke(HELLO)
    gov.close()
    code, out, _ = cli("suggest")
    protocol = parse(out, name="suggested")
    assert (code, protocol.task, protocol.execution.max_steps) == (0, "shop", 8)
    assert "from 5 runs, passing over 1 stopped" in out

    other = govern({"task": "other"}, store=None, clock=None)
    agent(other, []).invoke(HELLO)
    other.close()
    code, _, err = cli("suggest")
    assert (code, "'other' and 'shop'. Choose one with --task" in err) == (2, True)
    assert cli("suggest", "--task", "shop").out == out


def test_a_real_tool_that_fails_when_crowded_gets_its_concurrency():
    slots, release = threading.Semaphore(2), threading.Barrier(5)

    @tool
    def fetch(n: int) -> str:
        """Takes two callers at once."""
        admitted = slots.acquire(blocking=False)
        release.wait(10)
        if admitted:
            slots.release()
        return "page" if admitted else "Error: busy"

    gov = govern(clock=None)
    governed = gov.wrap(fetch)
    for _ in range(10):
        callers = [threading.Thread(target=governed.invoke, args=({"n": n},)) for n in range(5)]
        for waiting, caller in enumerate(callers):
            while release.n_waiting < waiting:
                threading.Event().wait(0.001)
            caller.start()
        for caller in callers:
            caller.join()
    text = suggest(recorded(gov)).text()
    assert parse(text, name="suggested").entry("tool", "fetch").constraints.max_concurrent == 2
    assert "Above 2 calls at once, 30 of 30 failed. Up to that, 0 of 20." in text


def under_load(server, seed, *, gap, calls=600):
    """The limits for calls that arrive at random. `server` gives each one's seconds, or `None` if it fails."""
    rng, now, served, runs = random.Random(seed), 0.0, [], []
    for number in range(calls):
        now += rng.expovariate(1 / gap)
        seconds = server(rng, now, served)
        step = RecordedStep("api#1", "tool", "api", started=now, seconds=seconds or 0.01)
        if seconds is None:
            step.status, step.error = "failed", "NETWORK_ERROR"
        else:
            served.append((now, now + seconds))
        runs.append(Recording(str(number), "store", [step], status="completed" if seconds else "failed"))
    limits = parse(suggest(runs).text(), name="suggested").entry("tool", "api").constraints
    return limits.max_concurrent, limits.rate_limit and (limits.rate_limit.calls, limits.rate_limit.period)


def in_flight(now, served):
    return sum(end > now for _, end in served)


SERVERS = {
    "four at once": (lambda rng, now, s: rng.uniform(0.2, 2) if in_flight(now, s) < 4 else None, 0.3, (4, None)),
    "slow past three": (lambda rng, now, s: rng.uniform(1, 2) / (10 if in_flight(now, s) < 3 else 2), 0.2, (3, None)),
    "5 a second": (lambda _, now, s: 0.05 if sum(at > now - 1 for at, _ in s) < 5 else None, 0.2, (None, (5, 1))),
    "20 a minute": (lambda _, now, s: 0.5 if sum(at > now - 60 for at, _ in s) < 20 else None, 3, (None, (20, 60))),
    "fails at random": (lambda rng, *_: rng.lognormvariate(0, 1) if rng.random() < 0.8 else None, 0.3, (None, None)),
    "an outage": (lambda rng, now, _: None if 60 < now < 100 else rng.uniform(0.5, 1), 0.3, (None, None)),
}  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SERVERS)
def test_pace_is_limited_only_where_load_does_the_harm(name, seed):
    server, gap, expected = SERVERS[name]
    assert under_load(server, seed, gap=gap) == expected
