"""Finds the top-level run that a governed part of an unwrapped graph or chain is in, and sees it end."""

from __future__ import annotations

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary, ref

from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from governor.adapter import SCOPES, Driver, InvocationHandle, Outcome, Runtime, Scope
from governor_langchain.callbacks.base import GovernorHandler
from governor_langchain.compat.private_api import sync_or_async
from governor_langchain.compat.task import GraphTask, ambient_config, top_level_task
from governor_langchain.control_flow import GraphStop, pause_error, questions_in, stop_error
from governor_langchain.invocation import LangChainInvocation

_roots: dict[UUID, RootRun] = {}
"""By the id of each LangChain run that is in progress."""
_paused: deque[UUID] = deque(maxlen=1024)
"""The latest runs that ended in a pause."""
_latest: WeakValueDictionary[tuple[Runtime, str | None], RootRun] = WeakValueDictionary()
"""By Governor and thread, the root that was the last to take a step there."""


@dataclass(kw_only=True)
class RootInvocation(LangChainInvocation):
    """That of an unwrapped graph or chain."""

    runtime: Runtime
    root: ref[RootRun]

    async def before_open(self, driver: Driver) -> None:
        """A caller may answer inside its loop over a stream, which then cannot end until the answer has."""
        earlier = _latest.get((self.runtime, self.thread)) if self.checkpointed else None
        if earlier is not None and earlier is not self.root():
            await earlier.end_if_paused(driver, self.started_at)

    def on_first_step(self, invocation: InvocationHandle, call: Any) -> None:
        super().on_first_step(invocation, call)
        if invocation.resumable and (root := self.root()) is not None:
            _latest[self.runtime, self.thread] = root


class RootRun:
    def __init__(self, run_id: UUID, name: str, input: Any) -> None:
        self.run_id, self.name, self.input = run_id, name, input
        self.invocations: dict[Runtime, InvocationHandle] = {}
        self.answer: Any = None
        self.interrupts: dict[str, Any] | None = None
        self.continues = False
        """The input of its graph continues a thread. A task knows that only in the first superstep."""
        self._started_at = time.time()
        self._first_tasks: set[str] = set()
        self._supersteps: list[int] = []
        """The first of its graph, and the latest if that is another."""
        self._top_task: GraphTask | None = None
        self._paused_at, self._has_ended = math.inf, False
        self._lock = threading.Lock()

    def note_start(self, input: Any, metadata: Mapping[str, Any]) -> None:
        """A chain inside it starts, which may be its graph or one of that graph's tasks."""
        if (task := top_level_task(metadata)) is None:
            if not self._supersteps:
                self.continues = input is None or isinstance(input, Command)
        elif self.continues:
            if not self._supersteps or task[1] == self._supersteps[0]:
                self._first_tasks.add(task[0])
            self._supersteps[1:] = [task[1]]
        elif not self._supersteps:
            self._supersteps.append(task[1])

    def invocation(self, runtime: Runtime, scope: Scope, config: RunnableConfig) -> InvocationHandle:
        task = GraphTask(config)
        with self._lock:
            if task and not task.graph:
                self._top_task = task
            if runtime not in self.invocations:
                info = RootInvocation.of(
                    config, "invoke_workflow", self.name, input=self.input, runtime=runtime, root=ref(self)
                )
                info.answer = self.answer
                info.checkpointed = bool(task.checkpointer)
                info.resuming = task.resuming or (info.checkpointed and self.continues)
                info.resume_points, info.started_at = self._first_tasks, self._started_at
                info.checkpointer, info.known_tools = task.checkpointer, runtime.tools
                self.invocations[runtime] = runtime.invocation(info, scope)
            return self.invocations[runtime]

    def note_questions(self, questions: Mapping[str, Any]) -> None:
        with self._lock:
            if self.interrupts is None:
                self.interrupts, self._paused_at = {}, time.time()
            self.interrupts.update(questions)

    async def end_if_paused(self, driver: Driver, by: float) -> None:
        """End it as if its caller had stopped reading, if its graph had paused by that time."""
        if self.interrupts is None and self._top_task and self._top_task.is_at_breakpoint():
            self.interrupts, self._paused_at = {}, by
        # A stop is left for its own caller to meet.
        if self._paused_at <= by and not any(
            each.is_open and each.run.stop for each in self.invocations.values()
        ):
            await self.end(driver, GeneratorExit())

    async def end(self, driver: Driver, error: BaseException | None) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._has_ended = True
        if self.interrupts is None and error is None and self._top_task and self._top_task.has_work_left():
            self.interrupts = {}
        if abandoned := isinstance(error, GeneratorExit) and self.interrupts is not None:
            error = None  # The caller stopped reading at the interrupt.
        outcome = Outcome(error=error)
        for runtime, invocation in self.invocations.items():
            if invocation.is_open:
                invocation.interrupts = self.interrupts if error is None else None
                invocation.abandoned, invocation.info.moved_on = abandoned, len(set(self._supersteps)) > 1
                outcome = await runtime.finish(invocation, outcome, driver)
        if outcome.error is not error and not isinstance(error, GraphStop):
            outcome.unwrap()


class RootTracker(GovernorHandler):
    ignore_retriever = ignore_retry = ignore_custom_event = ignore_llm = True

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        outer = _roots.get(kwargs.get("parent_run_id") or run_id)
        root = _roots[run_id] = outer or RootRun(run_id, kwargs.get("name") or "run", inputs)
        root.note_start(inputs, kwargs.get("metadata") or {})
        if isinstance(inputs, Command) and inputs.resume is not None:
            root.answer = inputs.resume

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        self.on_chain_start(serialized, None, run_id=run_id, parent_run_id=kwargs.get("parent_run_id"))

    def on_chat_model_start(self, serialized: Any, messages: Any, **kwargs: Any) -> None:
        """Once a governed tool has stopped the run, a model that is not governed must not continue it."""
        root = _roots.get(kwargs.get("parent_run_id") or kwargs["run_id"])
        for runtime, invocation in list(root.invocations.items()) if root else ():
            scope = SCOPES.get().get(runtime)
            if invocation.is_open and invocation.run.stop and (scope is None or scope.step is None):
                raise stop_error(invocation.run, in_unwrapped_graph=bool(GraphTask(ambient_config())))

    @sync_or_async
    async def on_chain_end(self, driver: Driver, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        root = _roots.pop(run_id, None)
        if root is not None and root.run_id == run_id and root.invocations:
            await root.end(driver, None)

    @sync_or_async
    async def on_chain_error(
        self, driver: Driver, error: BaseException, *, run_id: UUID, **kwargs: Any
    ) -> None:
        if (root := _roots.pop(run_id, None)) is None:
            return
        if (questions := questions_in(error)) is not None:
            _paused.append(run_id)
            if "graph:step" in "".join(kwargs.get("tags") or ()):
                root.note_questions(questions)
        if root.run_id == run_id and root.invocations:
            await root.end(driver, error)

    on_tool_end, on_tool_error = on_chain_end, on_chain_error


@functools.cache
def install() -> None:
    """The hook sees every chain in the process, so it is only installed once something needs it."""
    register_configure_hook(ContextVar("governor_root_tracker", default=RootTracker()), True)  # noqa: B039


def find_root(config: RunnableConfig) -> RootRun | None:
    return _roots.get(_parent_run(config))


def with_root_invocation(runtime: Runtime, scope: Scope, config: RunnableConfig, parent_run: Any) -> Scope:
    """A scope that has no invocation, with that of the unwrapped graph or chain around it, if there is one."""
    parent_run = parent_run or _parent_run(config)
    if (root := _roots.get(parent_run)) is not None:
        return scope._replace(invocation=root.invocation(runtime, scope, config))
    if parent_run in _paused:
        # An async ToolNode does not wait for its calls once one has paused. This one will be made on the resume.
        raise pause_error({})
    return scope


def _parent_run(config: RunnableConfig) -> Any:
    return getattr(config.get("callbacks"), "parent_run_id", None)
