"""Governed tools and ToolNodes."""

import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import CodeType
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.prebuilt.tool_node import ToolCallRequest

from governor.adapter import NOTHING, Call, InvocationInfo, Runtime, StepHandle, StepSpec, mark_stale
from governor.util.serialization import is_json, to_jsonable
from governor_langchain.callbacks.observer import with_observer
from governor_langchain.compat import private_api
from governor_langchain.compat.return_direct import return_to_model
from governor_langchain.compat.task import ambient_config
from governor_langchain.identity import CallerIdentity
from governor_langchain.messages import (
    REFUSAL_METADATA,
    as_text,
    error_message,
    is_failure_report,
    join_text_blocks,
)
from governor_langchain.wrap.proxy import (
    ClassRecipe,
    binding_of,
    find_binding,
    make_proxy,
    make_subclass,
    unwrap,
)
from governor_langchain.wrap.tool_call import (
    PARSED_CALL,
    BaseToolCall,
    UnknownToolCall,
    dump_commands,
    has_commands,
    load_result,
    parsed_input,
    result_data,
    tool_message_in,
)

_RUN_PARAMETERS = ("verbose", "start_color", "color", "callbacks")
_TOOL_RUNTIME: ContextVar[ToolRuntime[Any, Any] | None] = ContextVar("governor_tool_runtime", default=None)
"""That of the call which a ToolNode is making."""
RETURN_VALUES: ContextVar[list[Any] | None] = ContextVar("governor_tool_returned", default=None)
"""Collects what a tool's function returned, before LangChain turns it into text."""

_takes_config_by_code: dict[CodeType, bool] = {}


class GovernedTool:
    def run(self: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(_RUN_PARAMETERS, args, strict=False), **kwargs)
        call = GovernedToolCall(self, tool_input, options)
        return call.route(call.govern())

    async def arun(self: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        options = dict(zip(_RUN_PARAMETERS, args, strict=False), **kwargs)
        call = GovernedToolCall(self, tool_input, options)
        return call.route(await call.agovern())


class GovernedToolCall(BaseToolCall):
    _has_run = False

    def __init__(self, governed: BaseTool, tool_input: Any, options: dict[str, Any]) -> None:
        """`options` are the keywords of the tool's `run`."""
        binding, call_id = binding_of(governed), options.get("tool_call_id")
        config: Any = options.get("config") or {**ambient_config(), "callbacks": options.get("callbacks")}
        super().__init__(binding.runtime, config, unwrap(governed), tool_input, binding.declared, call_id)
        self.inline = binding.inline
        self.options, self.message_name = options, self.name
        self._returned = NOTHING, NOTHING
        """A result, and the value that it was made from."""
        given = tool_input if isinstance(tool_input, dict) else {}
        self._injected = {key: value for key, value in given.items() if key not in self.args}

    # Executing

    def run(self) -> Any:
        with self._running() as (tool_input, returned):
            return self._on_return(self.tool.run(tool_input, **self._prepare_options()), returned)

    async def arun(self) -> Any:
        with self._running() as (tool_input, returned):
            return self._on_return(await self.tool.arun(tool_input, **self._prepare_options()), returned)

    @contextmanager
    def _running(self) -> Iterator[tuple[Any, list[Any]]]:
        """Yields the tool's input, and a list that receives what its function returns."""
        tool_input = self._prepare_input()
        parsed = None if self.arguments is None else PARSED_CALL.set((self, tool_input))
        token = RETURN_VALUES.set(returned := list[Any]())
        try:
            yield tool_input, returned
        finally:
            RETURN_VALUES.reset(token)
            if parsed is not None:
                PARSED_CALL.reset(parsed)

    def route(self, result: Any) -> Any:
        """A report of a failure is for the model, even from a tool whose result would end the agent."""
        if self.tool.return_direct and self.call_id is not None and is_failure_report(result):
            return_to_model(self.task)
        return result

    def _prepare_input(self) -> Any:
        if not isinstance(self._input, dict):
            return self._input
        runtimes = ((key, each) for key, each in self._injected.items() if isinstance(each, ToolRuntime))
        return self._input | {key: replace(each, config=with_observer(each.config)) for key, each in runtimes}

    def _prepare_options(self) -> dict[str, Any]:
        options, self.options, self._has_run = self.options, {**self.options, "run_id": None}, True
        if "config" in options and _takes_config(self.tool):
            return {**options, "config": with_observer(options["config"])}
        return options

    def _on_return(self, result: Any, returned: list[Any]) -> Any:
        if returned:
            has_artifact = self.tool.response_format == "content_and_artifact"
            self._returned = result, returned[-1][0] if has_artifact else returned[-1]
            if has_artifact and self.call_id is None:
                self._with_artifact = result, returned[-1]
        return result

    def set_args(self, args: Mapping[str, Any]) -> None:
        injected = private_api.injected_keys(self.tool)
        super().set_args({key: value for key, value in args.items() if key not in injected})
        self._input = {**self.args, **self._injected}

    # Reading

    def value(self, result: Any) -> Any:
        if result is not self._returned[0]:
            return result_data(result)
        # An operation returns data, even where its rows look like content blocks.
        return self._returned[1] if self.declared.config else result_data(self._returned[1])

    def caller_identity(self, labels: Mapping[str, str], *, across_threads: bool) -> Any:
        identity = CallerIdentity(self.tool, self.config, across_threads=across_threads)
        injected = {key: identity.injected(value) for key, value in self._injected.items()}
        takes_config = _takes_config(self.tool) or ToolRuntime in map(type, self._injected.values())
        return injected, identity.ambient(labels, takes_config=takes_config)

    # Replacing its result

    def error_result(self, content: Mapping[str, Any]) -> Any:
        if self.call_id is not None:
            return error_message(content, self.call_id, self.message_name, ran=self._has_run)
        return json.dumps(content, ensure_ascii=False) if self.inline else NOTHING

    def result_of(self, value: Any) -> Any:
        self._returned = load_result({"value": value}, self.call_id, self.message_name), value
        return self._returned[0]

    def with_value(self, result: Any, value: Any) -> Any:
        if isinstance(result, ToolMessage):
            # An artifact is the unfiltered original, so it cannot stay.
            return result.model_copy(update={"content": as_text(value), "artifact": None})
        if tool_message_in(result) is not None:
            return NOTHING
        return as_text(value) if isinstance(result, str) else value

    def with_note(self, result: Any, note: str) -> Any:
        if not isinstance(result, ToolMessage):
            return result
        old = result.content
        new = f"{note}\n{old}" if isinstance(old, str) else [{"type": "text", "text": note}, *old]
        return result.model_copy(update={"content": new})

    def dump_result(self, result: Any) -> Any:
        if isinstance(result, ToolMessage):
            artifact = to_jsonable(result.artifact) if is_json(result.artifact) else None
            data = {"content": to_jsonable(result.content), "status": result.status, "artifact": artifact}
            is_refusal = result.response_metadata == REFUSAL_METADATA
            return {**data, "response_metadata": dict(REFUSAL_METADATA)} if is_refusal else data
        return dump_commands(result) if has_commands(result) else super().dump_result(result)

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        result = load_result(data, self.call_id, self.message_name)
        if stale_seconds is None or not (self.inline or isinstance(result, ToolMessage)):
            return result
        stale = as_text(mark_stale(join_text_blocks(result_data(result)), stale_seconds))
        return result.model_copy(update={"content": stale}) if isinstance(result, ToolMessage) else stale

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        if (tool := find_tool(self.runtime, step.invocation.info, target)) is None:
            self.runtime.warn_once(f"use_tool names {target!r}, which is not one of the governed tools.")
            return None
        given, tool_runtime = dict(self.sent_args if args is None else args), _TOOL_RUNTIME.get()
        given = given if tool_runtime is None else private_api.inject_args(tool, given, tool_runtime)
        options = {**self.options, "run_id": None, "run_name": None}
        call = GovernedToolCall(govern_tool(self.runtime, tool), given, options)
        call.inline, call.message_name = self.inline, self.message_name
        return call


def _takes_config(tool: BaseTool) -> bool:
    function = private_api.tool_function(tool)
    function = inspect.unwrap(function) if hasattr(function, "__wrapped__") else function
    if (code := getattr(function, "__code__", None)) is None:
        return True
    if code not in _takes_config_by_code:
        annotations = " ".join(map(str, inspect.get_annotations(function).values()))
        _takes_config_by_code[code] = "RunnableConfig" in annotations or "Runtime" in annotations
    return _takes_config_by_code[code]


def find_tool(runtime: Runtime, info: InvocationInfo, name: str) -> BaseTool | None:
    """The nearest tool of that name, since two agents under one Governor may each have their own."""
    tool_runtime = _TOOL_RUNTIME.get()
    siblings = {tool.name: tool for tool in tool_runtime.tools} if tool_runtime else {}
    found: BaseTool | None = siblings.get(name) or info.tools.get(name) or runtime.tools.get(name)
    return found


def govern_tool(
    runtime: Runtime, tool: BaseTool, declared: StepSpec | None = None, *, inline: bool = False
) -> BaseTool:
    base = type(tool)
    if (binding := find_binding(tool, runtime, GovernedTool)) is not None:
        if (declared is None and not inline) or binding is not binding_of(tool):
            return tool
        base, declared = binding.base, declared or binding.declared
    elif not hasattr(base, "__governed__"):
        base = _capturing_subclass(base)
    return make_proxy(tool, GovernedTool, runtime, base, declared=declared or StepSpec(), inline=inline)


@functools.cache
def _capturing_subclass(base: type[BaseTool]) -> type:
    """A subclass that takes the arguments that the rules have read, and reports what its function returned."""

    def capturing(body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            return _capture(body(*args, **kwargs))

        async def arun(*args: Any, **kwargs: Any) -> Any:
            return _capture(await body(*args, **kwargs))

        return functools.wraps(body)(arun if inspect.iscoroutinefunction(body) else run)

    bodies = private_api.overridden_bodies(base)
    methods = {name: capturing(body) for name, body in bodies.items()}
    methods |= private_api.parsing_hook(base, parsed_input)
    return make_subclass(base, methods, ClassRecipe(_capturing_subclass, base))


def _capture(value: Any) -> Any:
    if (values := RETURN_VALUES.get()) is not None:
        values.append(value)
    return value


# A request is how a ToolNode and middleware see a call. Its tool may be chosen only now, as an MCP server's is.


def handle_request(runtime: Runtime, request: ToolCallRequest, execute: Callable[..., Any]) -> Any:
    if request.tool is None:
        answer = execute(request)
        return UnknownToolCall(runtime, request, answer).govern() if _is_error(answer) else answer
    token = _TOOL_RUNTIME.set(request.runtime)
    try:
        return execute(_with_governed_tool(runtime, request, request.tool))
    finally:
        _TOOL_RUNTIME.reset(token)


async def ahandle_request(runtime: Runtime, request: ToolCallRequest, execute: Callable[..., Any]) -> Any:
    if request.tool is None:
        answer = await execute(request)
        return await UnknownToolCall(runtime, request, answer).agovern() if _is_error(answer) else answer
    token = _TOOL_RUNTIME.set(request.runtime)
    try:
        return await execute(_with_governed_tool(runtime, request, request.tool))
    finally:
        _TOOL_RUNTIME.reset(token)


def _with_governed_tool(runtime: Runtime, request: ToolCallRequest, tool: BaseTool) -> ToolCallRequest:
    governed = govern_tool(runtime, tool)
    return request if governed is tool else request.override(tool=governed)


def _is_error(answer: Any) -> bool:
    """If the answer to a request with no tool is not an error, inner middleware had the tool after all."""
    return isinstance(answer, ToolMessage) and answer.status == "error"


def govern_tool_node(runtime: Runtime, node: ToolNode) -> ToolNode:
    kind = _tool_node_class(runtime, type(node))
    return private_api.copy_tool_node(kind, node, functools.partial(govern_tool, runtime))


def _tool_node_class(runtime: Runtime, base: type[ToolNode]) -> Any:
    if base not in runtime.adapter_cache:
        handlers = (functools.partial(each, runtime) for each in (handle_request, ahandle_request))
        recipe = ClassRecipe(_tool_node_class, runtime, base)
        runtime.adapter_cache[base] = make_subclass(base, private_api.tool_hooks(base, *handlers), recipe)
    return runtime.adapter_cache[base]
