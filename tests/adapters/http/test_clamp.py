"""A clamp leaves the request valid, cannot be got around, and never lets half a tool call run."""

import json

import httpx
import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import RunStopped
from tests.adapters.http.builders import CHAT, HI, capped, chat_model, in_node, model_steps, sdk, spent
from tests.core.engine.pipeline.builders import HELLO, Body, failures, govern, thread
from tests.support.providers.clients import CLIENTS
from tests.support.providers.reply import Reply

THINKING = {"type": "enabled", "budget_tokens": 10_000}
LONG_CALL = Reply(tool=("save", {"text": "word " * 2000}))
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


@pytest.mark.parametrize(
    ("name", "fields", "keywords"),
    [
        ("ChatGoogleGenerativeAI", {}, {"max_output_tokens": 8000}),
        ("ChatGoogleGenerativeAI", {}, {"generation_config": {"max_output_tokens": 8000}}),
        ("ChatGoogleGenerativeAI", {}, {"candidate_count": 4}),
        ("ChatOllama", {}, {"options": {"temperature": 0}}),
        ("AzureChatOpenAI", {"max_tokens": 8000}, {}),
        ("AzureChatOpenAI", {"azure_deployment": "support-reasoning", "model": "gpt-5"}, {}),
        ("ChatAnthropic", {"max_tokens": 16_000, "thinking": THINKING}, {}),
        (
            "ChatBedrockConverse",
            {"max_tokens": 16_000, "additional_model_request_fields": {"thinking": THINKING}},
            {},
        ),
    ],
)
def test_the_request_stays_valid_and_within_the_cap(drive, provider, name, fields, keywords):
    provider.default, gov = Reply(tokens=9000), capped(max_tokens=3000, warn_at=1)
    drive.invoke(gov.wrap(chat_model(provider, name, **fields)).bind(**keywords), "Hi")
    assert provider.rejections == []
    assert 2500 < spent(gov).tokens == provider.tokens <= 3000
    assert failures(gov) == [("OUTPUT_CLAMPED", "continue_with_log")]


def test_a_call_that_cannot_afford_the_least_thinking_is_refused(provider):
    model = chat_model(provider, "ChatAnthropic", max_tokens=16_000, thinking=THINKING)
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        capped(max_tokens=1000).wrap(model).invoke("Hi")
    assert provider.requests == []


@pytest.mark.parametrize(
    "name", ["ChatOpenAI", "ChatAnthropic", "ChatGoogleGenerativeAI", "ChatBedrockConverse"]
)
def test_an_output_schema_is_counted(provider, name):
    schema = {"title": "Label", "description": "Each code, explained. " * 600, **SCHEMA}
    model = capped(max_tokens=1000).wrap(chat_model(provider, name))
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        model.with_structured_output(schema, method="json_schema").invoke("Hi")
    assert provider.requests == []


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens is too large: {limit}. This model supports at most 8192 completion tokens.",
        "This model's maximum context length is 8192 tokens. However, you requested {limit} tokens.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "Unsupported parameter: 'max_tokens'.",
    ],
)
def test_a_limit_above_the_models_own_is_left_out_once_the_server_says_so(message):
    limits, host = [], f"http://127.0.0.1:{1024 + len(message)}"

    def server(request):
        limits.append(limit := json.loads(request.content).get("max_tokens"))
        if limit:
            return httpx.Response(400, json={"error": {"message": message.format(limit=limit)}})
        return httpx.Response(
            200, json={"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
        )

    client = httpx.Client(transport=httpx.MockTransport(server), base_url=host)
    with capped(max_tokens=50_000).run():
        statuses = [
            client.post("/v1/chat/completions", json={"model": "house", "messages": HI}) for _ in "12"
        ]
    if "8192" in message:
        assert ([each.status_code for each in statuses], limits[1:]) == ([200, 200], [None, None])
    else:  # Nothing shows that the hold would cover the reply.
        assert all(limits) and [each.status_code for each in statuses] == [400, 400]


def test_reasoning_that_the_limit_does_not_cover_is_held_for(openai_server):
    from tests.support.openai_server import Reply

    usage = {"prompt_tokens": 10, "completion_tokens": 20, "total_tokens": 2030}
    server, gov = openai_server(lambda body: Reply("Fine", usage=usage)), capped(max_tokens=7000)
    with pytest.raises(RunStopped), gov.run():
        for _ in range(9):
            server.model().invoke("Hi")
    assert spent(gov).tokens == 2030 * len(server.requests) == 6090


@pytest.mark.parametrize("mode", ["values", "messages"])
@pytest.mark.parametrize(
    "name", ["ChatOpenAI", "ChatOpenAI, Responses", "ChatAnthropic", "ChatBedrockConverse"]
)
def test_an_agent_never_runs_a_tool_call_that_was_cut_off(drive, provider, name, mode):
    provider.default, save, gov = LONG_CALL, Body(), capped(max_tokens=2000)
    agent = gov.wrap(create_agent(chat_model(provider, name), [save.tool("save", SCHEMA)]))
    try:
        drive.stream(agent, HELLO, stream_mode=mode)
    except RunStopped as stop:
        assert stop.failure.code == "BUDGET_EXCEEDED_LLM"
    assert provider.requests[0].truncated and save.calls == []
    assert "OUTPUT_CLAMPED" in dict(failures(gov))


@pytest.mark.parametrize("mode", ["invoke", "stream"])
@pytest.mark.parametrize("name", [CHAT, "Anthropic SDK", "boto3, Converse", "ChatAnthropic"])
def test_a_client_never_gets_the_end_of_a_tool_call_that_was_cut_off(provider, name, mode):
    provider.default, gov = LONG_CALL, capped(max_tokens=2000)
    with pytest.raises(RunStopped, match="in the middle of a tool call"):
        in_node(gov, lambda: pytest.fail(getattr(CLIENTS[name](provider, retries=2), mode)().text)).invoke({})
    assert (len(provider.requests), spent(gov).tokens) == (1, provider.tokens)


def test_a_person_can_top_up_a_budget_that_cut_off_a_tool_call(provider):
    provider.script(LONG_CALL, LONG_CALL)
    ask_human = {"definitions": [{"code": "BUDGET_EXCEEDED", "action": "ask_human"}]}
    gov, save = govern({"budget": {"max_tokens": 2000}, "failure_states": ask_human}), Body()
    model = chat_model(provider, "ChatAnthropic")
    agent = gov.wrap(create_agent(model, [save.tool("save", SCHEMA)], checkpointer=InMemorySaver()))
    assert "__interrupt__" in agent.invoke(HELLO, thread("1"))
    more = {"type": "edit", "edited_action": {"name": "raise_budget", "args": {"amount": 50_000}}}
    agent.invoke(Command(resume={"decisions": [more]}), thread("1"))
    assert save.calls == [LONG_CALL.tool[1]]


def test_the_hold_and_the_charge_follow_the_model_that_a_gateway_serves(provider):
    provider.default, gov = Reply(tokens=3000, model="gpt-4o"), capped(total=0.1)
    with pytest.raises(RunStopped), gov.run():
        for _ in range(9):
            sdk(provider).chat.completions.create(model="gpt-4o-mini", messages=HI)
    assert 0.085 < spent(gov).usd == provider.usd <= 0.1
    assert [step.cost.over_hold for step in model_steps(gov)] == [True] + [False] * 4


def test_a_request_that_continues_a_stored_response_is_held_for_it(provider):
    provider.default, create = Reply(tokens=3000), sdk(provider).responses.create
    with (gov := capped()).run():
        create(model="gpt-4o", input="More", previous_response_id=create(model="gpt-4o", input="Hi").id)
    first, second = model_steps(gov)
    assert first.cost.tokens < second.metered["bound"] < first.cost.tokens + 200


def test_an_azure_deployment_is_held_before_its_model_is_known(provider):
    provider.default, gov = Reply(tokens=16_000), capped(total=0.05)
    with pytest.raises(RunStopped), gov.run():
        for _ in range(9):
            CLIENTS["OpenAI SDK, Azure"](provider).invoke()
    assert 0.045 < spent(gov).usd == provider.usd <= 0.05
