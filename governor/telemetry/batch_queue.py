"""A bounded queue that a thread delivers in batches, so that telemetry stays off the hot path."""

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

from governor.errors import StoreError
from governor.telemetry.logs import log
from governor.util.threads import after_fork, start_daemon

T = TypeVar("T")

LIMIT = 50_000
BATCH = 1_000
INTERVAL = 0.25
RETRY_INTERVAL = 1.0
FORCED_FLUSH_SECONDS = 20.0
"""The longest that a forced flush waits for one batch."""
IDLE_ROUNDS = 8
SLOW_ITEM_SECONDS = 0.01
"""A receiver that takes this long for one item is not waited for."""


class BatchQueue(Generic[T]):
    """A batch that meets a `StoreError` is kept and sent again. Whatever is dropped is counted and logged."""

    def __init__(self, name: str, deliver: Callable[[list[T]], None], max_wait: float) -> None:
        """`max_wait` is the longest that the end of a run waits for its items."""
        self._name, self._deliver, self._max_wait = name, deliver, max_wait
        self.limit = LIMIT
        self._reset()
        after_fork(self, BatchQueue._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[T] = deque()
        """An item stays here until it is delivered."""
        self._done = self._tries = self._failed_try = 0
        self._flush_requested = self._failing = self._slow = self._has_thread = False
        self.dropped = self._reported = 0

    def put(self, item: T, *, essential: bool = False) -> None:
        """A tenth more room is kept for `essential` items."""
        with self._lock:
            if len(self._queue) < self.limit + (self.limit // 10 if essential else 0):
                self._queue.append(item)
                if not self._has_thread:
                    start_daemon(self._name, self._work)
                    self._has_thread = True
                return
            first, self.dropped = self.dropped == self._reported, self.dropped + 1
        if first:
            log.error(
                "The buffer of %d %s is full. New ones are dropped and counted.", self.limit, self._name
            )

    def flush(self, *, force: bool = False) -> None:
        """Wait until what is queued now is delivered. Only `force` waits for a receiver that is slow or failing."""
        with self._changed:
            target, tries = self._done + len(self._queue), self._tries
            if not self._queue or (self._failing and not force):
                return
            deadline = time.monotonic() + (0 if self._slow else self._max_wait)
            # A try that was already under way may have begun before the receiver came back.
            while self._done < target and self._failed_try <= tries:
                self._flush_requested = True
                self._changed.notify_all()
                if not self._wait_for_batch(FORCED_FLUSH_SECONDS if force else deadline - time.monotonic()):
                    self._slow = True
                    return
                if self._failing and not force:
                    return

    def drop_all(self) -> None:
        """Drop what a last flush has left."""
        with self._changed:
            self.dropped += len(self._queue)
            self._done += len(self._queue)
            self._queue, self._failing = deque(), False
        self._report()

    def _wait_for_batch(self, seconds: float) -> bool:
        before = self._done, self._failed_try
        return self._changed.wait_for(lambda: (self._done, self._failed_try) != before, seconds)

    def _work(self) -> None:
        idle = 0
        while True:
            with self._changed:
                if self._failing or len(self._queue) < BATCH:
                    interval = RETRY_INTERVAL if self._failing else INTERVAL
                    self._changed.wait_for(lambda: self._flush_requested, interval)
                self._flush_requested, self._tries = False, self._tries + 1
                queue, batch = self._queue, list(islice(self._queue, BATCH))
                idle = 0 if batch else idle + 1
                if idle >= IDLE_ROUNDS:
                    self._has_thread = False
                    return
            if batch:
                self._send(batch, queue)
                batch.clear()  # Drop references early, to reduce garbage collection.

    def _send(self, batch: list[T], queue: deque[T]) -> None:
        began, failing, lost = time.monotonic(), False, 0
        try:
            self._deliver(batch)
        except StoreError:  # The store client reports it.
            failing = True
        except Exception:
            log.exception("%d %s could not be delivered", lost := len(batch), self._name)
        with self._changed:
            if queue is not self._queue:  # They were dropped meanwhile.
                return
            if failing:
                self._failed_try = self._tries
            else:
                for _ in batch:
                    queue.popleft()
                self._done += len(batch)
            self._failing, self.dropped = failing, self.dropped + lost
            self._slow = time.monotonic() - began > max(SLOW_ITEM_SECONDS * len(batch), self._max_wait / 5)
            caught_up = not failing and len(queue) <= self.limit // 2
            self._changed.notify_all()
        if caught_up:
            self._report()

    def _report(self) -> None:
        with self._changed:
            dropped, self._reported = self.dropped - self._reported, self.dropped
        if dropped:
            log.error("%d %s were dropped, %d in all.", dropped, self._name, self._reported)


def handle_each(handle: Callable[[T], None], problem: str, batch: list[T]) -> None:
    """Deliver a batch item by item, so that one that fails does not lose the others."""
    errors = []
    for item in batch:
        try:
            handle(item)
        except Exception as error:
            errors.append(error)
    if errors:
        log.warning("%d %s: %r", len(errors), problem, errors[0])
