"""Runs steps on LangGraph, each as soon as the steps that it needs have finished.

Nodes would wait for their superstep, and a task for each step would cost time with the square of their number.
So the graph's tasks are lanes, as many as there is work for at once, and each takes one ready step after another.
"""

import asyncio
import copy
import queue
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.store.base import BaseStore

from governor.util.drivers import SYNC, Driver, Outcome, run_sync

MOST_LANES = 256
_KEY = "__governor_lanes"

Take = Callable[[str], Awaitable[bool]]
"""Takes a step, and says whether those that need it may start."""


@dataclass(slots=True)
class Gate:
    """Lets only so many of its steps be under way at once."""

    room: int
    waiting: deque[str] = field(default_factory=deque)

    def opened(self) -> Iterator[str]:
        while self.room and self.waiting:
            self.room -= 1
            yield self.waiting.popleft()


class Lanes:
    def __init__(
        self, needs: Mapping[str, Collection[str]], gates: Mapping[str, Gate], take: Take, driver: Driver
    ) -> None:
        """`needs` and `gates` are by step."""
        self._order, self._gates, self._take, self._driver = TopologicalSorter(needs), gates, take, driver
        kind: Any = queue.SimpleQueue if driver is SYNC else asyncio.Queue
        self._ready, self._ended = kind(), kind()
        self._open = True
        self._outcome = Outcome()

    async def run(self, store: BaseStore | None) -> None:
        graph: Any = copy.copy(_graph if self._driver is SYNC else _agraph)
        graph.name, graph.store, graph.checkpointer = "plan", store, False
        graph.stream_eager = False  # Else `direct` runs on another thread, where Ctrl-C does not reach it.
        config: RunnableConfig = {"configurable": {_KEY: self}, "max_concurrency": MOST_LANES + 1}
        if self._driver is SYNC:
            graph.invoke({}, config)
        else:
            await graph.ainvoke({}, config)
        self._outcome.unwrap()

    async def direct(self, new_lane: Callable[[], Any]) -> list[Any]:
        lanes: list[Any] = []
        busy, ended = 0, None
        self._order.prepare()
        try:
            while True:
                for step in self._startable(ended):
                    self._ready.put_nowait(step)
                    busy += 1
                    if len(lanes) < min(busy, MOST_LANES):
                        lanes.append(new_lane())
                if not busy:
                    return lanes
                ended, finished = await self._next(self._ended)
                busy -= 1
                if finished:
                    self._order.done(ended)
        finally:
            self._open = False
            for _ in range(len(lanes) + 1):  # One more, in case an interrupt came as it was being made.
                self._ready.put_nowait(None)

    def _startable(self, ended: str | None) -> Iterator[str]:
        if ended is not None and (gate := self._gates.get(ended)) is not None:
            gate.room += 1
            yield from gate.opened()
        for step in self._order.get_ready():
            if (gate := self._gates.get(step)) is None:
                yield step
            else:
                gate.waiting.append(step)
                yield from gate.opened()

    async def lane(self) -> None:
        while (step := await self._next(self._ready)) is not None:
            finished = False
            try:
                finished = self._open and await self._take(step)
            except BaseException as error:
                self._open, self._outcome = False, Outcome(error=error)
            self._ended.put_nowait((step, finished))

    async def _next(self, source: Any) -> Any:
        return source.get() if self._driver is SYNC else await source.get()


def _current() -> Lanes:
    lanes: Lanes = get_config()["configurable"][_KEY]
    return lanes


def _lane() -> None:
    run_sync(_current().lane())


async def _alane() -> None:
    await _current().lane()


# Not as decorators: LangGraph builds a task again at each use unless its function is found under its own name.
_new_lane, _new_alane = task(_lane), task(_alane)


@entrypoint()
def _graph(_: Any) -> None:
    for lane in run_sync(_current().direct(_new_lane)):
        lane.result()


@entrypoint()
async def _agraph(_: Any) -> None:
    for lane in await _current().direct(_new_alane):
        await lane
