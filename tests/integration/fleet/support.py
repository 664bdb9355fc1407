"""Builders for tests of what runs share through a store."""

import asyncio
import faulthandler
import json
import multiprocessing
import os
import signal
import sys
from contextlib import closing, contextmanager

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import StructuredTool
from langgraph.types import Command

from governor import RunStopped
from governor.stores import open_store
from governor.testing import ScriptedModel, call
from governor.util.units import from_units

# Forked, so that a worker is a closure and imports nothing.
FORK = multiprocessing.get_context("fork")
PATIENCE = 60
HELLO = {"messages": [("user", "hello")]}
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})
TEN = {"per": "task", "total": 10}


def protocol(*shared, on_store_error="deny", **constraints):
    """`pay` costs $1, and the scripted model $1 or a credit for each token that it writes."""
    return {
        "task": "shop",
        "budget": {
            "shared": list(shared),
            "on_store_error": on_store_error,
            "allocations": {"tool": {"pay": {"cost_per_call": 1}}, "llm": {"min_output_tokens": 5}},
            "prices": {"scripted": {"input": 0, "output": 1_000_000}, "free": {"input": 0, "output": 0}},
            "credits": {"per_1k_input": 0, "per_1k_output": 1000},
        },
        "tools": {"pay": {"constraints": constraints}},
    }


def demanding(**constraints):
    """A protocol that uses the store in every way."""
    rules = protocol(TEN, max_concurrent=2, rate_limit="99/second", **constraints)
    rules["tools"]["pay"] |= {
        "sets": {"paid": "true"},
        "cache": {"scope": "task"},
        "circuit_breaker": {"failures": 5},
        "slo": {"max_failure_rate": 0.5},
        "on_failure": [{"code": "NETWORK_ERROR", "fallback_action": "use_cached_if_available"}],
    }
    return rules | {"telemetry": {"capture": "full"}}


def pay_tool(body=lambda: None):
    def pay() -> str:
        """Pay."""
        body()
        return "paid"

    async def apay() -> str:  # Without it, `ainvoke` would be `invoke` in a thread.
        return await asyncio.to_thread(pay)

    return StructuredTool.from_function(pay, apay)


def writer(tokens, max_tokens, body=lambda: None):
    """A model that is billed for so many tokens of output."""

    def reply(messages):
        body()
        usage = {"input_tokens": 0, "output_tokens": tokens, "total_tokens": tokens}
        return AIMessage("ok", usage_metadata=usage)

    return ScriptedModel(reply, max_tokens=max_tokens)


def payer():
    """A free model that calls `pay` once for each hello."""

    def reply(messages):
        last = [each for each in messages if isinstance(each, ToolMessage) or each.text == "hello"][-1]
        return "done" if isinstance(last, ToolMessage) else call("pay")

    return ScriptedModel(reply, model="free", max_tokens=10)


def shopper(gov, body=lambda: None, **options):
    return gov.wrap(create_agent(payer(), [pay_tool(body)], **options))


def given(thread=None, **labels):
    return {"configurable": {"governor_labels": labels} | ({"thread_id": thread} if thread else {})}


def outcome(invoke, *args):
    """`ok`, or the code that stopped the run."""
    try:
        invoke(*args)
    except RunStopped as stopped:
        return stopped.failure.code
    return "ok"


@contextmanager
def stops_with(code):
    with pytest.raises(RunStopped) as caught:
        yield caught
    assert caught.value.failure.code == code


def ledger(url, clock=None):
    """What is spent and held, by owner, as another process sees it."""
    found = {}
    with closing(open_store(url, clock=clock)) as store:
        for balance in store.balances().get("shop", ()):
            _, owner, _, unit = json.loads(balance.key)
            found[owner] = from_units(unit, balance.spent), from_units(unit, balance.held)
    return found


def stored(url):
    with closing(open_store(url)) as store:
        return [store.report(run.id) for run in store.summaries(1000)]


@contextmanager
def workers(*jobs):
    """A process for each job. Those that are not killed must end well."""

    def run(job):
        faulthandler.register(signal.SIGUSR1, sys.__stderr__)
        job()

    processes = [FORK.Process(target=run, args=[job]) for job in jobs]
    try:
        for process in processes:
            process.start()
        yield processes
        for process in processes:
            process.join(PATIENCE)
            if process.is_alive():  # Have it print where it hangs.
                os.kill(process.pid, signal.SIGUSR1)
                process.join(1)
        assert {process.exitcode for process in processes} <= {0, -9}
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "governor"]
