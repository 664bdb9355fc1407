"""`with gov.run(...)`: one run around any number of invocations."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextvars import Token
from types import TracebackType
from typing import TYPE_CHECKING, Self

from governor.engine.scope import SCOPES, Scope
from governor.errors import PlanPaused, ProtocolError
from governor.util.drivers import ASYNC

if TYPE_CHECKING:
    from governor.engine.engine import Engine
    from governor.engine.run import Run
    from governor.records import RunReport


class RunBlock:
    """The run begins with the first invocation, so that a resume can bring the run that it continues."""

    def __init__(self, engine: Engine, run_id: str | None, labels: Mapping[str, str]) -> None:
        self._engine, self._labels = engine, labels
        self._named = run_id is not None
        self._id = run_id or engine.runs.new_id()
        self._run: Run | None = None
        self._token: Token[Mapping[Engine, Scope]] | None = None
        self._title = ("invoke_workflow", engine.rulebook.task)
        self._ended = False
        self._lock = threading.Lock()

    @property
    def id(self) -> str:
        return self._id

    @property
    def report(self) -> RunReport:
        return self._join(None, {}, self._title).report()

    def __enter__(self) -> Self:
        if self._token is not None:
            raise ProtocolError("A gov.run() can be entered once. Call gov.run() again for another run.")
        outer = SCOPES.get().get(self._engine)
        if outer is not None and outer.invocation is not None:
            # Inside a governed step, a new run would be a way round that step's budget.
            self._run = outer.invocation.run
            self._id, self._ended = self._run.id, True
        self._token = SCOPES.set(
            {**SCOPES.get(), self._engine: outer if self._ended and outer else Scope(self)}
        )
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave()
        self._end(error)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave()
        await ASYNC.blocking(self._end, error)

    def _join(self, resumed_id: str | None, labels: Mapping[str, str], title: tuple[str, str]) -> Run:
        """The block's run, which is the resumed one if nothing has run in the block yet."""
        with self._lock:
            if self._run is None:
                if resumed_id is not None:
                    self._id = resumed_id
                restore = self._named or resumed_id is not None
                labels = {**labels, **self._labels}
                self._run = self._engine.runs.begin(
                    self._id, labels, title, restore=restore, sure=bool(resumed_id)
                )
            else:
                self._run.labels = {**labels, **self._run.labels}
            return self._run

    def _begin_if_named(self) -> None:
        """Whoever has named a run may ask for it before anything has happened in it."""
        if self._named:
            self._join(None, {}, self._title)

    def _leave(self) -> None:
        assert self._token is not None
        SCOPES.reset(self._token)

    def _end(self, error: BaseException | None) -> None:
        if not self._ended:
            run = self._join(None, {}, self._title)
            self._ended = True
            # A plan says that it waits by raising.
            paused = run.status == "waiting" and (error is None or isinstance(error, PlanPaused))
            self._engine.runs.end(run, error, paused=paused)
