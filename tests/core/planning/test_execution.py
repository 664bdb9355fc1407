import asyncio
import random
import sys
import threading
import time
from typing import Annotated

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, StructuredTool, ToolException, tool
from langchain_mcp_adapters.client import MultiServerMCPClient
from langgraph.config import get_store
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.store.memory import InMemoryStore

from governor import Governor, PlanError, ProtocolError, RunStopped, StepFailed
from governor.planning.execution import scheduler
from tests.core.planning.running import ORDER, PEN, Runner, Shop, dot, wait_for


def echo(value=None):
    return value


def test_an_argument_that_refers_to_two_steps_gets_both_and_both_are_edges(drive):
    runner, shop = Runner(drive), Shop()
    plan = dot(
        ("A: price -> pen", {"item": "pen"}),
        ("B: price -> paper", {"item": "paper"}),
        ("C: echo -> text", {"value": "$pen and $paper"}),
        ("D: echo -> both", {"value": {"prices": ["$pen", "$paper"]}}),
    )
    outputs = runner.execute(plan, [*shop.operations, echo])
    assert outputs == {"pen": 3, "paper": 5, "text": "3 and 5", "both": {"prices": [3, 5]}}
    for step in (runner.steps["echo#1"], runner.steps["echo#2"]):
        assert (set(step.upstream), step.control) == ({"price#1", "price#2"}, ())


def test_an_unknown_reference_rejects_the_plan_before_any_step_runs(drive):
    runner, shop = Runner(drive), Shop()
    plan = dot("A: price -> pen", ("C: echo -> text", {"value": "$pen and $paper"}))
    runner.raises(PlanError, plan, [*shop.operations, echo], match="step C: Nothing gives `paper`")
    assert shop.calls == runner.gov.runs() == runner.checkpoints == []


@pytest.mark.parametrize("seed", range(25))
def test_a_random_plan_gives_what_plain_sequential_evaluation_gives(drive, seed):
    """Also when some steps fail at first, and it is resumed until it completes."""
    chance = random.Random(seed)
    ran, started = [], {}

    def mix(n: int, parts: list):
        started.setdefault(n, set(ran))
        time.sleep(n % 3 / 2000)
        if n in flaky:
            flaky.remove(n)
            raise ValueError("not yet")
        ran.append(n)
        return {"n": n, "sum": (31 * n + sum((at + 1) * part for at, part in enumerate(parts))) % 1009}

    size, given = chance.randint(1, 30), chance.randint(0, 99)
    flaky = {n for n in range(size) if chance.random() < seed % 2 / 5}
    reads = {n: chance.choices(range(n), k=chance.randint(0, 3)) if n else [] for n in range(size)}
    arrows = [(a, b) for b in range(size) for a in range(b) if chance.random() < 0.05]
    expected = {}
    for n in range(size):
        parts = [given, *(expected[f"v{each}"]["sum"] for each in reads[n])]
        expected[f"v{n}"] = {"n": n, "sum": (31 * n + sum((at + 1) * p for at, p in enumerate(parts))) % 1009}
    steps = [
        (f"S{n}: mix -> v{n}", {"n": n, "parts": ["$given", *(f"$v{each}.sum" for each in reads[n])]})
        for n in chance.sample(range(size), size)
    ]
    plan = dot(*steps, arrows=" ".join(f"S{a} -> S{b};" for a, b in arrows))

    runner, resume = Runner(drive), None
    for _ in range(len(flaky) + 1):
        try:
            assert runner.execute(plan, [mix], {"given": given}, resume=resume) == expected
            break
        except StepFailed as failed:
            resume = failed.run_id
    assert sorted(ran) == list(range(size))
    assert all(a in started[b] for a, b in arrows)
    assert (len(runner.gov.runs()), runner.report.status, runner.checkpoints) == (1, "completed", [])


def test_a_step_does_not_wait_for_steps_that_it_does_not_need(drive):
    reached = threading.Event()
    operations = {"slow": lambda: wait_for(reached), "echo": echo, "last": lambda value: reached.set()}
    plan = dot("S: slow", "A: echo -> a", "B: echo(a) -> b", "C: last(b)")
    assert Runner(drive).execute(plan, operations) == {"a": None, "b": None}


def test_a_wide_plan_is_not_starved_of_threads(drive):
    together = threading.Barrier(100, timeout=10)
    shop = Shop()
    shop.note = lambda *args: {"place": together.wait()}
    plan = dot(*((f"S{n}: {'book' if n % 2 else 'meet'} -> v{n}", {"what": n}) for n in range(100)))
    outputs = Runner(drive).execute(plan, {"meet": lambda what: shop.note(), "book": shop.operations[-1]})
    assert sorted(each["place"] for each in outputs.values()) == list(range(100))


def test_the_steps_in_flight_are_bounded(drive, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_WORKERS", 3)
    running, most = [], []

    def work():
        running.append(1)
        most.append(len(running))
        time.sleep(0.005)
        running.pop()

    Runner(drive).execute(dot(*(f"S{n}: work" for n in range(20))), [work])
    assert len(most) == 20
    assert max(most) <= 3


@pytest.mark.parametrize(
    "limits",
    [
        {"max_concurrent": 2, "max_wait_seconds": 0},
        {"rate_limit": "1 call per 0.05 seconds", "max_wait_seconds": 0.12},
    ],
)
def test_steps_queue_for_an_operations_limits_however_long_the_queue(drive, limits):
    runner = Runner(drive, {"tools": {"work": {"constraints": limits}}})
    outputs = runner.execute(
        dot(*(f"S{n}: work -> v{n}" for n in range(12))), {"work": lambda: time.sleep(0.01)}
    )
    assert (len(outputs), runner.report.failures) == (12, ())


def test_a_turn_that_is_further_off_than_the_longest_wait_fails_its_step(drive):
    runner = Runner(drive, {"tools": {"echo": {"constraints": {"rate_limit": "2/hour"}}}})
    failed = runner.fails(dot(*(f"S{n}: echo -> v{n}" for n in range(5))), [echo], match="RATE_LIMITED")
    assert len(failed.outputs) == 2


def test_a_stop_iteration_fails_its_step_like_any_error(drive):
    runner, shop = Runner(drive), Shop()
    shop.note = lambda *args: next(iter([]))
    for step in ("A: price", ("A: book", {"what": "van"})):
        runner.fails(dot(step), shop.operations, match="StopIteration")


def test_after_a_failure_no_step_starts_and_those_in_flight_are_kept(drive):
    runner, began, later = Runner(drive), threading.Event(), []

    def broken():
        wait_for(began)
        raise KeyError("gone")

    def slow():
        began.set()
        while not runner.gov.runs() or not runner.report.failures:
            time.sleep(0.01)
        return "kept"

    plan = dot("A: broken -> a", "B: slow -> b", "C: after(b) -> c")
    failed = runner.fails(plan, {"broken": broken, "slow": slow, "after": lambda b: later.append(b)})
    assert (failed.step, failed.outputs, later) == ("A", {"b": "kept"}, [])
    assert (failed.run_id, failed.failure.step) == (runner.report.id, "broken#1")
    assert isinstance(failed.__cause__, KeyError)
    assert runner.report.status == "failed"


# What a tool gives


class Thing:
    pass


def test_an_output_is_the_value_that_the_function_returned(drive):
    thing, blocks = Thing(), [{"type": "text", "text": "a row"}]

    @tool(response_format="content_and_artifact")
    def paired():
        """Gives both."""
        return "two rows", [1, 2]

    def answering(id: Annotated[str, InjectedToolCallId]):
        return ToolMessage("answered", tool_call_id=id)

    async def waiting():
        await asyncio.sleep(0)
        return {"n": (1, 2)}

    operations = {"thing": lambda: thing, "text": lambda: '{"a": 1}', "blocks": lambda: blocks, "echo": echo}
    operations |= {"paired": paired, "answering": answering, "waiting": waiting}
    steps = [f"{name}: {name} -> {name}" for name in operations if name != "echo"]
    plan = dot(*steps, ("E: echo -> parts", {"value": ["$paired.1", "$text.a", "$thing"]}))
    assert Runner(drive, {}).execute(plan, operations) == {
        "thing": thing,
        "text": '{"a": 1}',
        "blocks": blocks,
        "paired": ("two rows", [1, 2]),
        "answering": "answered",
        "waiting": {"n": (1, 2)},
        "parts": [[1, 2], 1, thing],
    }


@pytest.mark.parametrize("protocol", [None, {}, {"mode": "shadow"}])
def test_an_error_that_a_tool_handles_itself_is_no_output(drive, protocol):
    def look():
        raise ToolException("no such page")

    handled = StructuredTool.from_function(look, description="Looks.", handle_tool_error=True)
    failed = Runner(drive, protocol).fails(dot("A: look -> page", "B: echo(page) -> out"), [handled, echo])
    assert (failed.outputs, failed.failure.code) == ({}, "EXECUTION_ERROR")
    assert "no such page" in str(failed)


SERVER = """
from mcp.server.fastmcp import FastMCP
server = FastMCP("sums", log_level="CRITICAL")
@server.tool()
def halves(n: int) -> list[float]:
    return [n / 2, n / 2]
@server.tool()
def inverse(n: float) -> float:
    return 1 / n
server.run()
"""


@pytest.fixture(scope="module")
def served():
    client = MultiServerMCPClient(
        {"s": {"transport": "stdio", "command": sys.executable, "args": ["-c", SERVER]}}
    )
    return asyncio.run(client.get_tools())


@pytest.mark.slow
def test_an_mcp_tool_gives_what_the_servers_function_returned(drive, served):
    plan = dot("A: halves({n}) -> parts", ("B: inverse -> out", {"n": "$parts.0"}))
    failed = Runner(drive, {}).fails(plan, served, {"n": 0}, match="division by zero")
    assert failed.outputs == {"parts": [0.0, 0.0]}


def test_an_async_tool_is_refused_where_execute_would_block_its_loop():
    async def waiting():
        return 1

    async def main():
        Governor(store="memory://").execute(dot("A: waiting"), [waiting])

    with pytest.raises(ProtocolError, match="Await aexecute"):
        asyncio.run(main())


def test_memory_and_injected_arguments(drive):
    memory = InMemoryStore()
    memory.put(("users", "ann"), "prefs", {"unit": "kg"})
    memory.put(("memory",), "prefs", {"unit": "lb"})

    def weigh(unit: str, user: Annotated[str, InjectedState("user")], runtime: ToolRuntime):
        assert runtime.store is get_store() is memory
        return f"{user}: 3 {unit}"

    runner, plan = Runner(drive, {}), dot("A: weigh({memory.prefs.unit}) -> said")
    ann = {"user": "ann"}
    assert runner.execute(plan, [weigh], ann, memory=memory) == {"said": "ann: 3 lb"}
    assert runner.execute(plan, [weigh], ann, memory=memory, namespace=("users", "ann")) == {
        "said": "ann: 3 kg"
    }
    assert runner.steps["weigh#1"].origins == {"unit": ("memory",)}
    runner.raises(PlanError, plan, [weigh], ann, match="memory.prefs")
    runner.fails(plan, [weigh], memory=memory, match="injected argument.*user")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["pen"]}, "inputs must be a dict"),
        ({"inputs": PEN, "memory": {}}, "LangGraph store"),
        ({"inputs": {1: "pen"}}, "each name must be text"),
        ({"inputs": PEN, "namespace": None}, "namespace must be a tuple"),
        ({"inputs": PEN, "rerun": ["A"]}, "Name its run"),
        ({"inputs": PEN, "resume": "last", "rerun": True}, "rerun must be a list"),
    ],
)
def test_misuse_is_named(drive, options, message):
    Runner(drive).raises(ProtocolError, dot(*ORDER), Shop().operations, match=message, **options)


# The protocol


def test_retries_and_costs_apply_and_edges_lead_to_the_attempt_that_worked(drive):
    tries = []

    def flaky():
        tries.append(1)
        if len(tries) == 1:
            raise ConnectionError
        return 7

    retry = {"code": "NETWORK_ERROR", "retry_policy": {"backoff_seconds": 0}}
    budget = {"allocations": {"tool": {"flaky": {"cost_per_call": 0.25}}}}
    runner = Runner(drive, {"tools": {"flaky": {"on_failure": [retry]}}, "budget": budget})
    assert runner.execute(dot("A: flaky -> a", "B: echo(a) -> b"), [flaky, echo]) == {"a": 7, "b": 7}
    assert (runner.report.spent.usd, runner.steps["echo#1"].upstream) == (0.5, ("flaky#2",))


@pytest.mark.parametrize(
    ("fallback", "parcel", "giver"),
    [
        ({"fallback_action": "use_tool", "target": "post"}, "posted for 3", "post#1"),
        ({"fallback_action": "use_value", "target": {"later": True}}, {"later": True}, "ship#1"),
    ],
)
def test_a_fallback_gives_the_output(drive, fallback, parcel, giver):
    runner = Runner(drive, {"tools": {"ship": {"on_failure": [{"code": "EXECUTION_ERROR", **fallback}]}}})
    outputs = runner.execute(dot(*ORDER, "D: echo(parcel) -> out"), [*Shop("ship").operations, echo], PEN)
    assert (outputs["out"], runner.steps["echo#1"].upstream) == (parcel, (giver,))


def test_a_retried_step_is_not_also_observed_as_a_call_inside_itself(drive):
    retry = {"code": "EXECUTION_ERROR", "retry_policy": {"max_attempts": 2, "backoff_seconds": 0}}
    runner = Runner(drive, {"tools": {"price": {"on_failure": [retry]}}})
    runner.fails(dot("A: price"), Shop("price pen").operations)
    assert [(step.id, step.parent) for step in runner.report.steps] == [("price#1", None), ("price#2", None)]


def test_a_fallback_runs_for_a_tool_whose_injected_argument_is_missing(drive):
    def greet(user: Annotated[str, InjectedState("user")]):
        return f"Hello, {user}"

    def greet_anyone():
        return "Hello"

    rule = {"code": "TOOL_CALL_INVALID", "fallback_action": "use_tool", "target": "greet_anyone"}
    runner = Runner(drive, {"tools": {"greet": {"on_failure": [rule]}}})
    assert runner.execute(dot("A: greet -> text"), [greet, greet_anyone]) == {"text": "Hello"}


def test_a_cached_result_stands_in_as_a_bare_value(drive):
    rule = {"code": "EXECUTION_ERROR", "fallback_action": "use_cached_if_available"}
    runner, shop = (
        Runner(drive, {"tools": {"pay": {"cache": {"scope": "task"}, "on_failure": [rule]}}}),
        Shop(),
    )
    first = runner.execute(dot(*ORDER), shop.operations, PEN)
    shop.broken.add("pay 3")
    assert runner.execute(dot(*ORDER), shop.operations, PEN) == first
    assert "stale" in runner.steps["pay#1"].marks


def test_a_plan_above_the_budget_does_not_begin_and_a_stop_stays_a_stop(drive):
    budget = {"total": 1, "allocations": {"tool": {"pay": {"cost_per_call": 0.6}}}}
    retry = {"code": "EXECUTION_ERROR", "retry_policy": {"backoff_seconds": 0}}
    runner, shop = Runner(drive, {"budget": budget, "tools": {"pay": {"on_failure": [retry]}}}), Shop("pay 3")
    runner.raises(PlanError, dot(*ORDER, "D: pay(amount)"), shop.operations, PEN, match="budget.total")
    assert shop.calls == []
    stopped = runner.raises(RunStopped, dot(*ORDER), shop.operations, PEN, match="BUDGET_EXCEEDED_TOOL")
    assert type(stopped) is RunStopped
    shop.broken.clear()
    for _ in range(2):
        runner.raises(RunStopped, dot(*ORDER), shop.operations, PEN, resume=stopped.report.id)
    assert (shop.calls, runner.report.status) == (["price pen", "pay 3"], "stopped")


def test_finish_gives_the_outputs_so_far(drive):
    ending = {"definitions": [{"code": "EXECUTION_ERROR", "action": "finish"}]}
    runner = Runner(drive, {"failure_states": ending})
    assert runner.execute(dot(*ORDER), Shop("pay 3").operations, PEN) == {"amount": 3}
    assert runner.report.status == "stopped"


def test_inputs_and_outputs_ground_an_argument_and_a_literal_does_not(drive):
    rules = {
        "price": {"constraints": {"grounded": ["item"]}},
        "pay": {"constraints": {"grounded": ["amount"]}},
    }
    runner, shop = Runner(drive, {"tools": rules}), Shop()
    assert runner.execute(dot(*ORDER), shop.operations, PEN)["parcel"] == "shipped for 3"
    runner.fails(dot(("A: pay", {"amount": 900})), shop.operations, PEN, match="not grounded")


@pytest.mark.parametrize("protocol", [None, {"mode": "shadow"}])
def test_a_path_that_a_value_lacks_fails_its_step_on_the_record(drive, protocol):
    runner, shop = Runner(drive, protocol), Shop()
    plan = dot(*ORDER[:2], ("C: price -> out", {"item": "$receipt.payed"}))
    failed = runner.fails(plan, shop.operations, PEN, match="Did you mean `paid`")
    assert (failed.step, shop.calls) == ("C", ["price pen", "pay 3"])
    assert runner.steps[failed.failure.step].upstream == ("pay#1",)
