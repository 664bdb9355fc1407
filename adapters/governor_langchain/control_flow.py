"""LangGraph's exceptions for pausing, and the one that carries a stop through it."""

from collections.abc import Mapping
from typing import Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.types import Interrupt

from governor.adapter import RunHandle, StopSignal
from governor.errors import ResumeConflict


class GraphStop(StopSignal, GraphBubbleUp):
    """As a `GraphBubbleUp` it gets past ToolNode, retry policies, error handlers and middleware."""


class GraphConflict(ResumeConflict, GraphBubbleUp):
    """No handler may turn it into a message, which would be written over the other resume's work."""


def stop_error(run: RunHandle, *, in_unwrapped_graph: bool) -> BaseException:
    if in_unwrapped_graph and run.stop is not None and run.stop.finish:
        return GraphInterrupt(())  # The graph answers this by returning its state so far.
    return GraphStop(run)


def pause_error(questions: Mapping[str, Any]) -> BaseException:
    return GraphInterrupt(tuple(Interrupt(question, id) for id, question in questions.items()))


def questions_in(error: BaseException | None) -> dict[str, Any] | None:
    """`None` unless the error is a pause."""
    if isinstance(error, GraphInterrupt):
        return {interrupt.id: interrupt.value for interrupt in (error.args[0] if error.args else ())}
    return {} if error is not None and is_invalid_resume(error) else None
