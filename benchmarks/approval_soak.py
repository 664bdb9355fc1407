"""Approvals that several processes resume at once while workers are killed, on SQLite and on a Redis of its own.

    python -m benchmarks.approval_soak [--approvals 10000] [--processes 3] [STORE ...]

One process asks for each approval, on a thread of its own. All the workers then resume that thread together.
A worker is killed with SIGKILL at random moments and inside some calls, and its successor resumes the same thread.
The tool counts its effects in shared memory, which outlives a killed worker. Exits with 1 if an effect was
repeated, or if a thread is unfinished or does not say what happened.
"""

import argparse
import contextlib
import gc
import logging
import multiprocessing
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command

import governor_langchain.adapter  # noqa: F401  Before the forks, so that no new worker has to import it.
from governor import Governor, ResumeConflict, StepFailed
from governor.engine import run_lock
from tests.support.redis import RedisServer

FORK = multiprocessing.get_context("fork")
PROTOCOL = {"task": "soak", "tools": {"refund": {"constraints": {"approval": True}}}}
APPROVE: Command[Any] = Command(resume={"decisions": [{"type": "approve"}]})
LOCK_EXPIRY_SECONDS = 0.25
"""Far below the default. Less time is spent on dead workers, and slow ones are taken over while they live."""
STALL_SECONDS = 120


class Order(TypedDict, total=False):
    number: int
    outcome: str


@dataclass
class Result:
    approvals: int
    kills: int
    conflicts: int
    outcomes: Counter[tuple[str, int]]
    """How many threads ended with each outcome and number of effects."""

    @property
    def repeated(self) -> int:
        return sum(threads for (_, effects), threads in self.outcomes.items() if effects > 1)

    @property
    def unexplained(self) -> int:
        right = ("refunded", 1), ("unknown", 0), ("unknown", 1)
        return self.approvals - sum(self.outcomes[each] for each in right)


class ApprovalFleet:
    def __init__(self, url: str, folder: str, approvals: int, processes: int, kill_every: int) -> None:
        self.url, self.checkpoints = url, f"{folder}/checkpoints.db"
        self.approvals, self.kill_every = approvals, kill_every
        # One row for each worker, so that none takes a lock that it could die with.
        self.effects = [FORK.RawArray("B", approvals) for _ in range(processes)]
        self.at, self.conflicts = FORK.RawArray("q", processes), FORK.RawArray("q", processes)
        self.asked = FORK.RawValue("q")

    def graph(self, effect: Callable[[int], None]) -> Any:
        gov = Governor(PROTOCOL, store=self.url)

        @gov.tool
        def refund(number: int) -> str:
            """Refund an order."""
            effect(number)
            return "refunded"

        def work(state: Order) -> Order:
            try:
                return {"outcome": refund.invoke({"number": state["number"]})}
            except StepFailed as failed:
                return {"outcome": "unknown" if "outcome is unknown" in str(failed) else str(failed)}

        return gov.wrap(StateGraph(Order).add_node(work).add_edge(START, "work").compile(self.saver()))

    def saver(self) -> SqliteSaver:
        connection = sqlite3.connect(self.checkpoints, timeout=60, check_same_thread=False)
        connection.execute("PRAGMA synchronous = OFF")  # Processes die here, and the machine does not.
        return SqliteSaver(connection)

    def ask(self) -> None:
        def unapproved(number: int) -> None:
            sys.exit(f"Order {number} was refunded without an approval.")

        graph = self.graph(unapproved)
        for number in range(self.approvals):
            graph.invoke({"number": number}, thread(number))
            self.asked.value = number + 1

    def resume(self, place: int) -> None:
        def effect(number: int) -> None:
            self.effects[place][number] += 1
            if number % self.kill_every == 1 and sum(each[number] for each in self.effects) == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        graph = self.graph(effect)
        for number in range(self.at[place], self.approvals):
            while min(self.at) < number or self.asked.value <= number:
                time.sleep(0.002)
            try:
                graph.invoke(APPROVE, thread(number))
            except ResumeConflict:
                self.conflicts[place] += 1
            self.at[place] = number + 1

    def run(self) -> Result:
        with contextlib.closing((saver := self.saver()).conn):
            saver.setup()
        asker, places = start(self.ask), range(len(self.at))
        workers = [start(self.resume, place) for place in places]
        try:
            kills = self.supervise(asker, workers)
        finally:
            for process in asker, *workers:
                process.kill()
                process.join()
        with contextlib.closing((saver := self.saver()).conn):
            outcomes = Counter(self.outcome(saver, number) for number in range(self.approvals))
        return Result(self.approvals, kills, sum(self.conflicts), outcomes)

    def supervise(self, asker: Any, workers: list[Any]) -> int:
        """Kill workers and replace them until all are through. Returns how many were killed."""
        chance, kills, next_kill = random.Random(0), 0, self.kill_every // 2
        done, progress_at = 0, time.monotonic()
        while done < self.approvals:
            time.sleep(chance.uniform(0.005, 0.03))
            if min(self.at) > done:
                done, progress_at = min(self.at), time.monotonic()
            if asker.exitcode or time.monotonic() - progress_at > STALL_SECONDS:
                raise RuntimeError(f"The soak stalled after {done} approvals.")
            if done >= next_kill:
                chance.choice(workers).kill()
                next_kill += self.kill_every
            for place, worker in enumerate(workers):
                if worker.exitcode == -signal.SIGKILL:
                    kills, workers[place] = kills + 1, start(self.resume, place)
                elif worker.exitcode:
                    raise RuntimeError("A worker failed.")
        return kills

    def outcome(self, saver: SqliteSaver, number: int) -> tuple[str, int]:
        saved = saver.get(thread(number))
        outcome = saved["channel_values"].get("outcome") if saved else None
        return outcome or "unfinished", sum(each[number] for each in self.effects)


def thread(number: int) -> RunnableConfig:
    return {"configurable": {"thread_id": str(number)}}


def start(work: Callable[..., None], *args: int) -> Any:
    def main() -> None:
        gc.freeze()  # The collector would copy all that the parent has imported.
        logging.getLogger("governor").setLevel(logging.CRITICAL)
        run_lock.EXPIRY_SECONDS, run_lock.HEARTBEAT_SECONDS = LOCK_EXPIRY_SECONDS, LOCK_EXPIRY_SECONDS / 5
        work(*args)

    (process := FORK.Process(target=main, daemon=True)).start()
    return process


@contextlib.contextmanager
def store_url(store: str, folder: str) -> Iterator[str]:
    if store == "sqlite":
        yield f"sqlite:///{folder}/governor.db"
    else:
        with RedisServer() as server:
            yield server.url


def soak(store: str, approvals: int, processes: int = 3, kill_every: int = 100) -> Result:
    """Of each `kill_every` approvals, one has a worker killed in its call, and about one at any moment."""
    with tempfile.TemporaryDirectory() as folder, store_url(store, folder) as url:
        return ApprovalFleet(url, folder, approvals, processes, kill_every).run()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stores", nargs="*", default=["sqlite", "redis"], metavar="STORE")
    parser.add_argument("--approvals", type=int, default=10_000)
    parser.add_argument("--processes", type=int, default=3)
    options, failed = parser.parse_args(), False
    if unknown := set(options.stores) - {"sqlite", "redis"}:
        parser.error(f"The stores are sqlite and redis, not {', '.join(unknown)}.")
    for store in options.stores:
        result = soak(store, options.approvals, options.processes)
        print(
            f"{store}: {result.approvals} approvals, {result.kills} workers killed, {result.conflicts} resumes "
            f"refused, {result.repeated} effects repeated, {result.unexplained} threads unexplained"
        )
        for (outcome, effects), threads in result.outcomes.most_common():
            print(f"    {threads:>6} {outcome}, effects: {effects}", flush=True)
        failed |= bool(result.repeated or result.unexplained)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
