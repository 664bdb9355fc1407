"""The patches that are in place while any replay runs. Each acts only for code that runs inside one."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from governor.adapter import SANDBOX, MethodPatch, Sandbox, registry

_lock = threading.Lock()
_active: set[Sandbox] = set()
_applied: set[tuple[type, str]] = set()
_undo = ExitStack()


@contextmanager
def patched_for(sandbox: Sandbox) -> Iterator[None]:
    """The first replay to start applies the patches, and the last one to end removes them."""
    try:
        with _lock:
            _active.add(sandbox)
            of_framework = registry.primary().replay_patches() if registry.PRIMARY in sys.modules else ()
            for patch in (*_THREAD_PATCHES, *of_framework):
                if (patch.owner, patch.name) not in _applied:
                    _apply(patch)
        yield
    finally:
        with _lock:
            _active.discard(sandbox)
            if not _active:
                _undo.close()
                _applied.clear()


def _apply(patch: MethodPatch) -> None:
    _applied.add((patch.owner, patch.name))
    original = vars(patch.owner)[patch.name]
    setattr(patch.owner, patch.name, replacement := functools.wraps(original)(patch.wrap(original)))

    @_undo.callback
    def restore() -> None:
        if vars(patch.owner)[patch.name] is replacement:  # Otherwise it would remove a later patch too.
            setattr(patch.owner, patch.name, original)


# A thread does not inherit context variables, so a tool that a node calls in one would really run.


def _start_in_sandbox(start: Callable[[threading.Thread], None]) -> Callable[..., None]:
    def patched(thread: threading.Thread) -> None:
        if (sandbox := SANDBOX.get()) and not thread.name.startswith("governor"):
            thread.run = functools.partial(_run_in, sandbox, thread.run)  # type: ignore[method-assign]
        start(thread)

    return patched


def _submit_in_sandbox(submit: Callable[..., Any]) -> Callable[..., Any]:
    def patched(pool: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not (sandbox := SANDBOX.get()):
            return submit(pool, work, *args, **kwargs)
        # A worker that this starts may also serve live runs, so only the work is in the sandbox.
        return _run_in(None, submit, pool, _run_in, sandbox, work, *args, **kwargs)

    return patched


def _run_in(sandbox: Sandbox | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = SANDBOX.set(sandbox)
    try:
        return work(*args, **kwargs)
    finally:
        SANDBOX.reset(token)


_THREAD_PATCHES = (
    MethodPatch(threading.Thread, "start", _start_in_sandbox),
    MethodPatch(ThreadPoolExecutor, "submit", _submit_in_sandbox),
)
