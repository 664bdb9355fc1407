"""Exceptions as control flow: LangGraph's, and the one that carries a stop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from langchain_core.exceptions import OutputParserException
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand, is_invalid_resume
from langgraph.types import Interrupt

from governor.adapter.calls import NOTHING, Call
from governor.engine.attempt import Attempt
from governor.engine.run import Run
from governor.errors import ProtocolError, RunStopped
from governor.records import Failure, RunReport, StepStatus
from governor.util import typed_json
from governor.util.drivers import Outcome
from governor_langchain.compat.private_api import Task


class Halt(RunStopped, GraphBubbleUp):
    """As a `GraphBubbleUp` it gets past ToolNode, retry policies, error handlers and middleware."""

    def __init__(self, run: Run) -> None:
        assert run.stop is not None
        self.run = run
        ended = Failure(code=run.state, level="WARNING", message=run.stop.reason, step="", action="finish")
        self.failure = run.stop.failure or ended
        Exception.__init__(self, self.failure)

    @property
    def report(self) -> RunReport:
        return self.run.report()

    def plain(self) -> RunStopped:
        """For the caller, once the run has ended. A graph around this one may handle it like any error."""
        return RunStopped(self.failure, self.report)


class FrameworkCall(Call):
    """A call made inside LangChain or LangGraph."""

    task: Task
    operation = "invoke_workflow"
    """Of the root span, where this call is a run of its own."""
    name_in_graph: str | None = None
    """A decorated function's other name, which it goes by if the run's protocol knows only that one."""
    own_run: UUID | None = None
    """LangChain's id for the call, by which the meter tells it from calls made inside it."""

    @property
    def given(self) -> Any:
        """What it was invoked with."""
        return self.args

    def signal(self, error: BaseException) -> StepStatus | None:
        if isinstance(error, ParentCommand):
            return "ok"
        if isinstance(error, RunStopped):
            return "cancelled" if isinstance(error, Halt) else None
        if isinstance(error, GraphBubbleUp) or is_invalid_resume(error):
            return "interrupted"
        return None if isinstance(error, Exception) and not isinstance(error, ProtocolError) else "cancelled"

    def code_for(self, error: BaseException) -> str:
        names = {kind.__name__ for kind in type(error).__mro__}
        if isinstance(error, OutputParserException) or names & {
            "StructuredOutputError",
            "LengthFinishReasonError",
        }:
            return "LLM_RESPONSE_MALFORMED"
        return getattr(error, "recorded_code", None) or super().code_for(error)

    def taped(self, outcome: Outcome) -> Any:
        if (error := outcome.error) is not None:
            return NOTHING if self.signal(error) else typed_json.write_error(error, self.code_for(error))
        try:
            return {"value": typed_json.write(outcome.value)}
        except (typed_json.Unwritable, RecursionError):
            return NOTHING

    def untaped(self, data: Any) -> Outcome:
        return (
            Outcome(typed_json.read(data["value"]))
            if "value" in data
            else Outcome(error=typed_json.read_error(data))
        )

    def halt(self, attempt: Attempt) -> BaseException:
        return halt(
            attempt.run, self.task, caught=attempt.invocation.opening.tidies_up or bool(attempt.parent)
        )

    def pause(self, question_id: str, request: Mapping[str, Any]) -> BaseException:
        return GraphInterrupt((Interrupt(request, question_id),))


def halt(run: Run, task: Task, *, caught: bool) -> BaseException:
    if run.stop is not None and run.stop.finish and task and not caught:
        return GraphInterrupt(())  # An unwrapped graph answers this by returning its state so far.
    return Halt(run)


def interrupts_in(error: BaseException | None) -> dict[str, Any] | None:
    """`None` unless the error is a pause."""
    if isinstance(error, GraphInterrupt):
        return {interrupt.id: interrupt.value for interrupt in (error.args[0] if error.args else ())}
    return {} if error is not None and is_invalid_resume(error) else None
