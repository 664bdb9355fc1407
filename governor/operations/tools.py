"""The part of an operation's tool that is the same in any framework."""

import inspect
from collections.abc import Mapping
from typing import Any, cast

from governor.adapter import ASYNC, SCOPES, SYNC, Runtime, StepHandle, run_sync
from governor.engine.attempt import Attempt
from governor.errors import ProtocolError, StepFailed
from governor.operations.base import AtomicOperation
from governor.operations.spec import OperationSpec
from governor.operations.standalone import call_standalone, enclosing_runtime
from governor.records import Failure


class StandaloneFailure(StepFailed):
    """An operation has failed where no Governor is enforcing."""

    def __init__(self, name: str, envelope: dict[str, Any]) -> None:
        code, message = envelope["code"], envelope["error_message"]
        super().__init__(Failure(code=code, level="ERROR", message=message, step=name, action="raise"))
        self.envelope, self.recorded_code = envelope, code

    def __reduce__(self) -> tuple[Any, ...]:
        return StepFailed, (self.failure,)


def tool_if_operation(thing: Any) -> Any:
    """For wherever a tool is accepted."""
    if isinstance(thing, type) and issubclass(thing, AtomicOperation):
        raise ProtocolError(f"{thing.__name__} is a class. Pass an instance of it: {thing.__name__}(...).")
    return thing.as_tool() if isinstance(thing, AtomicOperation) else thing


def runtime_to_wrap_with(tool: object) -> Runtime | None:
    """The Governor in whose run an operation's tool is being called unwrapped, if any."""
    return None if _step_of(tool) else enclosing_runtime()


def run_tool(tool: object, spec: OperationSpec, args: Mapping[str, Any]) -> Any:
    """As an enforced step, the tool runs the bare body. Called in any other way, it takes a step of its own."""
    if (step := _enforced_step_of(tool)) is not None:
        return spec.run(args, step)
    return _unwrap(spec, run_sync(call_standalone(spec, args, SYNC)))


async def arun_tool(tool: object, spec: OperationSpec, args: Mapping[str, Any]) -> Any:
    if (step := _enforced_step_of(tool)) is not None:
        return await spec.arun(args, step)
    return _unwrap(spec, await call_standalone(spec, args, ASYNC))


def undo_tool(spec: OperationSpec) -> Any:
    """The tool that reverses a call, or `None`. It takes `result`, what the call returned, and its `args`."""
    if spec.undo_tool is None and getattr(spec.operation, "undo", None) is not None:
        spec.undo_tool = UndoOperation(spec).as_tool()
    return spec.undo_tool


def _step_of(tool: object) -> StepHandle | None:
    steps = (scope.step for scope in SCOPES.get().values())
    return next((each for each in steps if each and getattr(each.call, "tool", None) is tool), None)


def _enforced_step_of(tool: object) -> StepHandle | None:
    """Shadow mode changes nothing, so there the operation keeps its own contracts as it would unwrapped."""
    step = cast(Attempt | None, _step_of(tool))
    return None if step is None or step.run.protocol.shadow or step.call.observed else step


def _unwrap(spec: OperationSpec, envelope: dict[str, Any]) -> Any:
    if envelope["status"] == "error":
        raise StandaloneFailure(spec.name, envelope)
    return envelope["data"]


class UndoOperation(AtomicOperation):
    """Takes back a finished call."""

    def __init__(self, done: OperationSpec) -> None:
        undo = done.operation.undo

        def run(result: Any, args: dict[str, Any]) -> Any:
            return undo(result, **done.arguments(args))

        async def arun(result: Any, args: dict[str, Any]) -> Any:
            return await run(result, args)

        self.name = f"undo_{done.name}"[:64]
        self.input_schema = {"properties": {"result": {}, "args": {}}, "required": ["result", "args"]}
        self.output_schema = {}
        self.timeout_seconds = done.operation.timeout_seconds
        if inspect.iscoroutinefunction(undo):
            self.arun = arun
        else:
            self.run = run
