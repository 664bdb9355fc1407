"""The CPU that Governor adds to one agent round, beside what a usual stack of limits and tracing adds.

    python -m benchmarks.overhead [--rounds 10 200 2000] [--async]

In a round of `create_agent`, a scripted model calls one tiny tool. Each contender has a process,
since the reference's tracing patches LangChain. They take turns of a few rounds, so that a change in the
machine's speed falls on each alike. CPU is counted on all threads, until spans and records are delivered.
"""

import argparse
import asyncio
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from itertools import islice
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, ToolCallLimitMiddleware, ToolRetryMiddleware
from langchain_core.tools import tool
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from governor import Governor
from governor.testing import ScriptedModel, call
from tests.support.redis import RedisServer

TURN = 25
"""The rounds that an agent runs before the next has its turn."""
WARM_UP = 25
"""Runs that are not counted. They also give Governor its baselines, so that it does all its usual work."""
BARE, REFERENCE = "bare", "reference stack"
NO_LIMIT = 1_000_000
PROTOCOL = {
    "execution": {"max_steps": NO_LIMIT},
    "budget": {"total": 10_000, "allocations": {"tool": {"look_up": {"cost_per_call": 0.001}}}},
    "tools": {
        "look_up": {
            "idempotent": True,
            "spec": {
                "input": {"type": "object", "required": ["n"], "properties": {"n": {"type": "integer"}}},
                "output": {"type": "object", "required": ["n", "name"]},
            },
            "constraints": {"max_calls_per_task": NO_LIMIT},
            "on_failure": [{"code": "NETWORK_ERROR", "retry_policy": {"max_attempts": 3}}],
        }
    },
}


@tool
def look_up(n: int) -> dict[str, Any]:
    """Look up a record."""
    return {"n": n, "name": f"record {n}"}


class Counting(SpanExporter):
    spans = 0

    def export(self, spans: Any) -> SpanExportResult:
        self.spans += len(spans)
        return SpanExportResult.SUCCESS


Build = Callable[[ScriptedModel], Any]


def bare(provider: TracerProvider) -> tuple[Build, Callable[[], None]]:
    return lambda model: create_agent(model, [look_up]), lambda: None


def reference(provider: TracerProvider) -> tuple[Build, Callable[[], None]]:
    from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor

    def build(model: ScriptedModel) -> Any:
        limits = [ModelCallLimitMiddleware(run_limit=NO_LIMIT), ToolCallLimitMiddleware(run_limit=NO_LIMIT)]
        return create_agent(model, [look_up], middleware=[*limits, ToolRetryMiddleware()])

    LangChainInstrumentor().instrument(tracer_provider=provider)
    return build, lambda: None


def governed(store: str | None, provider: TracerProvider) -> tuple[Build, Callable[[], None]]:
    gov = Governor(PROTOCOL, store=store, tracer_provider=provider)
    flush = partial(gov._engine.recorder.flush, force=True)
    return lambda model: gov.wrap(create_agent(model, [look_up])), flush


def rounds_of(agent: Any, runner: asyncio.Runner | None) -> Callable[[int], int]:
    """A function that runs up to so many more rounds, and says how many it ran."""
    given, config = {"messages": [("user", "Go.")]}, {"recursion_limit": NO_LIMIT}
    if runner is None:
        updates = (update for update in agent.stream(given, config) if "tools" in update)
        return lambda count: len(list(islice(updates, count)))
    stream = agent.astream(given, config)

    async def advance(count: int) -> int:
        done = 0
        while done < count and (update := await anext(stream, None)) is not None:
            done += "tools" in update
        return done

    return lambda count: runner.run(advance(count))


def contend(set_up: Any, is_async: bool, orders: Connection) -> None:
    """One contender's process. Each turn is answered with its CPU seconds on all threads, rounds and spans."""
    provider, exporter = TracerProvider(), Counting()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    build, flush = set_up(provider)
    runner = asyncio.Runner() if is_async else None
    while (rounds := orders.recv()) is not None:
        script = [*(call("look_up", n=n) for n in range(rounds)), "Done."]
        model = ScriptedModel(script, model="gpt-4o")
        advance = rounds_of(build(model), runner)
        orders.send("ready")
        while orders.recv():
            began, exporter.spans = time.process_time(), 0
            done = advance(TURN)
            model.requests.clear()  # A real model does not keep every prompt for the collector to walk.
            flush()
            provider.force_flush()
            orders.send((time.process_time() - began, done, exporter.spans))


def one_run(contenders: dict[str, Connection], rounds: int) -> dict[str, float]:
    """CPU milliseconds a round for each contender."""
    for orders in contenders.values():
        orders.send(rounds)
        orders.recv()
    turns: dict[str, list[tuple[float, int, int]]] = {name: [] for name in contenders}
    for _ in range(rounds // TURN + 1):
        for name in random.sample(list(contenders), len(contenders)):
            contenders[name].send(True)
            turns[name].append(contenders[name].recv())
    figures = {}
    for name, orders in contenders.items():
        orders.send(False)
        seconds, done, spans = map(sum, zip(*turns[name], strict=True))
        assert done == rounds and (name == BARE or spans >= 2 * rounds), (name, done, spans)
        figures[name] = 1000 * seconds / rounds
    return figures


def report(contenders: dict[str, Connection], rounds: int, runs: int) -> None:
    # The mean, since a median would leave out the rare full garbage collections that a long run cannot.
    samples = [one_run(contenders, rounds) for _ in range(runs)]
    added = {name: statistics.mean(each[name] - each[BARE] for each in samples) for name in contenders}
    alone = statistics.mean(each[BARE] for each in samples)
    print(f"{rounds} rounds, mean of {runs} runs; a bare round takes {alone:.2f} ms")
    for name in list(contenders)[1:]:
        print(
            f"  {name:<24} adds {added[name]:5.2f} ms, {added[name] / added[REFERENCE]:.2f} of the reference"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, nargs="+", default=[10, 200, 2000])
    parser.add_argument(
        "--runs", type=int, help="runs of each length; by default from 100 short ones to 1 long"
    )
    parser.add_argument("--async", dest="is_async", action="store_true")
    options = parser.parse_args()
    os.environ.pop("GOVERNOR_STORE", None)
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), RedisServer() as redis:
        set_ups = {
            BARE: bare,
            REFERENCE: reference,
            "Governor, default store": partial(governed, None),
            "Governor, Redis": partial(governed, redis.url),
        }
        contenders, processes = {}, []
        for name, set_up in set_ups.items():
            contenders[name], theirs = Pipe()
            processes.append(Process(target=contend, args=(set_up, options.is_async, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
        for _ in range(WARM_UP):
            one_run(contenders, 10)
        for rounds in options.rounds:
            report(contenders, rounds, options.runs or max(1, min(100, 2000 // rounds)))
        for orders, process in zip(contenders.values(), processes, strict=True):
            orders.send(None)
            process.join()


if __name__ == "__main__":
    main()
