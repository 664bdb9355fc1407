"""An adapter gets the rules for MCP by returning a `CallToolResult` as it is."""

import pytest
from mcp.types import CallToolResult, TextContent, Tool, ToolAnnotations

from governor import Governor
from governor.adapter import SYNC, Call, McpTool, run_sync

TOOL = Tool(
    name="find",
    inputSchema={},
    outputSchema={"required": ["id"]},
    annotations=ToolAnnotations(readOnlyHint=True),
)


class PlainCall(Call):
    kind, name, mcp_tool = "tool", "find", McpTool.of(TOOL)

    def __init__(self, **fields):
        self.args, self.result = (
            {},
            CallToolResult(content=[TextContent(type="text", text="Found.")], **fields),
        )

    def run(self):
        return self.result


@pytest.mark.parametrize(
    ("entry", "fields", "failures"),
    [
        (
            {"constraints": {"ensures": "result.id == 1 && text == 'Found.'"}},
            {"structuredContent": {"id": 1}},
            [],
        ),
        ({"spec": {"output": {"type": "array"}}}, {"structuredContent": {"result": [1]}}, []),
        ({"spec": {"output": {"type": "string"}}}, {}, []),
        ({}, {"structuredContent": {"n": 1}}, [("OUTPUT_INVALID", "WARNING")]),
        ({}, {"isError": True}, [("EXECUTION_ERROR", "ERROR")]),
    ],
)
def test_rules_read_a_call_tool_result(entry, fields, failures):
    gov, call = Governor({"tools": {"find": entry}}, store="memory://"), PlainCall(**fields)
    assert run_sync(gov._runtime.step(call, SYNC)).unwrap() is call.result
    report = gov.report("last")
    assert [(each.code, each.level) for each in report.failures] == failures
    assert report.steps[0].read_only
