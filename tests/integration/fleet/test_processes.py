"""Limits between real processes, and holds whose calls never end well."""

import asyncio
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from langchain_core.tools import StructuredTool

from governor import StepFailed
from governor.stores import open_store
from tests.integration.fleet.support import (
    FORK,
    PATIENCE,
    TEN,
    ledger,
    outcome,
    pay_tool,
    protocol,
    workers,
    writer,
)
from tests.support.redis import wait_until


def at_once(is_async, tool, calls):
    """What each call returned or raised."""

    async def gathered():
        return await asyncio.gather(*(tool.ainvoke({}) for _ in range(calls)), return_exceptions=True)

    if is_async:
        return asyncio.run(gathered())
    with ThreadPoolExecutor(calls) as pool:
        futures = [pool.submit(tool.invoke, {}) for _ in range(calls)]
    return [future.exception() or future.result() for future in futures]


def from_processes(count, is_async, tool, calls):
    """How often each result or failure code came, of so many calls at once in each of `count` processes."""
    start, results = FORK.Barrier(count), FORK.SimpleQueue()

    def work():
        start.wait(PATIENCE)
        ends = at_once(is_async, tool, calls)
        results.put([end.failure.code if hasattr(end, "failure") else str(end) for end in ends])

    with workers(*[work] * count):
        pass
    return Counter(end for _ in range(count) for end in results.get())


both_ways = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@both_ways
def test_of_a_hundred_calls_at_once_with_room_for_five_exactly_five_run(url, govern, is_async):
    ran = FORK.Value("i", 0)

    def body():
        with ran.get_lock():
            ran.value += 1
        time.sleep(0.1)

    pay = govern(protocol({"per": "task", "total": 5}), url).wrap(pay_tool(body))
    assert from_processes(4, is_async, pay, 25) == {"paid": 5, "BUDGET_EXCEEDED_TOOL": 95}
    assert (ran.value, ledger(url)) == (5, {"shop": (5, 0)})


@both_ways
def test_a_rate_limit_counts_the_calls_of_every_process(url, govern, is_async):
    pay = govern(protocol(rate_limit="3/hour"), url).wrap(pay_tool())
    assert from_processes(3, is_async, pay, 4) == {"paid": 3, "RATE_LIMITED": 9}


@both_ways
def test_max_concurrent_counts_the_calls_of_every_process(url, govern, is_async):
    running, most, pair = FORK.Value("i", 0), FORK.Value("i", 0), FORK.Barrier(2)

    def body():
        with running.get_lock():
            running.value += 1
            most.value = max(most.value, running.value)
        pair.wait(PATIENCE)
        time.sleep(0.02)
        with running.get_lock():
            running.value -= 1

    pay = govern(protocol(max_concurrent=2), url).wrap(pay_tool(body))
    assert from_processes(3, is_async, pay, 4) == {"paid": 12}
    assert most.value == 2


def spy_on_holds(gov, note):
    hold = gov._engine.store.hold
    gov._engine.store.hold = lambda task, hold_id, *rest: (note(hold_id), hold(task, hold_id, *rest))[1]


def assert_ended_once(url, hold_id, spent):
    wait_until(lambda: ledger(url) == {"shop": (spent, 0)}, "the hold to end")
    with closing(open_store(url)) as store:
        (balance,) = store.balances()["shop"]
        assert not store.settle("shop", hold_id, {balance.key: 1}).ok
    assert ledger(url) == {"shop": (spent, 0)}


@both_ways
def test_the_hold_of_a_killed_process_is_charged_once(url, govern, is_async):
    holds, calling = FORK.SimpleQueue(), FORK.Semaphore(0)
    gov = govern(protocol(TEN), url, lease=1)
    spy_on_holds(gov, holds.put)
    model = gov.wrap(writer(1, 8, lambda: (calling.release(), time.sleep(PATIENCE))))
    with workers(lambda: asyncio.run(model.ainvoke("hi")) if is_async else model.invoke("hi")) as (worker,):
        assert calling.acquire(timeout=PATIENCE)
        assert ledger(url) == {"shop": (0, 8)}
        worker.kill()
    assert_ended_once(url, holds.get(), spent=8)


def test_the_slot_of_a_killed_process_is_freed(url, govern):
    calling = FORK.Semaphore(0)
    stuck = govern(protocol(max_concurrent=1), url, lease=1).wrap(
        pay_tool(lambda: (calling.release(), time.sleep(PATIENCE)))
    )
    with workers(lambda: stuck.invoke({})) as (worker,):
        assert calling.acquire(timeout=PATIENCE)
        with pytest.raises(StepFailed, match="max_concurrent"):
            govern(protocol(max_concurrent=1, max_wait_seconds=0), url).wrap(pay_tool()).invoke({})
        worker.kill()
    assert govern(protocol(max_concurrent=1), url).wrap(pay_tool()).invoke({}) == "paid"


async def test_a_cancelled_call_is_charged_once_and_frees_its_slot(url, govern):
    calling, holds = asyncio.Event(), []

    async def pay() -> None:
        """Hang."""
        calling.set()
        await asyncio.Event().wait()

    gov = govern(protocol(TEN, max_concurrent=1, max_wait_seconds=0), url)
    spy_on_holds(gov, holds.append)
    task = asyncio.create_task(gov.wrap(StructuredTool.from_function(coroutine=pay)).ainvoke({}))
    await calling.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert ledger(url) == {"shop": (1, 0)}
    assert_ended_once(url, holds[0], spent=1)
    assert await gov.wrap(pay_tool()).ainvoke({}) == "paid"


def test_an_interrupted_call_is_charged_at_its_hold(url, govern):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        govern(protocol(TEN), url).wrap(writer(1, 8, interrupt)).invoke("hi")
    assert ledger(url) == {"shop": (8, 0)}


@pytest.mark.parametrize("cancels", [1, 2])
async def test_a_call_that_is_cancelled_while_it_asks_for_its_hold_costs_nothing(url, govern, cancels):
    asking, go, ran = threading.Event(), threading.Event(), []
    gov = govern(protocol(TEN), url)
    await gov.wrap(pay_tool()).ainvoke({})
    hold, answered = gov._engine.store.hold, threading.Event()
    gov._engine.store.hold = lambda *args: (asking.set(), go.wait(PATIENCE), hold(*args), answered.set())[2]
    task = asyncio.create_task(gov.wrap(pay_tool(lambda: ran.append(1))).ainvoke({}))
    await asyncio.to_thread(asking.wait, PATIENCE)
    for _ in range(cancels):
        task.cancel()
        await asyncio.sleep(0.01)
    if cancels == 2:  # The release does not wait for the hold then, and overtakes it.
        await asyncio.wait([task])
    go.set()
    await asyncio.wait([task])
    assert answered.wait(PATIENCE) and task.cancelled()
    assert (ran, ledger(url)) == ([], {"shop": (1, 0)})


def test_a_hold_outlasts_its_lease_while_its_call_runs(url, govern, drive):
    model = govern(protocol(TEN), url, lease=0.8).wrap(writer(1, 8, lambda: time.sleep(1.2)))
    assert outcome(drive.invoke, model, "hi") == "ok"
    assert ledger(url) == {"shop": (1, 0)}
