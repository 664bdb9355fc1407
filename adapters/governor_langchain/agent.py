"""`gov.agent`: an ordinary agent, governed, whose model is told what it has left."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool

from governor.adapter import Runtime
from governor.operations.tools import tool_if_operation
from governor_langchain.wrap.dispatch import wrap
from governor_langchain.wrap.model_call import NOTICE_ID


class BudgetNotice(AgentMiddleware[Any, Any]):
    """The notice comes last and is not kept in the state, so that all before it stays in the provider's cache."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(self._with_notice(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(self._with_notice(request))

    def _with_notice(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        notice = self._runtime.budget_notice(
            [tool.name for tool in request.tools if isinstance(tool, BaseTool)]
        )
        return (
            request.override(messages=[*request.messages, HumanMessage(notice, id=NOTICE_ID)])
            if notice
            else request
        )


def agent(runtime: Runtime, model: Any, tools: Any, options: dict[str, Any]) -> Any:
    tools = [tool_if_operation(each) for each in tools]
    middleware = [*options.pop("middleware", ()), BudgetNotice(runtime)]
    return wrap(runtime, create_agent(model, tools, middleware=middleware, **options))
