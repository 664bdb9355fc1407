"""`gov.planner`: the protocol's macros split a request, a model writes the steps, and code checks them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.runnables import Runnable
from langgraph.store.base import BaseStore

from governor.adapter.calls import UNDECLARED
from governor.engine.engine import Engine
from governor.engine.run import Run
from governor.engine.scope import SCOPES
from governor.errors import PlanError, PlanProblem, ProtocolError
from governor.plan_format.reader import read_plan
from governor.plan_format.writer import write_plan
from governor.planning import prompts
from governor.planning.execution.checkpoint import unfinished
from governor.planning.limits import allows
from governor.planning.validation import Given, check
from governor.protocol.model import Macro
from governor.telemetry import logs
from governor.util.drivers import ASYNC, SYNC, Driver, run_sync
from governor.util.formatting import money
from governor.util.messages import shorten
from governor_langchain.compat import private_api
from governor_langchain.entry import step
from governor_langchain.node_calls import NodeCall
from governor_langchain.plans.catalog import catalog
from governor_langchain.plans.keeping import outputs_of
from governor_langchain.wrap.model import govern_model
from governor_langchain.wrap.model_call import _LIMITS, ChatCall

_MOST_TOKENS = 4096
_MEMORY_KEYS = 100


@dataclass
class _Known:
    """What a plan can start from."""

    inputs: Given
    memory: Mapping[str, Any]
    produced: Mapping[str, Any] = field(default_factory=dict)
    finished: Collection[str] = ()
    notes: list[str] = field(default_factory=list)
    shares_run: bool = False
    """The plan is made inside a run, and so will be run on what that has left."""
    spent_before: Decimal = Decimal(0)
    """By the run that the plan will resume."""

    def spent(self, run: Run) -> Decimal:
        return max(self.spent_before, run.ledger.spent().usd if self.shares_run else Decimal(0))


class Planner:
    """Writes plans for `gov.execute`. Made by `gov.planner`."""

    def __init__(self, engine: Engine, model: str | BaseChatModel, operations: Any) -> None:
        self._engine, self._signatures = engine, catalog(operations).signatures
        if not self._signatures:
            raise ProtocolError("A planner needs at least one operation.")
        if isinstance(model, str):
            from langchain.chat_models import init_chat_model

            model = init_chat_model(model)
        if not isinstance(model, BaseChatModel):
            raise ProtocolError(f"A planner needs a chat model or its name, not {type(model).__name__}.")
        self._model = _bounded(engine, model)

    def plan(
        self,
        request: str,
        inputs: Mapping[str, Any] | Collection[str] | None = None,
        *,
        memory: BaseStore | None = None,
        namespace: tuple[str, ...] = ("memory",),
        resume: str | None = None,
    ) -> str:
        """A checked plan in DOT, or a PlanError.

        `inputs`, `memory` and `namespace` are what `execute` will get. The model sees names and types, never
        values. `resume` is the id of a run whose plan failed: the new plan goes on from what has finished.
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
        return await self._plan(ASYNC, request, inputs, memory, namespace, resume)

    async def _plan(
        self,
        driver: Driver,
        request: str,
        inputs: Given | None,
        memory: BaseStore | None,
        namespace: tuple[str, ...],
        resume: str | None,
    ) -> str:
        if not isinstance(request, str) or not request.strip():
            raise PlanError("A request is text that says what is wanted.")
        if isinstance(inputs, str):
            raise PlanError("`inputs` is a dict of values by name, or a list of names.")
        known = _Known(inputs or (), await _remembered(driver, memory, namespace))
        known.shares_run = self._engine in SCOPES.get()
        if resume is not None:
            await driver.blocking(self._recall, resume, known)

        def body(request: str) -> Any:
            writing = self._write(driver, request, known)
            return run_sync(writing) if driver is SYNC else writing

        # One step around the model calls makes them one run, or a part of the run that they are made in.
        config = private_api.ambient_config()
        call = NodeCall("planner", request, config, body, declared=UNDECLARED)
        dot = (await step(self._engine, call, config, driver)).unwrap()
        if not isinstance(dot, str):
            raise PlanError("The protocol ended the run before there was a plan.")
        return dot

    async def _write(self, driver: Driver, request: str, known: _Known) -> str:
        invocation = SCOPES.get()[self._engine].invocation
        assert invocation is not None
        run = invocation.run
        planning = run.rulebook.protocol.planning
        macro = next((each for each in planning.macros if re.search(each.match, request)), None)
        question, again = self._question(run, request, macro, known), list[BaseMessage]()
        for _ in range(planning.max_repairs + 1):
            messages = [*question, *again]
            reply = self._model.invoke(messages) if driver is SYNC else await self._model.ainvoke(messages)
            text = str(reply.text)
            if (missing := prompts.missing_context(text)) is not None:
                said = f": {missing}." if missing else "."
                raise PlanError(f"The model answered insufficient_context{said} Give it what it lacks.")
            try:
                return await driver.blocking(self._checked, run, text, known)
            except PlanError as error:
                problems, again = error.problems, convert_to_messages(prompts.repair(text, error))
        if macro and macro.plan:
            logs.log.warning(
                "run %s: the model's plan was rejected, so the macro's stored plan is tried", run.id
            )
            try:
                return await driver.blocking(self._checked, run, macro.plan, known)
            except PlanError as error:
                problems += tuple(PlanProblem(f"The macro's stored plan: {each}") for each in error.problems)
        raise PlanError(*problems)

    def _checked(self, run: Run, text: str, known: _Known) -> str:
        plan = read_plan(text)
        check(
            plan,
            self._signatures,
            inputs=known.inputs,
            memory=known.memory,
            produced=known.produced,
            finished=known.finished,
            protocol=run.rulebook.protocol if run.rulebook.enforces else None,
            spent=known.spent(run),
        )
        return write_plan(plan)

    def _question(self, run: Run, request: str, macro: Macro | None, known: _Known) -> list[BaseMessage]:
        protocol, enforces = run.rulebook.protocol, run.rulebook.enforces
        offered = {
            name: each for name, each in self._signatures.items() if not enforces or allows(protocol, name)
        }
        values = known.inputs if isinstance(known.inputs, Mapping) else {}
        inputs = {f"{{{name}}}": prompts.outline(values[name]) if values else "" for name in known.inputs}
        inputs |= {f"{{memory.{key}}}": prompts.outline(value) for key, value in known.memory.items()}
        notes = [f"At most {protocol.planning.max_steps} steps."] if enforces else []
        prices = {name: protocol.tool_pool(name).cost_per_call for name in offered}
        if enforces and protocol.budget.total is not None and any(prices.values()):
            listed = ", ".join(f"{name} {money(price)}" for name, price in prices.items() if price)
            notes.append(
                f"Budget: {money(protocol.budget.total - known.spent(run))}. One call costs: {listed}."
            )
        if macro and macro.tasks:
            notes.append(f"Write the steps for each of these tasks, in one graph: {', '.join(macro.tasks)}.")
        return convert_to_messages(prompts.question(request, offered, inputs, notes=[*notes, *known.notes]))

    def _recall(self, run_id: str, known: _Known) -> None:
        self._engine.recorder.flush_records(insist=True)
        earlier = unfinished(self._engine.store, run_id)
        known.inputs = known.inputs or earlier.inputs
        known.produced, known.finished = outputs_of(earlier.finished), {each.key for each in earlier.finished}
        if summary := self._engine.store.summary(earlier.run_id):
            known.spent_before = summary.spent.usd
        known.notes.append(f"This plan was tried:\n{earlier.dot.strip()}")
        for each in earlier.finished:
            name = each.output or ""
            gave = (
                f", and gave {name}: {prompts.outline(known.produced[name])}"
                if name in known.produced
                else ""
            )
            known.notes.append(f"Step {each.step} ({each.operation}) finished{gave}.")
        if earlier.failure:
            known.notes.append(f"Step {earlier.failed} failed: {shorten(earlier.failure.message, 500)}")
        known.notes.append("Plan only what is left. Use the finished steps' outputs by name, as inputs.")


def _bounded(engine: Engine, model: BaseChatModel) -> Runnable[Any, BaseMessage]:
    """The model, governed, with a limit on its reply unless it has its own."""
    call, governed = ChatCall(engine, model, [], {}, {}), govern_model(engine, model)
    if call.max_tokens:
        return governed
    most = min(call.most_tokens or _MOST_TOKENS, _MOST_TOKENS)
    if limit := next((name for name in _LIMITS if name in type(model).model_fields), None):
        return governed.model_copy(update={limit: most})
    return governed.bind(max_tokens=most) if call.clampable else governed


async def _remembered(driver: Driver, store: BaseStore | None, namespace: tuple[str, ...]) -> dict[str, Any]:
    if store is None:
        return {}
    if not isinstance(store, BaseStore):
        raise ProtocolError(f"memory must be a LangGraph store, not a {type(store).__name__}.")
    namespace = (namespace,) if isinstance(namespace, str) else tuple(namespace)
    if driver is SYNC:
        items = store.search(namespace, limit=_MEMORY_KEYS)
    else:
        items = await store.asearch(namespace, limit=_MEMORY_KEYS)
    # A search also finds what is in the namespaces below.
    return {item.key: item.value for item in items if item.namespace == namespace}
