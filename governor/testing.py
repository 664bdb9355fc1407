"""For an application's own tests: a scripted model, a clock that never waits, faults, and recorded runs."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from governor.adapter import Call
from governor.api import Governor
from governor.clock import Clock
from governor.engine.interceptor import CallInterceptor, InjectedFault
from governor.errors import ProtocolError
from governor.replay.result import Replay, describe_changes
from governor.replay.runner import ReplayRunner
from governor.replay.saved_run import SavedRun

if TYPE_CHECKING:
    from governor_langchain.testing import ScriptedModel, ScriptedRequest, call

__all__ = ["Delay", "FakeClock", "ScriptedModel", "ScriptedRequest", "assert_replays", "call", "inject"]

if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> Any:
        """The scripted model is LangChain's, and so is imported only when it is used."""
        if name not in __all__:
            raise AttributeError(f"module 'governor.testing' has no attribute {name!r}")
        from governor_langchain import testing

        return getattr(testing, name)


def assert_replays(recording: str | os.PathLike[str], app: Any) -> Replay:
    """Replay the file that `governor export --format recording` wrote, with no store and no network.

    `app` is the governed graph or Runnable, or a plan's operations. It may be called from async code too.
    Raises `AssertionError` unless `app` does what it did then, and `GovernorError` if the file cannot be read.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line.
    saved = SavedRun.from_file(Path(recording))
    replay = ReplayRunner(saved, lambda: app).run()
    problems = [f"  {mark} {text}" if mark else text for mark, text in describe_changes(replay)]
    if replay.stopped:
        problems.append(f"{replay.stopped}.")
    if replay.error and saved.report.status in ("completed", "waiting"):
        problems.append(f"The application raised {replay.error}")
    if problems:
        raise AssertionError(
            "\n".join([f"The application no longer does what {recording} recorded.", *problems])
        )
    return replay


class FakeClock(Clock):
    """For `Governor(clock=...)`. It starts at `now`, in seconds since the epoch, and a sleep moves it at once."""

    def __init__(self, now: float | None = None) -> None:
        self.slept: list[float] = []
        """The seconds of each sleep so far."""
        self._now = time.time() if now is None else now
        self._lock = threading.Lock()

    def now(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        """Move the clock forward. Raises `ProtocolError` for a negative number."""
        if not seconds >= 0:
            raise ProtocolError(f"A clock only moves forward. Give 0 seconds or more, not {seconds}.")
        with self._lock:
            self._now += seconds

    def sleep(self, seconds: float) -> None:
        self.advance(seconds)
        self.slept.append(seconds)

    async def asleep(self, seconds: float) -> None:
        self.sleep(seconds)
        await asyncio.sleep(0)  # Other tasks get their turn, as in a real sleep.


@dataclass(frozen=True)
class Delay:
    """A fault for `inject`: the tool starts this late."""

    seconds: float


@contextmanager
def inject(gov: Governor, tool: str, /, *faults: object) -> Iterator[None]:
    """Within the block, the next attempts at `tool` get `faults`, one each. After those the real tool runs.

    An exception is raised, a `Delay` is waited out, and any other value is the tool's result.
    Raises `ProtocolError` at the end if no attempt got a fault.
    """
    injector = _FaultInjector(tool, faults)
    gov._engine.interceptors.append(injector)
    try:
        yield
    finally:
        gov._engine.interceptors.remove(injector)
    # A misspelt name would otherwise leave a test that passes without having got its fault.
    if faults and len(injector.faults) == len(faults):
        raise ProtocolError(
            f"No fault was injected: this Governor ran no tool named {tool!r} in the block. Check the name. "
            "A tool that your own code calls must be wrapped too, with gov.wrap(tool)."
        )


class _FaultInjector(CallInterceptor):
    def __init__(self, tool: str, faults: tuple[object, ...]) -> None:
        self._tool, self.faults = tool, deque(map(_as_fault, faults))
        self._lock = threading.Lock()

    def before_execute(self, call: Call) -> InjectedFault | None:
        with self._lock:
            return (
                self.faults.popleft()
                if self.faults and (call.kind, call.name) == ("tool", self._tool)
                else None
            )


def _as_fault(fault: object) -> InjectedFault:
    if isinstance(fault, Delay):
        return InjectedFault(delay=fault.seconds)
    if isinstance(fault, type) and issubclass(fault, BaseException):
        fault = fault()
    return InjectedFault(error=fault) if isinstance(fault, BaseException) else InjectedFault(value=fault)
