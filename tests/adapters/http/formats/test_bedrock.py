from urllib.parse import quote

import pytest

from governor.adapter import Attachment, Usage
from tests.adapters.http.formats.samples import (
    BEDROCK,
    CLAUDE,
    CONVERSE,
    HEADERS,
    HOSTED_MESSAGES,
    MESSAGE,
    chunks,
)
from tests.adapters.http.formats.wire import HI, attachments, clamped, parse, read

PROFILE = "arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"


def converse(**fields):
    return parse(f"{BEDROCK}/{CLAUDE}/converse", CONVERSE | fields)


def invoke(model, body, method="invoke"):
    return parse(f"{BEDROCK}/{quote(model, safe='')}/{method}", body)


def test_a_thinking_budget_is_lowered_with_the_limit():
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 10_000}}
    body = clamped(converse(inferenceConfig=None, additionalModelRequestFields=thinking), 2_000)
    assert body["inferenceConfig"] == {"maxTokens": 2_000}
    assert body["additionalModelRequestFields"] == {"thinking": {"type": "enabled", "budget_tokens": 1_500}}


def test_a_request_says_what_it_may_be_billed_for():
    result = {"toolResult": {"content": [{"image": {"format": "png", "source": {"bytes": "AAAA"}}}]}}
    extras = {
        "system": [{"text": "Be brief"}],
        "toolConfig": {"tools": [{}]},
        "outputConfig": {"textFormat": {}},
    }
    marker = {"cachePoint": {"type": "default", "ttl": "1h"}}
    request = converse(messages=[{"role": "user", "content": [result, marker]}], **extras)
    assert (request.extras, request.messages) == (extras, [{"role": "user", "content": [result]}])
    assert (request.billed_as, converse().billed_as) == ({"cache_write", "cache_write_1h"}, set())
    assert attachments(request) == [Attachment("image", "AAAA", "image/png")]


def test_cached_input_is_added_to_the_input():
    counts = {"inputTokens": 10, "outputTokens": 5, "cacheReadInputTokens": 200, "cacheWriteInputTokens": 30}
    response = read(
        converse(),
        {"contentBlockStart": {"start": {"toolUse": {"toolUseId": "t1", "name": "f"}}}},
        {"contentBlockDelta": {"delta": {"toolUse": {"input": "{}"}}}},
        {"metadata": {"usage": counts | {"cacheDetails": [{"ttl": "1h", "inputTokens": 25}]}}},
    )
    assert response.usage == Usage(240, 5, 200, 30, cache_write_1h=25)
    assert (response.tool_calls, response.other_output) == ([("t1", "f")], ["{}"])


def test_the_bodys_usage_replaces_the_headers():
    request = invoke(PROFILE, HOSTED_MESSAGES)
    request.read_headers(HEADERS | {"x-amzn-bedrock-cache-write-input-token-count": "9"})
    assert request.response.usage == Usage(109, 50, cache_write=9)
    written = {"cache_creation_input_tokens": 9, "cache_creation": {"ephemeral_1h_input_tokens": 9}}
    assert read(request, {"usage": MESSAGE["usage"] | written}).usage == Usage(
        109, 50, 0, 9, cache_write_1h=9
    )


@pytest.mark.parametrize(
    ("model", "named"), [(PROFILE, MESSAGE["model"]), ("global.anthropic.claude-x:0", None)]
)
def test_a_reply_names_the_model_only_if_the_request_does_not(model, named):
    request = invoke(model, HOSTED_MESSAGES)
    assert (request.provider, request.model, read(request, MESSAGE).model) == ("amazon_bedrock", model, named)


def test_a_makers_default_limit_is_not_raised():
    assert clamped(invoke("meta.llama3-8b", {"prompt": "hi"}), 600) == {"prompt": "hi"}
    assert clamped(invoke("meta.llama3-8b", {"prompt": "hi"}), 50) == {"prompt": "hi", "max_gen_len": 50}


def test_a_body_whose_limit_is_unknown_is_left_alone():
    stored_prompt = invoke("arn:aws:bedrock:us-east-1:1:prompt/abc", {}, "converse")
    for request in (invoke("newco.model-v1", {"prompt": "hi"}), stored_prompt):
        body = dict(request.body)
        assert not request.clampable and clamped(request, 50) == body


def test_a_stream_needs_no_option_for_usage_and_survives_a_bad_chunk():
    request = invoke("openai.gpt-oss-20b-1:0", {"messages": HI}, "invoke-with-response-stream")
    assert not request.request_usage()
    events = [{"chunk": {"bytes": "A"}}, *chunks([], {"choices": [{"delta": {"content": "a"}}]})]
    assert read(request, *events).text == ["a"]
