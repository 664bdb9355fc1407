"""Background threads through forks and exits. A child has its parent's queues and locks, but no thread."""

import atexit
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

T = TypeVar("T")

_resets: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_closers: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_final_hooks = ExitStack()
_worker_exit: Any = None


def cached_property(compute: Callable[[Any], T]) -> functools.cached_property[T]:
    """Without Python 3.11's class-wide lock, which a child that is forked while a thread holds it waits on forever."""
    descriptor = functools.cached_property(compute)
    vars(descriptor)["lock"] = nullcontext()
    return descriptor


def after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Call `reset(owner)` in each child, for as long as `owner` lives."""
    _resets[owner] = reset


def at_exit(owner: T, close: Callable[[T], None]) -> None:
    """Call `close(owner)` when the process ends, if `owner` lives then. It may be called twice."""
    _closers[owner] = close


def after_closers(hook: Callable[[], object]) -> None:
    """Call `hook` when the interpreter exits, after everything that was registered with `at_exit`."""
    _final_hooks.callback(hook)


def start_daemon(name: str, work: Callable[..., object], *args: object) -> threading.Thread:
    """Start a thread that does not keep the process alive. What it leaves undone is for `at_exit`."""
    global _worker_exit
    # A forked worker of `multiprocessing` skips `atexit`, and forgets the finalizers that it inherits.
    util = sys.modules.get("multiprocessing.util")
    if util is not None and not (_worker_exit and _worker_exit.still_active()):
        _worker_exit = util.Finalize(None, _call_all, [_closers], exitpriority=0)
    thread = threading.Thread(target=work, args=args, name=f"governor-{name}", daemon=True)
    thread.start()
    return thread


def _call_all(hooks: weakref.WeakKeyDictionary[Any, Callable[[Any], None]]) -> None:
    for owner, hook in list(hooks.items()):
        hook(owner)


atexit.register(_final_hooks.close)  # atexit runs its hooks in reverse order
atexit.register(_call_all, _closers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _call_all(_resets))
