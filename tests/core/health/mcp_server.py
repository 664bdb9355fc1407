"""An MCP server over stdio. It lists the tool that is in `tool.json` now, and notes each call in `calls`."""

import json
import os
import sys
from pathlib import Path

import anyio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

folder, server = Path(sys.argv[1]), Server("library")


@server.list_tools()
async def list_tools():
    return [types.Tool(**json.loads((folder / "tool.json").read_text()))]


@server.call_tool(validate_input=False)
async def call_tool(name, arguments):
    with (folder / "calls").open("a") as calls:
        print(json.dumps(arguments), file=calls)
    return [types.TextContent(type="text", text="found")]


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if (folder / "tool.json").exists():
    (folder / "pid").write_text(str(os.getpid()))
    anyio.run(main)
