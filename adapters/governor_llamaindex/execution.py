"""One `workflow.run()`: its steps go through the pipeline, and its handler reports how the run ended."""

import asyncio
import functools
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, cast

from llama_index.core.agent.workflow.workflow_events import ToolCall, ToolCallResult
from workflows import Context, Workflow
from workflows.decorators import StepConfig
from workflows.events import (
    Event,
    StopEvent,
    WorkflowFailedEvent,
)

from governor.adapter import ASYNC, SCOPES, InvocationHandle, Outcome, Runtime, Scope
from governor.errors import GovernorError, ProtocolError, ResumeConflict, StepFailed
from governor_llamaindex import agents, compat
from governor_llamaindex.base import WorkflowPause
from governor_llamaindex.messages import is_failure_report
from governor_llamaindex.step_call import WorkflowRunState, WorkflowStepCall
from governor_llamaindex.tool_call import MissingToolCall

_CANCEL_SECONDS = 1.0


class WorkflowExecution(ABC):
    state: WorkflowRunState

    def __init__(self, runtime: Runtime, workflow: Workflow) -> None:
        self.runtime, self.workflow = runtime, workflow
        self.is_agent, self.tools = bool(agents.agents_of(workflow)), agents.tools_of(workflow)
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None
        self._is_over = False
        self._tasks: set[asyncio.Task[Any]] = set()

    def attach(self, context: compat.RunningContext) -> None:
        context.intercept_ending(self._result, self._ended.wait)

    def is_inside_step(self) -> bool:
        call = WorkflowStepCall.around(SCOPES.get().get(self.runtime, Scope()).step)
        return call is not None and call.workflow_run is self.state

    async def take_step(self, name: str, config: StepConfig, body: Any, arguments: dict[str, Any]) -> Any:
        if self.is_agent and await agents.only_collects(Context.get_step_context(), compat.WorkItem()):
            return await body(**arguments)
        task = cast(asyncio.Task[Any], asyncio.current_task())
        self._tasks.add(task)
        try:
            result = await self._take_step(functools.partial(self._call, name, config, body, arguments), name)
        finally:
            self._tasks.discard(task)
        return [result] if config.is_fan_out and isinstance(result, StopEvent) and self._is_over else result

    @abstractmethod
    async def _take_step(self, make_call: Callable[[], WorkflowStepCall], name: str) -> Any:
        """Make the call in the invocation's scope, and pass it to `_govern`."""

    def _call(self, name: str, config: StepConfig, body: Any, arguments: dict[str, Any]) -> WorkflowStepCall:
        async def call_tool(**arguments: Any) -> Any:
            call.reply = f"{self.state.id} {await agents.results_so_far(call.context)}"
            return await self._check_tool_result(call, await body(**arguments))

        calls_tool = self.is_agent and isinstance(compat.WorkItem().event, ToolCall)
        call = WorkflowStepCall(
            self.runtime, self.state, name, config, call_tool if calls_tool else body, arguments
        )
        return call

    async def _check_tool_result(self, call: WorkflowStepCall, result: Any) -> Any:
        if not isinstance(result, ToolCallResult) or not (output := result.tool_output).is_error:
            return result
        if call.unmade_call is not None and output.exception is None:
            result.tool_output = await MissingToolCall(self.runtime, output, result.tool_id).agovern()
        elif isinstance(output.exception, ProtocolError | ResumeConflict):
            raise output.exception  # It is for the developer, and not for the model.
        # A report of a failure is for the model, even from a tool whose result would end the agent.
        result.return_direct &= not is_failure_report(result.tool_output.content)
        return result

    async def _govern(self, call: WorkflowStepCall, invocation: InvocationHandle) -> Any:
        """The step's result. After a stop, that is an event which ends the workflow."""
        outcome, run = await self.runtime.step(call, ASYNC), invocation.run
        error, stop = outcome.error, run.stop
        if stop is not None and isinstance(error, GovernorError) and not isinstance(error, ResumeConflict):
            finish = stop.finish and not self.state.is_nested
            answer: Any = stop.reason
            if self.is_agent:
                close = functools.partial(agents.close_conversation, self.workflow, call.context, run)
                answer = await close(stop.code, stop.reason, finish=finish)
            self._is_over = True
            return StopEvent(result=answer) if finish else self._fail(call.name, error)
        if isinstance(error, StepFailed) and self.is_agent:
            code, reason = error.failure.code, error.failure.message
            await agents.close_conversation(self.workflow, call.context, run, code, reason, finish=False)
        return self._fail(call.name, error) if isinstance(error, ResumeConflict) else outcome.unwrap()

    def _fail(self, step: str, error: BaseException) -> Event:
        """An event that ends the workflow. A step that raised would be retried, or handed to an error handler."""
        self._failure, self._is_over = self._failure or error, True
        shown = (
            error if isinstance(error, Exception) else GovernorError("The workflow has paused for a person.")
        )
        return WorkflowFailedEvent(step_name=step, exception=shown)

    async def _result(self, own: Awaitable[StopEvent]) -> StopEvent:
        try:
            outcome = Outcome(await own, self._failure)
        except BaseException as error:
            outcome = Outcome(error=error)
        try:
            await self._cancel_steps()
            result: StopEvent = (await self._end(outcome)).unwrap()
            return result
        finally:
            self._ended.set()

    async def _cancel_steps(self) -> None:
        """LlamaIndex leaves a step running if the workflow is cancelled just after that has started."""
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CANCEL_SECONDS)

    async def _end(self, outcome: Outcome) -> Outcome:
        return outcome


class NestedExecution(WorkflowExecution):
    """A workflow that is run inside a step, such as an agent that is another's tool. A pause ends it."""

    def __init__(self, runtime: Runtime, workflow: Workflow, invocation: InvocationHandle) -> None:
        super().__init__(runtime, workflow)
        self._invocation = invocation
        self.state = WorkflowRunState(uuid.uuid4().hex, self.tools, self.is_agent, is_nested=True)

    async def _take_step(self, make_call: Callable[[], WorkflowStepCall], name: str) -> Any:
        call = make_call()
        try:
            return await self._govern(call, self._invocation)
        except WorkflowPause as pause:
            while self.state.running:  # Cancelling them would leave their outcomes unknown.
                await asyncio.sleep(0.005)
            return self._fail(name, call.outer.pause_error(pause.questions))
