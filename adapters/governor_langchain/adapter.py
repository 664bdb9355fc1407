"""What the core can ask of this adapter. Each part is imported when it is first used, to keep start-up short."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from governor.adapter import SYNC, Call, Driver, InvocationInfo, Runtime, ToolDescription, ToolkitAdapter
from governor_langchain.llm import ask_model
from governor_langchain.operations import operation_tool
from governor_langchain.wrap import dispatch
from governor_langchain.wrap.tool import GovernedToolCall, find_tool, govern_tool


class LangChainAdapter(ToolkitAdapter):
    wrap, node, tool = staticmethod(dispatch.wrap), staticmethod(dispatch.node), staticmethod(dispatch.tool)
    operation_tool, ask_model = staticmethod(operation_tool), staticmethod(ask_model)

    def accepts(self, target: Any) -> bool:
        return isinstance(target, Runnable)

    def tool_call(
        self, runtime: Runtime, info: InvocationInfo, name: str, args: Mapping[str, Any]
    ) -> Call | None:
        tool = find_tool(runtime, info, name)
        return (
            GovernedToolCall(govern_tool(runtime, tool), dict(args), {})
            if isinstance(tool, BaseTool)
            else None
        )

    def is_tool(self, thing: Any) -> bool:
        return isinstance(thing, BaseTool)

    async def call_tool(self, runtime: Runtime, tool: Any, args: Mapping[str, Any], driver: Driver) -> Any:
        governed = govern_tool(runtime, tool)
        return governed.invoke(dict(args)) if driver is SYNC else await governed.ainvoke(dict(args))

    def builtin_tool(self, runtime: Runtime, function: Callable[..., str], name: str, schema: type) -> Any:
        from governor_langchain.tools import builtin_tool

        return builtin_tool(runtime, function, name, schema)

    def describe_tool(self, runtime: Runtime, tool: Any) -> ToolDescription:
        from governor_langchain.tools import describe_tool

        return describe_tool(runtime, tool)

    def middleware(self, runtime: Runtime) -> Any:
        from governor_langchain.middleware import GovernorMiddleware

        return GovernorMiddleware(runtime)

    def agent(self, runtime: Runtime, model: Any, tools: Sequence[Any], options: dict[str, Any]) -> Any:
        from governor_langchain.agent import agent

        return agent(runtime, model, tools, options)

    def plan_host(self) -> Any:
        from governor_langchain.plans.host import LangGraphPlanHost

        return LangGraphPlanHost()

    def replay_host(self) -> Any:
        from governor_langchain.replay import LangChainReplayHost

        return LangChainReplayHost()
