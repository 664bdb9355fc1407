"""A call to a tool, translated for the pipeline."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

from llama_index.core.agent.workflow.workflow_events import ToolCall
from llama_index.core.tools import AsyncBaseTool, BaseTool, FunctionTool, ToolOutput
from llama_index.core.tools.types import DefaultToolFnSchema
from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from governor.adapter import (
    NOTHING,
    Call,
    McpResult,
    Runtime,
    StepHandle,
    ToolDescription,
    describe_argument_errors,
    mark_stale,
)
from governor.contracts import ArgumentParser, coerce_scalars
from governor.errors import GovernorError
from governor.records import Kind
from governor.util.serialization import fix_surrogates, is_json, to_jsonable
from governor_llamaindex.base import LlamaIndexCall
from governor_llamaindex.compat import running_event
from governor_llamaindex.messages import as_text, failure_report
from governor_llamaindex.proxy import unwrap
from governor_llamaindex.step_call import WorkflowStepCall


class ToolOutputCall(LlamaIndexCall):
    """A call whose result is a `ToolOutput`."""

    kind: Kind = "tool"

    def value(self, result: ToolOutput) -> Any:
        raw = result.raw_output
        # Of documents, blocks and a query engine's response, the model reads only the text.
        sample = raw[0] if isinstance(raw, list) and raw else raw
        is_rendered = type(sample).__module__.startswith("llama_index.")
        return result.content if is_rendered or (raw is None and result.content != "None") else raw

    def text(self, result: ToolOutput) -> str:
        return result.content

    def error_in(self, result: ToolOutput) -> str | None:
        return result.content if result.is_error else None

    def error_result(self, content: Mapping[str, Any]) -> Any:
        return (
            NOTHING if self.call_id is None else self._output(failure_report(content), content, is_error=True)
        )

    def result_of(self, value: Any) -> Any:
        return self._output(as_text(value), value)

    def with_note(self, result: ToolOutput, note: str) -> Any:
        if self.call_id is None:
            return result
        return result.model_copy(update={"blocks": [*self._output(note, None).blocks, *result.blocks]})

    def dump_result(self, result: ToolOutput) -> Any:
        value = mcp.value() if (mcp := self.mcp_result(result)) else self.value(result)
        if self.call_id is None and not is_json(result.raw_output):
            return NOTHING  # The caller's own code may need the object.
        blocks = result.model_dump(mode="json", include={"blocks"})["blocks"]
        return {"value": to_jsonable(value), "blocks": blocks, "is_error": result.is_error}

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        value = to_jsonable(data.get("value", data.get("content")))
        if stale_seconds is not None and self.call_id is not None:
            return self._output(as_text(mark_stale(value, stale_seconds)), value)
        if not data.get("blocks"):
            return self.result_of(value)
        return ToolOutput(self.name, None, data["blocks"], dict(self.sent_args), value, data["is_error"])

    def _output(self, text: str, raw: Any, *, is_error: bool = False) -> ToolOutput:
        return ToolOutput(self.name, text, raw_input=dict(self.sent_args), raw_output=raw, is_error=is_error)


class LlamaIndexToolCall(ToolOutputCall):
    def __init__(
        self,
        runtime: Runtime,
        tool: BaseTool,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        method: Callable[..., Any] | None = None,
    ) -> None:
        """`method(tool, ...)` is the one that was called. Without it, it is Governor that makes the call."""
        super().__init__(runtime, tool)
        self.name, self._method = tool_name(tool), method
        self.definition = functools.partial(definition_of, tool)
        self._context_key = tool.ctx_param_name if isinstance(tool, FunctionTool) else None
        names = list(_parameters_of(tool) or definition_of(tool)["parameters"]["properties"]) if args else []
        self._positional = [names[at] if at < len(names) else f"input{at or ''}" for at in range(len(args))]
        self.args = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        self._step = WorkflowStepCall.around(self.scope.step)
        context = self.args.pop(self._context_key, None) or (self._step and not method and self._step.context)
        self._injected = {self._context_key: context} if self._context_key and context else {}
        if self._step is self.outer and self._step is not None and method is not None:
            self.call_id = self._step.take_call_id(self.name, self.args)
        elif self.scope.step is None and isinstance(event := running_event(), ToolCall):
            self.call_id = (
                event.tool_id if event.tool_name == self.name else None
            )  # The agent is not wrapped.

    # Executing

    def run(self) -> Any:
        args, kwargs = self._arguments()
        return self._method(self.target, *args, **kwargs) if self._method else self.target(*args, **kwargs)

    async def arun(self) -> Any:
        if not isinstance(self.target, AsyncBaseTool):
            return await asyncio.to_thread(self.run)
        args, kwargs = self._arguments()
        return await (self._method or type(self.target).acall)(self.target, *args, **kwargs)

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {**(self.args if self.arguments is None else self.arguments.values), **self._injected}
        is_complete = all(name in kwargs for name in self._positional)  # An edit may have removed one.
        return [kwargs.pop(name) for name in self._positional if is_complete], kwargs

    # Reading its arguments

    def argument_parser(self) -> ArgumentParser | None:
        """LlamaIndex passes arguments on as they are, and adds only the function's defaults."""
        fixed = {self._context_key, *getattr(self.target, "partial_params", ())}
        defaults = {name: _default_of(each) for name, each in _parameters_of(self.target).items()}
        known = {
            name: value for name, value in defaults.items() if name not in fixed and value is not NOTHING
        }
        return ArgumentParser(self._coerce, defaults=known)

    def _coerce(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        schema, values = self.target.metadata.fn_schema, dict(sent)
        for name, field in schema.model_fields.items() if schema else ():
            if (key := field.alias or name) in sent and is_json(sent[key]):
                with suppress(Exception):  # `schema_violation` reports it.
                    values[key] = coerce_scalars(sent[key], _adapter_for(field).validate_python(sent[key]))
        return values

    def schema_violation(self) -> str | None:
        schema = self.target.metadata.fn_schema
        if self.call_id is None or schema in (None, DefaultToolFnSchema):
            return None
        try:
            schema.model_validate(self.sent_args)
        except ValidationError as error:
            return describe_argument_errors(error.errors())
        return None

    def caller_identity(self, labels: Mapping[str, str], *, across_threads: bool) -> Any:
        invocation = self.scope.invocation
        owner = (invocation.info.thread or invocation.run.id) if self._context_key and invocation else None
        return getattr(self.target, "partial_params", None), owner

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        siblings = self._step.workflow_run.tools if self._step else {}
        tool = (
            siblings.get(target) or step.invocation.info.tools.get(target) or self.runtime.tools.get(target)
        )
        if not isinstance(tool, BaseTool):
            self.runtime.warn_once(f"use_tool names {target!r}, which is not one of the governed tools.")
            return None
        call = LlamaIndexToolCall(self.runtime, tool, (), self.sent_args if args is None else args)
        call.call_id = self.call_id
        return call


class MissingToolCall(ToolOutputCall):
    """A call to a tool that the agent does not have. The agent has its own answer to that."""

    def __init__(self, runtime: Runtime, answer: ToolOutput, call_id: str) -> None:
        super().__init__(runtime, None)
        self.name, self.args = fix_surrogates(answer.tool_name)[:100], answer.raw_input
        self.call_id, self.unknown_tool_result = call_id, answer

    def run(self) -> Any:
        return self.unknown_tool_result

    async def arun(self) -> Any:
        return self.unknown_tool_result


def tool_name(tool: BaseTool) -> str:
    return fix_surrogates(tool.metadata.name or type(tool).__name__)


def describe(tool: BaseTool) -> ToolDescription:
    def check(result: ToolOutput) -> None:
        mcp = McpResult.of(result.raw_output)
        if result.is_error or (mcp is not None and mcp.is_error):
            raise GovernorError(result.content)

    async def acall(bare: Any, args: Mapping[str, Any]) -> None:
        check(await bare.acall(**args))

    def call(args: Mapping[str, Any]) -> Any:
        bare = unwrap(tool)
        is_async = inspect.iscoroutinefunction(getattr(bare, "real_fn", None))
        return acall(bare, args) if is_async else check(bare(**args))

    return ToolDescription(tool_name(tool), definition_of(tool), False, call)


def definition_of(tool: BaseTool) -> dict[str, Any]:
    return {"description": tool.metadata.description, "parameters": tool.metadata.get_parameters_dict()}


def _parameters_of(tool: BaseTool) -> dict[str, inspect.Parameter]:
    """The named parameters of a tool's function."""
    parameters = inspect.signature(tool.real_fn).parameters if isinstance(tool, FunctionTool) else {}
    return {
        name: each
        for name, each in parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


@functools.lru_cache(maxsize=1024)
def _adapter_for(field: FieldInfo) -> TypeAdapter[Any]:
    return TypeAdapter(cast(Any, field.annotation))


def _default_of(parameter: inspect.Parameter) -> Any:
    default = parameter.default
    if isinstance(default, FieldInfo):
        return NOTHING if default.is_required() or default.default_factory else default.default
    return NOTHING if default is parameter.empty else default
