"""Replays in async code, beside each other, and beside live runs."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool

from governor.testing import ScriptedModel
from tests.core.replay.parts import ASK, adding_model, one_node

WAIT = 30


def methods():
    owners = (BaseChatModel, BaseTool, BaseRetriever, threading.Thread, ThreadPoolExecutor)
    return [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners]


@pytest.mark.parametrize("method", ["replay", "areplay"])
def test_sync_and_async_runs_replay_from_async_code(drive, gov, sales, effects, method):
    agent = gov.wrap(create_agent(adding_model(), [sales]))
    original = drive.invoke(agent, ASK)

    async def main():
        return gov.replay("last", agent) if method == "replay" else await gov.areplay("last", agent)

    replay = asyncio.run(main())

    assert (replay.error, replay.output, effects) == (None, original, ["north"])


def test_replays_that_overlap_in_threads_leave_live_calls_alone_and_nothing_patched(gov, sales, effects):
    gates, runs = {}, []

    def node(state):
        if gate := gates.get(state["value"]):
            gate.wait()
            gate.wait()
        return {"value": sales.invoke(state["value"])}

    graph = gov.wrap(one_node(node))
    for region in ("north", "south"):
        graph.invoke({"value": region})
        runs.append(gov.report("last").id)
        gates[region] = threading.Barrier(2, timeout=WAIT)
    before = methods()

    with ThreadPoolExecutor(2) as pool:
        replays = []
        for run, gate in zip(runs, gates.values(), strict=True):
            replays.append(pool.submit(gov.replay, run, graph))
            gate.wait()
        assert ScriptedModel(["Live."]).invoke("?").content == "Live."
        assert sales.invoke("east") == graph.invoke({"value": "west"})["value"]
        for replay, gate in zip(replays, gates.values(), strict=True):  # The first to start ends first.
            gate.wait()
            assert (replay.result().stopped, replay.result().changes) == (None, ())

    assert (effects, len(gov.runs()), methods()) == (["north", "south", "east", "west"], 3, before)


def test_replays_that_overlap_in_tasks_share_the_loop_and_may_be_cancelled(gov, sales, effects):
    async def main():
        entered, release = asyncio.Semaphore(0), asyncio.Event()

        async def node(state):
            if state["value"] == "north" and effects:
                entered.release()
                await release.wait()
            return {"value": await sales.ainvoke(state["value"])}

        await (graph := gov.wrap(one_node(node))).ainvoke({"value": "north"})
        before, run = methods(), gov.report("last").id
        first, second = (asyncio.create_task(gov.areplay(run, graph)) for _ in range(2))
        await entered.acquire()
        await entered.acquire()
        await graph.ainvoke({"value": "south"})
        first.cancel()
        await asyncio.wait([first])
        release.set()
        assert ((await second).output, first.cancelled(), methods()) == ({"value": [1, 2, 3]}, True, before)

    asyncio.run(asyncio.wait_for(main(), WAIT))
    assert effects == ["north", "south"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_tool_that_a_node_calls_in_a_thread_of_its_own_does_not_run(gov, sales, effects, wrapped):
    def work():
        with suppress(Exception):
            (gov.wrap(sales) if wrapped else sales).invoke("north")

    def node(state):
        (thread := threading.Thread(target=work)).start()
        thread.join()

    with gov.run() as run:
        (graph := gov.wrap(one_node(node))).invoke({})

    assert ("sales" in gov.replay(run.id, graph).stopped, effects) == (True, ["north"])


def test_a_pools_worker_is_in_a_replay_only_for_that_replays_work(gov, sales, effects):
    pools = [ThreadPoolExecutor(1)]

    def node(state):
        rows = pools[-1].submit(sales.invoke, "north").result()
        if len(pools) > 1:
            inside.wait()
            inside.wait()
        return {"value": rows}

    def live_work():
        inside.wait()
        try:
            return pools[-1].submit(sales.invoke, "south").result()
        finally:
            inside.wait()

    inside = threading.Barrier(2, timeout=WAIT)
    (graph := gov.wrap(one_node(node))).invoke({})
    pools.append(ThreadPoolExecutor(1))  # The replay starts its worker.
    with ThreadPoolExecutor(1) as live, pools[0], pools[1]:
        beside = live.submit(live_work)
        assert gov.replay("last", graph).output == {"value": beside.result(WAIT)}
    assert effects == ["north", "south"]


def test_a_replay_inside_a_live_run_is_no_part_of_it(gov, sales, effects):
    (agent := gov.wrap(create_agent(adding_model(), [sales]))).invoke(ASK)
    run = gov.report("last").id

    outer = gov.wrap(one_node(lambda state: {"value": gov.replay(run, agent).output["messages"][-1].content}))

    assert (outer.invoke({}), effects) == ({"value": "It is [1, 2, 3]."}, ["north"])
    assert [step.id for step in gov.report("last").steps] == ["work#1"]
