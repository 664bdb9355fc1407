"""A discrete-event scheduler. Its clock jumps to whenever the next coroutine is due, so nothing really sleeps."""

from __future__ import annotations

import heapq
import itertools
import math
import types
from collections.abc import Coroutine, Generator
from contextvars import Context
from typing import Any

from governor.clock import Clock


class SimulatedTask:
    ended: float | None = None

    def __init__(self, work: Coroutine[Any, Any, None], context: Context) -> None:
        self.work, self.context = work, context
        self.waiters: list[SimulatedTask] = []

    def __await__(self) -> Generator[SimulatedTask, None, float]:
        """Returns the moment at which it ended."""
        if self.ended is None:
            yield self
        assert self.ended is not None
        return self.ended


class VirtualClock(Clock):
    def __init__(self, context: Context) -> None:
        """Each task gets a copy of `context`, and so sees nothing of its caller's."""
        self._context = context
        self._now = 0.0
        self._due: list[tuple[float, int, SimulatedTask]] = []
        self._order = itertools.count()

    def now(self) -> float:
        return self._now

    @staticmethod
    @types.coroutine
    def until(moment: float) -> Generator[float, None, None]:
        """Even for a moment that has passed, the tasks that are due go first."""
        yield moment

    def start(self, work: Coroutine[Any, Any, None]) -> SimulatedTask:
        self._wake(task := SimulatedTask(work, self._context.copy()), self._now)
        return task

    def run(self, until: float = math.inf) -> None:
        while self._due and self._due[0][0] <= until:
            self._now, _, task = heapq.heappop(self._due)
            try:
                awaited = task.context.run(task.work.send, None)
            except StopIteration:
                task.ended = self._now
                while task.waiters:
                    self._wake(task.waiters.pop(0), self._now)
                continue
            if isinstance(awaited, SimulatedTask):
                awaited.waiters.append(task)
            else:
                self._wake(task, awaited)
        if until != math.inf:
            self._now = max(self._now, until)

    def close(self) -> None:
        """Close the tasks that have not ended, each in its own context."""
        left = [task for _, _, task in self._due]
        self._due.clear()
        for task in left:
            left += task.waiters
            task.context.run(task.work.close)

    def _wake(self, task: SimulatedTask, moment: float) -> None:
        heapq.heappush(self._due, (max(moment, self._now), next(self._order), task))
