"""Interrupts blocking work from another thread, when its time is up or its caller has gone."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from governor.operations.execution import GRACE
from governor.util.threads import start_daemon

_AGAIN_SECONDS = 0.05


class Cutoff:
    def __init__(self, seconds: float | None) -> None:
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._wake = threading.Event()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def now(self) -> None:
        self._deadline = -math.inf
        self._wake.set()

    def check(self) -> None:
        if self.seconds_left <= 0:
            raise TimeoutError("The statement was cancelled, and nothing was committed")

    @contextmanager
    def watching(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """`interrupt` is never called once the block has ended, when its connection may be another's."""
        done = threading.Event()

        def watch() -> None:
            self._wake.wait(min(self.seconds_left + GRACE, threading.TIMEOUT_MAX))
            while not done.is_set():  # Again and again, since one that comes between two requests is lost.
                with suppress(Exception):
                    interrupt()
                done.wait(_AGAIN_SECONDS)

        watcher = start_daemon("cutoff", watch)
        try:
            yield
        finally:
            done.set()
            self._wake.set()
            watcher.join()
