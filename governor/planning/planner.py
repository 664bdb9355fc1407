"""`gov.planner`: the protocol's macros split a request, a model writes the steps, and code checks them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from governor.adapter import ASYNC, NOTHING, SCOPES, SYNC, Driver, registry, run_sync
from governor.engine.run import Run
from governor.engine.runtime import EngineRuntime
from governor.errors import PlanError, PlanProblem, ProtocolError
from governor.plan_format.reader import read_plan
from governor.plan_format.writer import write_plan
from governor.planning import prompts
from governor.planning.catalog import catalog
from governor.planning.execution.checkpoint import last_unfinished_plan, load_value
from governor.planning.host import PlanHost
from governor.planning.limits import is_operation_allowed
from governor.planning.validation import ValuesOrNames, validate_plan
from governor.protocol.model import Macro
from governor.telemetry.logs import log
from governor.util.error_text import shorten
from governor.util.formatting import format_usd

if TYPE_CHECKING:
    from langgraph.store.base import BaseStore

MAX_PLAN_TOKENS = 4096
MAX_MEMORY_KEYS = 100


@dataclass
class PlanningContext:
    """What a plan can start from."""

    inputs: ValuesOrNames
    memory: Mapping[str, Any]
    shares_run: bool
    """The plan is made inside a run, and so will be executed on what that has left."""
    produced: Mapping[str, Any] = field(default_factory=dict)
    finished: Collection[str] = ()
    notes: list[str] = field(default_factory=list)
    spent_before: Decimal = Decimal(0)
    """By the run that the plan will resume."""

    def spent(self, run: Run) -> Decimal:
        return max(self.spent_before, run.ledger.spent().usd if self.shares_run else Decimal(0))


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
        planning = run.protocol.config.planning
        macro = next((each for each in planning.macros if re.search(each.match, request)), None)
        messages = prompt = self._prompt(run, request, macro, context)
        for _ in range(planning.max_repairs + 1):
            text = await self._ask(messages, driver)
            if (missing := prompts.missing_context(text)) is not None:
                detail = f": {missing}." if missing else "."
                raise PlanError(f"The model answered insufficient_context{detail} Give it what it lacks.")
            try:
                return await driver.blocking(self._check, run, text, context)
            except PlanError as error:
                problems, messages = error.problems, [*prompt, *prompts.repair_messages(text, error)]
        if macro and macro.plan:
            log.warning("run %s: the model's plan was rejected, so the macro's stored plan is tried", run.id)
            try:
                return await driver.blocking(self._check, run, macro.plan, context)
            except PlanError as error:
                problems += tuple(PlanProblem(f"The macro's stored plan: {each}") for each in error.problems)
        raise PlanError(*problems)

    def _check(self, run: Run, text: str, context: PlanningContext) -> str:
        plan = read_plan(text)
        validate_plan(
            plan,
            self._signatures,
            inputs=context.inputs,
            memory=context.memory,
            produced=context.produced,
            finished=context.finished,
            protocol=run.protocol.config if run.protocol.enforces else None,
            spent=context.spent(run),
        )
        return write_plan(plan)

    def _prompt(
        self, run: Run, request: str, macro: Macro | None, context: PlanningContext
    ) -> list[tuple[str, str]]:
        protocol, enforces = run.protocol.config, run.protocol.enforces
        offered = {
            name: each
            for name, each in self._signatures.items()
            if not enforces or is_operation_allowed(protocol, name)
        }
        values = context.inputs if isinstance(context.inputs, Mapping) else {}
        values = {**values, **{f"memory.{key}": value for key, value in context.memory.items()}}
        inputs = {f"{{{name}}}": "" for name in context.inputs}
        inputs |= {f"{{{name}}}": prompts.describe_value(value) for name, value in values.items()}
        notes = [f"At most {protocol.planning.max_steps} steps."] if enforces else []
        prices = {name: protocol.tool_pool(name).cost_per_call for name in offered}
        if enforces and protocol.budget.total is not None and any(prices.values()):
            listed = ", ".join(f"{name} {format_usd(price)}" for name, price in prices.items() if price)
            left = format_usd(protocol.budget.total - context.spent(run))
            notes.append(f"Budget: {left}. One call costs: {listed}.")
        if macro and macro.tasks:
            notes.append(f"Write the steps for each of these tasks, in one graph: {', '.join(macro.tasks)}.")
        return prompts.planning_messages(request, offered, inputs, notes=[*notes, *context.notes])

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
            gave = f", and gave {name}: {prompts.describe_value(produced[name])}" if name in produced else ""
            context.notes.append(f"Step {each.step} ({each.operation}) finished{gave}.")
        if header.failure:
            context.notes.append(f"Step {header.failed} failed: {shorten(header.failure.message, 500)}")
        context.notes.append("Plan only what is left. Use the finished steps' outputs by name, as inputs.")
