"""Governed CPU over bare CPU, on large results, a long history, many concurrent runs and a real client.

    python -m benchmarks.payloads [text json history dicts concurrent client] [--samples 10] [--store URL]

The agent, the protocol and the tracer are those of `benchmarks.overhead`. Bare and governed each have a
process, and take turns on the same content, which is new in each sample and is made before the clock starts.
CPU is counted on all threads, until spans and records are delivered.
"""

import argparse
import asyncio
import os
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from multiprocessing import Pipe, Process
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, convert_to_openai_messages
from langchain_core.tools import StructuredTool, tool
from langchain_openai import ChatOpenAI
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from benchmarks.overhead import PROTOCOL, Counting, look_up
from governor import Governor
from governor.testing import ScriptedModel, call
from tests.support.providers.reply import Reply
from tests.support.providers.server import MockProvider, Received

MEGABYTE = 1_000_000
ROUNDS, HISTORY, TURNS, CONCURRENT_RUNS, TOOLS = 5, 200, 10, 200, 15
WARM_UP = 2
"""Samples that are not counted."""

Wrap = Callable[[Any], Any]
Work = Callable[[], object]


@cache
def vocabulary() -> list[str]:
    rng = random.Random(0)
    syllables = [first + second for first in "bcdfghlmnprstvw" for second in ("a", "e", "i", "o", "ou", "er")]
    return ["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(5000)]


def sentence(rng: random.Random) -> str:
    words = rng.choices(vocabulary(), k=rng.randint(6, 18))
    words[rng.randrange(len(words))] = rng.choice([str(rng.randrange(10**5)), f'"{words[0]}",', words[1]])
    return " ".join(words).capitalize() + "."


def prose(rng: random.Random, size: int) -> str:
    """Paragraphs with numbers and quotation marks."""
    parts, length = [], 0
    while length < size:
        parts.append(sentence(rng) + rng.choice([" ", " ", " ", "\n\n"]))
        length += len(parts[-1])
    return "".join(parts)


def rows(rng: random.Random, size: int) -> list[dict[str, Any]]:
    """About `size` bytes of JSON."""
    return [
        {
            "id": f"ord-{rng.randrange(10**8)}",
            "customer": " ".join(rng.choices(vocabulary(), k=2)).title(),
            "total": round(rng.uniform(1, 900), 2),
            "items": rng.randint(1, 9),
            "paid": rng.random() < 0.8,
            "note": sentence(rng) if rng.random() < 0.5 else None,
        }
        for _ in range(size // 160)
    ]


def one_round(messages: list[Any]) -> Any:
    return "Done." if isinstance(messages[-1], ToolMessage) else call("look_up", n=len(messages))


def large_results(wrap: Wrap, name: str, results: list[Any]) -> Work:
    @tool(name)
    def fetch(n: int) -> Any:
        """Fetch a result."""
        return results[n]

    script = [*(call(name, n=n) for n in range(len(results))), "Done."]
    agent = wrap(create_agent(ScriptedModel(script, model="gpt-4o"), [fetch]))
    return lambda: check(agent.invoke({"messages": [("user", "Go.")]}))


def text_results(wrap: Wrap, rng: random.Random) -> Work:
    return large_results(wrap, "read", [prose(rng, MEGABYTE) for _ in range(ROUNDS)])


def json_results(wrap: Wrap, rng: random.Random) -> Work:
    results = [{"n": n, "name": "orders", "rows": rows(rng, MEGABYTE)} for n in range(ROUNDS)]
    return large_results(wrap, "look_up", results)


def long_history(wrap: Wrap, rng: random.Random, as_dicts: bool = False) -> Work:
    """A conversation that this process has not seen goes on for some turns, each with one tool call."""
    history: list[Any] = []
    for n in range(HISTORY // 4):
        call_id = f"call_{rng.getrandbits(64):x}"
        history += [
            HumanMessage(prose(rng, 200)),
            AIMessage("", tool_calls=[{"name": "look_up", "args": {"n": n}, "id": call_id}]),
            ToolMessage(prose(rng, 1500), name="look_up", tool_call_id=call_id),
            AIMessage(prose(rng, 600)),
        ]
    history = convert_to_openai_messages(history) if as_dicts else history
    questions = [prose(rng, 200) for _ in range(TURNS)]
    agent = wrap(create_agent(ScriptedModel(one_round, model="gpt-4o"), [look_up]))

    def converse() -> None:
        for question in questions:
            given = [dict(each) for each in history] if as_dicts else history
            answer = check(agent.invoke({"messages": [*given, {"role": "user", "content": question}]}))
            added = answer["messages"][len(history) :]
            history.extend(convert_to_openai_messages(added) if as_dicts else added)

    return converse


def concurrent_runs(wrap: Wrap, rng: random.Random) -> Work:
    async def reply(messages: list[Any]) -> Any:
        await asyncio.sleep(0.01)
        return "Done." if len(messages) > 4 else call("look_up", n=rng.randrange(10**6))

    agent = wrap(create_agent(ScriptedModel(reply, model="gpt-4o"), [look_up]))
    inputs = [{"messages": [("user", prose(rng, 200))]} for _ in range(CONCURRENT_RUNS)]

    async def run_all() -> None:
        for result in await asyncio.gather(*map(agent.ainvoke, inputs)):
            check(result)

    return lambda: asyncio.run(run_all())


def real_client(wrap: Wrap, rng: random.Random) -> Work:
    """OpenAI's client on the mock provider, with a long system prompt, many tools and results of 1 KB."""

    def new_tool(number: int) -> StructuredTool:
        fixed = random.Random(number)  # A definition that changed would be refused.
        names = fixed.sample(vocabulary(), 5)
        fields = {name: {"type": "string", "description": sentence(fixed)} for name in names}
        schema = {"type": "object", "properties": {"n": {"type": "integer"}, **fields}}
        return StructuredTool(
            name=f"tool_{number}" if number else "look_up",
            description=prose(fixed, 200),
            args_schema=schema,
            func=lambda n: results.pop(),
        )

    results = [
        {"n": n, "name": "orders", "rows": rows(rng, 1000)} for _ in range(TURNS) for n in range(ROUNDS)
    ]
    results.reverse()
    model, tools = ChatOpenAI(model="gpt-4o", api_key="none"), list(map(new_tool, range(TOOLS)))
    agent = wrap(create_agent(model, tools, system_prompt=prose(rng, 5000)))
    inputs = [{"messages": [("user", prose(rng, 200))]} for _ in range(TURNS)]
    return lambda: [check(agent.invoke(each)) for each in inputs]


def provider_reply(request: Received) -> Reply:
    made = sum(message["role"] == "tool" for message in request.body["messages"])
    return Reply(tool=("look_up", {"n": made})) if made < ROUNDS else Reply("Done.")


def check(result: dict[str, Any]) -> dict[str, Any]:
    *_, answer, last = result["messages"]
    assert answer.status == "success" and last.content == "Done.", (answer.content[:300], last.content)
    return result


class Case(NamedTuple):
    title: str
    target: float | None
    prepare: Callable[[Wrap, random.Random], Work]


CASES = {
    "text": Case("1 MB text results", 2.5, text_results),
    "json": Case("1 MB JSON results", 1.5, json_results),
    "history": Case("200 messages of history", 1.8, long_history),
    "dicts": Case("The same, as new dicts", 1.8, lambda wrap, rng: long_history(wrap, rng, as_dicts=True)),
    "concurrent": Case("200 concurrent runs", 1.6, concurrent_runs),
    "client": Case("A real client, 15 tools", None, real_client),
}


@cache
def governor(task: str, store: str | None, provider: TracerProvider) -> Governor:
    """Each case has baselines of its own. `read` has the rules of `look_up`, for a result that is text."""
    warnings.filterwarnings("ignore", ".* matches nothing in this graph")  # No agent has both tools.
    protocol: Any = PROTOCOL | {"task": task}
    rules, prices = protocol["tools"]["look_up"], protocol["budget"]["allocations"]["tool"]
    tools = {"look_up": rules, "read": rules | {"spec": rules["spec"] | {"output": {"type": "string"}}}}
    budget = protocol["budget"] | {"allocations": {"tool": dict.fromkeys(tools, prices["look_up"])}}
    return Governor(protocol | {"tools": tools, "budget": budget}, store=store, tracer_provider=provider)


def contend(governed: bool, store: str | None, orders: Connection) -> None:
    """One contender's process. Each case and seed is answered with its CPU seconds on all threads."""
    provider, exporter = TracerProvider(), Counting()
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=100_000))
    while (order := orders.recv()) is not None:
        name, seed = order
        gov = governor(name, store, provider) if governed else None
        work = CASES[name].prepare(gov.wrap if gov else lambda agent: agent, random.Random(f"{name} {seed}"))
        began, exporter.spans = time.process_time(), 0
        work()
        if gov:
            gov._engine.recorder.flush(force=True)
            provider.force_flush()
            assert exporter.spans >= 4 * ROUNDS
        orders.send(time.process_time() - began)


def report(contenders: list[Connection], name: str, samples: int) -> None:
    totals = dict.fromkeys(contenders, 0.0)
    for seed in range(-WARM_UP, samples):
        for orders in random.sample(contenders, 2):
            orders.send((name, seed))
            totals[orders] += orders.recv() * (seed >= 0)
    case, (bare, governed) = CASES[name], (1000 * each / samples for each in totals.values())
    times = f"bare {bare:.0f} ms, governed {governed:.0f} ms"
    target = f" (target {case.target})" if case.target else ""
    print(f"{case.title:<24} {governed / bare:5.2f}{target}; {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--store", help="by default, a new SQLite file")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    os.environ.pop("GOVERNOR_STORE", None)
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), MockProvider() as provider:
        provider.default, os.environ["OPENAI_BASE_URL"] = provider_reply, f"{provider.url}/v1"
        contenders, processes = [], []
        for governed in (False, True):
            ours, theirs = Pipe()
            contenders.append(ours)
            processes.append(Process(target=contend, args=(governed, options.store, theirs), daemon=True))
            processes[-1].start()
            theirs.close()
        for name in options.cases or CASES:
            report(contenders, name, options.samples)
        for orders, process in zip(contenders, processes, strict=True):
            orders.send(None)
            process.join()


if __name__ == "__main__":
    main()
