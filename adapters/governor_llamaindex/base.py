"""What all of this adapter's calls share."""

from collections.abc import Mapping
from typing import Any, Self

from workflows.errors import WorkflowCancelledByUser

from governor.adapter import ASYNC, SCOPES, SYNC, Call, Runtime, Scope, StepHandle, run_sync
from governor.errors import ResumeConflict
from governor.records import StepStatus
from governor_llamaindex.compat import WaitingForEvent

HOW_TO_PAUSE = (
    "Wrap the agent or workflow that calls it, or pass Governor(approver=...) a function that asks."
)


class WorkflowPause(BaseException):
    """Carries questions to the workflow step around a call. LlamaIndex hands any `Exception` to the model."""

    def __init__(self, questions: Mapping[str, Any]) -> None:
        super().__init__(questions)
        self.questions = questions


class LlamaIndexCall(Call):
    how_to_pause: str | None = HOW_TO_PAUSE
    in_workflow = False
    """It is a workflow's step, or is made inside one with no other framework between them."""

    def __init__(self, runtime: Runtime, target: Any) -> None:
        """`target` is the object whose method is called."""
        self.runtime, self.target = runtime, target
        self.scope = SCOPES.get().get(runtime, Scope())
        self.outer: Call = self.scope.step.call if self.scope.step else Call()  # type: ignore[abstract]
        self.namespace = self.outer.namespace
        if self.scope.step is not None and not self.outer.is_function:
            self.how_to_pause = self.outer.how_to_pause
        self.in_workflow = self.in_workflow or getattr(self.outer, "in_workflow", False)

    @classmethod
    def around(cls, step: StepHandle | None) -> Self | None:
        """The innermost call of this class, from `step` outwards."""
        while step is not None and not isinstance(step.call, cls):
            step = step.parent
        return None if step is None else step.call

    def covers(self, target: Any) -> bool:
        """Whether a call on `target` that is made directly inside this one is only a part of it."""
        return target is self.target

    def govern(self) -> Any:
        """Take the call through the pipeline, and return its result."""
        return run_sync(self.runtime.step(self, SYNC)).unwrap()

    async def agovern(self) -> Any:
        return (await self.runtime.step(self, ASYNC)).unwrap()

    def find_scope(self) -> Scope:
        return self.scope  # A stream may be read from anywhere.

    def node_attempt(self) -> int:
        return self.outer.node_attempt()

    def may_be_retried(self) -> bool:
        return self.outer.may_be_retried()

    def batch(self) -> str | None:
        return self.outer.batch()

    # Leaving through whichever framework made the call

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        if isinstance(error, WorkflowPause | WaitingForEvent):
            return "interrupted"
        if isinstance(error, WorkflowCancelledByUser):
            return "cancelled"
        return self.outer.control_flow_status(error)

    def pause_error(self, questions: Mapping[str, Any]) -> BaseException:
        return WorkflowPause(questions) if self.in_workflow else self.outer.pause_error(questions)

    def stop_error(self, step: StepHandle) -> BaseException:
        return self.outer.stop_error(step)

    def conflict_error(self, conflict: ResumeConflict) -> BaseException:
        return self.outer.conflict_error(conflict)
