"""What the core can ask of this adapter. The parts that are slow to import are imported on first use."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from governor.adapter import Call, InvocationInfo, PrimaryAdapter, Runtime
from governor_langchain.compat.replay_patches import replay_patches
from governor_langchain.llm import ask_model, context_window
from governor_langchain.operations import operation_tool
from governor_langchain.replay import replay_turn
from governor_langchain.tools import builtin_tool, describe_tool
from governor_langchain.wrap import dispatch
from governor_langchain.wrap.tool import GovernedToolCall, find_tool, govern_tool


class LangChainAdapter(PrimaryAdapter):
    wrap, node, tool = staticmethod(dispatch.wrap), staticmethod(dispatch.node), staticmethod(dispatch.tool)
    operation_tool, ask_model = staticmethod(operation_tool), staticmethod(ask_model)
    context_window = staticmethod(context_window)
    builtin_tool, describe_tool = staticmethod(builtin_tool), staticmethod(describe_tool)
    replay_turn, replay_patches = staticmethod(replay_turn), staticmethod(replay_patches)

    def accepts(self, target: Any) -> bool:
        return isinstance(target, Runnable)

    def tool_call(
        self, runtime: Runtime, info: InvocationInfo, name: str, args: Mapping[str, Any]
    ) -> Call | None:
        if not isinstance(tool := find_tool(runtime, info, name), BaseTool):
            return None
        return GovernedToolCall(govern_tool(runtime, tool), dict(args), {})

    def is_tool(self, thing: Any) -> bool:
        return isinstance(thing, BaseTool)

    def middleware(self, runtime: Runtime) -> Any:
        from governor_langchain.middleware import GovernorMiddleware

        return GovernorMiddleware(runtime)

    def agent(self, runtime: Runtime, model: Any, tools: Sequence[Any], options: dict[str, Any]) -> Any:
        from governor_langchain.agent import agent

        return agent(runtime, model, tools, options)

    def plan_host(self) -> Any:
        from governor_langchain.plans.host import LangGraphPlanHost

        return LangGraphPlanHost()
