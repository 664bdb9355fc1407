"""Governed tools and ToolNodes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from governor.adapter.calls import Declared
from governor.engine.engine import Engine
from governor_langchain.compat import private_api
from governor_langchain.entry import agoverned, governed
from governor_langchain.toolbox import SERVING
from governor_langchain.wrap.proxy import bare, binding_of, bound_by, recast, subclass
from governor_langchain.wrap.tool_call import RETURNED, MissingTool, ToolCall

_RUN_PARAMETERS = ("verbose", "start_color", "color", "callbacks")


class GovernedTool:
    def run(self: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        call = _call(self, tool_input, dict(zip(_RUN_PARAMETERS, args, strict=False), **kwargs))
        return governed(binding_of(self).engine, call, call.config)

    async def arun(self: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        call = _call(self, tool_input, dict(zip(_RUN_PARAMETERS, args, strict=False), **kwargs))
        return await agoverned(binding_of(self).engine, call, call.config)


def govern_tool(
    engine: Engine, tool: BaseTool, declared: Declared | None = None, *, inline: bool = False
) -> BaseTool:
    base = type(tool)
    if (binding := bound_by(tool, engine, GovernedTool)) is not None:
        if (declared is None and not inline) or binding is not binding_of(tool):
            return tool
        base, declared = binding.base, declared or binding.declared
    elif not hasattr(base, "__governed__"):
        base = _reporting(base)
    return recast(tool, GovernedTool, engine, base, declared=declared or Declared(), inline=inline)


def call_to(engine: Engine, tool: BaseTool, tool_input: Any, options: dict[str, Any]) -> ToolCall:
    return _call(govern_tool(engine, tool), tool_input, options)


def _call(tool: BaseTool, tool_input: Any, options: dict[str, Any]) -> ToolCall:
    binding = binding_of(tool)
    return ToolCall(bare(tool), tool_input, options, binding.declared, inline=binding.inline)


@functools.cache
def _reporting(base: type) -> type:
    """A subclass that also reports what the tool's function returned, which is what its contract is about."""

    def reporting(body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            return _report(body(*args, **kwargs))

        async def arun(*args: Any, **kwargs: Any) -> Any:
            return _report(await body(*args, **kwargs))

        return functools.wraps(body)(arun if inspect.iscoroutinefunction(body) else run)

    own = [name for name in private_api.TOOL_BODIES if getattr(base, name) is not getattr(BaseTool, name)]
    return subclass(base, {name: reporting(getattr(base, name)) for name in own})


def _report(value: Any) -> Any:
    if (box := RETURNED.get()) is not None:
        box.append(value)
    return value


# Requests: how a ToolNode and middleware see a call. A tool may be chosen only now, as an MCP server's is.


def serve(engine: Engine, request: ToolCallRequest, execute: Callable[[ToolCallRequest], Any]) -> Any:
    if request.tool is None:
        answer = execute(request)
        call = _missing(request, answer)
        return answer if call is None else governed(engine, call, request.runtime.config)
    token = SERVING.set(request.runtime)
    try:
        return execute(_governed(engine, request, request.tool))
    finally:
        SERVING.reset(token)


async def aserve(
    engine: Engine, request: ToolCallRequest, execute: Callable[[ToolCallRequest], Awaitable[Any]]
) -> Any:
    if request.tool is None:
        answer = await execute(request)
        call = _missing(request, answer)
        return answer if call is None else await agoverned(engine, call, request.runtime.config)
    token = SERVING.set(request.runtime)
    try:
        return await execute(_governed(engine, request, request.tool))
    finally:
        SERVING.reset(token)


def _governed(engine: Engine, request: ToolCallRequest, tool: BaseTool) -> ToolCallRequest:
    governed = govern_tool(engine, tool)
    return request if governed is tool else request.override(tool=governed)


def _missing(request: ToolCallRequest, answer: Any) -> MissingTool | None:
    call = request.tool_call
    if not isinstance(answer, ToolMessage) or answer.status != "error":
        return None  # Middleware further in had the tool after all.
    return MissingTool(call["name"], call["args"], answer.tool_call_id, request.runtime.config, answer)


def govern_tool_node(engine: Engine, node: ToolNode) -> ToolNode:
    base = type(node)

    def hook(name: str, serving: Callable[..., Any]) -> Callable[..., Any]:
        def execute(self: ToolNode, request: ToolCallRequest, *args: Any) -> Any:
            return serving(engine, request, lambda governed: getattr(base, name)(self, governed, *args))

        return execute

    if (kind := engine.made.get(base)) is None:
        hooks = {
            name: hook(name, serving)
            for name, serving in zip(private_api.TOOL_HOOKS, (serve, aserve), strict=True)
        }
        kind = engine.made[base] = subclass(base, hooks)
    return private_api.tool_node_as(kind, node, functools.partial(govern_tool, engine))
