"""The CPU that Governor adds to one agent round, beside what a usual stack of limits and tracing adds.

    python -m benchmarks.overhead [--rounds 10 200 2000] [--async]

A round is a scripted model call and a trivial tool call in `create_agent`. All the agents run in this process,
and take turns of a few rounds, so that a change in the machine's speed falls on each alike.
"""

import argparse
import asyncio
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, ToolCallLimitMiddleware, ToolRetryMiddleware
from langchain_core.tools import tool
from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from governor import Governor
from governor.testing import ScriptedModel, call
from tests.support.redis import RedisServer

TURN = 25
"""The rounds that an agent runs before the next has its turn."""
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


@dataclass
class Contender:
    name: str
    build: Callable[[ScriptedModel], Any]
    active: Callable[[], AbstractContextManager[Any]] = nullcontext
    flush: Callable[[], Any] = lambda: None
    exporter: Counting | None = None


def traced() -> tuple[TracerProvider, Counting]:
    provider, exporter = TracerProvider(), Counting()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider, exporter


def reference() -> Contender:
    provider, exporter = traced()

    def build(model: ScriptedModel) -> Any:
        limits = [ModelCallLimitMiddleware(run_limit=NO_LIMIT), ToolCallLimitMiddleware(run_limit=NO_LIMIT)]
        return create_agent(model, [look_up], middleware=[*limits, ToolRetryMiddleware()])

    @contextmanager
    def instrumented() -> Iterator[None]:
        LangChainInstrumentor().instrument(tracer_provider=provider)
        yield
        LangChainInstrumentor().uninstrument()

    return Contender("reference stack", build, instrumented, provider.force_flush, exporter)


def governed(name: str, store: str | None) -> Contender:
    provider, exporter = traced()
    gov = Governor(PROTOCOL, store=store, tracer_provider=provider)

    def flush() -> None:
        gov._engine.recorder.flush(insist=True)
        provider.force_flush()

    return Contender(
        name, lambda model: gov.wrap(create_agent(model, [look_up])), nullcontext, flush, exporter
    )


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


def one_run(contenders: list[Contender], rounds: int, runner: asyncio.Runner | None) -> dict[str, float]:
    """CPU milliseconds a round for each contender, on all threads, with spans and records delivered."""
    script = [*(call("look_up", n=n) for n in range(rounds)), "Done."]
    steps = {
        each.name: rounds_of(each.build(ScriptedModel(script, model="gpt-4o")), runner) for each in contenders
    }
    seconds, done = dict.fromkeys(steps, 0.0), dict.fromkeys(steps, 0)
    gc.collect()
    for turn in range(rounds // TURN + 1):
        for each in contenders[:: 1 if turn % 2 else -1]:
            with each.active():
                began = time.process_time()
                done[each.name] += steps[each.name](TURN)
                each.flush()
                seconds[each.name] += time.process_time() - began
    assert set(done.values()) == {rounds}, done
    return {name: 1000 * spent / rounds for name, spent in seconds.items()}


def measure(
    contenders: list[Contender], rounds: int, runs: int, runner: asyncio.Runner | None
) -> dict[str, float]:
    """The bare agent's median, and the median of what each other contender added to it within a run."""
    samples = [one_run(contenders[:: 1 if run % 2 else -1], rounds, runner) for run in range(runs)]
    return {
        name: statistics.median(
            sample[name] - (sample["bare"] if name != "bare" else 0) for sample in samples
        )
        for name in (each.name for each in contenders)
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, nargs="+", default=[10, 200, 2000])
    parser.add_argument("--runs", type=int, help="runs of each length; by default 60 of 10 rounds, down to 1")
    parser.add_argument("--async", dest="is_async", action="store_true")
    options = parser.parse_args()
    os.environ.pop("GOVERNOR_STORE", None)
    with ExitStack() as stack:
        stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        runner = stack.enter_context(asyncio.Runner()) if options.is_async else None
        redis = stack.enter_context(RedisServer())
        ours = [governed("Governor, default store", None), governed("Governor, Redis", redis.url)]
        contenders = [Contender("bare", lambda model: create_agent(model, [look_up])), reference(), *ours]
        one_run(contenders, 30, runner)
        assert all(each.exporter.spans >= 60 for each in contenders if each.exporter)
        for rounds in options.rounds:
            runs = options.runs or max(1, min(60, 1400 // rounds))
            added = measure(contenders, rounds, runs, runner)
            print(f"{rounds} rounds, median of {runs} runs; a bare round takes {added.pop('bare'):.2f} ms")
            for name, cost in added.items():
                print(
                    f"  {name:<24} adds {cost:5.2f} ms  {cost / added['reference stack']:.2f} of the reference"
                )


if __name__ == "__main__":
    main()
