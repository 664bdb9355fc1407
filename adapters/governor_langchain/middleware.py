"""`gov.middleware()`, for `create_agent`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest

from governor.engine.engine import Engine
from governor_langchain.callbacks import root_tracker
from governor_langchain.compat import private_api
from governor_langchain.wrap.dispatch import governed_parts
from governor_langchain.wrap.tool import aserve, serve


class GovernorMiddleware(AgentMiddleware[Any, Any]):
    """Swaps in a governed model and tool, so it also sees the retries of middleware that comes after it."""

    def __init__(self, engine: Engine) -> None:
        private_api.check()
        root_tracker.track()
        self._engine = engine

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(self._governed(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(self._governed(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        return serve(self._engine, request, handler)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        return await aserve(self._engine, request, handler)

    def _governed(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        self._engine.known_tools.update(
            {tool.name: tool for tool in request.tools if isinstance(tool, BaseTool)}
        )
        return request.override(model=governed_parts(self._engine, request.model))
