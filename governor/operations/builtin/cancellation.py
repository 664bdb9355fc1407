"""Interrupts blocking work from another thread, when its deadline passes or its caller is cancelled."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from governor.operations.execution import GRACE_SECONDS
from governor.util.threads import start_daemon

_REPEAT_INTERVAL_SECONDS = 0.05


class Canceller:
    """A deadline `seconds` from now, which `cancel` can bring forward."""

    def __init__(self, seconds: float | None) -> None:
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._wake = threading.Event()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def cancel(self) -> None:
        self._deadline = -math.inf
        self._wake.set()

    @contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Call `interrupt` if the deadline passes in the block. Never afterwards: its connection may be reused."""
        done = threading.Event()

        def watch() -> None:
            self._wake.wait(min(self.seconds_left + GRACE_SECONDS, threading.TIMEOUT_MAX))
            while not done.is_set():  # Repeat, since an interrupt between two requests is lost.
                with suppress(Exception):
                    interrupt()
                done.wait(_REPEAT_INTERVAL_SECONDS)

        watcher = start_daemon("canceller", watch)
        try:
            yield
        finally:
            done.set()
            self._wake.set()
            watcher.join()
