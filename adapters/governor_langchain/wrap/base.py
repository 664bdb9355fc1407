"""What all of this adapter's calls share, and how one is passed to the runtime."""

from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import OutputParserException
from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand, is_invalid_resume

from governor.adapter import (
    ASYNC,
    SYNC,
    Call,
    InvocationInfo,
    Passage,
    Prompt,
    Runtime,
    Scope,
    StepHandle,
    Upstream,
    run_sync,
)
from governor.errors import ResumeConflict, RunStopped
from governor.records import StepStatus
from governor_langchain import control_flow
from governor_langchain.callbacks.root_tracker import with_root_invocation
from governor_langchain.compat.task import GraphTask
from governor_langchain.invocation import LangChainInvocation, scope_of, thread_of

_MALFORMED_REPLY_ERRORS = {"StructuredOutputError", "LengthFinishReasonError"}


class LangChainCall(Call):
    operation = "invoke_workflow"
    """Of the root span, where this call is a run of its own."""
    run_id: UUID | None = None
    """LangChain's id for the call, by which the observer tells it from calls made inside it."""
    parent_run_id: UUID | None = None

    def __init__(self, runtime: Runtime, config: RunnableConfig) -> None:
        self.runtime, self.config, self.task = runtime, config, GraphTask(config)
        self.namespace = self.task.namespace

    def govern(self) -> Any:
        """Take the call through the pipeline, and return its result."""
        return run_sync(self.runtime.step(self, SYNC)).unwrap()

    async def agovern(self) -> Any:
        return (await self.runtime.step(self, ASYNC)).unwrap()

    @property
    def input(self) -> Any:
        """What it was invoked with."""
        return self.args

    def find_scope(self) -> Scope:
        scope = scope_of(self.runtime, self.config)
        if scope.invocation is not None:
            return scope
        return with_root_invocation(self.runtime, scope, self.config, self.parent_run_id)

    def invocation_info(self) -> InvocationInfo:
        return LangChainInvocation.of(
            self.config, self.operation, self.name, input=self.input, from_user=self.kind == "node"
        )

    def position(self, *, outermost: bool) -> str | None:
        return self.task.position if self.task and not (outermost and self.task.graph) else None

    def node_attempt(self) -> int:
        return self.task.attempt

    def may_be_retried(self) -> bool:
        return self.task.has_retry_policy

    def on_start(self, step: StepHandle) -> Upstream | None:
        self.run_id = self.run_id if self.observed else None
        return None

    def on_end(self, step: StepHandle) -> None:
        if not step.concluded:
            self.config = {**self.config, "run_id": None}  # A retry is another LangChain run.

    @property
    def thread(self) -> str | None:
        return thread_of(self.config) if self.task.checkpointer else None

    def new_passages(self, step: StepHandle, prompt: Prompt | None) -> Iterable[Passage]:
        info, states = step.invocation.info, [self.task.state(), self.args if self.kind == "node" else None]
        return info.new_passages(states, self.name) if isinstance(info, LangChainInvocation) else ()

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        if isinstance(error, ParentCommand):
            return "ok"
        pauses = isinstance(error, GraphBubbleUp) or is_invalid_resume(error)
        if pauses and not isinstance(error, RunStopped | ResumeConflict):
            return "interrupted"
        return super().control_flow_status(error)

    def failure_code(self, error: BaseException) -> str:
        names = {kind.__name__ for kind in type(error).__mro__}
        malformed = isinstance(error, OutputParserException) or names & _MALFORMED_REPLY_ERRORS
        return "LLM_RESPONSE_MALFORMED" if malformed else super().failure_code(error)

    def stop_error(self, step: StepHandle) -> BaseException:
        unwrapped = self._is_in_unwrapped_graph(step)
        return control_flow.stop_error(step.invocation.run, in_unwrapped_graph=unwrapped)

    def _is_in_unwrapped_graph(self, step: StepHandle) -> bool:
        """Whether it is made in a graph, with nothing of Governor's around it to catch a stop."""
        return bool(self.task) and step.parent is None and not step.invocation.info.repairs_history

    def conflict_error(self, conflict: ResumeConflict) -> BaseException:
        return control_flow.GraphConflict(*conflict.args)

    def pause_error(self, questions: Mapping[str, Any]) -> BaseException:
        return control_flow.pause_error(questions)


def with_handler(config: RunnableConfig | None, handler: BaseCallbackHandler) -> RunnableConfig:
    callbacks = (config or {}).get("callbacks") or []
    if isinstance(callbacks, list):
        callbacks = [*callbacks, handler]
    else:
        callbacks = callbacks.copy()
        callbacks.add_handler(handler, inherit=True)
    return {**(config or {}), "callbacks": callbacks}
