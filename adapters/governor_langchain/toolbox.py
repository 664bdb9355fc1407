"""Finds the tool that an action names as its target."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from langchain_core.tools import BaseTool

from governor.adapter.calls import Call
from governor.engine.engine import Engine

if TYPE_CHECKING:
    from langgraph.prebuilt import ToolRuntime

TOOLS = "tools"
"""In an invocation's notes: the tools of the graph or executor that it runs, by name."""
SERVING: ContextVar[ToolRuntime[Any, Any] | None] = ContextVar("governor_tool_runtime", default=None)
"""The runtime of the tool call that a ToolNode is making."""


def find_tool(engine: Engine, notes: Mapping[str, Any], name: str) -> BaseTool | None:
    """The nearest tool of that name, since two agents under one Governor may each have their own."""
    runtime = SERVING.get()
    siblings = {tool.name: tool for tool in runtime.tools} if runtime else {}
    found: BaseTool | None = (
        siblings.get(name) or notes.get(TOOLS, {}).get(name) or engine.known_tools.get(name)
    )
    return found


def direct_call(engine: Engine, notes: Mapping[str, Any], name: str, args: Mapping[str, Any]) -> Call | None:
    from governor_langchain.wrap.tool import call_to

    tool = find_tool(engine, notes, name)
    return None if tool is None else call_to(engine, tool, dict(args), {})
