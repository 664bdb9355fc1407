"""Runs steps on LangGraph, each as soon as the steps that it needs have finished.

Nodes would wait for their superstep, and a task for each step would cost time with the square of their number.
So the graph's tasks are lanes, as many as there is work for at once, and each takes one ready step after another.
"""

import asyncio
import copy
import queue
from collections.abc import Awaitable, Callable, Collection, Mapping
from graphlib import TopologicalSorter
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.store.base import BaseStore

from governor.engine.drivers import SYNC, Driver, Outcome, finish

MOST_LANES = 256
_KEY = "__governor_lanes"

Take = Callable[[str], Awaitable[bool]]
"""Takes a step, and says whether those that need it may start."""


async def run_in_lanes(
    needs: Mapping[str, Collection[str]], take: Take, driver: Driver, store: BaseStore | None
) -> None:
    graph: Any = copy.copy(_graph if driver is SYNC else _agraph)
    graph.name, graph.store, graph.checkpointer = "plan", store, False
    lanes = _Lanes(needs, take, driver)
    config: RunnableConfig = {"configurable": {_KEY: lanes}, "max_concurrency": MOST_LANES + 1}
    if driver is SYNC:
        graph.invoke({}, config)
    else:
        await graph.ainvoke({}, config)
    lanes.outcome.unwrap()


class _Lanes:
    def __init__(self, needs: Mapping[str, Collection[str]], take: Take, driver: Driver) -> None:
        self._order, self._take, self._driver = TopologicalSorter(needs), take, driver
        kind: Any = queue.SimpleQueue if driver is SYNC else asyncio.Queue
        self._ready, self._ended = kind(), kind()
        self._open = True
        self.outcome = Outcome()

    async def direct(self, new_lane: Callable[[], Any]) -> list[Any]:
        lanes: list[Any] = []
        busy = 0
        self._order.prepare()
        try:
            while True:
                for step in self._order.get_ready():
                    self._ready.put_nowait(step)
                    busy += 1
                    if len(lanes) < min(busy, MOST_LANES):
                        lanes.append(new_lane())
                if not busy:
                    return lanes
                step, finished = await self._next(self._ended)
                busy -= 1
                if finished:
                    self._order.done(step)
        finally:
            self._open = False
            for _ in range(len(lanes) + 1):  # One more, in case an interrupt came as it was being made.
                self._ready.put_nowait(None)

    async def lane(self) -> None:
        while (step := await self._next(self._ready)) is not None:
            finished = False
            try:
                finished = self._open and await self._take(step)
            except BaseException as error:
                self._open, self.outcome = False, Outcome(error=error)
            self._ended.put_nowait((step, finished))

    async def _next(self, source: Any) -> Any:
        return source.get() if self._driver is SYNC else await source.get()


def _current() -> _Lanes:
    lanes: _Lanes = get_config()["configurable"][_KEY]
    return lanes


@task(name="lane")
def _lane() -> None:
    finish(_current().lane())


@task(name="lane")
async def _alane() -> None:
    await _current().lane()


@entrypoint()
def _graph(_: Any) -> None:
    for lane in finish(_current().direct(_lane)):
        lane.result()


@entrypoint()
async def _agraph(_: Any) -> None:
    for lane in await _current().direct(_alane):
        await lane
