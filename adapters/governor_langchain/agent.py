"""`gov.agent`: an ordinary agent, governed, whose model is told what it has left."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool

from governor.engine.budget_notice import briefing
from governor.engine.engine import Engine
from governor.engine.scope import SCOPES
from governor_langchain.operations import tool_if_operation
from governor_langchain.wrap.dispatch import wrap
from governor_langchain.wrap.model_call import NOTE_ID


class Briefing(AgentMiddleware[Any, Any]):
    """The note comes last and is not kept in the state, so that all before it stays in the provider's cache."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(self._briefed(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(self._briefed(request))

    def _briefed(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        scope = SCOPES.get().get(self._engine)
        tools = [tool.name for tool in request.tools if isinstance(tool, BaseTool)]
        note = briefing(scope.invocation.run, tools) if scope and scope.invocation else None
        return (
            request
            if note is None
            else request.override(messages=[*request.messages, HumanMessage(note, id=NOTE_ID)])
        )


def agent(engine: Engine, model: Any, tools: Any, options: dict[str, Any]) -> Any:
    tools = [tool_if_operation(each) for each in tools]
    middleware = [*options.pop("middleware", ()), Briefing(engine)]
    return wrap(engine, create_agent(model, tools, middleware=middleware, **options))
