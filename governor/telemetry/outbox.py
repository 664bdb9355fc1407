"""A bounded queue that a thread delivers in batches, so that telemetry stays off the hot path."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from governor.errors import StoreError
from governor.forks import after_fork
from governor.telemetry.logs import log

T = TypeVar("T")

LIMIT = 50_000
BATCH = 1_000
INTERVAL = 0.25
RETRY_INTERVAL = 1.0
INSIST_SECONDS = 10.0
IDLE_ROUNDS = 8
SLOW_ITEM = 0.02
"""Seconds. A receiver that takes this long for one item is not waited for."""


class Outbox(Generic[T]):
    def __init__(self, what: str, deliver: Callable[[list[T]], None], patience: float) -> None:
        """`patience` is the longest that the end of a run waits for its items."""
        self._what, self._deliver, self._patience = what, deliver, patience
        self.limit = LIMIT
        self._reset()
        after_fork(self, Outbox._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[T] = deque()
        self._accepted = self._done = self._rounds = 0
        self._hurry = self._failing = self._slow = False
        self._thread: threading.Thread | None = None
        self.dropped = self._reported = 0

    def put(self, item: T, *, essential: bool = False) -> None:
        with self._changed:
            if len(self._queue) >= self.limit * (2 if essential else 1):
                self.dropped += 1
                return
            self._queue.append(item)
            self._accepted += 1
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="governor-outbox", daemon=True)
                self._thread.start()

    def flush(self, *, insist: bool = False) -> None:
        """Wait until what is queued now is delivered. Only `insist` waits for a receiver that is in trouble."""
        with self._changed:
            target, rounds = self._accepted, self._rounds
            if self._done >= target or (self._failing and not insist):
                return
            self._hurry = True
            self._changed.notify_all()
            if self._slow and not insist:
                return

            def settled() -> bool:
                return self._done >= target or (self._failing and self._rounds > rounds)

            if not self._changed.wait_for(settled, INSIST_SECONDS if insist else self._patience):
                self._slow = True

    def _work(self) -> None:
        idle = 0
        while True:
            with self._changed:
                if self._failing or len(self._queue) < BATCH:
                    self._changed.wait_for(lambda: self._hurry, RETRY_INTERVAL if self._failing else INTERVAL)
                batch = [self._queue.popleft() for _ in range(min(BATCH, len(self._queue)))]
                self._hurry = self._hurry and bool(self._queue) and not self._failing
                idle = 0 if batch else idle + 1
                if idle >= IDLE_ROUNDS:
                    self._thread = None
                    return
            if batch:
                self._send(batch)

    def _send(self, batch: list[T]) -> None:
        began, failing = time.monotonic(), False
        try:
            self._deliver(batch)
        except StoreError as error:
            failing = True
            if not self._failing:
                log.warning("The %s cannot be stored for now, and wait in memory: %s", self._what, error)
        except Exception:
            log.exception("%d %s could not be delivered", len(batch), self._what)
        with self._changed:
            if failing:
                self._queue.extendleft(reversed(batch))
            else:
                self._done += len(batch)
            self._failing, self._rounds = failing, self._rounds + 1
            self._slow = time.monotonic() - began > max(SLOW_ITEM * len(batch), self._patience / 2)
            dropped, self._reported = self.dropped - self._reported, self.dropped
            self._changed.notify_all()
        if dropped:
            log.error("%d %s were dropped from a full buffer, %d in all", dropped, self._what, self.dropped)
