"""An atomic operation as a LangChain tool, and its undo as another."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any, Self

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from pydantic import Field

from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor.engine.scope import SCOPES
from governor.errors import ProtocolError, StepFailed
from governor.operations.base import AtomicOperation
from governor.operations.definition import OperationSpec
from governor.operations.standalone import governing_engine, step_alone
from governor.records import Failure
from governor.util.drivers import ASYNC, SYNC, Driver, run_sync
from governor_langchain.messages import error_message
from governor_langchain.tool_results import as_text
from governor_langchain.wrap.tool import govern_tool


class _Failed(StepFailed):
    """A failure where no Governor is enforcing."""

    def __init__(self, name: str, envelope: dict[str, Any]) -> None:
        code, message = envelope["code"], envelope["error_message"]
        super().__init__(Failure(code=code, level="ERROR", message=message, step=name, action="raise"))
        self.envelope, self.recorded_code = envelope, code

    def __reduce__(self) -> tuple[Any, ...]:
        return StepFailed, (self.failure,)


class OperationTool(BaseTool):
    """As a Governor's step it runs the bare body. Called in any other way, it takes a step of its own."""

    definition: Any = Field(exclude=True, repr=False)
    declared: Any = Field(exclude=True, repr=False)

    def run(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        if (engine := self._due_to()) is not None:
            return govern_tool(engine, self).run(tool_input, *args, **kwargs)
        try:
            return _in_words(super().run(self._named(tool_input), *args, **kwargs))
        except _Failed as failed:
            return self._answer(failed, kwargs.get("tool_call_id"))

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        if (engine := self._due_to()) is not None:
            return await govern_tool(engine, self).arun(tool_input, *args, **kwargs)
        try:
            return _in_words(await super().arun(self._named(tool_input), *args, **kwargs))
        except _Failed as failed:
            return self._answer(failed, kwargs.get("tool_call_id"))

    def _run(self, /, **args: Any) -> Any:
        if (attempt := self._enforced()) is not None:
            return self.definition.run(args, attempt)
        return self._data(run_sync(step_alone(self.definition, args, SYNC)))

    async def _arun(self, /, **args: Any) -> Any:
        if (attempt := self._enforced()) is not None:
            return await self.definition.arun(args, attempt)
        return self._data(await step_alone(self.definition, args, ASYNC))

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """A copy is of the same operation, whose connections and validators cannot be copied."""
        shared = {id(each): each for each in (self.definition, self.declared)}
        return super().__deepcopy__({**(memo or {}), **shared})

    def _attempt(self) -> Attempt | None:
        """The step that this very object is being run for."""
        attempts = (scope.attempt for scope in SCOPES.get().values())
        return next((each for each in attempts if each and getattr(each.call, "tool", None) is self), None)

    def _due_to(self) -> Engine | None:
        """The Governor whose run it was called in, unwrapped."""
        return None if self._attempt() else governing_engine()

    def _enforced(self) -> Attempt | None:
        """Shadow mode changes nothing, so there the operation keeps its own contracts as it would unwrapped."""
        attempt = self._attempt()
        return None if attempt is None or attempt.rulebook.shadow or attempt.call.observed else attempt

    def _named(self, tool_input: Any) -> Any:
        return tool_input if isinstance(tool_input, dict) else {next(iter(self.args), "input"): tool_input}

    def _data(self, envelope: dict[str, Any]) -> Any:
        if envelope["status"] == "error":
            raise _Failed(self.name, envelope)
        return envelope["data"]

    def _answer(self, failed: _Failed, call_id: str | None) -> Any:
        if call_id is None:
            raise failed
        return error_message(failed.envelope, call_id, self.name)


def _in_words(result: Any) -> Any:
    """LangChain takes no rows, or rows with a `type`, for blocks of content, which a provider would refuse."""
    if isinstance(result, ToolMessage) and isinstance(result.content, list):
        result.content = as_text(result.content)
    return result


@dataclass(frozen=True, slots=True)
class Parts:
    """What a plan needs of an operation."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]
    tool: BaseTool
    undo: BaseTool | None
    """Takes `{"result": what the call gave, "args": its arguments}`."""


def tool_if_operation(thing: Any) -> Any:
    """For wherever a tool is taken."""
    if isinstance(thing, type) and issubclass(thing, AtomicOperation):
        raise ProtocolError(f"{thing.__name__} is a class. Pass an instance of it: {thing.__name__}(...).")
    return thing.as_tool() if isinstance(thing, AtomicOperation) else thing


def parts_of(thing: Any) -> Parts | None:
    """Of an operation or its tool, wrapped or not. `None` for anything else."""
    if not isinstance(thing := tool_if_operation(thing), OperationTool):
        return None
    definition: OperationSpec = thing.definition
    if "undo" not in definition.made:
        undoable = getattr(definition.operation, "undo", None) is not None
        definition.made["undo"] = _Undo(definition).as_tool() if undoable else None
    schemas = definition.input_schema, definition.output_schema
    return Parts(thing.name, thing.description, *schemas, thing, definition.made["undo"])


def tool_of(definition: OperationSpec) -> BaseTool:
    return OperationTool(
        name=definition.name,
        description=definition.description,
        args_schema=definition.input_schema,
        definition=definition,
        declared=definition.declared,
    )


async def step_in(
    engine: Engine, definition: OperationSpec, args: dict[str, Any], driver: Driver
) -> dict[str, Any]:
    """A direct call, as a step of the run that it is made in."""
    tool = govern_tool(engine, tool_of(definition))
    try:
        return {
            "status": "success",
            "data": tool.invoke(args) if driver is SYNC else await tool.ainvoke(args),
        }
    except StepFailed as failed:
        return {"status": "error", "code": failed.failure.code, "error_message": failed.failure.message}


class _Undo(AtomicOperation):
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
