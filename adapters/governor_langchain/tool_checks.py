"""`gov.check_tools`: LangChain's tools, described for the checks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import ToolCall as Request
from langchain_core.tools import BaseTool, ToolException

from governor.adapter.calls import Declared
from governor.engine.engine import Engine
from governor.errors import ProtocolError
from governor.health import ToolVerdict
from governor.health.check_tools import Described, Probes, check
from governor.health.definitions import ToolDefinition
from governor.health.probes import Pace
from governor.util.drivers import Driver
from governor_langchain import tool_results
from governor_langchain.wrap.dispatch import tool as governed_tool
from governor_langchain.wrap.proxy import bare, binding_of
from governor_langchain.wrap.tool_call import ToolCall, definition_of


async def check_tools(
    engine: Engine, tools: Any, probes: Probes | None, every: float, timeout: float, driver: Driver
) -> dict[str, ToolVerdict]:
    given = [tools] if isinstance(tools, BaseTool) else tools
    describe = functools.partial(_describe, engine)
    return await check(engine.health, given, describe, probes, Pace(every, timeout), driver)


def _describe(engine: Engine, tools: Any) -> dict[str, Described]:
    if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
        if inspect.iscoroutine(tools):
            tools.close()
        raise ProtocolError(
            f"check_tools takes a list of tools, or a function that gives one; it got a {type(tools).__name__}."
        )
    found: dict[str, Described] = {}
    # A dict is a tool that the provider runs itself.
    for each in (each for each in tools if not isinstance(each, dict)):
        tool = each if isinstance(each, BaseTool) else governed_tool(engine, each, None)
        declared = Declared()
        while hasattr(tool, "__governed__"):
            tool, declared = bare(tool), binding_of(tool).declared
        call = ToolCall(tool, {}, {}, declared, inline=False)
        definition = ToolDefinition.of(definition_of(tool))
        if call.name in found and found[call.name].definition.digest != definition.digest:
            raise ProtocolError(
                f"Two of these tools are named {call.name}, and a pin goes by name. Rename one."
            )
        found[call.name] = Described(definition, call.declared.idempotent, functools.partial(_try_out, tool))
    return found


def _try_out(tool: BaseTool, args: Mapping[str, Any]) -> Any:
    def request() -> Request:
        return Request(name=tool.name, args=dict(args), id="probe", type="tool_call")

    async def asynchronously() -> None:
        _raise_if_error(await tool.ainvoke(request()))

    try:
        return _raise_if_error(tool.invoke(request()))
    except NotImplementedError:  # It is async only, as an MCP server's tools are.
        return asynchronously()


def _raise_if_error(result: Any) -> Any:
    message = tool_results.message_in(result)
    if message is not None and message.status == "error":
        raise ToolException(message.text)
    return result
