"""Who wrote each message of a request, and the data-flow rules in a loop that calls an SDK itself."""

import json
from urllib.parse import urlsplit

import pytest

from governor import StepFailed
from governor_http.formats import parse_request
from governor_http.passages import passages_in
from tests.adapters.http.builders import CHAT, sdk
from tests.core.engine.pipeline.builders import govern
from tests.core.engine.rules.support import limits, make_tools, merged
from tests.core.tuning.chats import exchange
from tests.support.providers.clients import CLIENTS

ARGS = {"key": "a"}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}
BODIES = {
    "/v1/chat/completions": {"messages": [SYSTEM, USER, *exchange(("look", ARGS, "A page"))]},
    "/v1/responses": {
        "instructions": "Be brief.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {
                "type": "function_call",
                "id": "fc",
                "call_id": "1",
                "name": "look",
                "arguments": json.dumps(ARGS),
            },
            {"type": "function_call_output", "call_id": "1", "output": "A page"},
        ],
    },
    "/v1/messages": {
        "max_tokens": 10,
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "look", "input": ARGS}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "A page"}]},
        ],
    },
    "/v1beta/models/gemini-2.5-flash:generateContent": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"parts": [{"text": "Hi"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "look", "args": ARGS}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "look", "response": "A page"}}]},
        ],
    },
    "/model/amazon.nova-pro-v1:0/converse": {
        "system": [{"text": "Be brief."}],
        "messages": [
            {"role": "user", "content": [{"text": "Hi"}]},
            {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": "1", "name": "look", "input": ARGS}}],
            },
            {
                "role": "user",
                "content": [{"toolResult": {"toolUseId": "1", "content": [{"text": "A page"}]}}],
            },
        ],
    },
    "/api/chat": {
        "messages": [
            SYSTEM,
            USER,
            {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": ARGS}}]},
            {"role": "tool", "content": "A page"},
        ]
    },
}


def passages(path, body):
    request = parse_request(urlsplit(f"http://127.0.0.1{path}"), {"model": "gpt-4o", **body})
    return [each[:4] for each in passages_in(request, 0, "user")]


@pytest.mark.parametrize("path", BODIES)
def test_each_format_gives_the_same_passages(path):
    assert passages(path, BODIES[path]) == [
        ("prompt", "Be brief.", None, None),
        ("user", "Hi", None, None),
        ("result", "A page", "look", ARGS),
    ]


def test_a_result_with_no_call_has_an_unknown_tool_unless_the_provider_keeps_the_conversation():
    body = {"input": BODIES["/v1/responses"]["input"][2:]}
    assert passages("/v1/responses", body) == [("result", "A page", None, None)]
    assert passages("/v1/responses", {**body, "previous_response_id": "resp_1"}) == []


@pytest.mark.parametrize(
    "odd", [None, 1, "text", [[]], {"type": [], "text": 1, "function": "f", "toolResult": 2}]
)
def test_values_of_any_shape_are_read(odd):
    keys = ("content", "parts", "tool_calls", "name", "tool_call_id")
    messages = [USER, odd, *({"role": role, **dict.fromkeys(keys, odd)} for role in ("assistant", "tool"))]
    assert passages("/v1/chat/completions", {"messages": messages})[-1][0] == "result"


@pytest.mark.parametrize(
    ("rule", "to", "refusal"),
    [
        ({"requires": "!tainted"}, "Hi", "came from an earlier result of look"),
        ({"grounded": {"reason": "user"}}, "A page", "came from an earlier result of look"),
        ({"grounded": {"reason": "user"}}, "Hi", None),
    ],
)
def test_the_rules_see_the_history_that_an_sdk_sends(provider, drive, rule, to, refusal):
    gov, ran = govern(merged({"tools": {"look": {"untrusted": True}}}, limits("escalate", **rule))), []
    escalate, request = gov.wrap(make_tools(ran)[3]), {"model": "gpt-4o", **BODIES["/v1/chat/completions"]}
    with gov.run():
        if drive.is_async:
            drive.run(CLIENTS[CHAT](provider).async_sdk.chat.completions.create(**request))
        else:
            sdk(provider).chat.completions.create(**request)
        if refusal is None:
            drive.invoke(escalate, {"reason": to})
        else:
            with pytest.raises(StepFailed, match=refusal):
                drive.invoke(escalate, {"reason": to})
    assert len(ran) == (refusal is None)
