import asyncio
import copy
import dataclasses
import datetime
import gc
import json
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any, NotRequired

import pytest
from langchain.agents import create_agent
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from governor import Governor, ProtocolError, RunStopped, StepFailed, testing
from governor.operations import AtomicOperation, http_get
from governor_langchain.plans.tools import plan_tool


class Order(BaseModel):
    sku: str
    count: int = 1


class Reserve(AtomicOperation):
    """Reserve stock."""

    name = "reserve"
    input_schema = Order
    output_schema = list[int]
    backoff_seconds = 0

    def __init__(self, *script, **declared):
        self.script, self.calls = list(script), 0
        vars(self).update(declared)

    def run(self, sku, count):
        self.calls += 1
        outcome = self.script.pop(0) if self.script else [count]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome() if callable(outcome) else outcome


def made(**namespace):
    usual = {"name": "op", "description": "Does it.", "input_schema": {}, "output_schema": {}}
    usual["run"] = lambda self, /, **args: args
    declared = {key: value for key, value in (usual | namespace).items() if value is not ...}
    return type("Made", (AtomicOperation,), declared)()


def graph_of(node, checkpointed=True):
    class State(TypedDict, total=False):
        answer: Any

    return (
        StateGraph(State)
        .add_node("work", node)
        .add_edge(START, "work")
        .compile(InMemorySaver() if checkpointed else None)
    )


WAYS = [
    "alone",
    "in a run",
    "tool",
    "tool in a run",
    "wrapped tool",
    "wrapped twice",
    "agent",
    "wrapped agent",
]


@pytest.fixture(params=[*WAYS, "middleware", "shadow"])
def way(request, drive, call, governor):
    """Calls an operation in one of the ways that there are. Gives the envelope, and the tool steps recorded."""
    name = request.param

    def way(operation, **args):
        gov, tool = governor({"mode": "shadow"} if name == "shadow" else {}), operation.as_tool()

        def asked():
            if name in ("alone", "in a run"):
                return call(operation, **args)
            if "agent" in name or name in ("middleware", "shadow"):
                model = testing.ScriptedModel([testing.call(tool.name, **args), "Done."])
                agent = create_agent(model, [tool], middleware=[gov.middleware()] * (name == "middleware"))
                agent = gov.wrap(agent) if name in ("wrapped agent", "shadow") else agent
                message = drive.invoke(agent, {"messages": [("user", "Go")]})["messages"][2]
            else:
                used = tool if name.startswith("tool") else gov.wrap(tool)
                used = gov.wrap(used) if name == "wrapped twice" else used
                message = drive.invoke(
                    used, {"name": tool.name, "args": args, "id": "1", "type": "tool_call"}
                )
            content = json.loads(message.content)
            return content if message.status == "error" else {"status": "success", "data": content}

        if name.endswith("in a run"):
            with gov.run():
                answer = asked()
        else:
            answer = asked()
        steps = [step for run in gov.runs() for step in run.steps if step.kind == "tool"]
        return answer, len(steps)

    way.steps_for = lambda attempts: {"alone": 0, "tool": 0, "agent": 0, "shadow": 1}.get(name, attempts)
    return way


def test_retries_happen_once_in_every_way(way):
    reserve = Reserve(ConnectionError(), ConnectionError(), retries=2)
    assert way(reserve, sku="a", count=4) == ({"status": "success", "data": [4]}, way.steps_for(3))
    reserve = Reserve(*[ConnectionError("down")] * 9, retries=2)
    answer, steps = way(reserve, sku="a")
    assert (answer["code"], reserve.calls, steps) == ("NETWORK_ERROR", 3, way.steps_for(3))


def test_failures_are_answered_in_every_way(way):
    for reserve, args, code, words, calls in [
        (Reserve(), {"sku": 5}, "TOOL_CALL_INVALID", "sku: should be a valid string", 0),
        (Reserve(["many"]), {"sku": "a"}, "OUTPUT_INVALID", "[0]: should be a valid integer", 1),
        (Reserve(KeyError("shelf"), retries=2), {"sku": "a"}, "EXECUTION_ERROR", "KeyError: 'shelf'", 1),
        (Reserve(ConnectionError()), {"sku": "a"}, "NETWORK_ERROR", "may have taken effect", 1),
    ]:
        answer, steps = way(reserve, **args)
        assert (answer["status"], answer["code"], reserve.calls, steps) == (
            "error",
            code,
            calls,
            way.steps_for(1),
        )
        assert words in answer["error_message"]


def test_a_timeout_holds_in_every_way(way):
    release = threading.Event()
    answer, _ = way(Reserve(lambda: release.wait(20), timeout_seconds=0.05), sku="a")
    release.set()
    assert answer["code"] == "TIMEOUT"


def test_two_governors_do_not_multiply_retries(governor, drive):
    reserve = Reserve(*[ConnectionError()] * 20, retries=2)
    with pytest.raises(StepFailed):
        drive.invoke(governor({}).wrap(governor({}).wrap(reserve.as_tool())), {"sku": "a"})
    assert reserve.calls == 3


def test_a_replay_does_not_run_the_body(governor):
    gov, reserve = governor({"telemetry": {"capture": "full"}}), Reserve()
    graph = gov.wrap(graph_of(lambda state: {"answer": reserve(sku="a", count=3)}, checkpointed=False))
    answer = graph.invoke({})
    assert (gov.replay("last", graph).output, reserve.calls) == (answer, 1)


def test_a_rate_limit_holds_with_no_governor(call, drive):
    reserve = Reserve(name=f"paced_{drive.is_async}", rate_limit="2/hour")
    assert [call(reserve, sku="a").get("code") for _ in range(3)] == [None, None, "RATE_LIMITED"]


def test_a_rate_limit_takes_one_turn_a_call_and_the_protocols_wins():
    clock = testing.FakeClock()
    for protocol, gap in [
        (None, 10),
        ({"tools": {"reserve": {"constraints": {"rate_limit": "1/second"}}}}, 1),
    ]:
        tool = Governor(protocol, store="memory://", clock=clock).wrap(
            Reserve(rate_limit="1 per 10 s").as_tool()
        )
        began = clock.now()
        for _ in range(3):
            tool.invoke({"sku": "a"})
        assert clock.now() - began == pytest.approx(2 * gap)


@pytest.mark.parametrize(
    ("declared", "entry", "attempts", "calls"),
    [
        ({}, "*", 3, 1),
        ({"idempotent": True}, "*", 3, 3),
        ({}, "reserve", 3, 3),
        ({"retries": 5}, "reserve", 2, 2),
    ],
)
def test_what_is_not_idempotent_is_retried_only_by_name(governor, declared, entry, attempts, calls):
    rule = {"code": "NETWORK_ERROR", "retry_policy": {"max_attempts": attempts, "backoff_seconds": 0}}
    reserve = Reserve(*[ConnectionError()] * 9, **declared)
    with governor({"tools": {entry: {"on_failure": [rule]}}}).run():
        assert reserve(sku="a")["code"] == "NETWORK_ERROR"
    assert reserve.calls == calls


@pytest.mark.filterwarnings("ignore:.*matches nothing in this graph")
def test_a_protocol_can_stop_the_run_or_ask_a_person(governor):
    reserve, config = Reserve(), {"configurable": {"thread_id": "1"}}
    graph = graph_of(lambda state: {"answer": reserve(sku="a")})
    asking = governor({"tools": {"reserve": {"constraints": {"approval": True}}}}).wrap(graph)
    assert ("__interrupt__" in asking.invoke({}, config), reserve.calls) == (True, 0)
    answer = asking.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)["answer"]
    assert answer == {"status": "success", "data": [1]}
    costly = {"budget": {"total": 1, "allocations": {"tool": {"reserve": {"cost_per_call": 2}}}}}
    with pytest.raises(RunStopped):
        governor(costly).wrap(graph).invoke({}, {"configurable": {"thread_id": "2"}})
    assert reserve.calls == 1


def test_an_operation_can_pause_an_unwrapped_graph():
    reserve, config = Reserve(*[lambda: interrupt("How many?")] * 2), {"configurable": {"thread_id": "1"}}
    graph = graph_of(lambda state: {"answer": reserve(sku="a")})
    assert graph.invoke({}, config)["__interrupt__"][0].value == "How many?"
    assert graph.invoke(Command(resume=[3]), config)["answer"]["data"] == [3]


def test_an_operation_inside_another_is_its_own_step(governor, call):
    inner = Reserve()
    outer = Reserve(lambda: inner(sku="b", count=7)["data"], name="outer")
    assert call(outer, sku="a")["data"] == [7]
    outer.script.append(lambda: inner(sku="b")["data"])
    with governor().run() as run:
        call(outer, sku="a")
    assert {step.id: step.parent for step in run.report.steps} == {"outer#1": None, "reserve#1": "outer#1"}


def test_a_tool_with_plain_arguments_gives_the_data_or_raises(governor, drive):
    for tool in (
        Reserve().as_tool(),
        governor().wrap(Reserve().as_tool()),
        copy.deepcopy(Reserve().as_tool()),
    ):
        assert drive.invoke(tool, {"sku": "a"}) == drive.invoke(tool, "a") == [1]
        with pytest.raises(StepFailed) as caught:
            drive.invoke(tool, {})
        assert caught.value.failure.code == "TOOL_CALL_INVALID"


def test_an_operation_is_taken_where_a_tool_is_but_its_class_is_not(governor):
    gov = governor()
    for govern in (gov.tool, gov.tool(input=Order), lambda given: gov.wrap([given])[0]):
        assert govern(Reserve(ConnectionError(), retries=1)).invoke({"sku": "a"}) == [1]
        for kind in (Reserve, http_get):
            with pytest.raises(ProtocolError, match=f"Pass an instance of it: {kind.__name__}"):
                govern(kind)


@pytest.mark.parametrize(
    ("schema", "data"), [(list[int], [1]), ({"type": "array"}, [1]), (str | list[int], "[1]"), ({}, "[1]")]
)
def test_json_text_is_given_as_what_the_contract_took_it_for(call, governor, schema, data):
    operation = made(output_schema=schema, run=lambda self: "[1]")
    with governor({}).run():
        assert call(operation)["data"] == data
    assert call(operation)["data"] == data


def test_a_model_is_shown_the_schema():
    shown = convert_to_openai_tool(Reserve().as_tool())["function"]
    assert (shown["name"], shown["description"]) == ("reserve", "Reserve stock.")
    assert (list(shown["parameters"]["properties"]), shown["parameters"]["required"]) == (
        ["sku", "count"],
        ["sku"],
    )


# Bodies and arguments


async def test_an_async_body_serves_sync_callers_and_is_cancelled_at_its_timeout():
    cancelled = threading.Event()

    async def arun(self, seconds):
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            cancelled.set()
            raise
        return seconds

    assert made(run=..., arun=arun)(seconds=0)["data"] == 0
    assert made(run=..., arun=arun, timeout_seconds=0.1)(seconds=60)["code"] == "TIMEOUT"
    assert cancelled.wait(10)


async def test_a_sync_body_waits_for_neither_the_loop_nor_its_pool():
    together = threading.Barrier(40, timeout=10)
    operation = made(run=lambda self: together.wait())
    answers = await asyncio.gather(*(operation.acall() for _ in range(40)))
    assert {each["data"] for each in answers} == set(range(40))


def test_a_sync_body_that_raises_stopiteration_is_answered(failure):
    assert failure(made(run=lambda self: next(iter(())))).startswith("EXECUTION_ERROR")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: datetime.date
    order: Order


@dataclasses.dataclass
class Plain:
    day: datetime.date
    order: Order


class Keys(TypedDict):
    day: datetime.date
    order: Order
    note: NotRequired[str]


@pytest.mark.parametrize("schema", [Strict, Plain, Keys])
def test_under_a_type_arguments_arrive_as_its_fields(schema):
    answer = made(input_schema=schema)(day="2024-02-01", order={"sku": "a"})
    assert answer["data"] == {"day": datetime.date(2024, 2, 1), "order": Order(sku="a")}


def test_any_name_can_be_an_argument_and_a_result_may_look_like_an_error(way):
    args = {"status": "error", "config": 1, "run_manager": 2, "args": 3, "callbacks": 4}
    assert way(made(), **args)[0] == {"status": "success", "data": args}


@pytest.mark.parametrize("is_async", [False, True])
def test_an_undo_is_a_tool_that_gets_the_result_and_the_arguments(drive, is_async):
    def undo(result, sku, count):
        return [result, sku, count]

    async def aundo(result, sku, count):
        return undo(result, sku, count)

    parts = plan_tool(Reserve(undo=aundo if is_async else undo))
    assert (parts.undo.name, parts.output_schema["items"]) == ("undo_reserve", {"type": "integer"})
    assert drive.invoke(parts.undo.tool, {"result": [4], "args": {"sku": "a"}}) == [[4], "a", 1]
    assert plan_tool(Reserve().as_tool()).undo is None


async def _async(self):
    pass


@pytest.mark.parametrize(
    ("namespace", "words"),
    [
        ({"name": ...}, "Made: it needs a `name`"),
        ({"name": "two words"}, "not 'two words'"),
        ({"description": ...}, "a docstring or a `description`"),
        ({"input_schema": ...}, "needs an `input_schema`"),
        ({"output_schema": ...}, "needs an `output_schema`"),
        ({"output_schema": {"type": "list"}}, "output_schema: .*`list` is not a type"),
        ({"input_schema": int}, "must be that of an object"),
        ({"input_schema": {"sku": str}}, "input_schema"),
        ({"input_schema": {"sku": {"type": "string"}}}, "under `properties`"),
        ({"run": ...}, "needs `def run"),
        ({"run": "fast"}, "`run` must be a method"),
        ({"run": _async}, "Name it `arun`"),
        ({"arun": lambda self: 1}, "Write `async def arun`"),
        ({"input_schema": Order, "run": lambda self, order: 1}, r"Write run\(self, sku, count\)"),
        ({"input_schema": Keys, "run": lambda self, day, order, note: 1}, "a default for each"),
        ({"input_schema": Order, "undo": lambda self, result: 1}, r"Write undo\(self, result, sku, count\)"),
        ({"retries": -1}, "`retries` is a whole number"),
        ({"idempotent": "no"}, "True or False"),
        ({"rate_limit": "often"}, "rate_limit: `often` is not a rate"),
        ({"timeout_seconds": 0}, "timeout_seconds"),
        ({"timeout": 5}, "Name it `timeout_seconds`"),
    ],
)
def test_a_misdeclared_operation_says_how_to_fix_it(namespace, words):
    with pytest.raises(ProtocolError, match=words):
        made(**namespace)


def test_a_contract_cannot_be_changed_to_no_effect():
    with pytest.raises(ProtocolError, match="make another"):
        Reserve().timeout_seconds = 5


# With no Governor


def test_calls_leave_nothing_behind():
    class Result:
        pass

    operation = made(run=lambda self: Result(), timeout_seconds=5, rate_limit="9999/second")
    operation()
    before = set(threading.enumerate())
    results = [weakref.ref(operation()["data"]) for _ in range(200)]
    time.sleep(0.1)
    gc.collect()
    assert not any(result() for result in results)
    assert (set(threading.enumerate()) - before, list(Path().iterdir())) == (set(), [])


def test_a_direct_call_imports_neither_langchain_nor_sqlalchemy():
    code = (
        "import sys; from governor.operations import file_read; file_read('.')(path='none');"
        "print([name for name in ('langchain_core', 'sqlalchemy') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_direct_call_in_a_run_does_not_use_a_subclass_s_own_as_tool():
    class Double(AtomicOperation):
        """Doubles a number."""

        name, input_schema, output_schema = "double", {"properties": {"n": {}}}, int

        def run(self, n=0):
            return 2 * n

        def as_tool(self):
            return super().as_tool().model_copy(update={"name": "name_for_the_model"})

    gov = Governor(store="memory://")
    with gov.run() as run:
        assert Double()(n=2) == {"status": "success", "data": 4}
    assert [step.id for step in gov.report(run.id).steps] == ["double#1"]
