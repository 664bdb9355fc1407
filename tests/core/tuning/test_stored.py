"""Stored runs as `PastRun`s, and what `suggest` learns from them."""

import json
import threading
from decimal import Decimal

import pytest
from langchain_core.language_models import FakeListChatModel
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from governor import RunStopped
from governor.protocol import parse
from governor.testing import ScriptedModel, call
from governor.tuning.audit.auditor import audit
from governor.tuning.history import stored_runs
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep
from governor.tuning.history.sources import LabelFilter, from_store
from governor.tuning.suggest.suggester import suggest
from tests.core.cli.conftest import cli  # noqa: F401
from tests.core.engine.pipeline.builders import HELLO, Body, agent, govern
from tests.core.tuning.chats import prose

LONG = {"total": 5, "lines": ["x" * 300]}


def recorded(gov, **options):
    gov._engine.recorder.flush(force=True)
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
def test_content_is_known_only_if_it_was_stored_in_full(capture, expected, drive):
    gov = govern({"telemetry": {"capture": capture}})
    body = Body({"z": 1, "a": None}, LONG, {"password": "hunter2"}, None)
    drive.invoke(agent(gov, [call("look")] * 4, [body.tool("look")]), HELLO)
    [run] = recorded(gov)
    assert [step.result for step in tools_in(run)] == expected
    assert all(step.output_hash and step.seconds is not None for step in tools_in(run))
    first = next(step for step in run.steps if step.kind == "model")
    assert first.args == (UNKNOWN if capture == "none" else [{"role": "human", "content": "Hello"}])
    assert first.usage.input > 0
    if capture == "full":
        assert tools_in(run)[0].text == '{"z": 1, "a": null}'


def test_a_calls_own_failure_is_distinguished_from_a_broken_rule():
    entry = {"spec": {"output": {"type": "object"}}, "constraints": {"max_calls": 2}}
    gov = govern({"tools": {"look": {**entry, "on_failure": [{"code": "NETWORK_ERROR"}]}}})
    agent(gov, [call("look")] * 3, [Body(ConnectionError("down"), [1]).tool("look")]).invoke(HELLO)
    assert [(step.status, step.error, step.result) for step in tools_in(recorded(gov)[0])] == [
        ("failed", "NETWORK_ERROR", UNKNOWN),
        ("failed", None, [1]),
        ("refused", None, UNKNOWN),
    ]


def test_runs_come_oldest_first_by_task_label_and_number(store_url, monkeypatch):
    monkeypatch.setattr(stored_runs, "_PAGE_SIZE", 2)
    gov = govern({"task": "shop"}, store=store_url, clock=None)
    for number in range(5):
        with gov.run(id=f"r{number}", tenant="ab"[number % 2]):
            agent(gov, []).invoke(HELLO)

    def ids(**options):
        return "".join(run.id[1] for run in recorded(gov, **options))

    assert (ids(), ids(task="shop", last=3), ids(task="other")) == ("01234", "234", "")
    assert ids(where=[LabelFilter("tenant=b")]) == "13"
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


def enforced(act, recording=None):
    """What is suggested from ten runs of `act`, and the failures' codes when they are made again under it."""
    recorder = govern(recording, clock=None)
    for number in range(10):
        act(recorder, number)
    protocol = parse(suggest(recorded(recorder)).text(), name="suggested")
    assert [run.findings for run in audit(protocol, recorded(recorder))] == [()] * 10
    gov = govern(protocol, clock=None)
    for number in range(10):
        act(gov, number)
    return protocol, {failure.code for run in gov.runs() for failure in gov.report(run.id).failures}


def lookup_script(odd):
    """Every third run's second result is `odd`."""

    def act(gov, number):
        usual = LONG | {"total": number}
        agent(gov, [call("look")] * 2, [Body(usual, usual if number % 3 else odd).tool("look")]).invoke(HELLO)

    return act


@pytest.mark.parametrize(
    ("odd", "contract"),
    [
        ("Error: " + "x" * 300, {"type": "object", "required": ["lines", "total"]}),
        ({"error": "x" * 300}, {"type": "object"}),
        (json.dumps({"error": "x" * 300}), {"type": "object"}),
        ("Nothing was found for " + "x" * 300, None),
        (["x" * 300], None),
    ],
    ids=range(5),
)
def test_a_long_result_of_another_type_is_not_mistaken_for_a_usual_one(odd, contract):
    protocol, codes = enforced(lookup_script(odd))
    assert (protocol.entry("tool", "look").spec.output, codes - {"EXECUTION_ERROR"}) == (contract, set())


@pytest.mark.slow
def test_long_web_pages_prevent_the_contract_that_rejects_them():
    def act(gov, number):
        tools = [Body(each).tool(name) for name, each in {"a": LONG, "b": LONG, "c": "<html>" * 50}.items()]
        agent(gov, [[call(name) for name in "abc"]] * 2, tools).invoke(HELLO)

    assert enforced(act)[0].entry("tool", "unseen").spec.output is None


@pytest.mark.parametrize("amounts", [[Decimal(5)], [Decimal(5), Decimal("1.5")], [Decimal("1E+3"), "n/a"]])
def test_decimals_are_stored_as_text_and_checked_as_numbers(amounts):
    def act(gov, number):
        result = {"id": number, "total": amounts[number % len(amounts)]}
        agent(gov, [call("look")], [Body(result).tool("look")]).invoke(HELLO)

    protocol, codes = enforced(act)
    assert ("total" in protocol.entry("tool", "look").spec.output["properties"], codes) == (True, set())


def test_a_result_rejected_only_by_an_earlier_error_when_breaks_no_contract():
    earlier = {"tools": {"look": {"error_when": "has(result.missing)"}}}
    assert enforced(lookup_script({"missing": True}), earlier)[1] == set()


def test_a_budget_allows_for_a_model_that_has_neither_usage_nor_a_price():
    def act(gov, number):
        model = ScriptedModel(["a"], model="gpt-4o", repeat=True)
        with gov.run():
            for _ in range(6):
                (model if number % 4 else FakeListChatModel(responses=["b"])).invoke("Hello")

    with pytest.warns(UserWarning):
        protocol, codes = enforced(act)
    assert (protocol.budget.total, protocol.budget.max_tokens > 0, codes) == (None, True, set())


def test_a_budget_holds_all_the_calls_that_were_in_flight_together():
    def act(gov, number):
        together = threading.Barrier(8)
        model = gov.wrap(ScriptedModel(lambda _: str(together.wait(5)), model="gpt-4o"))
        with gov.run():
            model.batch(["Hello"] * 8, {"max_concurrency": 8})

    protocol, codes = enforced(act)
    assert (protocol.budget.total > 0, codes) == (True, set())


def test_a_timeout_allows_for_a_slow_failure_but_not_for_one_that_timed_out():
    def timeout(error):
        steps = [PastStep("api#1", "tool", "api", started=0, seconds=1)]
        steps.append(PastStep("api#2", "tool", "api", "failed", error=error, started=1, seconds=40))
        text = suggest(PastRun(str(number), "store", steps) for number in range(25)).text()
        return parse(text, name="suggested").entry("tool", "api").constraints.timeout_seconds

    assert (timeout("EXECUTION_ERROR"), timeout("TIMEOUT")) == (90, 10)


def test_a_run_that_was_not_selected_leaves_its_threads_order_undecided():
    gov, saver = govern(clock=None), InMemorySaver()
    tools = [Body("ok").tool(name) for name in ("look", "pay")]
    for kept, calls in (("yes", []), ("no", [call("look")]), ("yes", [call("pay")])):
        with gov.run(kept=kept):
            agent(gov, calls, tools, checkpointer=saver).invoke(HELLO, {"configurable": {"thread_id": "t"}})
    protocol = parse("tools: {pay: {constraints: {after: look}}}", name="order")
    _, last = audit(protocol, recorded(gov, where=[LabelFilter("kept=yes")]))
    assert last.findings == ()
    assert "tools.pay.constraints.after" in [each.rule for each in last.undecided]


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
    assert "from 5 runs, skipping 1 stopped" in out

    other = govern({"task": "other"}, store=None, clock=None)
    agent(other, []).invoke(HELLO)
    other.close()
    code, _, err = cli("suggest")
    assert (code, "'other' and 'shop'. Choose one with --task" in err) == (2, True)
    assert cli("suggest", "--task", "shop").out == out


def test_a_real_tool_that_fails_under_load_gets_a_concurrency_limit():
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
