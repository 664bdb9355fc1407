"""Structured content, output schemas and hints, with a real MCP server."""

import json
import sys
from contextlib import asynccontextmanager, suppress

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import convert_mcp_tool_to_langchain_tool, load_mcp_tools
from mcp import types
from mcp.server.lowlevel import Server
from mcp.shared.memory import create_connected_server_and_client_session

from governor import Governor, StepFailed
from governor.protocol import load, parse
from governor.testing import ScriptedModel, call
from governor.tuning.audit.auditor import audit
from governor.tuning.audit.missing_data import MissingData
from governor.tuning.history.sources import from_store
from governor.tuning.suggest.suggester import suggest
from tests.adapters.langchain import mcp_shop
from tests.core.tuning.test_audit import found, undecided

FOUND = {"text": "Order 1 found", "structured": {"id": 1}}
HAS_ID = {"type": "object", "required": ["id"]}
WRAPPER = {"type": "object", "required": ["result"], "properties": {"result": {"minItems": 2}}}


@asynccontextmanager
async def connected(ran=None, **options):
    async with create_connected_server_and_client_session(
        mcp_shop.shop([] if ran is None else ran)
    ) as session:
        yield {tool.name: tool for tool in await load_mcp_tools(session, **options)}


def request(tool, args):
    return {"type": "tool_call", "id": "1", "name": tool.name, "args": args}


def governor(**tools):
    return Governor({"tools": tools}, store="memory://")


def codes(gov):
    return [failure.code for failure in gov.report("last").failures]


def past_runs(gov):
    return list(from_store(gov._flushed_store()))


async def codes_of(entry, name, args):
    gov = governor(**{name: entry})
    async with connected() as tools:
        await gov.wrap(tools[name]).ainvoke(request(tools[name], args))
    return codes(gov)


@pytest.mark.parametrize(
    ("name", "args", "contract", "passes"),
    [
        ("search", {}, {"type": "array", "minItems": 2}, True),
        ("search", {"count": 1}, {"type": "array", "minItems": 2}, False),
        ("search", {"count": 0}, {"type": "array", "minItems": 1}, False),
        ("orders", {"count": 1}, {"type": "array", "items": HAS_ID}, True),
        ("echo", FOUND, HAS_ID, True),
        ("echo", {"text": '{"id": 1}', "structured": {"name": "a"}}, HAS_ID, False),
        ("echo", {"text": "Found", "structured": {"name": "a"}}, {"required": ["id"]}, False),
        ("search", {}, {"type": "object"}, False),
        # The server's own schema, which describes the wrapper
        ("search", {}, WRAPPER, True),
        ("search", {"count": 1}, WRAPPER, False),
        ("calculate", {}, {"type": "object", "required": ["result"]}, True),
        ("calculate", {}, {"type": "number"}, False),
        # Written for the text
        ("greet", {}, {"type": "string", "pattern": "^hello$"}, True),
        ("search", {}, {"type": "string", "minLength": 12}, True),
        ("echo", FOUND, {"pattern": "found"}, True),
        ("echo", FOUND, {"pattern": "lost"}, False),
        ("receipt", {}, {"type": "string"}, True),
        ("orders", {"count": 1}, HAS_ID, True),
    ],
)
async def test_a_contract_is_judged_on_the_form_that_it_describes(name, args, contract, passes):
    assert await codes_of({"spec": {"output": contract}}, name, args) == (
        [] if passes else ["OUTPUT_INVALID"]
    )


@pytest.mark.parametrize(
    ("name", "args", "condition"),
    [
        ("search", {}, "size(result) == 2 && result[1] == 'Article 1'"),
        ("orders", {"count": 1}, "result.all(order, order.id == 0)"),
        ("echo", FOUND, "result.id == 1 && text == 'Order 1 found'"),
        ("calculate", {}, "result.result == 4"),
        # Written for the text
        ("echo", FOUND, "result.contains('found')"),
        ("echo", FOUND, "result == 'Order 1 found'"),
        ("echo", FOUND, "type(result) == string"),
        ("orders", {"count": 1}, "result.id == 0"),
    ],
)
async def test_so_is_a_condition(name, args, condition):
    assert await codes_of({"constraints": {"ensures": condition}}, name, args) == []
    assert await codes_of({"error_when": condition}, name, args) == ["EXECUTION_ERROR"]


@pytest.mark.parametrize(
    "limits",
    [
        {"requires": "results.echo.id == 1"},
        {"requires": "results['echo'].endsWith('found')"},
        {"requires": "vars.order == 1"},
        {"grounded": {"count": ["echo"]}},
    ],
)
async def test_a_later_call_can_depend_on_either_form(limits):
    gov = governor(echo={"sets": {"order": "result.id"}}, search={"constraints": limits})
    model = ScriptedModel([call("echo", **FOUND), call("search", count=731), "Done."])

    async def replace(request, handler):
        return (
            mcp_shop.reply("Order 731 found", {"id": 1}) if request.name == "echo" else await handler(request)
        )

    async with connected(tool_interceptors=[replace]) as tools:
        await gov.wrap(create_agent(model, [*tools.values()])).ainvoke({"messages": "Hello"})
    assert codes(gov) == []


@pytest.mark.parametrize("in_text", [True, False])
async def test_allowed_domains_checks_both_forms(in_text):
    good, bad = {"url": "https://example.org/a"}, {"url": "https://elsewhere.test/b"}
    text, rows = ([good, bad], [good]) if in_text else ([good], [good, bad])
    gov = governor(echo={"constraints": {"allowed_domains": ["example.org"]}})

    async def replace(request, handler):
        return mcp_shop.reply(json.dumps(text), {"result": rows})

    async with connected(tool_interceptors=[replace]) as tools:
        message = await gov.wrap(tools["echo"]).ainvoke(request(tools["echo"], FOUND))
    assert (json.loads(message.content), message.artifact) == ([good], None)


@pytest.mark.parametrize("way", ["wrapped", "observed"])
@pytest.mark.parametrize("has_id", [True, False])
async def test_the_structured_content_is_read_however_the_tool_is_called(way, has_id):
    gov = governor(search={"spec": {"output": {"type": "array", "minItems": 2}}})
    async with connected() as tools:
        tool = tools["search"]
        runnable = gov.wrap(tool if way == "wrapped" else RunnableLambda(tool.ainvoke))
        result = await runnable.ainvoke(request(tool, {}) if has_id else {})
        assert [block["text"] for block in (result.content if has_id else result)] == [
            "Article 0",
            "Article 1",
        ]
        assert gov.report("last").steps[-1].output == '["Article 0","Article 1"]'
        with suppress(StepFailed):
            await runnable.ainvoke(request(tool, {"count": 1}) if has_id else {"count": 1})
    assert [each.code for each in gov.report("last").steps[-1].failures] == ["OUTPUT_INVALID"]


async def test_a_plan_step_is_judged_on_it():
    gov = governor(search={"spec": {"output": {"type": "array", "minItems": 2}}})
    async with connected() as tools:
        outputs = await gov.aexecute(r'digraph { A [label="search\noutput: found"] }', [tools["search"]])
    assert (outputs, codes(gov)) == ({"found": ["Article 0", "Article 1"]}, [])


async def test_why_names_a_tool_whose_structured_content_alone_went_wrong():
    gov = Governor(store="memory://")
    async with connected() as tools:
        echo = gov.wrap(tools["echo"])
        for n in range(30):
            order = {"id": n, "total": 10 + n} if n < 29 else {"id": n}
            await echo.ainvoke(request(echo, {"text": "Found it.", "structured": order}))
            diagnosis = gov.why("last")
    assert diagnosis.suspects[0].step.id == "echo#1"
    assert "keys" in [each.kind for each in gov.report("last").steps[0].deviations]


@pytest.mark.parametrize("capture", ["preview", "full"])
async def test_an_audit_reads_the_forms_that_were_recorded(capture):
    gov = Governor({"telemetry": {"capture": capture}}, store="memory://")
    async with connected() as tools:
        await gov.wrap(tools["search"]).ainvoke(request(tools["search"], {}))

    def audited(contract):
        return next(audit(load({"tools": {"search": {"spec": {"output": contract}}}}), past_runs(gov)))

    assert not found(audited(WRAPPER))
    assert found(audited({"type": "array", "minItems": 3}))
    for_text = audited({"type": "string", "pattern": "^Article 0\nArticle 1$"})
    assert not found(for_text)
    assert (MissingData.MCP_TEXT in undecided(for_text).values()) == (capture == "preview")


# The server's output schema


async def without_total(request, handler):
    """The client has validated the result by the time an interceptor can change it."""
    return mcp_shop.reply("Paid.", {"at": (await handler(request)).structuredContent["at"]})


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
async def test_a_result_that_breaks_the_output_schema_is_only_a_warning(mode):
    strict = {"code": "OUTPUT_INVALID", "level": "FATAL", "action": "stop_and_report"}
    gov = Governor({"mode": mode, "failure_states": {"definitions": [strict]}}, store="memory://")
    async with connected(tool_interceptors=[without_total]) as tools:
        message = await gov.wrap(tools["receipt"]).ainvoke(request(tools["receipt"], {}))
    [failure] = (report := gov.report("last")).failures
    assert (message.text, message.status, report.status) == ("Paid.", "success", "completed")
    assert (failure.code, failure.level, failure.action) == ("OUTPUT_INVALID", "WARNING", "continue_with_log")
    assert "outputSchema" in failure.message
    assert "total" in failure.message


@pytest.mark.parametrize(("contract", "levels"), [(True, []), ({"required": ["total"]}, ["ERROR"])])
async def test_a_contract_of_the_protocol_replaces_it(contract, levels):
    gov = governor(receipt={"spec": {"output": contract}})
    async with connected(tool_interceptors=[without_total]) as tools:
        await gov.wrap(tools["receipt"]).ainvoke(request(tools["receipt"], {}))
    assert [failure.level for failure in gov.report("last").failures] == levels


@pytest.mark.parametrize("name", ["search", "greet", "receipt", "calculate"])
async def test_a_result_that_the_client_accepts_gets_no_warning(name):
    assert await codes_of({}, name, {}) == []


@asynccontextmanager
async def unvalidated(schema, structured, loaded_schema=None):
    """A tool of a server that does not check its own results. It may have been loaded with another schema."""
    server, definition = Server("loose"), types.Tool(name="count", inputSchema={}, outputSchema=schema)

    @server.list_tools()
    async def list_tools():
        return [definition]

    @server.call_tool()
    async def call_tool(name, arguments):
        return mcp_shop.reply("Counted.", structured)

    async with create_connected_server_and_client_session(server) as session:
        loaded = definition.model_copy(update={"outputSchema": loaded_schema or schema})
        yield convert_mcp_tool_to_langchain_tool(session, loaded)


@pytest.mark.parametrize("structured", [{"n": 1}, None])
async def test_a_server_that_drops_its_schema_is_held_to_the_one_that_was_loaded(structured):
    gov = governor()
    async with unvalidated(None, structured, HAS_ID) as tool:
        assert (await gov.wrap(tool).ainvoke(request(tool, {}))).text == "Counted."
    assert codes(gov) == ["OUTPUT_INVALID"]


async def test_a_schema_that_is_not_valid_is_reported():
    gov = governor()
    async with unvalidated(None, {"n": 1}, {"type": "record"}) as tool:
        with pytest.warns(UserWarning, match="outputSchema of count is not a valid"):
            await gov.wrap(tool).ainvoke(request(tool, {}))
    assert codes(gov) == []


@pytest.mark.parametrize("structured", [{"n": 1}, None])
async def test_a_result_that_the_client_rejects_raises_as_it_does_bare(structured):
    gov = governor()
    async with unvalidated(HAS_ID, structured) as tool:
        with pytest.raises(RuntimeError, match="structured content"):
            await gov.wrap(tool).ainvoke(request(tool, {}))
    assert codes(gov) == ["OUTPUT_INVALID"]


@pytest.mark.parametrize("code", ["OUTPUT_INVALID", "EXECUTION_ERROR"])
async def test_a_protocol_can_handle_that_under_either_code(code):
    gov = governor(count={"on_failure": [{"code": code, "fallback_action": "use_value", "target": "none"}]})
    async with unvalidated(HAS_ID, {"n": 1}) as tool:
        assert (await gov.wrap(tool).ainvoke(request(tool, {}))).text == "none"
    assert codes(gov) == [code]


# Hints

RETRY = {"on_failure": [{"code": "EXECUTION_ERROR", "retry_policy": {"backoff_seconds": 0}}]}


async def test_a_hint_alone_allows_no_retry_and_no_probe():
    ran, gov = [], governor(**{"fail_*": RETRY})
    async with connected(ran) as tools:
        await gov.wrap(tools["fail_read"]).ainvoke(request(tools["fail_read"], {}))
        with pytest.warns(UserWarning, match="set tools.fail_delete.idempotent"):
            await gov.wrap(tools["fail_delete"]).ainvoke(request(tools["fail_delete"], {}))
        with pytest.warns(UserWarning, match="not probed on its server's idempotentHint"):
            await gov.acheck_tools([tools["fail_delete"]], probes={"fail_delete": {}})
    assert ran == ["fail_read", "fail_delete"]


async def test_nor_a_second_call_when_the_node_around_it_is_retried():
    ran, gov = [], Governor({"nodes": {"clean": RETRY}}, store="memory://")
    async with connected(ran) as tools:

        @gov.node
        async def clean(state):
            await gov.wrap(tools["fail_delete"]).ainvoke({})
            raise ValueError

        with pytest.raises(StepFailed):
            await clean({})
    assert ran == ["fail_delete"]


async def test_hints_are_suggested_commented_out():
    gov = Governor(store="memory://")
    async with connected() as tools:
        for name in ("search", "fail_delete", "greet"):
            await gov.wrap(tools[name]).ainvoke(request(tools[name], {}))
    draft = suggest(past_runs(gov))
    assert [(each.path[1:], each.live) for each in draft.values if each.path[0] == "tools"] == [
        (("fail_delete", "idempotent"), False),
        (("fail_delete", "constraints", "approval"), False),
        (("search", "read_only"), False),
    ]
    assert not parse(text := draft.text(), name="draft").entry("tool", "search").read_only
    assert parse(text.replace("# read_only", "read_only"), name="draft").entry("tool", "search").read_only


@pytest.mark.slow
async def test_over_stdio():
    gov = governor(orders={"spec": {"output": {"type": "array", "minItems": 1}}})
    server = {"transport": "stdio", "command": sys.executable, "args": [mcp_shop.__file__]}
    model = ScriptedModel([call("shop_search"), call("orders"), call("orders", count=0), "Done."])
    async with MultiServerMCPClient({"shop": server}).session("shop") as session:
        renamed = await load_mcp_tools(session, server_name="shop", tool_name_prefix=True)
        agent = gov.wrap(create_agent(model, [*renamed, *await load_mcp_tools(session)]))
        await agent.ainvoke({"messages": "Hello"})
    steps = [step for step in gov.report("last").steps if step.kind == "tool"]
    assert [(step.status, step.read_only) for step in steps] == [("ok", True), ("ok", None), ("failed", None)]
