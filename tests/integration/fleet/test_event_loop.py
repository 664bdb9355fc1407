"""Async callers never wait for the store on the event loop's thread."""

import asyncio
import threading
import traceback
from contextlib import aclosing

import pytest
from langchain.agents import create_agent
from langchain_classic.agents import AgentExecutor, create_tool_calling_agent
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph

from governor import RunStopped
from governor.stores import Store
from tests.integration.fleet.support import (
    APPROVE,
    HELLO,
    PATIENCE,
    TEN,
    demanding,
    given,
    pay_tool,
    payer,
    protocol,
    shopper,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*your own code")


@pytest.fixture
def watched(govern, url):
    """Makes a Governor, and fails the test if the main thread called its store or waited for its records."""
    used, on_loop = set(), []

    def watch(owner, name):
        method = getattr(owner, name)

        def noted(*args, **kwargs):
            used.add(name)
            if threading.current_thread() is threading.main_thread():
                on_loop.append("".join(traceback.format_stack(limit=8)))
            return method(*args, **kwargs)

        setattr(owner, name, noted)

    def make(rules):
        gov = govern(rules, url)
        for name in Store.__abstractmethods__:
            watch(gov._engine.store, name)
        for name in "flush", "flush_briefly":
            watch(gov._engine.recorder.records, name)
        return gov

    yield make
    assert not on_loop, on_loop[0]
    assert {"hold", "settle", "write"} <= used and used & {"flush", "flush_briefly"}


async def own_code(state):
    await payer().ainvoke("hello")
    await pay_tool().ainvoke({})
    return {}


def graph_of(node):
    return StateGraph(MessagesState).add_node("work", node).set_entry_point("work").compile(InMemorySaver())


def executor():
    prompt = ChatPromptTemplate([("placeholder", "{messages}"), ("placeholder", "{agent_scratchpad}")])
    return AgentExecutor(agent=create_tool_calling_agent(payer(), [pay_tool()], prompt), tools=[pay_tool()])


def messages(state):
    return state["messages"]


WAYS = {
    "agent": lambda gov: shopper(gov, checkpointer=InMemorySaver()),
    "own agent": lambda gov: gov.agent(payer(), [pay_tool()], checkpointer=InMemorySaver()),
    "middleware": lambda gov: create_agent(
        payer(), [pay_tool()], middleware=[gov.middleware()], checkpointer=InMemorySaver()
    ),
    "parts": lambda gov: create_agent(
        gov.wrap(payer()), gov.wrap([pay_tool()]), checkpointer=InMemorySaver()
    ),
    "graph": lambda gov: gov.wrap(graph_of(own_code)),
    "node": lambda gov: graph_of(gov.node(own_code)),
    "subgraph": lambda gov: graph_of(shopper(gov)),
    "executor": lambda gov: gov.wrap(executor()),
    "runnable": lambda gov: gov.wrap(RunnableLambda(own_code)),
    "model": lambda gov: RunnableLambda(messages) | gov.wrap(payer()),
    "tool": lambda gov: RunnableLambda(lambda state: {}) | gov.tool(pay_tool()),
}


@pytest.mark.parametrize("way", WAYS)
async def test_for_each_way_of_wrapping(watched, way):
    gov = watched(demanding())
    app = WAYS[way](gov)
    await app.ainvoke(HELLO, given("one"))
    assert [chunk async for chunk in app.astream(HELLO, given("one"))]
    assert [event async for event in app.astream_events(HELLO, given("two"))]
    async with gov.run(id="named", tenant="acme") as run:
        await app.abatch([HELLO, HELLO], [given("three"), given("four")])
    assert run.report.status == "completed"


async def test_for_calls_made_straight_from_a_block(watched):
    gov = watched(demanding())
    for options in {}, {"id": "named"}, {"id": "named"}:
        async with gov.run(**options) as run:
            await own_code({})
    assert run.report.spent.usd == 2


@pytest.mark.parametrize("way", ["agent", "middleware", "parts"])
async def test_through_a_pause_a_resume_and_an_abandoned_run(watched, way):
    app = WAYS[way](watched(demanding(approval=True)))
    for _ in range(2):
        assert "__interrupt__" in await app.ainvoke(HELLO, given("one"))
    assert (await app.ainvoke(APPROVE, given("one")))["messages"][-1].content == "done"


async def test_through_failures_a_stop_and_a_dropped_stream(watched):
    errors = [None, ConnectionError()]

    def flaky():
        if errors and (error := errors.pop(0)):
            raise error

    rules = demanding()
    rules["budget"]["total"] = 2
    gov = watched(rules)
    agent = shopper(gov, flaky, checkpointer=InMemorySaver())
    async with aclosing(agent.astream(HELLO, given("dropped"))) as chunks:
        await anext(chunks)
    async with aclosing(gov.wrap(payer()).astream("hello")) as chunks:
        await anext(chunks)
    for _ in range(3):
        await agent.ainvoke(HELLO, given("one"))
    with pytest.raises(RunStopped):
        async with gov.run():
            for _ in range(3):
                await own_code({})
    assert not errors


async def test_the_loop_goes_on_while_the_store_hangs(govern, url):
    gov, hanging, go = govern(protocol(TEN), url), threading.Event(), threading.Event()
    hold = gov._engine.store.hold
    gov._engine.store.hold = lambda *args: (hanging.set(), go.wait(PATIENCE), hold(*args))[2]
    waiting = asyncio.create_task(gov.wrap(pay_tool()).ainvoke({}))
    await asyncio.to_thread(hanging.wait, PATIENCE)
    assert await gov.wrap(RunnableLambda(messages)).ainvoke(HELLO) == HELLO["messages"]
    assert not waiting.done()
    go.set()
    assert await waiting == "paid"
