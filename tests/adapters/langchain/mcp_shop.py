"""An MCP server. Run as a script, it serves over stdio."""

from datetime import datetime

from mcp.server.fastmcp import FastMCP
from mcp.types import CallToolResult, TextContent, ToolAnnotations
from pydantic import BaseModel


class Receipt(BaseModel):
    total: int
    at: datetime


def reply(text, structured):
    return CallToolResult(content=[TextContent(type="text", text=text)], structuredContent=structured)


def shop(ran):
    """`ran` gets the name of each failing tool that is called."""
    server = FastMCP("shop", log_level="CRITICAL")

    @server.tool(annotations=ToolAnnotations(readOnlyHint=True))
    def search(count: int = 2) -> list[str]:
        return [f"Article {n}" for n in range(count)]

    @server.tool()
    def orders(count: int = 2) -> list[dict]:
        return [{"id": n} for n in range(count)]

    @server.tool()
    def greet() -> str:
        return "hello"

    @server.tool()
    def calculate() -> dict[str, int]:
        return {"result": 4}

    @server.tool()
    def receipt() -> Receipt:
        return Receipt(total=5, at=datetime(2026, 1, 2))

    @server.tool()
    def echo(text: str, structured: dict) -> CallToolResult:
        return reply(text, structured)

    def add_failing(name, **hints):
        @server.tool(name, annotations=ToolAnnotations(**hints))
        def fail() -> str:
            ran.append(name)
            raise RuntimeError("upstream failed")

    add_failing("fail_read", readOnlyHint=True)
    add_failing("fail_delete", idempotentHint=True, destructiveHint=True)
    return server


if __name__ == "__main__":
    shop([]).run()
