"""A LangChain tool's call as a step of a plan."""

import asyncio
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import get_runtime
from langgraph.types import Command

from governor.adapter import NOTHING
from governor.operations.tools import undo_tool
from governor.planning.host import PlanCall, StepContext, StepInput
from governor.util.serialization import maybe_parse_json
from governor_langchain.compat import private_api
from governor_langchain.compat.mcp_tools import mcp_result_of
from governor_langchain.control_flow import questions_in
from governor_langchain.operations import OperationTool
from governor_langchain.wrap.tool import GovernedToolCall, find_tool, govern_tool
from governor_langchain.wrap.tool_call import load_result, result_data, tool_message_in


class PlanToolCall(PlanCall, GovernedToolCall):
    def __init__(self, context: StepContext, config: RunnableConfig, tool: BaseTool, step: StepInput) -> None:
        governed, given, problem = govern_tool(context.runtime, tool), step.args, step.problem
        options = {key: config.get(key) for key in ("callbacks", "tags", "metadata")}
        # Only with a call id does LangChain mark an error that the tool has handled itself.
        options |= {"config": config, "tool_call_id": context.call_id}
        try:
            given = _with_injected_args(tool, given, context, config)
        except (KeyError, ValueError) as error:
            problem = f"it takes an injected argument that neither inputs nor memory gives: {error}"
        super().__init__(governed, given, options)
        self.undoable = isinstance(tool, OperationTool) and undo_tool(tool.spec) is not None
        self.sync_only = private_api.is_sync_only(self.tool)
        self.join_plan(context, step, problem)

    def run_tool(self) -> Any:
        return asyncio.run(self.arun_tool()) if is_async_only(self.tool) else GovernedToolCall.run(self)

    async def arun_tool(self) -> Any:
        return await GovernedToolCall.arun(self)

    def call_to(self, name: str, step: StepInput) -> PlanCall | None:
        tool = self.context.tools.get(name) or find_tool(self.runtime, self.attempt.invocation.info, name)
        return None if tool is None else PlanToolCall(self.context, self.config, tool, step)

    def questions_in(self, error: BaseException | None) -> Mapping[str, Any] | None:
        return questions_in(error) if isinstance(error, GraphInterrupt) else None

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return load_result(data, None, self.name)

    def _on_return(self, result: Any, returned: list[Any]) -> Any:
        if self.error_in(result) is not None:
            return result
        value = content = returned[-1] if returned else maybe_parse_json(result_data(result))
        if returned and self.tool.response_format == "content_and_artifact":
            content, artifact = value
            if self.remote and (mcp := mcp_result_of(content, artifact)) is not None:
                value = maybe_parse_json(result_data(content)) if artifact is None else mcp.unwrapped
                self._with_artifact = value, (content, artifact)
        elif isinstance(value, Command) or tool_message_in(value) is not None:
            value = content = result_data(value)
        self._returned = value, content
        return value


def is_async_only(tool: BaseTool) -> bool:
    return vars(tool).get("func", NOTHING) is None


def _with_injected_args(tool: BaseTool, args: Any, context: StepContext, config: RunnableConfig) -> Any:
    if not private_api.injected_keys(tool):
        return args
    outer = get_runtime()
    runtime: Any = ToolRuntime(
        dict(context.inputs), outer.context, config, outer.stream_writer, context.call_id, outer.store
    )
    return private_api.inject_args(tool, args, runtime)
