import json
import random
from copy import deepcopy

import pytest

from governor.adapter import Usage
from governor_http.formats import FORMATS
from tests.adapters.http.formats.samples import ANTHROPIC, BEDROCK, EMBEDDINGS, OLLAMA, SAMPLES, chunks
from tests.adapters.http.formats.wire import HI, attachments, clamped, parse, read

every_sample = pytest.mark.parametrize("name", SAMPLES)


def test_every_format_has_a_sample():
    assert {type(parse(each.url, each.body)) for each in [*SAMPLES.values(), *EMBEDDINGS.values()]} == {
        *FORMATS
    }


@every_sample
def test_a_request_is_read_and_left_as_it_was(name):
    url, body, _, _ = SAMPLES[name]
    request = parse(url, body)
    assert (request.max_tokens, request.streams, request.embeds) == (900, name.endswith("stream"), False)
    assert request.model and request.clampable and '"hi"' in json.dumps(request.messages)
    assert request.body == body


@every_sample
def test_a_limit_is_lowered_in_place_and_never_raised(name):
    url, body, _, _ = SAMPLES[name]
    assert json.dumps(clamped(parse(url, body), 50)) == json.dumps(body).replace("900", "50")
    assert clamped(parse(url, body), 901) == body


@every_sample
def test_a_response_is_read(name):
    url, body, events, headers = SAMPLES[name]
    request = parse(url, body)
    request.read_headers(headers)
    assert not read(request, *events[:-1]).usage_is_final or headers
    response = read(request, events[-1])
    assert (response.usage, response.usage_is_final, response.truncated) == (Usage(100, 50), True, True)
    assert ("".join(response.text), response.error, response.pending) == ("Hello", None, False)


@every_sample
def test_zero_usage_was_not_counted(name):
    url, body, events, _ = SAMPLES[name]
    if "chunk" not in events[0]:
        zeros = json.dumps(events).replace("100", "0").replace("150", "0").replace("50", "0")
        events = json.loads(zeros.replace(": 20", ": 0").replace('_tokens": 1', '_tokens": 0'))
    else:
        events = chunks({"amazon-bedrock-invocationMetrics": {"inputTokenCount": 0, "outputTokenCount": 0}})
    response = read(parse(url, body), *events)
    assert (response.usage, response.usage_is_final) == (None, False)


@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings_have_only_input(name):
    url, body, events, headers = EMBEDDINGS[name]
    request = parse(url, body)
    request.read_headers(headers)
    response = read(request, *events)
    assert (
        request.embeds and request.model and not request.clampable and '"hi"' in json.dumps(request.messages)
    )
    assert (response.usage, response.usage_is_final, response.text) == (Usage(100, 0), True, [])


@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("chat", {"finish_reason": "length", "usage": {"prompt_tokens": 100, "completion_tokens": 50}}),
        ("messages", {"stop_reason": "max_tokens", "usage": {"input_tokens": 100, "output_tokens": 50}}),
        (
            "gemini",
            {
                "finishReason": "MAX_TOKENS",
                "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 50},
            },
        ),
        ("responses", {key: SAMPLES["responses"].events[0][key] for key in ("usage", "incomplete_details")}),
    ],
)
def test_the_summary_of_a_very_large_body_is_enough(name, summary):
    response = read(parse(*SAMPLES[name][:2]), summary)
    assert (response.usage, response.usage_is_final, response.truncated) == (Usage(100, 50), True, True)


@pytest.mark.parametrize(
    ("name", "event", "status"),
    [
        ("chat", {"error": {"code": 502, "message": "Provider returned error"}}, 502),
        ("chat stream", {"choices": [{"finish_reason": "error", "error": {"code": "429"}}]}, 429),
        ("chat stream", {"error": {"type": "server_error", "code": None}}, 500),
        ("chat stream", {"error": {"type": "invalid_request_error", "code": "rate_limit_exceeded"}}, 429),
        ("responses stream", {"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}, 429),
        (
            "responses stream",
            {"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}},
            400,
        ),
        ("messages stream", {"type": "error", "error": {"type": "overloaded_error"}}, 529),
        ("gemini stream", {"error": {"code": 503, "status": "UNAVAILABLE"}}, 503),
        ("converse stream", {"throttlingException": {"message": "Slow down"}}, 429),
        ("converse stream", {"modelStreamErrorException": {"originalStatusCode": 503}}, 503),
        ("converse stream", {"error": {}}, 500),
        ("invoke claude stream", {"modelTimeoutException": {}}, 504),
        ("invoke claude stream", {"validationException": {}}, 400),
        ("ollama chat stream", {"error": "the runner stopped"}, 500),
    ],
)
def test_an_error_after_a_good_status_has_the_status_that_it_stands_for(name, event, status):
    assert read(parse(*SAMPLES[name][:2]), event).error.status_code == status


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("https://chat.example/channels/1/messages", {"content": "hi"}),
        ("https://mail.example/v1/messages", {"model": "sms", "messages": [{"to": "1"}], "max_tokens": 1}),
        ("https://forms.example/surveys/1/responses", {"input": "yes"}),
        ("https://cars.example/responses", {"model": "T", "answers": []}),
        ("https://tasks.example/completions", {"prompt": "Done?"}),
        ("https://vectors.example/embeddings", {"ids": ["a"], "embeddings": [[0.1]]}),
        ("https://app.example/api/chat", {"model": "m", "messages": [{"role": "user", "parts": []}]}),
        ("https://ml.example/model/churn/invoke", {"prompt": "hi"}),
        ("https://ml.example/v1/models/churn:predict", {"instances": [{"content": "hi"}]}),
        (f"{ANTHROPIC}/count_tokens", SAMPLES["messages"].body),
        (f"{ANTHROPIC}/batches", {"requests": []}),
        ("https://v.example/publishers/anthropic/models/count-tokens:rawPredict", SAMPLES["messages"].body),
        ("https://api.openai.com/v1/threads/t/messages", HI[0]),
        ("https://api.openai.com/v1/responses/input_tokens", SAMPLES["responses"].body),
        (f"{BEDROCK}/amazon.nova-canvas-v1%3A0/invoke", {"taskType": "TEXT_IMAGE"}),
        (f"{OLLAMA}/generate", {"model": "qwen3", "keep_alive": 0}),
    ],
)
def test_other_traffic_is_not_claimed(url, body):
    assert parse(url, body) is None


ODD = [
    None,
    True,
    -1,
    0,
    2.5,
    1e308,
    float("nan"),
    float("inf"),
    "",
    "x",
    "7",
    [],
    [None],
    [[1]],
    {},
    {"type": {}},
]
OPTIONAL_KEYS = """type content text delta message usage error tools thinking reasoning fallbacks system input output
    item response choices tool_calls function parts source image file cache_control cachePoint n stream_options
    generation_config inlineData functionCall groundingMetadata promptTokensDetails iterations cacheDetails
    prompt_tokens_details additionalModelRequestFields toolUse images options chunk id name""".split()  # noqa: SIM905


def corrupt(value, rng):
    if rng.random() < 0.08:
        return deepcopy(rng.choice(ODD))
    if isinstance(value, list):
        return [corrupt(item, rng) for item in value]
    if not isinstance(value, dict):
        return value
    added = {key: deepcopy(rng.choice(ODD)) for key in rng.sample(OPTIONAL_KEYS, 3)}
    added[rng.choice(OPTIONAL_KEYS)] = rng.choice([dict(added), [dict(added)]])
    return added | {key: corrupt(item, rng) for key, item in value.items()}


@pytest.mark.parametrize("sample", [*SAMPLES.values(), *EMBEDDINGS.values()], ids=[*SAMPLES, *EMBEDDINGS])
def test_odd_json_gives_well_typed_values(sample):
    rng, parsed = random.Random(0), 0
    for _ in range(150):
        body = corrupt(sample.body, rng)
        if not isinstance(body, dict) or (request := parse(sample.url, body)) is None:
            continue
        parsed += 1
        assert all(isinstance(each.data, str | None) for each in attachments(request))
        request.request_usage()
        if request.clampable and request.max_tokens != 0:
            limit = max(request.min_tokens, 20)
            assert parse(sample.url, clamped(request, limit)).max_tokens <= limit
        for event in sample.events:
            if isinstance(event := corrupt(event, rng), dict):
                request.is_usage_only(event)
                request.read(event)
        response = request.response
        assert all(isinstance(piece, str) for piece in response.text + response.other_output)
        counts = vars(response.usage or Usage(0, 0)) | {"tier": 0, "choices": request.choices}
        assert all(type(count) is int and count >= 0 for count in counts.values())
    assert parsed > 30
