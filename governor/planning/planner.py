"""`gov.planner`: the protocol's macros split a request, a model writes the steps, and code checks them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from governor.adapter import ASYNC, NOTHING, SCOPES, SYNC, Driver, registry, run_sync
from governor.engine.runtime import EngineRuntime
from governor.errors import PlanError, ProtocolError
from governor.planning.catalog import catalog
from governor.planning.execution.checkpoint import last_unfinished_plan, load_value
from governor.planning.host import PlanHost
from governor.planning.signatures import describe_value
from governor.planning.writing import PlanningContext, PlanWriter
from governor.util.error_text import shorten

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

MAX_PLAN_TOKENS = 4096
MAX_MEMORY_KEYS = 100


class Planner:
    """Writes plans for `Governor.execute`. Get one from `Governor.planner`."""

    def __init__(self, runtime: EngineRuntime, model: Any, operations: Any) -> None:
        self._runtime, self._signatures = runtime, catalog(operations).signatures
        if not self._signatures:
            raise ProtocolError("A planner needs at least one operation.")
        self._host: PlanHost = registry.primary().plan_host()
        self._ask = self._host.planning_model(runtime, model, MAX_PLAN_TOKENS)

    def plan(
        self,
        request: str,
        inputs: Mapping[str, Any] | Collection[str] | None = None,
        *,
        memory: BaseStore | None = None,
        namespace: tuple[str, ...] = ("memory",),
        resume: str | None = None,
    ) -> str:
        """Return a checked plan for `request`, in DOT. Raises `PlanError` if the model writes no valid one.

        `inputs`, `memory` and `namespace` are what `execute` will get. The model sees names and types, never
        values. `resume` is the id of a run whose plan failed: the new plan continues from what has finished.
        """
        return run_sync(self._plan(SYNC, request, inputs, memory, namespace, resume))

    async def aplan(
        self,
        request: str,
        inputs: Mapping[str, Any] | Collection[str] | None = None,
        *,
        memory: BaseStore | None = None,
        namespace: tuple[str, ...] = ("memory",),
        resume: str | None = None,
    ) -> str:
        """`plan` for async code."""
        return await self._plan(ASYNC, request, inputs, memory, namespace, resume)

    async def _plan(
        self, driver: Driver, request: str, inputs: Any, memory: Any, namespace: Any, resume: str | None
    ) -> str:
        if not isinstance(request, str) or not request.strip():
            raise PlanError("A request is text that says what is wanted.")
        if isinstance(inputs, str):
            raise PlanError("`inputs` is a dict of values by name, or a list of names.")
        namespace = (namespace,) if isinstance(namespace, str) else tuple(namespace or ())
        remembered = await self._host.read_memory(memory, namespace, MAX_MEMORY_KEYS, driver)
        context = PlanningContext(inputs or (), remembered, self._runtime in SCOPES.get())
        if resume is not None:
            await driver.blocking(self._add_earlier_plan, resume, context)

        def body(request: str) -> Any:
            writing = self._write(driver, request, context)
            return run_sync(writing) if driver is SYNC else writing

        # One step around the model calls makes them one run, or a part of the run that they are made in.
        dot = await self._host.as_step(self._runtime, "planner", request, body, driver)
        if not isinstance(dot, str):
            raise PlanError("The protocol ended the run before there was a plan.")
        return dot

    async def _write(self, driver: Driver, request: str, context: PlanningContext) -> str:
        run = self._runtime.current_run()
        assert run is not None
        macros = run.protocol.config.planning.macros
        macro = next((each for each in macros if re.search(each.match, request)), None)
        writer = PlanWriter(run, request, context, self._signatures, macro)
        return await writer.write(self._ask, driver)

    def _add_earlier_plan(self, run_id: str, context: PlanningContext) -> None:
        engine = self._runtime.engine
        engine.recorder.flush_records(force=True)
        run_id, header, finished = last_unfinished_plan(engine.store, run_id)
        values = {each.output: load_value(each.value) for each in finished if each.output}
        context.produced = produced = {name: value for name, value in values.items() if value is not NOTHING}
        context.inputs = context.inputs or tuple(header.inputs)
        context.finished = {each.key for each in finished}
        if summary := engine.store.summary(run_id):
            context.spent_before = summary.spent.usd
        context.notes.append(f"This plan was tried:\n{header.dot.strip()}")
        for each in finished:
            name = each.output or ""
            gave = f", and gave {name}: {describe_value(produced[name])}" if name in produced else ""
            context.notes.append(f"Step {each.step} ({each.operation}) finished{gave}.")
        if header.failure:
            context.notes.append(f"Step {header.failed} failed: {shorten(header.failure.message, 500)}")
        context.notes.append("Plan only what is left. Use the finished steps' outputs by name, as inputs.")
