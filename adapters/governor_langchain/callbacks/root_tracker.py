"""Finds the top-level invocation that a governed part of an unwrapped graph or chain runs in, and its end."""

from __future__ import annotations

import functools
import threading
from collections import deque
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from governor.engine.engine import Engine
from governor.engine.invocation import Invocation
from governor.engine.run_block import RunBlock
from governor.engine.scope import SCOPES
from governor.util.drivers import Driver, Outcome
from governor_langchain.callbacks.base import GovernorHandler, event
from governor_langchain.compat import private_api
from governor_langchain.config import answers_in, opening_for
from governor_langchain.control_flow import Halt, halt, interrupts_in
from governor_langchain.endings import conclude
from governor_langchain.replay.turns import GIVEN

_roots: dict[UUID, Root] = {}
"""By the id of each LangChain run that is under way."""
_paused: deque[UUID] = deque(maxlen=1024)
"""The latest of them that ended in a pause."""


class Root:
    def __init__(self, run_id: UUID, name: str, given: Any) -> None:
        self.run_id, self.name, self.given = run_id, name, given
        self.invocations: dict[Engine, Invocation] = {}
        self.resume: Any = None
        self.interrupts: dict[str, Any] | None = None
        self._top: private_api.Task | None = None
        self._lock = threading.Lock()

    def invocation(self, engine: Engine, block: RunBlock | None, config: RunnableConfig) -> Invocation:
        task = private_api.Task(config)
        with self._lock:
            if task and not task.graph:
                self._top = task
            if engine not in self.invocations:
                opening = opening_for(engine, config, ("invoke_workflow", self.name))
                opening.checkpointed, opening.resuming = bool(task.checkpointer), task.resuming
                opening.notes[GIVEN] = self.given
                opening.answers = answers_in(self.resume, opening.notes)
                self.invocations[engine] = Invocation(engine, block, opening)
            return self.invocations[engine]

    async def end(self, driver: Driver, error: BaseException | None) -> None:
        if self.interrupts is None and error is None and self._top is not None and self._top.has_work_left():
            self.interrupts = {}
        if isinstance(error, GeneratorExit) and self.interrupts is not None:
            error = None  # The caller stopped reading at the interrupt.
        outcome = Outcome(error=error)
        for invocation in self.invocations.values():
            if invocation.is_open:
                invocation.interrupts = self.interrupts if error is None else None
                outcome = await conclude(invocation, outcome, driver)
        if outcome.error is not error and not isinstance(error, Halt):
            outcome.unwrap()


class GovernorRoots(GovernorHandler):
    ignore_retriever = ignore_retry = ignore_custom_event = ignore_llm = True

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        root = _roots.get(kwargs.get("parent_run_id") or run_id) or Root(
            run_id, kwargs.get("name") or "run", inputs
        )
        _roots[run_id] = root
        if isinstance(inputs, Command) and inputs.resume is not None:
            root.resume = inputs.resume

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        self.on_chain_start(serialized, None, run_id=run_id, parent_run_id=kwargs.get("parent_run_id"))

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        """Once a governed tool has stopped the run, a model that is not governed must not carry it on."""
        root = _roots.get(kwargs.get("parent_run_id") or kwargs["run_id"])
        for engine, invocation in list(root.invocations.items()) if root else ():
            scope = SCOPES.get().get(engine)
            if invocation.is_open and invocation.run.stop and (scope is None or scope.attempt is None):
                raise halt(invocation.run, private_api.Task(private_api.ambient_config()), caught=False)

    @event
    async def on_chain_end(self, driver: Driver, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        root = _roots.pop(run_id, None)
        if root is not None and root.run_id == run_id and root.invocations:
            await root.end(driver, None)

    @event
    async def on_chain_error(
        self, driver: Driver, error: BaseException, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if (root := _roots.pop(run_id, None)) is None:
            return
        if (ids := interrupts_in(error)) is not None and "graph:step" in "".join(kwargs.get("tags") or ()):
            root.interrupts = (root.interrupts or {}) | ids
        if ids is not None:
            _paused.append(run_id)
        if root.run_id == run_id and root.invocations:
            await root.end(driver, error)

    on_tool_end, on_tool_error = on_chain_end, on_chain_error


@functools.cache
def track() -> None:
    """The hook sees every chain in the process, so it is only installed once something needs it."""
    register_configure_hook(ContextVar("governor_roots", default=GovernorRoots()), True)  # noqa: B039


def find(config: RunnableConfig, parent_run: UUID | None) -> Root | None:
    return _roots.get(_parent(config, parent_run))


def has_paused(config: RunnableConfig, parent_run: UUID | None) -> bool:
    return (parent := _parent(config, parent_run)) is not None and parent in _paused


def _parent(config: RunnableConfig, given: UUID | None) -> Any:
    return given or getattr(config.get("callbacks"), "parent_run_id", None)
