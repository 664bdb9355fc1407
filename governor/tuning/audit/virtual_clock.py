"""A discrete-event scheduler. Its clock jumps to the next coroutine that is due, so nothing really sleeps."""

import heapq
import itertools
import math
import types
from collections.abc import Coroutine, Generator
from contextvars import Context
from typing import Any, Self

from governor.clock import Clock


class SimulatedTask:
    ended: float | None = None

    def __init__(self, coroutine: Coroutine[Any, Any, None], context: Context) -> None:
        self.coroutine, self.context = coroutine, context
        self.waiters: list[SimulatedTask] = []

    def __await__(self) -> Generator[Self, None, float]:
        """Returns the time at which it ended."""
        if self.ended is None:
            yield self
        assert self.ended is not None
        return self.ended


class VirtualClock(Clock):
    def __init__(self, context: Context) -> None:
        """Each task gets a copy of `context`, so the caller's context variables do not reach it."""
        self._context = context
        self._now = 0.0
        self._due: list[tuple[float, int, SimulatedTask]] = []
        self._order = itertools.count()

    def now(self) -> float:
        return self._now

    @staticmethod
    @types.coroutine
    def until(moment: float) -> Generator[float, None, None]:
        """Sleep until `moment`. Even if that has passed, the other tasks that are due run first."""
        yield moment

    def start(self, coroutine: Coroutine[Any, Any, None]) -> SimulatedTask:
        self._schedule(task := SimulatedTask(coroutine, self._context.copy()), self._now)
        return task

    def run(self, until: float = math.inf) -> None:
        while self._due and self._due[0][0] <= until:
            self._now, _, task = heapq.heappop(self._due)
            try:
                awaited = task.context.run(task.coroutine.send, None)
            except StopIteration:
                task.ended = self._now
                while task.waiters:
                    self._schedule(task.waiters.pop(0), self._now)
                continue
            if isinstance(awaited, SimulatedTask):
                awaited.waiters.append(task)
            else:
                self._schedule(task, awaited)
        if until != math.inf:
            self._now = max(self._now, until)

    def close(self) -> None:
        """Close the tasks that have not ended, each in its own context."""
        unfinished = [task for _, _, task in self._due]
        self._due.clear()
        for task in unfinished:
            unfinished += task.waiters
            task.context.run(task.coroutine.close)

    def _schedule(self, task: SimulatedTask, moment: float) -> None:
        heapq.heappush(self._due, (max(moment, self._now), next(self._order), task))
