"""Middleware for `create_agent`: that of `gov.middleware()`, and its base class."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain.agents.structured_output import StructuredOutputValidationError
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest

from governor.adapter import Runtime
from governor_langchain.callbacks import root_tracker
from governor_langchain.wrap.dispatch import govern_parts, install_hooks
from governor_langchain.wrap.model_call import FINAL_REPLY_ID
from governor_langchain.wrap.tool import ahandle_request, handle_request


class ModelRequestMiddleware(AgentMiddleware[Any, Any]):
    """Changes each request to the model, sync or async."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @abstractmethod
    def change_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]: ...

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self.change_request(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return await handler(self.change_request(request))


class GovernorMiddleware(ModelRequestMiddleware):
    """Swaps in a governed model and tool, so it also sees the retries of middleware that comes after it."""

    def __init__(self, runtime: Runtime) -> None:
        root_tracker.install()
        runtime.load_hooks.add(install_hooks)
        super().__init__(runtime)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        try:
            return super().wrap_model_call(request, handler)
        except StructuredOutputValidationError as error:
            return _final_reply_in(error)

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        try:
            return await super().awrap_model_call(request, handler)
        except StructuredOutputValidationError as error:
            return _final_reply_in(error)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return handle_request(self._runtime, request, handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return await ahandle_request(self._runtime, request, handler)

    def change_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        for tool in request.tools:
            if isinstance(tool, BaseTool):
                self._runtime.add_tool(tool.name, tool)
        return request.override(model=govern_parts(self._runtime, request.model))


def _final_reply_in(error: StructuredOutputValidationError) -> AIMessage:
    """A reply that says why the run has ended is no structured answer, and need not be one."""
    if not (error.ai_message.id or "").startswith(FINAL_REPLY_ID):
        raise error
    return error.ai_message
