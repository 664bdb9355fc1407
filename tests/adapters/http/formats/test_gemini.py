import pytest

from governor.adapter import Attachment, Usage
from tests.adapters.http.formats.samples import CONTENTS, GEMINI, candidate
from tests.adapters.http.formats.wire import attachments, clamped, parse, read


def generate(model="gemini-2.5-pro", method="generateContent", **fields):
    return parse(f"{GEMINI}/{model}:{method}", {"contents": CONTENTS["contents"], **fields})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"generationConfig": {"maxOutputTokens": 400}}),
        (
            {"generation_config": {"max_output_tokens": "900"}},
            {"generation_config": {"max_output_tokens": 400}},
        ),
        ({"generation_config": {"seed": 1}}, {"generation_config": {"seed": 1, "maxOutputTokens": 400}}),
        (
            {"generationConfig": {"thinkingConfig": {"thinking_budget": 5000}}},
            {"generationConfig": {"thinkingConfig": {"thinking_budget": 300}, "maxOutputTokens": 400}},
        ),
        (
            {"generationConfig": {"thinkingConfig": {"thinkingBudget": -1}}},
            {"generationConfig": {"thinkingConfig": {"thinkingBudget": -1}, "maxOutputTokens": 400}},
        ),
    ],
)
def test_a_limit_is_set_in_either_spelling(before, after):
    assert clamped(generate(**before), 400) == generate(**after).body


@pytest.mark.parametrize(("model", "lowest"), [("gemini-2.5-pro", 128), ("gemini-2.5-flash-lite", 512)])
def test_a_thinking_budget_stays_in_its_models_range(model, lowest):
    request = generate(model, generationConfig={"thinkingConfig": {"thinkingBudget": 5000}})
    config = clamped(request, request.min_tokens)["generationConfig"]
    assert lowest == config["thinkingConfig"]["thinkingBudget"] < config["maxOutputTokens"]


def test_a_request_says_what_it_may_be_billed_for():
    sound = {"inline_data": {"mime_type": "audio/wav", "data": "AAAA"}}
    pdf = {"fileData": {"mimeType": "application/pdf", "fileUri": "gs://a/b"}}
    request = generate(
        contents=[{"parts": [pdf, {"functionResponse": {"name": "f", "parts": [sound]}}]}],
        system_instruction={"parts": [{"text": "Be brief"}]},
        tools=[{"google_search": {}}],
        generationConfig={
            "candidate_count": 4,
            "responseJsonSchema": {"a": 1},
            "responseModalities": ["IMAGE"],
        },
        serviceTier="priority",
    )
    assert request.extras.keys() == {"systemInstruction", "tools", "responseJsonSchema"}
    assert (request.choices, request.tier, request.web_searches) == (4, "priority", 1)
    assert request.billed_as == {"input_audio", "input_image", "output_image"}
    assert attachments(request) == [
        Attachment("file", None, "application/pdf"),
        Attachment("audio", "AAAA", "audio/wav"),
    ]
    assert generate(cachedContent="cachedContents/a").continues == "cachedContents/a"


@pytest.mark.parametrize("tier", [{"serviceTier": "priority"}, {"trafficType": "ON_DEMAND_PRIORITY"}])
def test_usage_is_split_by_modality_and_includes_thoughts(tier):
    counts = {
        "promptTokenCount": 100,
        "promptTokensDetails": [
            {"modality": "TEXT", "tokenCount": 40},
            {"modality": "AUDIO", "tokenCount": 60},
        ],
        "cachedContentTokenCount": 30,
        "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 20}],
        "candidatesTokenCount": 50,
        "candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": 45}],
        "thoughtsTokenCount": 7,
    }
    assert read(generate(), {"usageMetadata": counts | tier}).usage == Usage(
        100, 57, 30, reasoning=7, input_audio=60, cache_audio_read=20, output_image=45, tier="priority"
    )


@pytest.mark.parametrize(("model", "searches"), [("gemini-2.5-pro", 1), ("gemini-3-flash-preview", 2)])
def test_grounding_is_billed_by_the_prompt_or_by_the_query(model, searches):
    grounded = {"groundingMetadata": {"webSearchQueries": ["a", "b", ""]}}
    events = [
        candidate("a", 1, **grounded),
        candidate("b", 2, **grounded),
        candidate("", 2, finishReason="STOP"),
    ]
    assert read(generate(model, "streamGenerateContent"), *events).usage == Usage(
        100, 2, web_searches=searches
    )


def test_thoughts_and_function_calls_are_not_the_answer():
    parts = [{"text": "So", "thought": True}, {"functionCall": {"name": "f", "args": {"a": 1}}}]
    response = read(generate(), {"candidates": [{"content": {"parts": parts}}]})
    assert (response.text, response.other_output, response.tool_calls) == (
        [],
        ["So", '{"a": 1}'],
        [(None, "f")],
    )
