"""Times a sync call. A thread cannot be killed, so the call is made on a worker that the caller can abandon."""

import contextvars
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from governor.util.threads import after_fork, start_daemon

T = TypeVar("T")
_Job = tuple[contextvars.Context, Callable[[], Any], SimpleQueue[Any]]

IDLE_SECONDS = 5.0
"""A worker ends once it has had no call for this long."""
_idle: deque[SimpleQueue[_Job]] = deque()
"""The inboxes of the workers that are free. `ThreadPoolExecutor` would wait for an abandoned one at exit."""


def call_with_timeout(work: Callable[[], T], timeout: float) -> T | None:
    """Returns `None` on a timeout, and leaves `work` running. `work` must not raise."""
    try:
        inbox = _idle.pop()
    except IndexError:
        start_daemon("call", _serve, inbox := SimpleQueue())
    inbox.put((contextvars.copy_context(), work, reply := SimpleQueue[T]()))
    try:
        return reply.get(timeout=max(0.0, timeout))
    except Empty:
        return None


def _serve(inbox: SimpleQueue[_Job]) -> None:
    while True:
        try:
            _run(inbox, *inbox.get(timeout=IDLE_SECONDS))
        except Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:  # A caller has just taken it.
                continue


def _run(
    inbox: SimpleQueue[_Job], context: contextvars.Context, work: Callable[[], T], reply: SimpleQueue[T]
) -> None:
    result = context.run(work)
    _idle.append(inbox)  # first, so that the caller's next call finds it
    reply.put(result)


after_fork(call_with_timeout, lambda _: _idle.clear())
