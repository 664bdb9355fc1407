import pytest

from governor.adapter import Attachment, Usage
from tests.adapters.http.formats.samples import ANTHROPIC, MESSAGE, MESSAGES, SAMPLES
from tests.adapters.http.formats.wire import HI, attachments, clamped, parse, read

MARK = {"type": "ephemeral"}


def messages(**fields):
    return parse(ANTHROPIC, MESSAGES | fields)


def test_vertex_names_the_model_in_the_path():
    assert parse(*SAMPLES["vertex messages stream"][:2]).model == "claude-sonnet-4-5@20250929"


@pytest.mark.parametrize(
    ("limit", "budget"), [(16_000, 10_000), (15_000, 10_000), (4_000, 3_000), (1_280, 1_024)]
)
def test_a_thinking_budget_stays_valid_and_leaves_room_for_an_answer(limit, budget):
    request = messages(max_tokens=16_000, thinking={"type": "enabled", "budget_tokens": 10_000})
    assert request.min_tokens == 1_280
    assert clamped(request, limit) == MESSAGES | {
        "max_tokens": limit,
        "thinking": {"type": "enabled", "budget_tokens": budget},
    }


def test_a_fallback_models_own_limit_is_lowered_too():
    request = messages(fallbacks=[{"model": "a", "max_tokens": 5000}, {"model": "b"}])
    assert request.max_tokens == 5000
    assert clamped(request, 1000) == MESSAGES | {
        "fallbacks": [{"model": "a", "max_tokens": 1000}, {"model": "b"}]
    }


def test_a_request_that_only_fills_the_cache_gets_no_output():
    assert clamped(messages(max_tokens=0), 50)["max_tokens"] == 0


@pytest.mark.parametrize(
    ("fields", "billed_as"),
    [
        ({}, set()),
        ({"cache_control": MARK}, {"cache_write"}),
        ({"tools": [{"name": "f", "cache_control": MARK}]}, {"cache_write"}),
        (
            {"system": [{"text": "a", "cache_control": MARK | {"ttl": "1h"}}]},
            {"cache_write", "cache_write_1h"},
        ),
    ],
)
def test_cache_writes_are_held_for_only_where_they_are_asked_for(fields, billed_as):
    assert messages(**fields).billed_as == billed_as


def test_a_message_is_the_same_when_its_cache_marker_has_moved_on():
    marked = [{"role": "user", "content": [{"type": "text", "text": "hi", "cache_control": MARK}]}]
    request = messages(messages=marked)
    assert (request.messages, request.billed_as, request.body["messages"]) == (HI, {"cache_write"}, marked)


def test_a_request_says_what_it_may_be_billed_for():
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    text = {"type": "document", "source": {"type": "text", "data": "plain"}}
    extras = {"system": "Be brief", "tools": [{"type": "web_search_20250305", "max_uses": 2}]}
    request = messages(
        messages=[{"role": "user", "content": [{"type": "tool_result", "content": [pdf, text]}]}],
        output_config={"format": {"schema": {}}},
        thread={"type": "continue", "previous_message_id": "msg_0"},
        speed="fast",
        **extras,
    )
    assert request.extras == extras | {"format": {"schema": {}}}
    assert (request.web_searches, request.tier, request.continues) == (2, "fast", "msg_0")
    assert attachments(request) == [Attachment("file", "AAAA", "application/pdf")]


def test_repeated_usage_counts_once_and_keeps_the_lifetimes():
    counts = {"input_tokens": 10, "cache_read_input_tokens": 200, "cache_creation_input_tokens": 30}
    lifetimes = {"cache_creation": {"ephemeral_5m_input_tokens": 5, "ephemeral_1h_input_tokens": 25}}
    last = counts | {"output_tokens": 50, "server_tool_use": {"web_search_requests": 2}}
    call = {"type": "tool_use", "id": "t1", "name": "f", "input": {}}
    response = read(
        messages(stream=True),
        {
            "type": "message_start",
            "message": {"usage": counts | lifetimes | {"output_tokens": 1, "speed": "fast"}},
        },
        {"type": "content_block_start", "content_block": call | {"type": "server_tool_use"}},
        {"type": "content_block_start", "content_block": call},
        {"type": "content_block_delta", "delta": {"type": "input_json_delta", "partial_json": "{}"}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": last},
    )
    assert response.usage == Usage(240, 50, 200, 30, cache_write_1h=25, web_searches=2, tier="fast")
    assert (response.tool_calls, response.other_output, response.truncated) == ([("t1", "f")], ["{}"], False)


def test_a_compaction_is_added_to_the_usage():
    counts = {"input_tokens": 100, "output_tokens": 50}
    compaction = {
        "type": "compaction",
        "input_tokens": 9_000,
        "output_tokens": 700,
        "cache_read_input_tokens": 5,
    }
    usage = counts | {"iterations": [compaction, counts | {"type": "message"}]}
    assert read(messages(), MESSAGE | {"usage": usage}).usage == Usage(9_105, 750, cache_read=5)


@pytest.mark.parametrize(("served", "tier"), [({}, "fast"), ({"speed": "standard"}, None)])
def test_the_speed_that_served_a_call_is_billed(served, tier):
    assert read(messages(speed="fast"), {"usage": MESSAGE["usage"] | served}).usage.tier == tier
