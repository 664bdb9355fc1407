"""A pool of workers that runs each step as soon as the steps that it needs have finished."""

import asyncio
import queue
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

from governor.util.drivers import SYNC, Driver

MAX_WORKERS = 256

RunStep = Callable[[str], Awaitable[bool]]
"""Runs a step, and returns whether those that need it may start."""


@dataclass(slots=True)
class StepQueue:
    """Lets only so many of its steps run at once."""

    free_slots: int
    waiting: deque[str] = field(default_factory=deque)

    def admit(self) -> Iterator[str]:
        while self.free_slots and self.waiting:
            self.free_slots -= 1
            yield self.waiting.popleft()


class Scheduler:
    error: BaseException | None = None
    """What a step raised, which stops the others from starting."""

    def __init__(
        self,
        needs: Mapping[str, Collection[str]],
        queues: Mapping[str, StepQueue],
        run_step: RunStep,
        driver: Driver,
    ) -> None:
        """`needs` and `queues` are by step."""
        self._order, self._queues = TopologicalSorter(needs), queues
        self._run_step, self._driver = run_step, driver
        kind: Any = queue.SimpleQueue if driver is SYNC else asyncio.Queue
        self._ready, self._ended = kind(), kind()
        self._open = True
        self.max_workers = MAX_WORKERS

    async def dispatch(self, start_worker: Callable[[], Any]) -> list[Any]:
        """Hand out steps until none is left. `start_worker` runs `work`, and what it returns is collected."""
        workers: list[Any] = []
        busy, ended = 0, None
        self._order.prepare()
        try:
            while True:
                for step in self._startable(ended):
                    self._ready.put_nowait(step)
                    busy += 1
                    if len(workers) < min(busy, self.max_workers):
                        workers.append(start_worker())
                if not busy:
                    return workers
                ended, finished = await self._next(self._ended)
                busy -= 1
                if finished:
                    self._order.done(ended)
        finally:
            self._open = False
            # One more than there are workers, in case an interrupt came as one was being started.
            for _ in range(len(workers) + 1):
                self._ready.put_nowait(None)

    async def work(self) -> None:
        while (step := await self._next(self._ready)) is not None:
            finished = False
            try:
                finished = self._open and await self._run_step(step)
            except BaseException as error:
                self._open, self.error = False, error
            self._ended.put_nowait((step, finished))

    def _startable(self, ended: str | None) -> Iterator[str]:
        if ended is not None and (limited := self._queues.get(ended)) is not None:
            limited.free_slots += 1
            yield from limited.admit()
        for step in self._order.get_ready():
            if (limited := self._queues.get(step)) is None:
                yield step
            else:
                limited.waiting.append(step)
                yield from limited.admit()

    async def _next(self, source: Any) -> Any:
        return source.get() if self._driver is SYNC else await source.get()
