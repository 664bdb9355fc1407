"""`gov.middleware()`, for `create_agent`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest

from governor.adapter import Runtime
from governor_langchain.callbacks import root_tracker
from governor_langchain.wrap.dispatch import govern_parts
from governor_langchain.wrap.tool import ahandle_request, handle_request


class GovernorMiddleware(AgentMiddleware[Any, Any]):
    """Swaps in a governed model and tool, so it also sees the retries of middleware that comes after it."""

    def __init__(self, runtime: Runtime) -> None:
        root_tracker.install()
        self._runtime = runtime

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(self._with_governed_model(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(self._with_governed_model(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return handle_request(self._runtime, request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return await ahandle_request(self._runtime, request, handler)

    def _with_governed_model(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        for tool in request.tools:
            if isinstance(tool, BaseTool):
                self._runtime.add_tool(tool.name, tool)
        return request.override(model=govern_parts(self._runtime, request.model))
