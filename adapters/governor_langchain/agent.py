"""`gov.agent`: an ordinary agent, governed, whose model is told what it has left."""

from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import ModelRequest
from langchain_core.messages import HumanMessage
from langchain_core.tools import BaseTool

from governor.adapter import Runtime
from governor.operations.tools import tool_if_operation
from governor_langchain.middleware import ModelRequestMiddleware
from governor_langchain.wrap.dispatch import wrap
from governor_langchain.wrap.model_call import NOTICE_ID


class BudgetNotice(ModelRequestMiddleware):
    """The notice comes last and is not kept in the state, so that all before it stays in the provider's cache."""

    def change_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        tools = [tool.name for tool in request.tools if isinstance(tool, BaseTool)]
        if (notice := self._runtime.budget_notice(tools)) is None:
            return request
        return request.override(messages=[*request.messages, HumanMessage(notice, id=NOTICE_ID)])


def agent(runtime: Runtime, model: Any, tools: Any, options: dict[str, Any]) -> Any:
    tools = [tool_if_operation(each) for each in tools]
    middleware = [*options.pop("middleware", ()), BudgetNotice(runtime)]
    return wrap(runtime, create_agent(model, tools, middleware=middleware, **options))
