"""A real server changes its tool and then goes away, under tool objects that were loaded before."""

import asyncio
import json
import sys
from pathlib import Path

import psutil
import pytest
from langchain.agents import create_agent
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import load_mcp_tools

from governor import Governor
from governor.testing import ScriptedModel, call
from tests.core.health.builders import QUESTION, TEXT, obj

pytestmark = pytest.mark.slow


class Library:
    def __init__(self, folder):
        self.folder = folder
        args = [str(Path(__file__).with_name("mcp_server.py")), str(folder)]
        self.client = MultiServerMCPClient(
            {"library": {"transport": "stdio", "command": sys.executable, "args": args}}
        )
        self.serve("query")

    def serve(self, parameter, description="Searches."):
        schema, hints = obj([parameter], **{parameter: TEXT}), {"idempotentHint": True}
        tool = {"name": "search", "description": description, "inputSchema": schema, "annotations": hints}
        (self.folder / "tool.json").write_text(json.dumps(tool))

    async def die(self):
        server = psutil.Process(int((self.folder / "pid").read_text()))
        server.kill()
        while server.is_running():
            await asyncio.sleep(0.01)
        # If the MCP client writes to the pipe before it has read its end, it tears the whole session down.
        await asyncio.sleep(0.2)

    @property
    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]


@pytest.fixture
def library(tmp_path):
    return Library(tmp_path)


async def ask(gov, tools, **args):
    """What an agent's call gets, and whether its model was offered the tool."""
    model = ScriptedModel([call("search", **args), "Done."])
    message = (await gov.wrap(create_agent(model, tools)).ainvoke(QUESTION))["messages"][-2]
    got = json.loads(message.content)["code"] if message.status == "error" else message.text
    return got, "tools" in model.requests[0].kwargs


async def test_in_one_session_a_change_and_then_a_death_are_caught_before_the_call(library, url, cli):
    gov = Governor({}, store=url)
    async with library.client.session("library") as session:
        tools = await load_mcp_tools(session)
        assert (await gov.acheck_tools(lambda: load_mcp_tools(session), every=0))["search"].verdict == "new"
        library.serve("query", "Finds.")
        assert await ask(gov, tools, query="a") == ("found", True)
        library.serve("q")
        assert await ask(gov, tools, query="b") == ("TOOL_DRIFTED", True)
        assert cli("tools", "--accept", "search", "--store", url).code == 0
        assert await ask(gov, tools, query="c") == ("TOOL_DRIFTED", True)
        tools = await load_mcp_tools(session)
        assert await ask(gov, tools, q="d") == ("found", True)
        await library.die()
        assert await ask(gov, tools, q="e") == ("TOOL_UNAVAILABLE", False)
    assert library.calls == [{"query": "a"}, {"q": "d"}]


async def test_with_a_session_for_each_call_both_are_caught_once_the_listing_is_old(library, clock):
    gov = Governor({}, store="memory://", clock=clock)
    tools = await library.client.get_tools()
    await gov.acheck_tools(library.client.get_tools, timeout=60)
    library.serve("q")
    clock.advance(30)
    assert await ask(gov, tools, query="a") == ("TOOL_DRIFTED", True)
    (library.folder / "tool.json").unlink()
    clock.advance(30)
    assert await ask(gov, tools, query="b") == ("TOOL_UNAVAILABLE", False)
    assert not (library.folder / "calls").exists()


def test_sync_code_can_probe_a_tool_that_is_async_only(library):
    gov = Governor({"tools": {"search": {"idempotent": True}}}, store="memory://")
    tools = asyncio.run(library.client.get_tools())
    assert gov.check_tools(tools, probes={"search": {"query": "a"}}, timeout=60)["search"].verdict == "new"
    (library.folder / "tool.json").unlink()
    assert (gov.check_tools(tools)["search"].verdict, library.calls) == ("unhealthy", [{"query": "a"}])
