"""`with gov.run(...)`: one run around any number of invocations."""

import asyncio
import sys
import threading
from collections.abc import Mapping
from contextvars import Token
from types import FrameType
from typing import Any, Self, cast

from governor.adapter.calls import RequestCall
from governor.adapter.context import Scope, Stop
from governor.adapter.runtime import SCOPES, Runtime
from governor.engine.hidden_stops import hidden_stop
from governor.engine.run import Run
from governor.engine.run_manager import SANDBOX, RunManager, Title
from governor.errors import GovernorError, PlanPaused, ProtocolError, ResumeConflict, RunStopped
from governor.failures.fault import Fault
from governor.records import Failure, RunReport
from governor.util.drivers import ASYNC, SYNC, run_sync


class RunBlock:
    """What `Governor.run` returns: a context manager, for `with` or `async with`, that can be entered once."""

    def __init__(
        self, runtime: Runtime, runs: RunManager, run_id: str | None, labels: Mapping[str, str]
    ) -> None:
        self._runtime, self._runs, self._labels = runtime, runs, labels
        self._named = run_id is not None
        self._id = run_id or runs.new_id()
        self._run: Run | None = None
        """It starts with the first invocation, so that a resume can bring the run that it continues."""
        self._token: Token[Any] | None = None
        self._title = ("invoke_workflow", runs.engine.policies.current.task)
        self._ended = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stops: list[RunStopped] = []
        """Those raised inside it, where there are functions whose framework may hide them."""
        self._cut_reply: tuple[str, Fault] | None = None
        """The last request of its own that the budget cut short."""
        self._lock = threading.Lock()

    @property
    def id(self) -> str:
        """The run's id. If the block's first invocation is a resume, it becomes that of the resumed run."""
        return self._id

    @property
    def report(self) -> RunReport:
        """The run as it stands."""
        return self._join().report()

    def __enter__(self) -> Self:
        if self._token is not None:
            raise ProtocolError("A gov.run() can be entered once. Call gov.run() again for another run.")
        scope = SCOPES.get().get(self._runtime)
        if scope is not None and scope.invocation is not None:
            # Inside a governed step, a new run would bypass that step's budget.
            self._run = cast(Run, scope.invocation.run)
            self._id, self._ended = self._run.id, True
        elif sandbox := SANDBOX.get():
            self._run, scope = sandbox.run_for(self._runs.engine), Scope()
            self._id, self._ended = self._run.id, True
        else:
            scope, self._loop = Scope(self), asyncio._get_running_loop()
        self._token = SCOPES.set({**SCOPES.get(), self._runtime: scope})
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave()
        self._end(error)
        self._raise_hidden_stop(error, sys._getframe(1))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave()
        await ASYNC.blocking(self._end, error)
        self._raise_hidden_stop(error, sys._getframe(1))

    def _stop_for_cut_reply(self, run: Run, error: BaseException | None) -> Failure | None:
        """Some frameworks raise on a reply that is incomplete."""
        if self._cut_reply is None or not isinstance(error, Exception) or isinstance(error, GovernorError):
            return None
        step, fault = self._cut_reply
        if run.stop is not None or step != run.lineage.last_step:
            return None
        level = run.protocol.level(fault.code)
        failure = Failure(
            code=fault.code, level=level, message=fault.message, step=step, action="stop_and_report"
        )
        run.set_stop(Stop(failure.message, failure, finish=False))
        return failure

    def _join(
        self, resumed_id: str | None = None, labels: Mapping[str, str] = {}, title: Title | None = None
    ) -> Run:
        """The block's run, which is the resumed one if nothing has run in the block yet."""
        with self._lock:
            if self._run is None:
                self._id, resumes = resumed_id or self._id, resumed_id is not None
                labels, title, restore = (
                    {**labels, **self._labels},
                    title or self._title,
                    self._named or resumes,
                )
                self._run = self._runs.start(self._id, labels, title, restore=restore, must_exist=resumes)
            else:
                self._run.labels = {**labels, **self._run.labels}
            return self._run

    def _leave(self) -> None:
        assert self._token is not None
        SCOPES.reset(self._token)

    def _end(self, error: BaseException | None) -> None:
        if self._run is None and isinstance(error, ResumeConflict):
            self._ended = True  # Its id may be that of the run which the other call is continuing.
        elif not self._ended:
            run = self._join()
            self._ended = True
            if run.observations:
                run_sync(run.cancel_observed(SYNC, lambda step: isinstance(step.call, RequestCall)))
            # A plan pauses by raising.
            paused = run.status == "waiting" and (error is None or isinstance(error, PlanPaused))
            if run.status == "waiting":
                self._runs.check_locks(run)
            failure = self._stop_for_cut_reply(run, error)
            self._runs.end(run, error, paused=paused)
            if failure is not None:
                self._stops.append(RunStopped(failure, run.report()))

    def _raise_hidden_stop(self, error: BaseException | None, frame: FrameType) -> None:
        raised, self._stops = self._stops, []
        if (stop := hidden_stop(raised, error, frame)) is not None:
            raise RunStopped(stop.failure, stop.report) from error
