"""Memory over many runs, totals under many concurrent runs, and the time to import.

    python -m benchmarks.scale [--runs 20000] [--concurrent 1000] [--store URL]

A run is a `create_agent` agent with a scripted model: two model calls and a tool call, under a budget of its
own and a shared cap. Exits with 1 if a total is wrong or a ratio is above its target.
"""

import argparse
import asyncio
import gc
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import closing
from decimal import Decimal
from typing import Any

import psutil
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import StructuredTool

from governor import Governor
from governor.stores import open_store
from governor.testing import ScriptedModel, call
from governor.util.units import from_units

MEMORY_TARGET, IMPORT_TARGET = 1.05, 1 / 3
TENANTS = 10
PROTOCOL = {
    "task": "scale",
    "budget": {
        "total": 1,
        "shared": [{"per": "tenant", "total": 1000}],
        "allocations": {"tool": {"look_up": {"cost_per_call": "0.001"}}},
        "prices": {"scripted": {"input": 1, "output": 2}},
    },
}
USAGE: Any = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
RUN_USD, RUN_TOKENS = Decimal("0.00104"), 30


def agent_of(gov: Governor, pause: Callable[[], Awaitable[object]]) -> tuple[Any, ScriptedModel]:
    def look_up(word: str) -> str:
        """Look a word up."""
        return word

    async def alook_up(word: str) -> str:
        await pause()
        return word

    def reply(messages: list[BaseMessage]) -> AIMessage:
        calls = [call("look_up", word=messages[0].text)] if len(messages) == 1 else []
        return AIMessage("ok", tool_calls=calls, usage_metadata=USAGE)

    model = ScriptedModel(reply, max_tokens=50)
    return gov.wrap(create_agent(model, [StructuredTool.from_function(look_up, alook_up)])), model


def turn(number: int) -> tuple[Any, Any]:
    """Each run has an input and a thread of its own, so that whatever is kept by either grows."""
    conf = {"thread_id": f"t{number}", "governor_labels": {"tenant": number % TENANTS}}
    return {"messages": [("user", f"word {number}")]}, {"configurable": conf}


def memory(store: str, runs: int) -> dict[str, Any]:
    """Resident memory and live objects after a tenth of the runs, and after all. Every other run is async."""
    samples = []
    with closing(Governor(PROTOCOL, store=store)) as gov, asyncio.Runner() as loop:
        agent, model = agent_of(gov, lambda: asyncio.sleep(0))
        for number in range(1, runs + 1):
            loop.run(agent.ainvoke(*turn(number))) if number % 2 else agent.invoke(*turn(number))
            model.requests.clear()  # The scripted model keeps them for tests.
            if number in (runs // 10, runs):
                gc.collect()
                samples.append((psutil.Process().memory_info().rss / 2**20, len(gc.get_objects())))
    (early, objects), (late, objects_late) = samples
    return {
        "runs": runs,
        "early_mb": round(early, 1),
        "late_mb": round(late, 1),
        "ratio": round(late / early, 3),
        "objects_gained": objects_late - objects,
        "ok": late / early <= MEMORY_TARGET,
    }


async def concurrent(store: str, runs: int) -> dict[str, Any]:
    """Every run waits inside its tool until all are there. Their totals are read back from the store."""
    with closing(Governor(PROTOCOL, store=store)) as gov, closing(open_store(store)) as other:
        before = _ledger(other)
        agent, _ = agent_of(gov, asyncio.Barrier(runs).wait)
        await asyncio.gather(*(agent.ainvoke(*turn(number)) for number in range(runs)))
        reports = gov.runs(runs)
        charged = _ledger(other)
    charged.subtract(before)
    right = sum(
        (run.status, run.spent.usd, run.spent.tokens, len(run.steps)) == ("completed", RUN_USD, RUN_TOKENS, 6)
        for run in reports
    )
    usd = {tenant: from_units("usd", units) for tenant, units in charged.items() if units}
    due = {
        str(tenant): count * RUN_USD for tenant, count in Counter(n % TENANTS for n in range(runs)).items()
    }
    return {
        "runs": runs,
        "reports_right": right,
        "ledger_usd": sum(usd.values()),
        "due_usd": runs * RUN_USD,
        "ok": right == runs and usd == due,
    }


def _ledger(store: Any) -> Counter[str]:
    """Nano-dollars by tenant. A hold that was left open shows as too much."""
    balances = store.balances().get("scale", ())
    return Counter({json.loads(each.key)[1]: each.spent + each.held for each in balances})


def imports(repeats: int = 7) -> dict[str, Any]:
    """The quickest of several imports of each, in new interpreters and in turn."""

    def seconds(module: str) -> float:
        code = (
            f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
        )
        return float(subprocess.check_output([sys.executable, "-c", code]))

    pairs = [(seconds("governor"), seconds("langchain.agents")) for _ in range(repeats)]
    ours, theirs = map(min, zip(*pairs, strict=True))
    return {
        "governor_ms": round(ours * 1000),
        "langchain_agents_ms": round(theirs * 1000),
        "ratio": round(ours / theirs, 3),
        "ok": ours / theirs <= IMPORT_TARGET,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--concurrent", type=int, default=1000)
    parser.add_argument("--store", help="by default, a new SQLite file")
    options = parser.parse_args()
    if options.runs < 10 or options.concurrent < 1:
        parser.error("--runs must be at least 10, and --concurrent at least 1")
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        store = options.store or f"sqlite:///{folder}/governor.db"
        measures: dict[str, Callable[[], dict[str, Any]]] = {
            "imports": imports,
            "memory": lambda: memory(store, options.runs),
            "concurrent": lambda: asyncio.run(concurrent(store, options.concurrent)),
        }
        for name, measure in measures.items():
            result = measure()
            print(json.dumps({"measure": name, **result}, default=str), flush=True)
            failed |= not result["ok"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
