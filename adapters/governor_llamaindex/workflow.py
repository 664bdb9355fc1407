"""Makes a governed workflow, and starts its runs."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from workflows import Context, Workflow
from workflows.decorators import StepConfig
from workflows.events import (
    StartEvent,
)
from workflows.handler import WorkflowHandler

from governor.adapter import SCOPES, Runtime, Scope
from governor_llamaindex import compat
from governor_llamaindex.execution import NestedExecution, WorkflowExecution
from governor_llamaindex.proxy import make_proxy
from governor_llamaindex.top_level import TopLevelExecution

_CURRENT: ContextVar[WorkflowExecution] = ContextVar("governor_workflow")


def govern_workflow(runtime: Runtime, workflow: Workflow, members: dict[str, Any] | None = None) -> Workflow:
    """A proxy whose steps are governed. LlamaIndex looks each one up by name when it runs it."""
    steps = {name: _governed_step(name, *step) for name, step in compat.steps_of(workflow).items()}
    return make_proxy(workflow, runtime, steps | compat.class_members(workflow) | (members or {}))


def _governed_step(name: str, step: Any, config: StepConfig) -> Any:
    function = step.__func__ if inspect.ismethod(step) else step

    @functools.wraps(function)
    def governed(*args: Any, **kwargs: Any) -> Any:
        if (execution := _CURRENT.get(None)) is None or execution.is_inside_step():
            return function(*args, **kwargs)  # It is called as a plain method.
        return execution.take_step(name, config, functools.partial(function, *args), kwargs)

    compat.mark_async(governed)
    return governed if inspect.ismethod(step) else staticmethod(governed)


def run_workflow(
    runtime: Runtime,
    workflow: Workflow,
    run: Callable[..., WorkflowHandler],
    ctx: Context | None,
    start: StartEvent | None,
    kwargs: dict[str, Any],
) -> WorkflowHandler:
    """`run` is LlamaIndex's own, and the rest are its arguments."""
    ctx = Context(workflow) if ctx is None else ctx
    scope = SCOPES.get().get(runtime, Scope())
    execution: WorkflowExecution
    if scope.invocation is None:
        execution = TopLevelExecution(runtime, workflow, ctx, scope, kwargs if start is None else start)
    else:
        execution = NestedExecution(runtime, workflow, scope.invocation)
    token = _CURRENT.set(execution)
    try:
        handler = run(workflow, ctx, start, **kwargs)
    finally:
        _CURRENT.reset(token)
    execution.attach(compat.RunningContext(ctx))
    return handler
