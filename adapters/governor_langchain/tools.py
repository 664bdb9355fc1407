"""Tools that the core builds or checks: the amendment tool, and those given to `gov.check_tools`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.messages import ToolCall
from langchain_core.tools import BaseTool, StructuredTool, ToolException

from governor.adapter import Runtime, StepSpec, ToolDescription
from governor.errors import GovernorError
from governor_langchain.wrap import dispatch
from governor_langchain.wrap.proxy import binding_of, unwrap
from governor_langchain.wrap.tool import GovernedToolCall, govern_tool
from governor_langchain.wrap.tool_call import definition_of, tool_message_in


def builtin_tool(runtime: Runtime, function: Callable[..., str], name: str, schema: Any) -> BaseTool:
    @functools.wraps(function)
    def run(**args: Any) -> str:
        try:
            return function(**args)
        except GovernorError as error:
            raise ToolException(str(error)) from None

    tool = StructuredTool.from_function(run, name=name, args_schema=schema, handle_tool_error=True)
    return dispatch.tool(runtime, tool, None)


def describe_tool(runtime: Runtime, tool: Any) -> ToolDescription:
    tool = tool if isinstance(tool, BaseTool) else dispatch.tool(runtime, tool, None)
    declared = StepSpec()
    while hasattr(tool, "__governed__"):
        tool, declared = unwrap(tool), binding_of(tool).declared
    call = GovernedToolCall(govern_tool(runtime, tool, declared), {}, {})
    is_hinted = bool(call.mcp_tool and call.mcp_tool.hints.get("idempotentHint"))
    return ToolDescription(
        call.name, definition_of(tool), call.declared.idempotent, functools.partial(_probe, tool), is_hinted
    )


def _probe(tool: BaseTool, args: Mapping[str, Any]) -> Any:
    def request() -> ToolCall:
        return ToolCall(name=tool.name, args=dict(args), id="probe", type="tool_call")

    async def asynchronously() -> None:
        _raise_if_error(await tool.ainvoke(request()))

    try:
        return _raise_if_error(tool.invoke(request()))
    except NotImplementedError:  # It is async only, as an MCP server's tools are.
        return asynchronously()


def _raise_if_error(result: Any) -> Any:
    message = tool_message_in(result)
    if message is not None and message.status == "error":
        raise ToolException(message.text)
    return result
