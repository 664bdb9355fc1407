"""What the planner sends through each provider's real client keeps to the limits that the provider documents."""

import json

import pytest

from tests.core.planning.planning import NUMBER, TEXT, api, governor, shop
from tests.support.providers.clients import langchain_models as clients
from tests.support.providers.reply import Reply

SCHEMA_PATHS = {
    clients.LangChainOpenAI: ("response_format", "json_schema", "schema"),
    clients.LangChainAzure: ("response_format", "json_schema", "schema"),
    clients.LangChainResponses: ("text", "format", "schema"),
    clients.LangChainAnthropic: ("output_config", "format", "schema"),
    clients.LangChainGemini: ("generationConfig", "responseJsonSchema"),
    clients.LangChainOllama: ("format",),
}
KEYWORDS = {
    "type",
    "title",
    "description",
    "properties",
    "required",
    "additionalProperties",
    "anyOf",
    "enum",
    "items",
}
"""Supported by all of OpenAI's strict mode, Anthropic and Gemini."""
WRONG, ANSWER = "order = get_order('A-1')\nback = refund(order)", '{"amount": "order.total"}'


@pytest.fixture(params=SCHEMA_PATHS, ids=lambda each: each.name)
def client(request, provider):
    return request.param(provider)


def schema_in(client, request):
    found = request.body
    for key in SCHEMA_PATHS[type(client)]:
        found = (found or {}).get(key)
    return found


def parts_of(schema, depth=1):
    yield schema, depth
    for part in (*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])):
        yield from parts_of(part, depth + 1)
    for part in schema.get("anyOf", ()):
        yield from parts_of(part, depth)


def assert_within_limits(schema):
    parts, depths = zip(*parts_of(schema), strict=True)
    values = [value for part in parts for value in part.get("enum", ())]
    assert schema["type"] == "object" and max(depths) <= 10
    assert len(values) <= 1000 and len("".join([*values, *schema["properties"]])) <= 120_000
    assert sum("anyOf" in part for part in parts) <= 16
    for part in parts:
        assert part.keys() <= KEYWORDS and len(part.get("enum", ())) <= 250
        assert "anyOf" not in part or len(part) == 1
        if part.get("type") == "object":
            assert part["additionalProperties"] is False and part["required"] == list(part["properties"])


def test_the_largest_repair(client, provider):
    words = {"type": "string", "enum": [f"{n:0100}" for n in range(30)]}
    wide = api("wide", {}, {f"{n:_>80}": TEXT for n in range(50)})
    many = api("many", {f"p{n}": words for n in range(15)} | {"rows": {"type": "array", "items": NUMBER}})
    answer = {f"p{n}": words["enum"][n] for n in range(15)} | {"rows": [1]}
    provider.script(Reply("a = wide()\nb = wide()\nc = wide()\nd = many()"), Reply(json.dumps(answer)))
    assert "many" in governor().planner(client.build(), [wide, many]).plan("Do it")
    first, second = provider.requests
    assert not provider.rejections and schema_in(client, first) is None
    assert_within_limits(schema_in(client, second))
    assert list(schema_in(client, second)["properties"]) == list(answer)


def test_more_arguments_than_a_schema_may_have_are_repaired_as_a_line(client, provider):
    provider.script(Reply("many()"), Reply(f"many({', '.join('1' * 17)})"))
    assert (
        governor().planner(client.build(), [api("many", {f"p{n}": NUMBER for n in range(17)})]).plan("Do it")
    )
    assert [schema_in(client, each) for each in provider.requests] == [None, None]


def test_a_server_that_refuses_schemas_is_asked_without_from_then_on(client, provider):
    provider.script(Reply(WRONG), Reply(status=400), Reply(ANSWER), Reply(WRONG), Reply(ANSWER))
    gov = governor()
    planner = gov.planner(gov.wrap(client.build()), shop())
    assert planner.plan("Refund A-1") == planner.plan("Refund A-1")
    assert [bool(schema_in(client, each)) for each in provider.requests] == [False, True, False, False, False]
    assert [run.status for run in gov.runs()] == ["completed"] * 2


def test_a_server_that_ignores_the_schema(plan, provider):
    provider.script(Reply(WRONG), Reply("back = refund(order.total)"))
    assert "order.total" in plan(governor(), clients.LangChainOpenAI(provider).build(), operations=shop())
    assert provider.requests[1].body["response_format"]["json_schema"]["strict"] is True
