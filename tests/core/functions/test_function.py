"""What `gov.function` returns, and how that is called."""

import asyncio
import contextvars
import functools
import inspect
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from governor import ProtocolError, RunStopped
from governor.testing import ScriptedModel, call
from tests.core.engine.pipeline.builders import HELLO, govern, line, thread
from tests.core.functions import postponed
from tests.core.functions.agents import steps
from tests.support.warned import user_warnings

ONCE = {"tools": {"*": {"constraints": {"max_calls_per_task": 1}}}}


def code_in(result):
    return json.loads(result)["code"]


def on_outage(action, **keys):
    return {"on_failure": [{"code": "NETWORK_ERROR", "fallback_action": action, **keys}]}


def double(n: int, unit: str = "kg") -> int:
    """Double a number."""
    return 2 * n


def down(n: int) -> int:
    raise ConnectionError


class Shop:
    def stock(self, item: str, at: int = 1) -> int:
        """Count an item."""
        return at


# The same function to every framework


def pydantic_ai_schema(function):
    from pydantic_ai import Tool

    return Tool(function).tool_def


def agents_schema(function):
    from agents import function_tool

    made = function_tool(function)
    return made.name, made.description, made.params_json_schema


def llama_index_schema(function):
    from llama_index.core.tools import FunctionTool

    metadata = FunctionTool.from_defaults(function).metadata
    metadata.fn_schema.model_rebuild(_types_namespace=vars(postponed))
    return metadata.to_openai_tool(skip_length_check=True)


def langchain_schema(function):
    from langchain_core.utils.function_calling import convert_to_openai_tool

    return convert_to_openai_tool(tool(function))


@pytest.mark.parametrize(
    "schema_of", [pydantic_ai_schema, agents_schema, llama_index_schema, langchain_schema]
)
@pytest.mark.parametrize(
    "function", [double, postponed.ship, postponed.track, Shop().stock], ids=lambda f: f.__name__
)
def test_a_framework_builds_the_same_schema(schema_of, function):
    governed = govern().function(function)

    assert schema_of(governed) == schema_of(function)
    assert inspect.signature(governed) == inspect.signature(function)
    assert inspect.iscoroutinefunction(governed) == inspect.iscoroutinefunction(function)


def test_methods_are_governed_and_their_object_is_not_recorded():
    gov = govern(ONCE)

    class Desk:
        @gov.function
        def plain(self, n: int):
            return type(self).__name__, n

        @gov.function
        @classmethod
        def of_class(cls, n: int):
            return cls.__name__, n

        @gov.function
        @staticmethod
        def static(n: int):
            return "Desk", n

    with gov.run() as run:
        for method in (Desk().plain, Desk.of_class, Desk().static):
            assert (method(1), code_in(method(n=2))) == (("Desk", 1), "TOOL_CALL_INVALID")

    assert [json.loads(step.input) for step in run.report.steps] == [{"n": 1}, {"n": 2}] * 3


def test_every_kind_of_parameter_is_read_by_name_and_passed_as_it_came():
    gov, rows = govern({"tools": {"mix": {"constraints": {"requires": "args.b == 2"}}}}), iter([1])

    @gov.function
    def mix(a, /, b=2, *more, c: list[int], **others):
        return a, b, more, c, others

    with gov.run() as run:
        assert mix(1, c=rows) == (1, 2, (), rows, {})
        assert mix(1, 2, 3, c=[], d=4) == (1, 2, (3,), [], {"d": 4})

    assert list(rows) == [1]
    assert json.loads(run.report.steps[1].input) == {"a": 1, "b": 2, "more": [3], "c": [], "d": 4}


def test_what_a_partial_supplies_is_not_recorded():
    gov = govern({})
    governed = gov.function(functools.partial(double, unit="secret"))
    with gov.run() as run:
        assert (governed.__name__, governed.__doc__, governed(2)) == ("double", double.__doc__, 4)

    assert json.loads(run.report.steps[0].input) == {"n": 2}


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({"n": "many"}, "n: Input should be a valid integer"),
        ({}, "n: Field required"),
        ({"n": 1, "m": 1}, "m: There"),
    ],
)
def test_arguments_that_break_the_signature_are_refused(args, problem):
    with (gov := govern({})).run():
        result = gov.function(double)(**args)

    assert code_in(result) == "TOOL_CALL_INVALID" and problem in result


def test_a_context_that_is_imported_only_for_type_checking_is_passed_through():
    governed = (gov := govern({})).function(postponed.count_in)
    with gov.run() as run:
        assert governed("anything", 1) == 1
        assert code_in(governed("anything", "many")) == "TOOL_CALL_INVALID"

    assert json.loads(run.report.steps[0].input) == {"count": 1}


def test_llama_indexs_context_is_passed_through_and_an_applications_own_is_an_argument():
    from llama_index.core.workflow import Context as WorkflowContext
    from llama_index.core.workflow import StartEvent, StopEvent, Workflow, step

    class Context(dict):
        pass

    class Flow(Workflow):
        @step
        def only(self, event: StartEvent) -> StopEvent:
            return StopEvent()

    @(gov := govern({})).function
    def note(ctx: WorkflowContext, about: Context):
        return ctx

    with gov.run() as run:
        assert note(context := WorkflowContext(Flow()), Context(a=1)) is context

    assert json.loads(run.report.steps[0].input) == {"about": {"a": 1}}


def test_its_options_apply_with_no_protocol():
    governed = (gov := govern()).function(input={"properties": {"n": {"minimum": 0}}}, output={"maximum": 4})(
        double
    )
    with gov.run():
        assert [governed(2), code_in(governed(-1)), code_in(governed(3))] == [
            4,
            "TOOL_CALL_INVALID",
            "OUTPUT_INVALID",
        ]


@pytest.mark.parametrize(("idempotent", "attempts"), [(False, 1), (True, 2)])
def test_only_an_idempotent_function_is_retried_under_a_glob(idempotent, attempts):
    gov = govern(
        {"tools": {"*": {"on_failure": [{"code": "NETWORK_ERROR", "retry_policy": {"max_attempts": 2}}]}}}
    )
    with gov.run():
        assert code_in(gov.function(down, idempotent=idempotent)(1)) == "NETWORK_ERROR"

    assert len(steps(gov)) == attempts


def test_a_timeout_is_reported():
    gov = govern({"tools": {"wait": {"constraints": {"timeout_seconds": 0.01}}}})
    release = threading.Event()
    with gov.run():
        assert code_in(gov.function(functools.wraps(release.wait)(lambda: release.wait()))()) == "TIMEOUT"
    release.set()


def test_an_mcp_result_is_judged_on_its_structured_content():
    from mcp.types import CallToolResult, TextContent

    @(gov := govern({})).function(output={"type": "object", "properties": {"n": {"minimum": 1}}})
    def count(n: int):
        return CallToolResult(content=[TextContent(type="text", text="Counted.")], structuredContent={"n": n})

    with gov.run():
        assert (count(1).structuredContent, code_in(count(0))) == ({"n": 1}, "OUTPUT_INVALID")


def generator():
    yield 1


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        (generator, "is a generator"),
        (tool(double), "below your framework's own decorator"),
        (Shop, "not a type"),
    ],
)
def test_what_is_no_function_with_one_result_is_rejected(target, problem):
    with pytest.raises(ProtocolError, match=problem):
        govern().function(target)


def test_a_sync_function_that_returns_a_coroutine_is_an_error():
    with (gov := govern()).run(), pytest.raises(ProtocolError, match="async def"):
        gov.function(lambda: postponed.track(1))()


def test_wrapping_twice_counts_a_call_once():
    with (gov := govern(ONCE)).run():
        assert gov.function(gov.function(double))(1) == 2


@pytest.mark.parametrize(
    ("protocol", "options", "warning"),
    [
        ({"tools": {"double": {"constraints": {"approval": True}}}}, {}, "approver="),
        ({"tools": {"double": {"constraints": {"grounded": ["m"]}}}}, {}, "no argument 'm', only n, unit"),
        ({"nodes": {"double": {"constraints": {"max_calls_per_task": 1}}}}, {}, "under `nodes`"),
        (
            {"failure_states": {"definitions": [{"code": "BUDGET_EXCEEDED", "action": "wrap_up"}]}},
            {},
            "wrap_up",
        ),
        ({"budget": {"total": 1}}, {"http": False}, "http=False"),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_reported_when_it_is_wrapped(protocol, options, warning):
    with pytest.warns(match=warning) as caught:
        govern(protocol, **options).function(double)

    assert [each.filename for each in user_warnings(caught)] == [__file__]


# Which run a call is in


def test_outside_a_run_a_call_is_a_run_of_its_own_with_a_warning():
    governed = (gov := govern({"tools": {"double": {"constraints": {"requires": "args.n > 0"}}}})).function(
        double
    )
    with pytest.warns(match="outside a run"):
        assert (governed(1), code_in(governed(0))) == (2, "TOOL_CALL_INVALID")

    assert len(gov.runs()) == 2


def test_a_thread_pool_shares_the_runs_limits():
    governed = (gov := govern(ONCE)).function(double)
    with gov.run(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(governed, [1] * 8)).count(2) == 1


def test_a_thread_that_has_lost_the_run_cannot_escape_its_limits():
    governed, results = (gov := govern(ONCE)).function(double), []

    def work():
        try:
            results.append(governed(1))
        except ProtocolError as error:
            results.append(str(error))

    with gov.run():
        for target in (work, functools.partial(contextvars.copy_context().run, work)):
            (worker := threading.Thread(target=target)).start()
            worker.join()

    assert "copy_context" in results[0] and results[1] == 2


def test_a_stop_inside_a_function_ends_the_function_around_it():
    stops = {"failure_states": {"definitions": [{"code": "TOOL_CALL_INVALID", "action": "stop_and_report"}]}}
    inner, reached = (gov := govern(ONCE | stops)).function(double), []

    @gov.function
    def outer():
        reached.extend(inner(n) for n in range(3))

    with pytest.raises(RunStopped) as stopped, gov.run():
        outer()

    assert (stopped.type, reached) == (RunStopped, [0])
    assert [step.parent for step in stopped.value.report.steps if step.name == "double"] == ["outer#1"] * 2


# Calls that the protocol makes


def test_a_fallback_gets_its_arguments_as_their_types_whether_it_is_sync_or_async():
    args = {"to": "{'city': 'Oslo'}", "count": "args.n"}
    rules = {
        "down": on_outage("use_tool", target="ship", args=args),
        "lost": on_outage("use_tool", target="track"),
    }
    gov = govern({"tools": rules})
    gov.function(postponed.ship), gov.function(postponed.track)

    @gov.function
    async def lost(parcel: int):
        raise ConnectionError

    async def both():
        return gov.function(down)(2), await lost(3)

    with gov.run():
        assert asyncio.run(both()) == ("2 to Oslo, slow", {"parcel": 3})


def test_a_forced_call_goes_to_the_function_that_was_wrapped_for_this_user():
    gov, paged = govern({"tools": {"down": on_outage("call_tool", target="page")}}), []
    failing = gov.function(down)

    async def serve(user):
        @gov.function
        def page():
            paged.append(user)

        await asyncio.sleep(0)
        async with gov.run():
            failing(1)

    async def serve_both():
        await asyncio.gather(serve("ada"), serve("bob"))

    asyncio.run(serve_both())
    assert sorted(paged) == ["ada", "bob"]


def test_a_forced_call_to_a_method_is_made_on_the_object_in_use():
    gov = govern({"tools": {"search": on_outage("call_tool", target="escalate")}})
    with pytest.warns(match="'self'"):

        class Desk:
            escalated = False

            @gov.function
            def search(self):
                raise ConnectionError

            @gov.function
            def escalate(self):
                self.escalated = True

    with gov.run():
        (desk := Desk()).search()

    assert desk.escalated


USER = contextvars.ContextVar("user")
OUTAGE = []


def inbox():
    if OUTAGE:
        raise ConnectionError
    return USER.get()


class Account:
    def __init__(self, user):
        self.user = user

    def inbox(self):
        return self.user if not OUTAGE else down(0)


def closure_for(user):
    def inbox():
        return user if not OUTAGE else down(0)

    return inbox


@pytest.mark.parametrize(
    "made_for",
    [lambda user: inbox, lambda user: Account(user).inbox, closure_for],
    ids=["variable", "method", "closure"],
)
def test_a_cached_result_does_not_cross_users(made_for, monkeypatch):
    gov = govern({"tools": {"inbox": {"cache": {"scope": "task"}, **on_outage("use_cached_if_available")}}})
    functions = {user: gov.function(made_for(user)) for user in ("ada", "bob")}

    def result_for(user):
        USER.set(user)
        with gov.run():
            return functions[user]()

    assert result_for("ada") == "ada"
    monkeypatch.setitem(globals(), "OUTAGE", [True])
    assert (code_in(result_for("bob")), json.loads(result_for("ada"))["data"]) == ("NETWORK_ERROR", "ada")


def test_check_tools_pins_a_function_and_a_changed_one_is_refused():
    governed = (gov := govern({})).function(double, idempotent=True)
    assert gov.check_tools([governed], probes={"double": {"n": 1}})["double"].verdict == "new"

    def changed(n: int, times: int) -> int:
        """Double a number."""
        return n * times

    changed.__name__ = "double"
    with gov.run():
        assert (governed(1), code_in(gov.function(changed)(1, 2))) == (2, "TOOL_DRIFTED")


# With LangChain


@pytest.mark.parametrize("wraps", [True, False], ids=["wrapped", "bare"])
def test_a_langchain_tool_that_is_made_from_it_is_one_step_with_its_options(wraps, drive):
    gov = govern({"tools": {"weigh": {"constraints": {"max_calls_per_task": 2}}}})

    @tool
    @gov.function(output={"maximum": 4})
    def weigh(n: int, config: RunnableConfig) -> int:
        """Weigh."""
        return n * config["configurable"]["scale"]

    agent = create_agent(ScriptedModel([call("weigh", n=n) for n in (1, 3, 1)] + ["Done."]), [weigh])
    with gov.run() as run:
        drive.invoke(gov.wrap(agent) if wraps else agent, HELLO, {"configurable": {"scale": 2}})

    found = [step for step in run.report.steps if step.kind == "tool"]
    assert [(step.status, json.loads(step.input)["n"]) for step in found] == [
        ("ok", 1),
        ("failed", 3),
        ("refused", 1),
    ]


def test_in_a_checkpointed_graph_it_pauses_and_runs_once():
    gov, paid = govern({"tools": {"pay": {"constraints": {"approval": "args.amount > 1"}}}}), []
    with pytest.warns(match="approver"):

        @gov.function
        def pay(amount: int):
            paid.append(amount)

    graph = gov.wrap(line(InMemorySaver(), work=lambda state: {"n": [pay(1), pay(5)]}))
    assert "__interrupt__" in graph.invoke({}, thread("t")) and paid == [1]
    graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread("t"))
    assert paid == [1, 5]


@pytest.mark.parametrize("force", ["true", 1])
def test_a_flag_or_number_in_another_type_does_not_slip_past_a_rule(force):
    class Line(BaseModel):
        count: int

    rules = {"requires": "args.force != true && args.lines.all(each, each.count < 5)"}
    gov = govern({"tools": {"remove": {"constraints": rules}}})

    @gov.function
    def remove(lines: list[Line], force: bool):
        return lines, force

    with gov.run():
        assert "TOOL_CALL_INVALID" in remove([], force)
        assert remove([{"count": "2"}], "false") == ([{"count": 2}], False)
