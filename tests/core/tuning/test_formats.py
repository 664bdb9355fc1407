"""One conversation in each provider's format, built from the types of its SDK, and records that cannot be read."""

import json
from pathlib import Path

import pytest

from governor.errors import GovernorError
from governor.tuning.audit.passages import passages_in
from governor.tuning.history.sources import from_files
from tests.core.cli.conftest import cli  # noqa: F401

pytestmark = pytest.mark.slow  # The SDKs are slow to import.

SYSTEM, QUESTION, ORDER, ERROR = (
    "Be brief.",
    "Où sont A1 et A2 ?",
    {"order_id": "A1", "total": 11},
    "No such order",
)
FIRST, SECOND, REFUND = {"order_id": "A1"}, {"order_id": "A2"}, {"orderId": "A1", "note": None}
STEPS = [
    "model",
    ("get_order", FIRST, json.dumps(ORDER)),
    ("get_order", SECOND, ERROR),
    "model",
    ("refund", REFUND, None),
]
"""The first reply thinks, has the provider search, and makes two calls. The second is saved beside the messages."""


def anthropic_record(**options):
    from anthropic import types

    def use(id, name, args):
        return types.ToolUseBlock(type="tool_use", id=id, name=name, input=args)

    blocks = [
        types.ThinkingBlock(type="thinking", thinking="Hm.", signature="c2ln"),
        types.ServerToolUseBlock(type="server_tool_use", id="s", name="web_search", input={"query": "A1"}),
        types.WebSearchToolResultBlock(type="web_search_tool_result", tool_use_id="s", content=[]),
        use("1", "get_order", FIRST),
        use("2", "get_order", SECOND),
    ]
    results = [
        types.ToolResultBlockParam(type="tool_result", tool_use_id="2", content=ERROR, is_error=True),
        types.ToolResultBlockParam(
            type="tool_result", tool_use_id="1", content=[{"type": "text", "text": json.dumps(ORDER)}]
        ),
    ]
    usage = types.Usage(input_tokens=60, cache_read_input_tokens=10, output_tokens=5)
    reply = {"id": "m", "type": "message", "role": "assistant", "model": "model", "stop_reason": "tool_use"}
    return {
        "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": [block.model_dump(**options) for block in blocks]},
            {"role": "user", "content": results},
        ],
        "response": types.Message(**reply, content=[use("3", "refund", REFUND)], usage=usage).model_dump(
            **options
        ),
    }


def bedrock_record():
    from botocore.session import get_session
    from botocore.validate import validate_parameters

    def use(id, name, args, **more):
        return {"toolUse": {"toolUseId": id, "name": name, "input": args, **more}}

    def result(id, block, **more):
        return {"toolResult": {"toolUseId": id, "content": [block], **more}}

    blocks = [
        {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
        use("s", "nova_grounding", {}, type="server_tool_use"),
        result("s", {"text": "Nothing."}),
        use("1", "get_order", FIRST),
        use("2", "get_order", SECOND),
    ]
    request = {
        "modelId": "model",
        "system": [{"text": SYSTEM}, {"cachePoint": {"type": "default"}}],
        "messages": [
            {"role": "user", "content": [{"text": QUESTION}]},
            {"role": "assistant", "content": blocks},
            {
                "role": "user",
                "content": [result("2", {"text": ERROR}, status="error"), result("1", {"json": ORDER})],
            },
        ],
    }
    response = {
        "output": {"message": {"role": "assistant", "content": [use("3", "refund", REFUND)]}},
        "stopReason": "tool_use",
        "usage": {"inputTokens": 60, "cacheReadInputTokens": 10, "outputTokens": 5, "totalTokens": 75},
        "metrics": {"latencyMs": 1},
    }
    operation = get_session().get_service_model("bedrock-runtime").operation_model("Converse")
    validate_parameters(request, operation.input_shape)
    validate_parameters(response, operation.output_shape)
    return {**request, "response": response}


def gemini_record(**options):
    from google.genai import types

    def dump(value):
        return value.model_dump(mode="json", **options)

    call, result = types.Part.from_function_call, types.Part.from_function_response
    search = types.Part(tool_call=types.ToolCall(id="s", args={"queries": ["A1"]}))
    contents = [
        types.UserContent(QUESTION),
        types.ModelContent(
            [types.Part(text="Hm.", thought=True), search, call(name="get_order", args=FIRST)]
        ),
        types.ModelContent([call(name="get_order", args=SECOND)]),  # The next chunk of a stream.
        types.UserContent(
            [
                result(name="get_order", response={"result": ORDER}),
                result(name="get_order", response={"error": ERROR}),
            ]
        ),
    ]
    counts = {"prompt_token_count": 70, "cached_content_token_count": 10}
    response = types.GenerateContentResponse(
        candidates=[types.Candidate(content=types.ModelContent([call(name="refund", args=REFUND)]))],
        usage_metadata={**counts, "candidates_token_count": 3, "thoughts_token_count": 2},
    )
    config = types.GenerateContentConfig(system_instruction=types.Content(parts=[types.Part(text=SYSTEM)]))
    return {"config": dump(config), "contents": list(map(dump, contents)), "response": dump(response)}


def responses_record(**options):
    from openai.types import responses as types

    def call(id, name, args):
        return types.ResponseFunctionToolCall(
            type="function_call", call_id=id, name=name, arguments=json.dumps(args)
        )

    search = {"type": "search", "query": "A1"}
    output = [
        types.ResponseReasoningItem(type="reasoning", id="r", summary=[]),
        types.ResponseFunctionWebSearch(type="web_search_call", id="s", status="completed", action=search),
        call("1", "get_order", FIRST),
        call("2", "get_order", SECOND),
    ]
    usage = {"input_tokens": 70, "input_tokens_details": {"cached_tokens": 10}, "output_tokens": 5}
    response = types.Response.construct(
        object="response", output=[call("3", "refund", REFUND).model_dump()], usage=usage
    )
    return {
        "instructions": SYSTEM,
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
            *(item.model_dump(**options) for item in output),
            {"type": "function_call_output", "call_id": "2", "output": ERROR},
            {"type": "function_call_output", "call_id": "1", "output": json.dumps(ORDER)},
        ],
        "response": response.model_dump(**options),
    }


RECORDS = {
    "anthropic": anthropic_record,
    "anthropic, no nulls": lambda: anthropic_record(exclude_none=True),
    "bedrock": bedrock_record,
    "gemini": gemini_record,
    "gemini, as sent": lambda: gemini_record(by_alias=True, exclude_none=True),
    "responses": responses_record,
    "responses, no nulls": lambda: responses_record(exclude_none=True),
}


def read(*records, key="messages", **options):
    Path("log.jsonl").write_text("\n".join(map(json.dumps, records)))
    return list(from_files([Path("log.jsonl")], key, **options))


def steps_of(run):
    return [(step.name, step.args, step.text) if step.kind == "tool" else step.kind for step in run.steps]


@pytest.mark.parametrize("name", RECORDS)
def test_a_logged_request_and_its_response_give_the_same_steps(name):
    [run] = read(RECORDS[name](), per_turn=True)

    first, _, failed, last, _ = run.steps
    assert steps_of(run) == STEPS
    assert [(each.role, each.content) for each in passages_in(first.args)] == [
        ("prompt", SYSTEM),
        ("user", QUESTION),
    ]
    assert (last.usage.input, last.usage.cache_read, last.usage.output) == (70, 10, 5)
    # The Responses API has no way to mark an error.
    assert (failed.status, failed.unmarked) == (("ok", True) if "responses" in name else ("failed", False))


@pytest.mark.parametrize("name", ["anthropic", "bedrock", "gemini", "responses"])
def test_other_layouts_of_the_same_log(name):
    request = RECORDS[name]()
    response = request.pop("response")
    [key] = request.keys() & {"messages", "contents", "input"}
    messages = [*request[key], response]

    runs = [
        *read(messages),
        *read(*messages),
        *read({"messages": messages, "response": response}),
        *read({"request": request, "response": response}, key=f"request.{key}"),
    ]

    assert list(map(steps_of, runs)) == [STEPS] * 4


@pytest.mark.parametrize("name", ["anthropic", "bedrock", "gemini", "responses"])
def test_audit_and_suggest_see_the_applications_tools_and_not_the_providers(cli, name):  # noqa: F811
    read(*[RECORDS[name]()] * 5)
    Path("deny.yaml").write_text("unlisted_tools: deny")

    audit = cli("audit", "deny.yaml", "log.jsonl", "--json")

    steps = [finding["step"] for finding in json.loads(audit.out)["runs"][0]["findings"]]
    assert (audit.code, steps) == (1, ["get_order#1", "get_order#2", "refund#1"])
    assert "get_order" in cli("suggest", "log.jsonl").out


def test_text_beside_results_comes_after_them_and_starts_a_turn():
    record = anthropic_record()
    record["messages"][-1]["content"].insert(0, {"type": "text", "text": "Refund it."})

    assert list(map(steps_of, read(record, per_turn=True))) == [STEPS[:3], STEPS[3:]]


def test_built_in_tools_count_where_the_application_runs_them():
    def shell(id, **more):
        call = {
            "type": "shell_call",
            "call_id": id,
            "action": {"commands": ["ls"], "timeout_ms": None},
            **more,
        }
        return call, {"type": "shell_call_output", "call_id": id, "output": id}

    hosted, local = shell("hosted", environment={"type": "container_reference"}), shell("local")
    patch = {"type": "apply_patch_call", "call_id": "p", "operation": {"type": "delete_file", "path": "a"}}

    [run] = read({"input": "Tidy up.", "output": [hosted[0], local[0], patch, hosted[1], local[1]]})

    assert steps_of(run) == [
        "model",
        ("shell", {"commands": ["ls"]}, "local"),
        ("apply_patch", patch["operation"], None),
    ]


def test_a_whole_chat_completion_is_a_reply():
    call = {"id": "1", "function": {"name": "refund", "arguments": json.dumps(REFUND)}}
    completion = {"model": "gpt-4o", "choices": [{"message": {"role": "assistant", "tool_calls": [call]}}]}

    [run] = read({"messages": [{"role": "user", "content": QUESTION}], "response": completion})

    assert (steps_of(run), run.steps[0].name) == (STEPS[3:], "gpt-4o")


def reply(*blocks, **fields):
    return {"role": "assistant", "content": list(blocks), **fields}


USE = {"type": "tool_use", "id": "1", "name": "refund", "input": {}}


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (reply({**USE, "name": None}), "no `name`"),
        (reply({**USE, "input": '{"order'}), "arguments are missing, or are not a JSON object"),
        (reply({"toolUse": {"toolUseId": "1", "name": "refund"}}), "arguments are missing"),
        (reply({"toolUse": "refund"}), "no `name`"),
        (reply(type="message", stop_reason="tool_use"), "no `tool_use` block"),
        ({"output": {"message": reply()}, "stopReason": "tool_use"}, "no `toolUse` block"),
        ({"role": "user", "content": [USE]}, "not the role of the model"),
        ({"role": "model", "parts": [{"functionCall": {"args": {}}}]}, "no `name`"),
        (
            {"role": "model", "parts": [{"function_call": {"name": "refund", "args": [1]}}]},
            "not a JSON object",
        ),
        (
            {"role": "user", "parts": [{"functionResponse": {"name": "refund", "response": {}}}]},
            "a tool's answer",
        ),
        ({"type": "teleport_call", "call_id": "1"}, "unknown type 'teleport_call'"),
        ({"object": "response", "output": [{"type": "teleport"}]}, "unknown type 'teleport'"),
        (reply({"type": "tool-call", "toolName": "refund"}), "cannot be read, as `tool-call`"),
        (reply(USE, {"functionCall": {"name": "refund"}}), "cannot be read, as `functionCall`"),
        (reply(toolCalls=[{"name": "refund"}]), "cannot be read, as `toolCalls`"),
        ({"role": "assistant", "parts": [{"type": "tool-refund", "input": {}}]}, "cannot be read"),
        ({"role": "assistant", "blocks": [{"block_type": "tool_call"}]}, "cannot be read"),
        (reply("ToolUseBlock(id='1', input={}, name='refund', type='tool_use')"), "model_dump"),
        ({"role": "assistant", "content": json.dumps([USE])}, "cannot be read"),
        ({"role": "assistant", "content": str([USE])}, "cannot be read"),
    ],
)
def test_a_call_that_cannot_be_read_is_an_error(message, words):
    with pytest.raises(GovernorError, match=rf"line 1: message 2 .*{words}"):
        read({"messages": [{"role": "user", "content": QUESTION}, message]})


def test_a_reply_that_only_speaks_of_tool_calls_is_read():
    text = f"A call looks like {json.dumps(USE)} or ToolUseBlock(id='1')."
    empty = {
        "tool_calls": None,
        "function_call": None,
        "toolCalls": [],
        "usage": {"server_tool_use": {"n": 1}},
    }

    [run] = read([{"role": "assistant", "content": text, **empty}, reply({"type": "text", "text": text})])

    assert steps_of(run) == ["model", "model"]
