"""A plan's step as a call. It tracks whether the step may have had its effect."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from governor.adapter import ASYNC, NOTHING, Call, Runtime, StepHandle, Upstream
from governor.contracts import Contract
from governor.engine.attempt import Attempt
from governor.errors import PlanError, StoreError
from governor.operations.execution import on_own_thread
from governor.records import StepStatus
from governor.util.drivers import capture


@dataclass(slots=True)
class StepInput:
    """What the plan says about a step. A fallback call gets the same, with its own arguments."""

    args: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the arguments could not be filled in."""
    data: Sequence[str] = ()
    control: Sequence[str] = ()
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    role: str = ""


@dataclass(frozen=True, slots=True)
class StepContext:
    """What a step's call shares with its fallbacks."""

    runtime: Runtime
    tools: Mapping[str, Any]
    inputs: Mapping[str, Any]
    namespace: str
    """It is the same after a resume."""
    call_id: str
    checkpoint_start: Callable[[PlanCall], None]
    """Blocks until the store knows that a call with an effect has started."""


class PlanCall(Call):
    """An adapter's subclass lists it before its own tool call. Its result is the value that the tool returned."""

    journaled = False
    attempt: Attempt
    """The latest."""
    undoable: bool
    sync_only: bool
    _fallback: PlanCall | None = None
    _checkpoint_error: StoreError | None = None
    _earlier_in_doubt = False

    def join_plan(self, context: StepContext, step: StepInput, problem: str | None) -> None:
        """`problem` is that of `step`, or one of this tool's own, which a fallback does not inherit."""
        self.context, self._input_step, self.origins, self.role = context, step, step.origins, step.role
        self._problem = problem
        if problem is not None:
            self.declared = replace(self.declared, input=_FailingContract(problem))

    @abstractmethod
    def run_tool(self) -> Any: ...

    @abstractmethod
    async def arun_tool(self) -> Any: ...

    @abstractmethod
    def call_to(self, name: str, step: StepInput) -> PlanCall | None:
        """A call to another tool in the same step, or `None` if there is no such tool."""

    @abstractmethod
    def questions_in(self, error: BaseException | None) -> Mapping[str, Any] | None:
        """The questions by id if `error` is a pause."""

    @property
    def answering_call(self) -> PlanCall:
        """The call whose result the step got."""
        other = self._fallback and self._fallback.answering_call
        return other if other and other.attempt.output and other.attempt.status == "ok" else self

    @property
    def succeeded(self) -> bool:
        return self.attempt.executed and self.attempt.fault is None

    @property
    def in_doubt(self) -> bool:
        """It may have had its effect, even if the plan got no result from it."""
        attempt, code = self.attempt, self.attempt.fault and self.attempt.fault.code
        rejected = attempt.output is not None and code != "EXECUTION_ERROR"
        unknown = attempt.status == "cancelled" or code in ("TIMEOUT", "RUN_TIMEOUT") or rejected
        return self._earlier_in_doubt or (attempt.executed and unknown)

    @property
    def _has_effect(self) -> bool:
        return self.undoable or not self.attempt.policy.idempotent

    def run(self) -> Any:
        self._before_run()
        return self.run_tool()

    async def arun(self) -> Any:
        if self.sync_only:
            # An error comes back as data, since a future that is given a `StopIteration` never ends.
            return (await on_own_thread(lambda: capture(self.run))).unwrap()
        if self._problem is not None or self._has_effect:
            await ASYNC.blocking(self._before_run)
        return await self.arun_tool()

    def _before_run(self) -> None:
        if self._problem is not None:
            raise PlanError(self._problem)  # In shadow mode nothing has refused it.
        try:
            if self._has_effect:
                self.context.checkpoint_start(self)
        except StoreError as error:
            self._checkpoint_error = error
            raise

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        return "cancelled" if error is self._checkpoint_error else super().control_flow_status(error)

    def on_start(self, step: StepHandle) -> Upstream:
        super().on_start(step)
        self._earlier_in_doubt = hasattr(self, "attempt") and self.in_doubt
        self.attempt = cast(Attempt, step)
        return Upstream(self._input_step.data, self._input_step.control, complete=True)

    def error_result(self, content: Mapping[str, Any]) -> Any:
        return NOTHING

    def result_of(self, value: Any) -> Any:
        return value

    def set_args(self, args: Mapping[str, Any]) -> None:
        super().set_args(args)
        self.origins = dict.fromkeys(self.args, ("user",)) | self._planned_origins(self.args)

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        given = dict(self.sent_args if args is None else args)
        changed = replace(self._input_step, args=given, origins=self._planned_origins(given))
        if (other := self.call_to(target, changed)) is None:
            warning = f"use_tool names {target!r}, which is not one of the plan's operations."
            self.context.runtime.warn_once(warning)
        self._fallback = other or self._fallback
        return other

    def _planned_origins(self, args: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
        """The origins of those arguments that are still as planned."""
        planned = self._input_step.args
        same = {name for name in args if name in planned and _is_same(args[name], planned[name])}
        return {name: found for name, found in self._input_step.origins.items() if name in same}


class _FailingContract(Contract):
    """Has a step refused, and so recorded, like any other whose arguments are wrong."""

    def __init__(self, problem: str) -> None:
        super().__init__({})
        self._problem = problem

    def violation(self, value: Any, excused: Any = None) -> str:
        return self._problem


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, str | int | float) and type(one) is type(other) and one == other)
