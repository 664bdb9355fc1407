import pytest

from governor.adapter import Attachment, Usage
from tests.adapters.http.formats.samples import CHAT_EVENTS, COUNTS, OPENAI, RESPONSE
from tests.adapters.http.formats.wire import HI, attachments, clamped, parse, read

CHAT = f"{OPENAI}/chat/completions"
LOCAL = "http://localhost:8000/v1/chat/completions"
AZURE = "http://localhost/openai/deployments/prod/chat/completions?api-version="
PNG = "data:image/png;base64,AAAA"


def chat(url=CHAT, **fields):
    return parse(url, {"model": "gpt-4o", "messages": HI, **fields})


def responses(path="responses", **fields):
    return parse(f"{OPENAI}/{path}", {"model": "gpt-5", "input": "hi", **fields})


@pytest.mark.parametrize(
    ("url", "fields", "limits"),
    [
        (CHAT, {"model": "new"}, {"max_completion_tokens": 50}),
        (LOCAL, {"model": "o3"}, {"max_completion_tokens": 50}),
        (LOCAL, {"model": "gpt-oss:20b"}, {"max_tokens": 50}),
        (LOCAL, {"model": "qwen", "max_tokens": -1}, {"max_tokens": 50}),
        (f"{AZURE}2024-10-21", {"model": None, "max_tokens": None}, {"max_completion_tokens": 50}),
        (f"{AZURE}2024-10-21", {"max_tokens": 900.0}, {"max_tokens": 50}),
        (f"{AZURE}2024-06-01", {}, {"max_tokens": 50}),
        (
            CHAT,
            {"max_tokens": 20, "max_completion_tokens": 900},
            {"max_tokens": 20, "max_completion_tokens": 50},
        ),
    ],
)
def test_the_limit_goes_under_a_key_that_the_server_takes(url, fields, limits):
    body = clamped(chat(url, **fields), 50)
    assert {key: value for key, value in body.items() if key.startswith("max_")} == limits


def test_an_azure_deployment_stands_for_a_missing_model():
    request = chat(f"{AZURE}2024-10-21", model=None)
    assert (request.provider, request.model) == ("azure", "prod")


def test_a_reasoning_budget_is_lowered_with_the_limit():
    request = chat(LOCAL, model="anthropic/claude-sonnet-4.5", reasoning={"max_tokens": 8000})
    assert (
        1024 == clamped(request, request.min_tokens)["reasoning"]["max_tokens"] < request.body["max_tokens"]
    )


def test_a_chat_request_says_what_it_may_be_billed_for():
    audio = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
    image = {"type": "image_url", "image_url": {"url": PNG, "detail": "low"}}
    link = {"type": "image_url", "image_url": "https://example.com/a.png"}
    extras = {
        "tools": [{"type": "function"}],
        "response_format": {"type": "json_schema"},
        "prediction": {"a": 1},
    }
    messages = [{"role": "user", "content": [audio, image, link, {"type": "file", "file": {"file_id": "f"}}]}]
    request = chat(
        messages=messages, modalities=["audio"], n=3, service_tier="flex", web_search_options={}, **extras
    )
    assert (request.extras, request.choices, request.tier, request.web_searches) == (extras, 3, "flex", 1)
    assert request.billed_as == {"cache_write", "input_audio", "input_image", "output_audio"}
    assert attachments(request) == [
        Attachment("audio", "AAAA", "audio/wav"),
        Attachment("image", PNG, low_detail=True),
        Attachment("image"),
        Attachment("file"),
    ]


def test_usage_is_requested_only_where_it_is_missing_and_allowed():
    request = chat(stream=True, stream_options={"include_obfuscation": False})
    assert request.request_usage()
    assert request.body["stream_options"] == {"include_obfuscation": False, "include_usage": True}
    assert [request.is_usage_only(event) for event in CHAT_EVENTS] == [False, False, False, True]
    for request in (
        chat(),
        chat(stream=True, stream_options={"include_usage": True}),
        chat("https://api.mistral.ai/v1/chat/completions", stream=True),
        chat(LOCAL, model="mistral-small-latest", stream=True),
        chat(f"{AZURE}2024-06-01", stream=True),
    ):
        assert not request.request_usage() and not request.is_usage_only(CHAT_EVENTS[-1])


@pytest.mark.parametrize(
    ("more", "usage"),
    [
        ({"completion_tokens_details": {"reasoning_tokens": 30}}, Usage(100, 50, reasoning=30)),
        (
            {"completion_tokens_details": {"reasoning_tokens": 30}, "total_tokens": 180},
            Usage(100, 80, reasoning=30),
        ),
        ({"total_tokens": 180}, Usage(100, 80, reasoning=30)),
        (
            {"prompt_tokens_details": {"cached_tokens": 400}, "total_tokens": 550},
            Usage(500, 50, cache_read=400),
        ),
        ({"prompt_cache_hit_tokens": 64, "prompt_tokens_details": None}, Usage(100, 50, cache_read=64)),
        ({"prompt_tokens_details": {"cache_write_tokens": 9}}, Usage(100, 50, cache_write=9)),
        ({"citation_tokens": 7, "num_search_queries": 2}, Usage(100, 57, output_citation=7, web_searches=2)),
        ({"completion_tokens": None, "total_tokens": None}, Usage(100, 0)),
    ],
)
def test_each_servers_usage_is_read(more, usage):
    assert read(chat(), {"usage": COUNTS | more}).usage == usage


def test_groq_reports_usage_under_its_own_key():
    response = read(chat(stream=True), {"choices": [{"finish_reason": "stop"}], "x_groq": {"usage": COUNTS}})
    assert (response.usage, response.usage_is_final) == (Usage(100, 50), True)


def test_running_totals_count_once_and_are_final_when_every_choice_has_ended():
    request, final = chat(stream=True, n=2), []
    for tokens, reason in [(1, None), (2, "stop"), (3, "stop")]:
        choice = {"delta": {"content": "a"}, "finish_reason": reason}
        event = {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}}
        final.append(read(request, event).usage_is_final)
    assert (request.response.usage, final) == (Usage(9, 3), [False, False, True])


@pytest.mark.parametrize(("served", "tier"), [(None, "priority"), ("default", None), ("flex", "flex")])
def test_the_tier_that_served_a_call_is_billed(served, tier):
    assert read(chat(service_tier="priority"), {"usage": COUNTS, "service_tier": served}).usage.tier == tier


def test_streamed_reasoning_and_tool_calls_are_output():
    deltas = [
        {"reasoning_content": "So"},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "then"}]}]},
        {"tool_calls": [{"index": 0, "id": "c1", "function": {"name": "f", "arguments": ""}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "{}"}}]},
    ]
    response = read(chat(stream=True), *({"choices": [{"delta": delta}]} for delta in deltas))
    assert (response.text, response.other_output, response.tool_calls) == (
        [],
        ["So", "then", "{}"],
        [("c1", "f")],
    )


def test_legacy_completions_multiply_prompts_and_keep_their_default_limit():
    request = parse(f"{OPENAI}/completions", {"model": "m", "prompt": ["a", "b"], "n": 2, "best_of": 3})
    assert (request.choices, request.max_tokens) == (6, 16)
    assert "max_tokens" not in clamped(request, 50)


@pytest.mark.parametrize(("value", "tokens"), [([1, 2, 3], 3), ([[1, 2], [3, 4]], 4)])
def test_token_ids_are_counted(value, tokens):
    request = parse(f"{OPENAI}/embeddings", {"model": "e", "input": value})
    assert (request.input_tokens, request.messages) == (tokens, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "stored"},
        {"conversation": "stored"},
        {"conversation": {"id": "stored"}},
        {"prompt": {"id": "stored"}},
        {"input": [{"type": "item_reference", "id": "stored"}]},
    ],
)
def test_input_that_the_provider_adds_is_named(fields):
    assert responses(**fields).continues == "stored"


def test_a_responses_request_says_what_it_may_be_billed_for():
    result = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": PNG}]}
    extras = {"instructions": "Be brief", "tools": [{"type": "web_search"}]}
    request = responses(input=[result], text={"format": {"schema": {}}}, max_tool_calls=2, **extras)
    assert request.extras == extras | {"format": {"schema": {}}}
    assert (request.web_searches, request.min_tokens, attachments(request)) == (
        2,
        16,
        [Attachment("image", PNG)],
    )


def test_each_search_and_tool_call_counts_once():
    items = [
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "web_search_call", "status": "completed", "action": {"type": "open_page"}},
        {"type": "web_search_call", "status": "failed"},
        {"type": "file_search_call", "status": "completed"},
        {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"},
    ]
    events = [
        {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
        for index, item in enumerate(items)
        for stage in ("added", "done")
    ]
    for output in (items, []):
        last = {"type": "response.completed", "response": RESPONSE | {"output": output}}
        response = read(responses(stream=True), *events, last)
        assert response.usage == Usage(100, 50, web_searches=1, storage_searches=1)
        assert response.tool_calls == [("c1", "f")]


def test_a_background_response_is_pending_until_it_ends():
    request = responses(background=True)
    assert read(request, {"id": "resp_1", "status": "queued", "usage": None}).pending
    assert not read(request, {"type": "response.completed", "response": RESPONSE}).pending


def test_a_compaction_is_billed_and_takes_no_limit():
    request = responses("responses/compact")
    assert not request.clampable and "max_output_tokens" not in clamped(request, 50)
    assert read(request, {"object": "response.compaction", "usage": RESPONSE["usage"]}).usage == Usage(
        100, 50
    )
