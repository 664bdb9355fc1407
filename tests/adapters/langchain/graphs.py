"""One graph of each kind that can be wrapped. A builder takes the options of `compile`."""

import operator
import warnings
from dataclasses import dataclass, field
from typing import Annotated, Literal

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ToolRetryMiddleware,
    dynamic_prompt,
)
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.config import get_stream_writer
from langgraph.errors import NodeError
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, create_react_agent, tools_condition
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from governor_langchain.testing import call
from tests.adapters.langchain.parts import Counting, add, calling, line, question, scripted

GRAPHS = {}


@dataclass
class Kind:
    build: object
    inputs: list
    """The first input, then each resume."""
    parallel: bool
    """Its chunks come in no fixed order."""


def kind(first, *resumes, parallel=False):
    def register(build):
        GRAPHS[build.__name__] = Kind(build, [first, *resumes], parallel)
        return build

    return register


def bump(state):
    get_stream_writer()({"saw": state["n"]})
    return {"n": state["n"] + 1, "log": ["bump"]}


def logs(name):
    return name, lambda state: {"log": [name]}


def ask(state):
    return {"log": [interrupt({"n": state["n"]}), interrupt("sure?")]}


@tool(response_format="content_and_artifact")
def fetch(url: str):
    """Fetch a page."""
    get_stream_writer()("fetching")
    return "a page", {"bytes": b"\x00\xff"}


@tool
def note(text: str, runtime: ToolRuntime) -> Command:
    """Note something down."""
    return Command(update={"messages": [ToolMessage(f"noted {text}", tool_call_id=runtime.tool_call_id)]})


@tool(return_direct=True)
def answer(text: str) -> str:
    """Give the last word."""
    return text


def flaky(error, result):
    outcomes = [error]

    def body(*_):
        if outcomes:
            raise outcomes.pop()
        return result

    return body


@kind({"n": 0})
def typed_dict(**options):
    def whole(state):
        return {"log": [{**state}, state, f"{state}", sorted(state), state == {"n": 0}]}

    return line(bump, whole, ("nothing", lambda state: None), **options)


class Model(BaseModel):
    n: int
    log: Annotated[list, operator.add] = []


@dataclass
class Data:
    n: int
    log: Annotated[list, operator.add] = field(default_factory=list)


@kind(Model(n=0))
def pydantic_state(**options):
    return line(("a", lambda s: {"n": s.n + 1}), ("b", lambda s: Model(n=9, log=[s])), state=Model, **options)


@kind({"n": 0})
def dataclass_state(**options):
    return line(("a", lambda s: {"n": s.n + 1}), ("b", lambda s: Data(9, [repr(s)])), state=Data, **options)


@kind({"n": 0}, parallel=True)
def sends_joins_and_deferred(**options):
    builder = StateGraph(Counting).add_node(bump).add_node(*logs("side")).add_node(*logs("join"))
    builder.add_node("each", lambda item: {"log": [item]}).add_node(*logs("last"), defer=True)
    builder.add_edge(START, "bump").add_edge(START, "side").add_edge("side", "last")
    builder.add_conditional_edges("bump", lambda s: [Send("each", s), Send("each", 2)], ["each"])
    return builder.add_edge(["each", "side"], "join").compile(**options)


@kind({"n": 0})
def commands(**options):
    def loop(state) -> Command[Literal["loop", "each"]]:
        return Command(update={"n": state["n"] + 1}, goto="loop" if state["n"] < 2 else Send("each", state))

    builder = StateGraph(Counting).add_node(loop).add_edge(START, "loop")
    return builder.add_node("each", lambda s: [Command(update={"log": [s]}), {"n": 7}]).compile(**options)


@kind({"n": 0})
def node_cache(**options):
    ran = []
    builder = StateGraph(Counting).add_node(bump).add_edge(START, "slow").add_edge("slow", "bump")
    policy = CachePolicy(key_func=lambda state: "same")
    builder.add_node("slow", lambda s: ran.append(1) or {"log": [len(ran)]}, cache_policy=policy)
    builder.add_conditional_edges("bump", lambda s: "slow" if s["n"] < 2 else END, ["slow", END])
    return builder.compile(cache=InMemoryCache(), **options)


@kind({"n": 0})
def retry_policy_and_error_handler(**options):
    def recover(state, error: NodeError):
        return {"log": [error.node, repr(error.error)]}

    policy = RetryPolicy(initial_interval=0, jitter=False)
    builder = StateGraph(Counting).add_edge(START, "flaky").add_edge("flaky", "broken")
    builder.add_node("flaky", flaky(ConnectionError("reset"), {"n": 1}), retry_policy=policy)
    return builder.add_node("broken", flaky(KeyError("k"), None), error_handler=recover).compile(**options)


@kind({"n": 0})
def generator_as_node(**options):
    def pieces(state):
        yield from ({"n": 1}, {"n": 2})

    async def apieces(state):
        for piece in pieces(state):
            yield piece

    return line(("pieces", RunnableLambda(pieces, apieces)), **options)


@kind({"n": 0})
def chain_as_node(**options):
    chain = RunnableLambda(str) | scripted(["two words"]) | (lambda reply: {"log": [reply.text]})
    return line(("chain", chain), **options)


@kind({"n": 0}, Command(resume="yes"), Command(resume="quite"))
def dynamic_interrupts(**options):
    return line(bump, ask, **options)


@kind({"n": 0}, None, None)
def static_interrupts(**options):
    return line(bump, logs("a"), logs("b"), interrupt_before=["a"], interrupt_after=["a"], **options)


@kind({"n": 0}, Command(resume="yes"), Command(resume="quite"))
def subgraph_as_node(**options):
    return line(bump, ("child", line(bump, ("grandchild", line(ask)))), **options)


@kind({"n": 0}, Command(resume="yes"), Command(resume="quite"))
def subgraph_inside_node(**options):
    child = line(bump, ask)
    return line(("parent", lambda state: child.invoke(state)), **options)


@kind({"n": 0})
def command_to_parent(**options):
    child = line(("leave", lambda s: Command(graph=Command.PARENT, goto="after", update={"n": 5})))
    builder = StateGraph(Counting).add_node("child", child, destinations=("after",)).add_node(*logs("after"))
    return builder.add_edge(START, "child").compile(**options)


@kind(3, Command(resume="yes"))
def functional(**options):
    model = scripted(["two words"])

    @task
    def write(n):
        return model.invoke(str(n)).text

    @entrypoint(**options)
    def flow(n, *, previous=None):
        return entrypoint.final(value=[write(n).result(), interrupt("go on?"), previous], save=n)

    return flow


@kind(question(), parallel=True)
def tool_node(**options):
    @tool
    def broken() -> str:
        """Fail."""
        raise ValueError("no")

    model = calling(call("add", a=1, b=2), call("broken"))
    builder = StateGraph(MessagesState).add_node("tools", ToolNode([add, broken], handle_tool_errors=True))
    builder.add_node("chat", lambda state: {"messages": model.invoke(state["messages"])})
    builder.add_edge(START, "chat").add_conditional_edges("chat", tools_condition)
    return builder.add_edge("tools", "chat").compile(**options)


@kind(question())
def agent(**options):
    script = [call("add", a=1, b=2), call("fetch", url="u"), call("note", text="t"), call("answer", text="3")]
    return create_agent(scripted(script), [add, fetch, note, answer], system_prompt="Be brief.", **options)


@kind(question(), Command(resume={"decisions": [{"type": "approve"}]}))
def agent_with_middleware(**options):
    body = flaky(ConnectionError("reset"), "found")
    search = tool("search", description="Search.")(lambda: body())
    middleware = [
        dynamic_prompt(lambda request: f"There are {len(request.messages)} messages."),
        ModelFallbackMiddleware(calling(call("search"))),
        ToolRetryMiddleware(initial_delay=0, jitter=False),
        HumanInTheLoopMiddleware({"search": True}),
    ]
    return create_agent(scripted([ValueError("down")]), [search], middleware=middleware, **options)


class Total(BaseModel):
    """The sum."""

    total: int


@kind(question())
def agent_with_structured_output(**options):
    script = [call("add", a=1, b=2), call("Total", total="three"), call("Total", total=3)]
    return create_agent(scripted(script), [add], response_format=Total, **options)


def react(*args, **options):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return create_react_agent(*args, **options)


@kind(question(), parallel=True)
def react_v1(**options):
    model = calling(call("add", a=1, b=2), call("fetch", url="u"))
    return react(model, [add, fetch], prompt="Be brief.", version="v1", **options)


@kind(question(), parallel=True)
def react_v2(**options):
    model = scripted([[call("add", a=1, b=2), call("note", text="t")], "done", call("Total", total=3)])
    return react(lambda state, runtime: model, [add, note], response_format=Total, version="v2", **options)
