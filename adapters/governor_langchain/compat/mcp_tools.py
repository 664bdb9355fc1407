"""Reads the tools that `langchain-mcp-adapters` and `langchain.mcp` make, and their results."""

from typing import Any

from langchain_core.tools import BaseTool

from governor.adapter import McpResult, McpTool
from governor_langchain.messages import join_text_blocks

_MODULES = ("langchain_mcp_adapters.tools", "langchain.mcp.tools")


def mcp_tool_of(tool: BaseTool) -> McpTool | None:
    """Neither library keeps the output schema, except in the closure of the tool's function."""
    function: Any = vars(tool).get("coroutine")
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if getattr(function, "__module__", None) in _MODULES:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "tool" in cells:
            return McpTool.of(cells["tool"].cell_contents)
    if not (metadata := tool.metadata):
        return None
    # An application that rebuilds a tool, to rename it or add a header, usually keeps its metadata.
    match metadata:
        case {"mcp": {"tool": dict(definition)}}:
            found = McpTool.of(definition)
        case _:
            found = McpTool.of({**metadata, "annotations": metadata})
    return found if found.hints or found.output_schema else None


def mcp_result_of(content: Any, artifact: Any) -> McpResult | None:
    """`None` if the artifact is of another kind."""
    structured = artifact.get("structured_content") if isinstance(artifact, dict) else None
    if structured is None and artifact is not None:
        return None
    return McpResult(join_text_blocks(content), structured)
