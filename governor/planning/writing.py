"""Gets a checked plan for one request from a model: asks, repairs, offers more operations, and falls back."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from governor.adapter import Driver
from governor.engine.run import Run
from governor.errors import PlanError, PlanProblem
from governor.plan_format.binding import Signature, bind_inputs
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.reader import read_plan
from governor.plan_format.references import parse_template
from governor.plan_format.writer import write_plan
from governor.planning import prompts
from governor.planning.call_scope import CallScope
from governor.planning.draft import PlanDraft, Repair
from governor.planning.host import Ask, PlannerReply
from governor.planning.limits import is_operation_allowed
from governor.planning.literals import Literal, checked_literals
from governor.planning.requested_values import save_requested
from governor.planning.shortlist import shortlists
from governor.planning.signatures import describe_value, format_operation
from governor.planning.validation import ValuesOrNames, validate_plan
from governor.protocol.base import matching
from governor.protocol.model import Macro
from governor.telemetry.logs import log
from governor.util.error_text import quoted, shorten
from governor.util.formatting import format_usd
from governor.util.serialization import to_jsonable
from governor.util.text_index import flatten_text
from governor.util.threads import cached_property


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


class PlanWriter:
    def __init__(
        self,
        run: Run,
        request: str,
        context: PlanningContext,
        signatures: Mapping[str, Signature],
        macro: Macro | None,
    ) -> None:
        self.run, self.request, self.context, self.macro = run, request, context, macro
        self.protocol, self.enforces = run.protocol.config, run.protocol.enforces
        self.signatures = signatures
        patterns = dict.fromkeys(macro.operations if macro and macro.operations else ["*"])
        self.usable = {name: each for name, each in signatures.items() if matching(patterns, name)}
        """For the model. A macro's stored plan may use any."""
        self.allowed = {
            name: each
            for name, each in self.usable.items()
            if not self.enforces or is_operation_allowed(self.protocol, name)
        }
        self.scope = CallScope(self.allowed, context.inputs, context.produced)
        self.repairs_left = self.protocol.planning.max_repairs
        self.lacking: list[str] = []
        """The arguments for which the latest plan had no value, or an invented one."""

    async def write(self, ask: Ask, driver: Driver) -> str:
        if not self.usable:
            named = ", ".join(self.macro.operations if self.macro else ())
            raise PlanError(f"The macro's operations ({shorten(named, 300)}) match none of the planner's.")
        about = " ".join([self.request, *(self.macro.tasks if self.macro else ())])
        for offered in await driver.blocking(shortlists, about, self.allowed):
            try:
                return await self._write_with(offered, ask, driver)
            except PlanError as caught:
                error = caught
        if isinstance(error, _Declined):
            raise PlanError(*error.problems)
        problems = error.problems
        if self.lacking:
            values = shorten(", ".join(self.lacking), 300)
            problems += (
                PlanProblem(f"insufficient_context: nothing gives {values}. Add it to the request."),
            )
        if self.macro and self.macro.plan:
            log.warning(
                "run %s: the model's plan was rejected, so the macro's stored plan is tried", self.run.id
            )
            try:
                return await driver.blocking(self._accept_stored, self.macro.plan)
            except PlanError as caught:
                problems += tuple(PlanProblem(f"The macro's stored plan: {each}") for each in caught.problems)
        raise PlanError(*problems)

    async def _write_with(self, offered: list[str], ask: Ask, driver: Driver) -> str:
        prompt, repair = self._prompt(offered), Repair([])
        draft = PlanDraft(self.scope, self._find_problems)
        while True:
            reply = await ask([*prompt, *repair.messages], repair.schema, driver)
            if (missing := prompts.missing_context(reply.text)) is not None:
                detail = f": {missing}." if missing else "."
                raise _Declined(f"The model answered insufficient_context{detail} Give it what it lacks.")
            try:
                return await driver.blocking(self._accept_reply, draft, reply)
            except PlanError as error:
                if not self.repairs_left:
                    raise
                self.repairs_left -= 1
                repair = await driver.blocking(draft.repair, error.problems)

    def _accept_reply(self, draft: PlanDraft, reply: PlannerReply) -> str:
        self.lacking = []
        plan = draft.update(reply)
        if problems := self._find_problems(plan):
            invented = ((each.step, each.argument) for each, _ in self._ungrounded(plan))
            lacking = (*self._missing_arguments(plan), *invented)
            self.lacking = [f"{quoted(name)} for {quoted(step.operation)}" for step, name in lacking]
            raise PlanError(*problems)
        return self._to_dot(plan)

    def _accept_stored(self, dot: str) -> str:
        self._validate(plan := read_plan(dot), self.signatures)
        return self._to_dot(plan)

    def _find_problems(self, plan: Plan) -> list[PlanProblem]:
        ungrounded = [problem for _, problem in self._ungrounded(plan)]
        try:
            self._validate(plan, self.usable)
        except PlanError as error:
            return [*error.problems, *ungrounded]
        return ungrounded

    def _validate(self, plan: Plan, signatures: Mapping[str, Signature]) -> None:
        validate_plan(
            plan,
            signatures,
            inputs=self.context.inputs,
            memory=self.context.memory,
            produced=self.context.produced,
            finished=self.context.finished,
            protocol=self.protocol if self.enforces else None,
            spent=self._spent(),
        )

    def _ungrounded(self, plan: Plan) -> Iterator[tuple[Literal, PlanProblem]]:
        for literal in checked_literals(plan, self.protocol) if self.enforces else ():
            if problem := literal.problem(self._given_text, plan):
                yield literal, problem

    def _to_dot(self, plan: Plan) -> str:
        plan = read_plan(write_plan(plan))  # as `execute` will see it, and within the format's limits
        if plan.problems:
            raise PlanError(*plan.problems)
        dot, client = write_plan(plan), self.run.engine.client
        if self.run.protocol.checks_grounding:
            client.call(save_requested, client.store, dot, plan, self.request, self.run.protocol.retention)
        return dot

    @cached_property
    def _given_text(self) -> str:
        given = (each for each in (self.context.inputs, self.context.memory) if isinstance(each, Mapping))
        return flatten_text([self.request, *(to_jsonable(list(each.values())) for each in given)])

    def _missing_arguments(self, plan: Plan) -> Iterator[tuple[PlanStep, str]]:
        for step in plan.steps:
            if signature := self.usable.get(step.operation):
                args, _ = bind_inputs(step.inputs, parse_template(step.args or {}), signature.input)
                yield from ((step, name) for name in signature.input.required if name not in args)

    def _spent(self) -> Decimal:
        return max(
            self.context.spent_before, self.run.ledger.spent().usd if self.context.shares_run else Decimal(0)
        )

    def _prompt(self, offered: list[str]) -> list[prompts.Message]:
        protocol, context = self.protocol, self.context
        values = context.inputs if isinstance(context.inputs, Mapping) else {}
        inputs = {
            alias: describe_value(values[name]) if name in values else ""
            for alias, name in self.scope.inputs.items()
        }
        for key, value in context.memory.items():
            inputs[f"memory.{key}" if key.isidentifier() else f"memory[{key!r}]"] = describe_value(value)
        has_limit = self.enforces and "max_steps" in protocol.planning.model_fields_set
        notes = [f"At most {protocol.planning.max_steps} steps."] if has_limit else []
        prices = {name: protocol.tool_pool(name).cost_per_call for name in offered}
        if self.enforces and protocol.budget.total is not None and any(prices.values()):
            listed = ", ".join(f"{name} {format_usd(price)}" for name, price in prices.items() if price)
            notes.append(
                f"Budget: {format_usd(protocol.budget.total - self._spent())}. One call costs: {listed}."
            )
        if self.macro and self.macro.tasks:
            notes.append(f"Write the calls for each of these tasks: {', '.join(self.macro.tasks)}.")
        aliases = {name: alias for alias, name in self.scope.operations.items()}
        operations = (format_operation(aliases[name], self.usable[name]) for name in offered)
        return prompts.planning_messages(self.request, operations, inputs, [*notes, *context.notes])


class _Declined(PlanError):
    """The model says that it lacks something."""
