"""`use_cached_if_available`: whose result may stand in, and for how long."""

from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Annotated, Any
from uuid import uuid4

import httpx
import pytest
from langchain.agents import AgentState
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool, tool
from langgraph.config import get_config, get_store
from langgraph.config import get_config as settings
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.runtime import get_runtime
from langgraph.store.memory import InMemoryStore

from governor import StepFailed
from governor.operations import AtomicOperation
from governor.testing import FakeClock, call
from governor_langchain import reachable
from tests.core.engine.pipeline.builders import (
    HELLO,
    Body,
    agent,
    failures,
    govern,
    line,
    steps,
    thread,
    told,
)

FALL_BACK = [{"code": "NETWORK_ERROR", "fallback_action": "use_cached_if_available"}]
DOWN = ConnectionError("down")


def caching(clock=None, section="tools", **cache):
    return govern({section: {"*": {"on_failure": FALL_BACK, "cache": cache}}}, clock=clock or FakeClock())


def stale(data, age=0):
    return {"stale": True, "age_seconds": age, "data": data}


def test_the_last_good_result_for_the_same_arguments_stands_in_only_after_a_failure(drive):
    gov, find = caching(), Body("old", "new", DOWN)
    state = drive.invoke(agent(gov, [call("find", q=q) for q in "aaab"], [find.tool("find")]), HELLO)
    assert told(state) == ["old", "new", stale("new"), "NETWORK_ERROR"]
    assert [step.marks for step in steps(gov, "tool")] == [(), (), ("stale",), ()]
    assert [action for _, action in failures(gov)] == ["use_cached_if_available", "retry_or_degrade"]


def test_a_result_that_broke_its_contract_is_not_kept(drive):
    gov = govern({"tools": {"find": {"on_failure": FALL_BACK, "spec": {"output": {"type": "array"}}}}})
    state = drive.invoke(agent(gov, [call("find")] * 3, [Body([1], "bad", DOWN).tool("find")]), HELLO)
    assert told(state) == [[1], "OUTPUT_INVALID", stale([1])]


@pytest.mark.parametrize("scope", ["thread", "task"])
@pytest.mark.parametrize(("max_age", "limit"), [(None, 3600), (60, 60)])
def test_a_result_stands_in_until_max_age_seconds(drive, scope, max_age, limit):
    clock = FakeClock()
    gov = caching(clock, scope=scope, max_age_seconds=max_age)
    governed, seen = agent(gov, [call("find")], [Body("ok", DOWN).tool("find")]), []
    for seconds in (limit - 1, 2, 0):
        seen += told(drive.invoke(governed, HELLO, thread("1")))
        clock.advance(seconds)
    assert seen == ["ok", stale("ok", limit - 1), "NETWORK_ERROR"]


@pytest.mark.parametrize(
    ("scope", "sharing"),
    [(None, ["thread"]), ("tenant", ["thread", "tenant"]), ("task", ["thread", "tenant", "task", "nothing"])],
)
def test_a_result_is_shared_within_its_scope(drive, scope, sharing):
    gov = caching(scope=scope)
    governed = agent(gov, [call("find")], [Body("ok", DOWN).tool("find")])

    def ask(name, **labels):
        with gov.run(**labels):
            return told(drive.invoke(governed, HELLO, name and thread(name)))

    ask("1", tenant="a")
    got = {
        "thread": ask("1", tenant="a"),
        "tenant": ask("2", tenant="a"),
        "task": ask("3", tenant="b"),
        "nothing": ask(None),
    }
    assert [shared for shared, answer in got.items() if answer == [stale("ok")]] == sharing


@dataclass
class Context:
    user: str


class UserState(AgentState):
    user: Any


class Account:
    def __init__(self, name):
        self.name = name


def balance_tools(bank):
    def state_key(user: Annotated[str, InjectedState("user")]):
        return bank(user)

    def state_object(user: Annotated[Any, InjectedState("user")]):
        return bank(user.name)

    def whole_state(state: Annotated[dict, InjectedState]):
        return bank(state["user"])

    def runtime_state(runtime: ToolRuntime):
        return bank(runtime.state["user"])

    def runtime_context(runtime: ToolRuntime[Context]):
        return bank(runtime.context.user)

    def runtime_config(runtime: ToolRuntime):
        return bank(runtime.config["configurable"]["user"])

    def config(config: RunnableConfig):
        return bank(config["configurable"]["user"])

    def metadata(config: RunnableConfig):
        return bank(config["metadata"]["user"])

    return {name: made for name, made in locals().items() if name != "bank"}


@pytest.mark.parametrize("scope", ["thread", "task", "tenant"])
@pytest.mark.parametrize("source", list(balance_tools(None)))
def test_a_user_never_sees_the_result_of_another(drive, source, scope):
    gov, bank = caching(scope=scope), Body("Ann has 5", DOWN)
    get_balance = tool("get_balance", description="The balance.")(balance_tools(bank)[source])
    governed = agent(
        gov, [call("get_balance")], [get_balance], state_schema=UserState, context_schema=Context
    )

    def ask(user):
        state = {"user": Account(user) if "object" in source else user} if "state" in source else {}
        config = thread("shared", **({"user": user} if "config" in source else {}))
        config["metadata"] = {"user": user} if source == "metadata" else {}
        context = Context(user) if "context" in source else None
        with gov.run(tenant="acme"):
            return told(drive.invoke(governed, HELLO | state, config, context=context))

    assert (ask("ann"), ask("bob")) == (["Ann has 5"], ["NETWORK_ERROR"])
    assert bank.calls == ["ann", "bob"]
    if "object" not in source:  # What cannot be hashed cannot be told from another's.
        assert ask("ann") == [stale("Ann has 5")]


@pytest.mark.parametrize("source", ["state", "config", "context"])
def test_a_nodes_update_stands_in_for_its_own_user_alone(drive, source):
    gov, bank = caching(section="nodes", scope="task"), Body({"n": 5}, DOWN)
    graph = gov.wrap(line(balance=lambda state, config, runtime: bank(state)))

    def ask(user):
        given = {source: user}
        config = {"configurable": {"user": given.get("config")}}
        return drive.invoke(graph, {"text": given.get("state")}, config, context=given.get("context"))["n"]

    assert ask("ann") == ask("ann") == 5
    with pytest.raises(StepFailed, match="NETWORK_ERROR"):
        ask("bob")


USER = ContextVar("user")
REQUEST = ContextVar("request")


class Session:
    @property
    def user(self):
        return USER.get()


SERVICES = {"session": Session()}


def ambient_tools(bank):
    """Tools that learn who is calling without being passed anything."""
    inner = RunnableLambda(lambda _, config: config["configurable"].get("user"))
    read_user = USER.get

    def late_import():
        from langgraph import config

        return config.get_config()["metadata"]["user"]

    def from_messages(runtime: ToolRuntime[Context]):
        return bank(runtime.state["messages"][0].text)

    class Subclass(BaseTool):
        name: str = "get_balance"
        description: str = "The balance."

        def _run(self, run_manager=None):
            return bank(run_manager.metadata["user"])

    class Operation(AtomicOperation):
        name, description = "get_balance", "The balance."
        input_schema, output_schema = {"type": "object"}, Any

        def run(self):
            return bank(USER.get())

    functions = {
        "config": lambda: bank(get_config()["configurable"]["user"]),
        "config renamed": lambda: bank(settings()),
        "config of a runnable": lambda: bank(inner.invoke(None)),
        "private": lambda: bank(get_config()["configurable"]["__user"]),
        "metadata": lambda: bank(late_import()),
        "tags": lambda: bank(get_config()["tags"]),
        "thread": lambda: bank(get_config()["configurable"]["thread_id"]),
        "context": lambda: bank(get_runtime().context.user),
        "messages": from_messages,
        "variable": lambda: bank(USER.get()),
        "variable behind objects": lambda: bank(SERVICES["session"].user),
        "variable's method": lambda: bank(read_user()),
    }
    tools = {name: tool("get_balance", description="The balance.")(each) for name, each in functions.items()}
    return tools | {"metadata of the manager": Subclass(), "variable in an operation": Operation().as_tool()}


def ask_as(drive, governed, user, sources):
    """One turn on a new thread, in which only `sources` say who the user is."""

    def named(source):
        return user if source in sources else "anyone"

    config = thread(user if "thread" in sources else str(uuid4()), user=named("config"))
    config["configurable"]["__user"] = named("private")
    config |= {"metadata": {"user": named("metadata")}, "tags": [named("tags")]}
    context = copy_context()
    context.run(USER.set, named("variable"))
    context.run(REQUEST.set, object())
    given = {"messages": [("user", named("messages"))]}
    return told(context.run(drive.invoke, governed, given, config, context=Context(named("context"))))


@pytest.mark.parametrize("source", list(ambient_tools(None)))
def test_a_result_is_its_users_alone_however_the_tool_learnt_who_that_is(drive, source):
    tools = [ambient_tools(Body("Ann has 5", DOWN))[source]]
    governed = agent(caching(scope="task"), [call("get_balance")], tools, context_schema=Context)
    got = [ask_as(drive, governed, user, source) for user in ("ann", "bob", "ann")]
    assert got == [["Ann has 5"], ["NETWORK_ERROR"], [stale("Ann has 5")]]


def test_a_tool_that_cannot_know_its_user_shares_its_results(drive):
    service = Body("1.1", DOWN)

    @tool
    def get_rate():
        """The exchange rate."""
        with httpx.Client(
            transport=httpx.MockTransport(lambda _: httpx.Response(200, text=service(None)))
        ) as client:
            return client.get("http://rates.test").text

    governed = agent(caching(scope="task"), [call("get_rate")], [get_rate], context_schema=Context)
    everywhere = "config private metadata tags thread context messages variable"
    assert [ask_as(drive, governed, user, everywhere) for user in ("ann", "bob")] == [["1.1"], [stale(1.1)]]


def test_a_tool_that_reads_the_store_shares_nothing_across_threads():
    gov, bank = caching(scope="task"), Body("Ann has 5", DOWN)
    get_balance = tool("get_balance", description="The balance.")(lambda: bank(get_store()))
    agents = (agent(gov, [call("get_balance")], [get_balance], store=InMemoryStore()) for _ in range(2))
    assert [told(each.invoke(HELLO)) for each in agents] == [["Ann has 5"], ["NETWORK_ERROR"]]


def test_a_node_that_reads_a_context_variable(drive):
    gov, bank = caching(section="nodes", scope="task"), Body({"n": 5}, DOWN)
    graph = gov.wrap(line(balance=lambda state: bank(USER.get())))

    def ask(user):
        (context := copy_context()).run(USER.set, user)
        return context.run(drive.invoke, graph, {})["n"]

    assert ask("ann") == ask("ann") == 5
    with pytest.raises(StepFailed, match="NETWORK_ERROR"):
        ask("bob")


def test_code_that_is_too_large_to_follow_is_taken_to_read_everything(drive, monkeypatch):
    monkeypatch.setattr(reachable, "MAX_OBJECTS", 1)
    tools = [ambient_tools(Body("Ann has 5", DOWN))["variable"]]
    governed = agent(caching(scope="task"), [call("get_balance")], tools)

    def ask(user):
        (context := copy_context()).run(USER.set, user)
        return told(context.run(drive.invoke, governed, HELLO))

    assert list(map(ask, ["ann", "bob", "ann"])) == [["Ann has 5"], ["NETWORK_ERROR"], [stale("Ann has 5")]]
