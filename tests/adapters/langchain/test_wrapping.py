"""What wrapping keeps: injected values, exceptions, payloads, the original, and itself through copies."""

import copy
import dataclasses
import json
import threading
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import pytest
import yaml
from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.runnables import ConfigurableField, RunnableConfig, RunnableLambda
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, StreamWriter

from governor import ProtocolError, RunStopped
from governor_langchain.testing import call
from tests.adapters.langchain.parts import (
    GENEROUS,
    Counting,
    add,
    calling,
    executor,
    governor,
    line,
    model_calls,
    only_run,
    question,
    scripted,
    steps,
)
from tests.adapters.langchain.ways import agent, every_way, middleware, model_and_tools


def everything(state, config: RunnableConfig, *, runtime: Runtime, store: BaseStore, writer: StreamWriter):
    writer([state["n"], config["configurable"]["user"], runtime.context, type(store).__name__])


class Callable:
    def __call__(
        self, state, config: RunnableConfig, *, runtime: Runtime, store: BaseStore, writer: StreamWriter
    ):
        everything(state, config, runtime=runtime, store=store, writer=writer)


@pytest.mark.parametrize(
    "node", [everything, partial(everything), Callable()], ids=["function", "partial", "object"]
)
@pytest.mark.parametrize("way", ["wrapped", "decorated", "both"])
def test_a_node_gets_all_that_it_asks_for(node, way, drive):
    gov = governor(GENEROUS)
    graph = line(("work", node if way == "wrapped" else gov.node(node)), store=InMemoryStore())
    graph = graph if way == "decorated" else gov.wrap(graph)
    chunks = drive.stream(graph, {"n": 1}, {"configurable": {"user": "u"}}, context="c", stream_mode="custom")
    assert chunks == [[1, "u", "c", "InMemoryStore"]]
    assert len(only_run(gov).steps) == 1


@tool
def whoami(
    topic: str,
    state: Annotated[dict, InjectedState],
    store: Annotated[BaseStore, InjectedStore()],
    call_id: Annotated[str, InjectedToolCallId],
    runtime: ToolRuntime,
    config: RunnableConfig,
):
    """Say who is asking."""
    same = call_id == runtime.tool_call_id
    return (
        f"{topic} {state['messages'][0].text} {type(store).__name__} {same} {config['configurable']['user']}"
    )


@every_way
def test_a_tool_s_injected_values_arrive_unseen_and_unhashed(way, drive):
    gov, model = governor(GENEROUS), calling(call("whoami", topic="t"))
    graph = way(gov, model, [whoami], store=InMemoryStore())
    for user in ("first", "second"):
        result = drive.invoke(graph, question(user), {"configurable": {"user": user}})
        assert result["messages"][2].text == f"t {user} InMemoryStore True {user}"
    one, other = (step for run in gov.runs() for step in steps(run, "tool"))
    assert (one.input_hash, json.loads(one.input)) == (other.input_hash, {"topic": "t"})
    assert model.bind_tools([gov.wrap(whoami)]).kwargs == model.bind_tools([whoami]).kwargs


FAILING = {
    "node": lambda gov, fail: gov.wrap(line(fail)),
    "decorated": lambda gov, fail: line(gov.node(fail)),
    "chain": lambda gov, fail: gov.wrap(RunnableLambda(fail)),
    "model": lambda gov, fail: gov.wrap(create_agent(scripted(fail))),
    "tool": lambda gov, fail: gov.wrap(create_agent(calling(call("fail")), [gov.tool(fail)])),
    "middleware": lambda gov, fail: middleware(gov, calling(call("fail")), [gov.tool(fail)]),
    "executor": lambda gov, fail: gov.wrap(executor(calling(call("fail")), [gov.tool(fail)])),
}


@pytest.mark.parametrize("protocol", [None, GENEROUS], ids=["no_protocol", "generous"])
@pytest.mark.parametrize("kind", [KeyError, ConnectionError])
@pytest.mark.parametrize("build", FAILING.values(), ids=FAILING)
def test_an_exception_that_no_rule_names_goes_on_as_it_is(build, protocol, kind, drive):
    gov, error, raised = governor(protocol), kind("mine"), []

    def fail(state=None):
        raised.append(error)
        raise error

    with pytest.raises(kind) as caught:
        drive.invoke(build(gov, fail), question() | {"input": "hi"})
    assert raised == [caught.value]
    assert (error.__cause__, error.__context__) == (None, None)
    assert only_run(gov).status == "failed"


class Hostile:
    def __repr__(self):
        raise RuntimeError("no repr")


def circular():
    items = []
    items.append(items)
    return items


def nested():
    value = []
    for _ in range(5000):
        value = [value]
    return value


PAYLOADS = {
    "bytes": lambda: b"\xff\x00",
    "odd_numbers": lambda: [float("nan"), 2**200, 10**5000, 1j],
    "odd_keys": lambda: {(1, 2): {3}, None: 1, "a": 2},
    "lone_surrogate": lambda: "\ud800",
    "lock": threading.Lock,
    "no_repr": Hostile,
    "circular": circular,
    "deep": nested,
    "large": lambda: "x" * 70_000_000,
}


@pytest.mark.parametrize("make", PAYLOADS.values(), ids=PAYLOADS)
def test_any_payload_passes_through(make):
    gov, payload = governor(GENEROUS), make()
    graph = gov.wrap(line(("a", lambda state: {"n": payload}), ("b", lambda state: {"log": [state["n"]]})))
    assert graph.invoke({"n": payload})["log"][0] is payload
    assert gov.wrap(RunnableLambda(lambda value: value)).invoke(payload) is payload
    assert gov.wrap(tool("echo", description="Echo.")(lambda: payload)).invoke({}) is payload
    assert [(run.status, len(run.steps)) for run in gov.runs()] == [("completed", 1)] * 2 + [("completed", 2)]


def test_an_iterator_is_not_consumed():
    graph = governor(GENEROUS).wrap(line(("a", lambda state: {"n": iter("ab")}), ("b", lambda state: None)))
    assert list(graph.invoke({})["n"]) == ["a", "b"]


@dataclass
class Box:
    state: dict


@pytest.mark.parametrize(
    "use",
    [
        yaml.safe_dump,
        yaml.dump,
        json.dumps,
        copy.deepcopy,
        lambda s: type(s)(s)["n"],
        lambda s: dataclasses.asdict(Box(s)),
    ],
    ids=["safe_dump", "dump", "json", "deepcopy", "type", "asdict"],
)
def test_a_node_s_state_serves_as_a_dict(use):
    graph = line(("work", lambda state: {"log": [repr(use(state))]}))
    assert governor().wrap(graph).invoke({"n": 1}) == graph.invoke({"n": 1})


THINGS = {
    "graph": (lambda model: create_agent(model, [add]), question()),
    "model": (lambda model: model, "hi"),
    "chain": (lambda model: RunnableLambda(str) | model, "hi"),
    "tool": (lambda model: tool("ask", description="Ask.")(lambda text: model.invoke(text)), "hi"),
    "executor": (lambda model: executor(model, [add]), {"input": "hi"}),
}
COPIES = {
    "with_config": lambda thing: thing.with_config(tags=["a"]),
    "with_listeners": lambda thing: thing.with_listeners(on_start=lambda run: None),
    "bind": lambda thing: thing.bind(),
    "copy": copy.copy,
    "own_copy": lambda thing: (
        thing.model_copy() if hasattr(thing, "model_copy") else thing.copy({"name": "b"})
    ),
    "in_a_pipe": lambda thing: thing | str,
}
every_thing = pytest.mark.parametrize(("build", "input"), THINGS.values(), ids=THINGS)


@every_thing
@pytest.mark.parametrize("derive", COPIES.values(), ids=COPIES)
def test_a_copy_stays_governed(build, input, derive, drive):
    gov, model = governor({"budget": {"max_tokens": 1}}), scripted(["ok"])
    with pytest.raises(RunStopped):
        drive.invoke(derive(gov.wrap(build(model))), input)
    assert (model.requests, only_run(gov).status) == ([], "stopped")


@every_thing
def test_wrapping_twice_does_nothing_more_and_the_original_is_untouched(build, input, drive):
    gov, original = governor(), build(scripted(["ok"]))
    once = gov.wrap(original)
    for thing in (once, gov.wrap(once), gov.wrap(once.with_config(tags=["a"])), original):
        drive.invoke(thing, input)
    first, *others = ([step.id for step in run.steps] for run in gov.runs())
    assert others == [first, first]


def test_graphs_that_share_a_node_cache_keep_their_own_results():
    def one(state):
        return {"n": 1}

    def two(state):
        return {"n": 2}

    gov, cache = governor(), InMemoryCache()

    def result(function):
        builder = StateGraph(Counting).add_node("work", function, cache_policy=CachePolicy())
        return gov.wrap(builder.add_edge(START, "work").compile(cache=cache)).invoke({"n": 0})["n"]

    assert [result(each) for each in (one, two, one)] == [1, 2, 1]
    assert [len(run.steps) for run in gov.runs()] == [0, 1, 1]


def test_setting_a_field_leaves_the_original_alone():
    gov, graph = governor(), line(("work", lambda state: None))
    gov.wrap(graph).checkpointer = InMemorySaver()
    gov.wrap(add).description = "Changed."
    assert (graph.checkpointer, add.description) == (None, "Add two numbers.")


@pytest.mark.parametrize("way", [model_and_tools, middleware, agent])
@pytest.mark.parametrize("made_by", ["configurable_fields", "init_chat_model"])
def test_a_configurable_model_stays_governed(way, made_by, drive, openai_server):
    gov, server = governor(model_calls(1)), openai_server(lambda body: call("add", a=1, b=2))
    if made_by == "init_chat_model":
        options = {"base_url": server.url, "api_key": "none", "configurable_fields": ["temperature"]}
        model = init_chat_model("openai:gpt-4o", **options)
    else:
        model = server.model().configurable_fields(temperature=ConfigurableField("temperature"))
    with pytest.raises(RunStopped):
        drive.invoke(way(gov, model, [add]), question(), {"recursion_limit": 8})
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("thing", "hint"), [(StateGraph(Counting), r"\.compile\(\)"), (print, "@gov.node"), ([1], "BaseTool")]
)
def test_what_cannot_be_wrapped_is_refused_with_the_fix(thing, hint):
    with pytest.raises(ProtocolError, match=hint):
        governor().wrap(thing)


def test_an_entry_that_matches_nothing_draws_a_warning():
    with pytest.warns(UserWarning, match="'ad' matches nothing.*Did you mean 'add'"):
        governor({"tools": {"ad": {"idempotent": True}}}).wrap(create_agent(calling(), [add]))
