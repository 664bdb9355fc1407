"""How long `gov.why` takes on Redis, beside a bare HGETALL of the same run.

    python -m benchmarks.why_speed [--steps 100 1000 10000 100000]

The run is a real agent's round, copied to the length wanted. Its first result deviates, so the path is as long as
the run, and one call in a hundred fails and is corrected.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from functools import partial

import redis
from langchain.agents import create_agent
from langchain_core.tools import tool

from governor import Governor
from governor.attribution.diagnosis import diagnose
from governor.records import Deviation, RunReport, Step
from governor.stores import open_store
from governor.stores.base import RunWrite
from governor.testing import ScriptedModel, call
from tests.support.redis import RedisServer

FEW_ROWS = Deviation(kind="rows", strength=0.8, message="3 rows; usually 55 to 70")
ERROR = Deviation(kind="error", strength=0.7, message="its result reads as an error")


@tool
def look_up(n: int) -> dict[str, int]:
    """Look up a record."""
    return {"n": n}


def sample() -> RunReport:
    gov = Governor(store="memory://")
    model = ScriptedModel([call("look_up", n=1), call("look_up", n=2), "Done."])
    gov.wrap(create_agent(model, [look_up])).invoke({"messages": [("user", "Go.")]})
    return gov.report("last")


def repeat_steps(report: RunReport, count: int) -> Iterator[Step]:
    def shift_id(step_id: str, by: int) -> str:
        name, _, number = step_id.rpartition("#")
        return f"{name}#{int(number) + by}"

    yield from report.steps[:4]
    for by in range(count // 4 - 1):
        for step in report.steps[4:8]:
            number = step.number + 4 * by
            found = (FEW_ROWS,) if by == 0 else (ERROR,) if by % 100 == 1 else ()
            yield step.model_copy(
                update={
                    "id": shift_id(step.id, by),
                    "number": number,
                    "parent": step.parent and shift_id(step.parent, by),
                    "upstream": tuple(shift_id(each, by) for each in step.upstream),
                    "input_hash": f"sha256:{number:064x}",
                    "span_id": f"{count:08x}{number:08x}",
                    "deviations": found if step.kind == "tool" else (),
                }
            )


def best_times(functions: list[Callable[[], object]], times: int) -> list[float]:
    """The best time of each, taken in turns."""
    best = [float("inf")] * len(functions)
    for _ in range(times):
        for at, function in enumerate(functions):
            gc.collect()
            began = time.perf_counter()
            function()
            best[at] = min(best[at], time.perf_counter() - began)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 1_000, 10_000, 100_000])
    report = sample()
    print(
        f"{'steps':>8} {'HGETALL ms':>11} {'why ms':>9} {'ratio':>6} {'µs a step':>10} {'of it diagnosis':>16}"
    )
    with RedisServer() as server:
        gov, store = Governor(store=server.url), open_store(server.url)
        client = redis.from_url(server.url, socket_timeout=None)
        for count in parser.parse_args().steps:
            name, steps = f"run-{count}", list(repeat_steps(report, count))
            summary = report.model_copy(update={"id": name, "step_count": len(steps), "steps": ()})
            store.write([RunWrite(summary, steps, 3600)])
            assert gov.why(name).suspects[0].step.id == "look_up#2"
            functions = [partial(client.hgetall, f"attribution:exec_{name}"), partial(gov.why, name)]
            bare, why, diagnosis = best_times(
                [*functions, partial(diagnose, gov.report(name))], max(2, 3_000 // count)
            )
            print(
                f"{count:>8,} {1e3 * bare:>11.1f} {1e3 * why:>9.1f} {why / bare:>6.2f} "
                f"{1e6 * why / count:>10.1f} {1e6 * diagnosis / count:>16.1f}"
            )


if __name__ == "__main__":
    main()
