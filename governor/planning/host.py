"""What planning and executing a plan need from a framework."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from governor.adapter import Driver, InvocationInfo, RunHandle, Runtime, Scope, StepSpec
from governor.contracts.data import Violation
from governor.planning.execution.call import PlanCall, StepContext, StepInput
from governor.planning.execution.scheduler import Scheduler

__all__ = [
    "Ask",
    "PlanCall",
    "PlanHost",
    "PlanTool",
    "PlannerReply",
    "Scheduler",
    "StepContext",
    "StepInput",
    "Violation",
]


@dataclass(frozen=True, slots=True)
class PlanTool:
    """An operation, a tool or a function, as a plan sees it."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: Any
    validate: Callable[[Mapping[str, Any]], Iterable[Violation]] | None
    """The tool's own check of its arguments, where that is not `input_schema`."""
    declared: StepSpec
    async_only: bool
    undo: Self | None
    tool: Any
    """The framework's own object."""


class PlannerReply(NamedTuple):
    text: str
    truncated: bool


Ask = Callable[[Sequence[tuple[str, str]], dict[str, Any] | None, Driver], Awaitable[PlannerReply]]
"""Takes messages, and a JSON Schema that the reply is constrained to if the model has that feature."""


class PlanHost(ABC):
    # Tools

    @abstractmethod
    def plan_tool(self, operation: Any, name: str | None) -> PlanTool: ...

    @abstractmethod
    def plan_call(self, context: StepContext, tool: Any, step: StepInput) -> PlanCall: ...

    # Running

    @abstractmethod
    def find_scope(self, runtime: Runtime) -> tuple[Scope, str]:
        """Where the plan is being executed, and the namespace there."""

    @abstractmethod
    def invocation_info(self, **known: Any) -> InvocationInfo:
        """For a plan that is an invocation of its own. `known` are fields of the result."""

    @abstractmethod
    async def run_workers(self, scheduler: Scheduler, memory: Any, driver: Driver) -> None:
        """Run `scheduler.dispatch`, and give it a way to start workers."""

    @abstractmethod
    def stop_error(self, run: RunHandle) -> BaseException: ...

    @abstractmethod
    def pause_error(self, questions: Mapping[str, Any]) -> BaseException: ...

    # The `memory` that a plan can read

    @abstractmethod
    async def read_memory(
        self, memory: Any, namespace: tuple[str, ...], keys: Collection[str] | int, driver: Driver
    ) -> dict[str, Any]:
        """The values of these keys, or of up to this many. Raises `ProtocolError` for a `memory` of the wrong type."""

    @abstractmethod
    def temporary_memory(self, namespace: tuple[str, ...], values: Mapping[str, Any]) -> Any: ...

    # Planning

    @abstractmethod
    def planning_model(self, runtime: Runtime, model: Any, max_tokens: int) -> Ask:
        """Calls the model, governed, with `max_tokens` unless it has its own limit."""

    @abstractmethod
    async def as_step(self, runtime: Runtime, name: str, input: Any, body: Any, driver: Driver) -> Any:
        """Run `body(input)` as a node. With the async driver, it returns an awaitable."""
