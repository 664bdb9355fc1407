"""A bounded queue that a thread delivers in batches, so that telemetry stays off the hot path."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Generic, TypeVar

from governor.errors import StoreError
from governor.telemetry.logs import log
from governor.util.threads import after_fork, start_daemon

T = TypeVar("T")
R = TypeVar("R")

LIMIT = 50_000
BYTE_LIMIT = 256 * 2**20
BATCH = 1_000
BATCH_BYTES = 16 * 2**20
"""A queue that holds a batch, in items or in bytes, is delivered without waiting for the interval."""
INTERVAL = 0.4
"""A step waits in two queues, and must reach the store within a second."""
RETRY_INTERVAL = 1.0
FORCED_FLUSH_SECONDS = 20.0
"""The longest that a forced flush waits for one batch."""
IDLE_ROUNDS = 5
SLOW_ITEM_SECONDS = 0.01
"""A receiver that takes this long for one item is not waited for."""
BRIEF_WAIT_SECONDS = 0.25
QUICK_SECONDS = 0.05
LONG_WAITS = 2
"""After this many brief waits that were not quick, or one that ran out, there is none until a batch is quick."""


class BatchQueue(Generic[T]):
    """A batch that meets a `StoreError` is kept and sent again. Whatever is dropped is counted and logged."""

    def __init__(self, name: str, deliver: Callable[[list[T]], object], max_wait: float) -> None:
        """`max_wait` is the longest that the end of a run waits for its items."""
        self._name, self._deliver, self._max_wait = name, deliver, max_wait
        self.limit, self.byte_limit = LIMIT, BYTE_LIMIT
        self._reset()
        after_fork(self, BatchQueue._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._queue: deque[T] = deque()
        """An item stays here until it is delivered."""
        self._sizes: deque[int] = deque()
        self._bytes = self._done = self._tries = self._failed_try = self._long_waits = 0
        self._flush_requested = self._failing = self._slow = self._has_thread = False
        self.dropped = self._reported = 0

    def put(self, item: T, size: int, *, essential: bool = False) -> None:
        """`size` is about how many bytes the item keeps alive. A tenth more room is kept for `essential` items."""
        room = 1.1 if essential else 1
        with self._lock:
            count = len(self._queue)
            if count < self.limit * room and self._bytes < self.byte_limit * room:
                self._queue.append(item)
                self._sizes.append(size)
                self._bytes += size
                if not self._has_thread:
                    start_daemon(self._name, self._work)
                    self._has_thread = True
                elif self._bytes - size < BATCH_BYTES <= self._bytes:
                    self._changed.notify_all()
                return
            first, self.dropped = self.dropped == self._reported, self.dropped + 1
        if first:
            log.error("The buffer of %d %s is full. New ones are dropped and counted.", count, self._name)

    def put_all(self, items: Sequence[T], sizes: Sequence[int]) -> None:
        """As `put` for each."""
        with self._lock:
            after = self._bytes + sum(sizes)
            fits = len(self._queue) + len(items) <= self.limit and after < min(BATCH_BYTES, self.byte_limit)
            if fits and self._has_thread:
                self._queue += items
                self._sizes += sizes
                self._bytes = after
                return
        for item, size in zip(items, sizes, strict=True):
            self.put(item, size)

    def flush(self, *, force: bool = False) -> None:
        """Wait until what is queued now is delivered. Only `force` waits for a receiver that is slow or failing."""
        with self._changed:
            if not self._wait_for_queued(self._max_wait, force=force):
                self._slow = True

    def flush_briefly(self) -> None:
        """Have what is queued now delivered, and wait for that only if the receiver has been quick."""
        with self._changed:
            began = time.monotonic()
            self._wait_for_queued(BRIEF_WAIT_SECONDS if self._long_waits < LONG_WAITS else 0, force=False)
            if (waited := time.monotonic() - began) > QUICK_SECONDS:
                self._long_waits += LONG_WAITS if waited >= BRIEF_WAIT_SECONDS else 1

    def drop_all(self) -> None:
        """Drop what a last flush has left."""
        with self._changed:
            self.dropped += len(self._queue)
            self._done += len(self._queue)
            self._queue, self._sizes, self._bytes, self._failing = deque(), deque(), 0, False
        self._report()

    def _wait_for_queued(self, seconds: float, *, force: bool) -> bool:
        """Returns false if the time ran out."""
        target, tries = self._done + len(self._queue), self._tries
        deadline = time.monotonic() + (0 if self._slow else seconds)
        # A try that was already under way may have begun before the receiver came back.
        while self._done < target and self._failed_try <= tries and (force or not self._failing):
            self._flush_requested = True
            self._changed.notify_all()
            if not self._wait_for_batch(FORCED_FLUSH_SECONDS if force else deadline - time.monotonic()):
                return False
        return True

    def _wait_for_batch(self, seconds: float) -> bool:
        before = self._done, self._failed_try
        return self._changed.wait_for(lambda: (self._done, self._failed_try) != before, seconds)

    def _is_due(self) -> bool:
        has_batch = len(self._queue) >= BATCH or self._bytes >= BATCH_BYTES
        return self._flush_requested or (has_batch and not self._failing)

    def _work(self) -> None:
        idle = 0
        while True:
            with self._changed:
                self._changed.wait_for(self._is_due, RETRY_INTERVAL if self._failing else INTERVAL)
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
        began, cpu, failing, lost = time.monotonic(), time.thread_time(), False, 0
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
                    self._bytes -= self._sizes.popleft()
                self._done += len(batch)
            self._failing, self.dropped = failing, self.dropped + lost
            seconds = time.monotonic() - began
            self._slow = seconds > max(SLOW_ITEM_SECONDS * len(batch), self._max_wait / 5)
            if seconds - (time.thread_time() - cpu) <= QUICK_SECONDS:
                self._long_waits = 0
            caught_up = not failing and len(queue) <= self.limit // 2 and self._bytes <= self.byte_limit // 2
            self._changed.notify_all()
        if caught_up:
            self._report()

    def _report(self) -> None:
        with self._changed:
            dropped, self._reported = self.dropped - self._reported, self.dropped
        if dropped:
            log.error("%d %s were dropped, %d in all.", dropped, self._name, self._reported)


def handle_each(handle: Callable[[T], R], problem: str, batch: Iterable[T]) -> list[R]:
    """The results for the items that do not raise, so that one that fails does not lose the others."""
    results, errors = [], []
    for item in batch:
        try:
            results.append(handle(item))
        except Exception as error:
            errors.append(error)
    if errors:
        log.warning("%d %s: %r", len(errors), problem, errors[0])
    return results
