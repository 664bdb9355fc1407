"""Calls that run side by side share one cap."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from decimal import Decimal

import pytest
from langchain_core.messages import AIMessage

from governor import RunStopped
from governor.testing import ScriptedModel, call
from tests.core.budget.wire import LONG, bill, budgeted, limit_in
from tests.core.engine.pipeline.builders import HELLO, Body, agent, failures, govern, steps
from tests.support.openai_server import Reply


def at_once(drive, workers, model, rounds):
    """Each worker, a thread or a task, calls the model `rounds` times or until the run stops."""

    def work():
        with suppress(RunStopped):
            for _ in range(rounds):
                model.invoke("Hello")

    async def awork():
        with suppress(RunStopped):
            for _ in range(rounds):
                await model.ainvoke("Hello")

    async def gather():
        await asyncio.gather(*(awork() for _ in range(workers)))

    if drive.is_async:
        return drive.run(gather())
    with ThreadPoolExecutor(workers) as pool:
        return [each.result() for each in [pool.submit(copy_context().run, work) for _ in range(workers)]]


@pytest.mark.parametrize(
    ("max_tokens", "reply"), [(300, LONG[:2000]), (None, LONG[:1200])], ids=["all of each hold", "a little"]
)
def test_32_calls_at_once_spend_nine_tenths_of_a_cap_and_never_more(drive, openai_server, max_tokens, reply):
    server, gov = openai_server(lambda body: Reply(reply, delay=0.005)), budgeted(total=0.15)
    with gov.run() as run:
        at_once(drive, 32, gov.wrap(server.model(max_tokens=max_tokens)), 100)
    assert run.report.stopped_by.code == "BUDGET_EXCEEDED_LLM"
    assert Decimal("0.135") <= run.report.spent.usd == bill(server) <= Decimal("0.15")


def test_a_call_waits_for_those_in_flight_rather_than_be_refused_or_clamped(drive, openai_server):
    server, gov = openai_server(lambda body: Reply("Fine", delay=0.02)), budgeted(max_tokens=1500)
    with gov.run():
        at_once(drive, 4, gov.wrap(server.model(max_tokens=1000)), 1)
    assert [limit_in(each) for each in server.requests] == [1000] * 4
    assert failures(gov) == []


def test_a_tool_waits_for_a_model_call_no_longer_than_max_wait_seconds(drive):
    started, release, search = threading.Event(), threading.Event(), Body()
    gov = govern(
        {
            "budget": {
                "total": 1,
                "prices": {"scripted": {"input": 0, "output": 1000}},
                "allocations": {"tool": {"search": {"cost_per_call": 0.5}}},
            },
            "tools": {"search": {"constraints": {"max_wait_seconds": 0.05}}},
        }
    )
    slow = ScriptedModel(lambda _: (started.set(), release.wait(10), AIMessage("Fine"))[-1], max_tokens=900)
    with gov.run(), ThreadPoolExecutor() as pool:
        pool.submit(copy_context().run, gov.wrap(slow).invoke, "Hello")
        assert started.wait(10)
        with pytest.raises(RunStopped, match=r"\$0.9 held by calls in flight"):
            drive.invoke(gov.wrap(search.tool("search")), {})
        release.set()
    assert search.calls == []
    assert steps(gov, "tool")[0].duration_ms >= 50


@pytest.mark.timeout(25)  # less than max_wait_seconds
def test_a_call_never_waits_for_the_tool_that_it_runs_in(drive):
    inner = ScriptedModel(["Fine"], model="dear", max_tokens=500)
    prices = {"scripted": {"input": 0, "output": 0}, "dear": {"input": 0, "output": 1000}}
    pools = {"tool": {"ask": {"cost_per_call": 0.75}}}
    gov = govern({"budget": {"total": 1, "prices": prices, "allocations": pools}})
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM") as caught:
        drive.invoke(agent(gov, [call("ask")], [Body(lambda: inner.invoke("Hello")).tool("ask")]), HELLO)
    assert (inner.requests, caught.value.report.spent.usd) == ([], Decimal("0.75"))


def test_parallel_tool_calls_get_exactly_what_their_pool_has(drive):
    search = Body()
    gov = govern(
        {
            "budget": {"allocations": {"tool": {"search": {"cost_per_call": 0.1, "total": 0.5}}}},
            "failure_states": {"definitions": [{"code": "BUDGET_EXCEEDED", "level": "ERROR"}]},
        }
    )
    drive.invoke(agent(gov, [[call("search")] * 32], [search.tool("search")]), HELLO)
    assert (len(search.calls), gov.report("last").spent.usd) == (5, Decimal("0.5"))
