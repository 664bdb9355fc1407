"""A function's step is linked to the reply that asked for it and to the request that reads it, in each format."""

import json
from typing import Any, NamedTuple

import httpx
import pytest

from governor.adapter import RequestedCall
from governor_http.call import HttpCall
from tests.adapters.http.formats.wire import parse, read
from tests.core.engine.pipeline.builders import govern
from tests.core.functions.agents import edges

USER = {"role": "user", "content": "Go."}


class Wire(NamedTuple):
    """One reply that makes two calls: whole, as a stream, and as the next request has it with their results."""

    path: str
    body: dict
    key: str
    whole: dict
    events: list
    history: list


def halves(args):
    text = json.dumps(args)
    return text[:4], text[4:]


def chat(calls):
    made = [{"id": id, "function": {"name": "look", "arguments": json.dumps(args)}} for id, args in calls]
    deltas = [{"index": at, "id": id, "function": {"name": "look"}} for at, (id, _) in enumerate(calls)]
    for half in (0, 1):  # The pieces of the two calls alternate.
        deltas += [
            {"index": at, "function": {"arguments": halves(each[1])[half]}} for at, each in enumerate(calls)
        ]
    message = {"role": "assistant", "tool_calls": made}
    events = [{"choices": [{"index": 0, "delta": {"tool_calls": [delta]}}]} for delta in deltas]
    results = [{"role": "tool", "tool_call_id": id, "content": "ok"} for id, _ in calls]
    return Wire(
        "/v1/chat/completions",
        {},
        "messages",
        {"choices": [{"message": message}]},
        events,
        [message, *results],
    )


def responses(calls):
    items = [
        {"type": "function_call", "call_id": id, "name": "look", "arguments": json.dumps(args)}
        for id, args in calls
    ]
    events = [
        {"type": f"response.output_item.{stage}", "output_index": at, "item": item | changes}
        for at, item in enumerate(items)
        for stage, changes in (("added", {"arguments": ""}), ("done", {}))
    ]
    results = [{"type": "function_call_output", "call_id": id, "output": "ok"} for id, _ in calls]
    return Wire("/v1/responses", {}, "input", {"output": items}, events, [*items, *results])


def stored_responses(calls):
    wire = responses(calls)
    return wire._replace(body={"previous_response_id": "resp_1"}, history=wire.history[len(calls) :])


def anthropic(calls):
    blocks, events = [{"type": "tool_use", "id": id, "name": "look", "input": args} for id, args in calls], []
    for at, block in enumerate(blocks):
        events.append({"type": "content_block_start", "index": at, "content_block": block | {"input": {}}})
        events += [
            {"type": "content_block_delta", "index": at, "delta": {"partial_json": half}}
            for half in halves(block["input"])
        ]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "ok"} for id, _ in calls]
    history = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return Wire("/v1/messages", {"max_tokens": 99}, "messages", {"content": blocks}, events, history)


def converse(calls):
    blocks, events = [{"toolUse": {"toolUseId": id, "name": "look", "input": args}} for id, args in calls], []
    for at, (id, args) in enumerate(calls):
        start = {"toolUse": {"toolUseId": id, "name": "look"}}
        events.append({"contentBlockStart": {"contentBlockIndex": at, "start": start}})
        events += [
            {"contentBlockDelta": {"contentBlockIndex": at, "delta": {"toolUse": {"input": half}}}}
            for half in halves(args)
        ]
    message = {"role": "assistant", "content": blocks}
    results = [{"toolResult": {"toolUseId": id, "content": [{"text": "ok"}]}} for id, _ in calls]
    history = [message, {"role": "user", "content": results}]
    return Wire("/model/m/converse", {}, "messages", {"output": {"message": message}}, events, history)


def gemini(calls):
    """It gives no ids, and the client makes some up."""
    parts = [{"functionCall": {"name": "look", "args": args}} for _, args in calls]
    sent = [{"functionCall": {"id": f"own-{id}", "name": "look", "args": args}} for id, args in calls]
    results = [{"functionResponse": {"id": f"own-{id}", "name": "look", "response": {}}} for id, _ in calls]
    whole, *events = (
        {"candidates": [{"content": {"parts": each}}]} for each in (parts, parts[:1], parts[1:])
    )
    history = [{"role": "model", "parts": sent}, {"role": "user", "parts": results}]
    return Wire("/v1/models/m:generateContent", {}, "contents", whole, events, history)


def ollama(calls):
    made = [{"function": {"name": "look", "arguments": args}} for _, args in calls]
    whole, *events = (
        {"message": {"role": "assistant", "tool_calls": each}} for each in (made, made[:1], made[1:])
    )
    history = [whole["message"], *[{"role": "tool", "content": "ok"}] * len(calls)]
    return Wire("/api/chat", {}, "messages", whole, events, history)


def send(wire, messages, reply: Any):
    """A list of events is sent as a stream."""
    streams = isinstance(reply, list)
    content = "".join(f"data: {json.dumps(each)}\n\n" for each in reply) if streams else json.dumps(reply)
    headers = {"content-type": "text/event-stream" if streams else "application/json"}
    client = httpx.Client(
        transport=httpx.MockTransport(lambda _: httpx.Response(200, headers=headers, text=content))
    )
    body = {"model": "m", "stream": streams, wire.key: messages, **wire.body}
    client.post(f"http://127.0.0.1{wire.path}", json=body)


def look(order: int, detail: bool = False):
    return "ok"


@pytest.mark.parametrize("form", ["whole", "events"])
@pytest.mark.parametrize("wire_of", [chat, responses, stored_responses, anthropic, converse, gemini, ollama])
def test_parallel_calls_of_two_conversations_are_each_linked_to_their_own(wire_of, form):
    wires = [wire_of([(f"c{n}", {"order": n}) for n in orders]) for orders in ((1, 2), (3, 4))]
    governed = (gov := govern({})).function(look)
    with gov.run():
        for wire in wires:
            send(wire, [USER], getattr(wire, form))
        for order in (4, 1, 3, 2):
            governed(order, detail=False)
        for wire in wires:
            send(wire, [USER, *wire.history], {})

    found = edges(gov)
    assert [found[f"look#{n}"] for n in (1, 2, 3, 4)] == [{"m#2"}, {"m#1"}, {"m#2"}, {"m#1"}]
    assert (found["m#3"], found["m#4"]) == ({"m#1", "look#2", "look#4"}, {"m#2", "look#1", "look#3"})


def test_a_call_that_is_made_before_its_stream_has_ended_is_linked():
    wire, gov = responses([("c1", {"order": 1}), ("c2", {"order": 2})]), govern({})
    frames, governed = (f"data: {json.dumps(each)}\n\n".encode() for each in wire.events), gov.function(look)
    reply = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=frames)
    client, body = (
        httpx.Client(transport=httpx.MockTransport(lambda _: reply)),
        {"model": "m", "input": "Go."},
    )
    with gov.run():
        with client.stream("POST", "http://127.0.0.1/v1/responses", json=body | {"stream": True}) as stream:
            for line in stream.iter_lines():
                if "output_item.done" in line:
                    governed(**json.loads(json.loads(line.removeprefix("data: "))["item"]["arguments"]))
        send(wire, [USER, *wire.history], {})

    assert edges(gov) == {
        "m#1": set(),
        "look#1": {"m#1"},
        "look#2": {"m#1"},
        "m#2": {"m#1", "look#1", "look#2"},
    }


def test_the_calls_of_one_reply_do_not_taint_each_other_but_taint_any_other():
    wire = chat([(f"c{n}", {"order": n}) for n in (1, 2, 3)])
    gov = govern({"tools": {"look": {"untrusted": True, "constraints": {"requires": "!tainted"}}}})
    governed = gov.function(look)
    with gov.run():
        send(wire, [USER], wire.whole)
        assert [governed(order) == "ok" for order in (1, 2, 9)] == [True, True, False]


@pytest.mark.parametrize(
    ("function", "args"),
    [
        ({"arguments": ""}, {}),
        ({"arguments": '{"a": "x\ny"}'}, {"a": "x\ny"}),
        ({"input": "free text"}, {}),
        ({"arguments": "{"}, None),
    ],
)
def test_a_reply_is_malformed_only_if_a_calls_json_is(function, args):
    request = parse("http://127.0.0.1/v1/chat/completions", {"model": "m", "messages": [USER]})
    read(
        request,
        {"choices": [{"message": {"tool_calls": [{"id": "c", "function": {"name": "f", **function}}]}}]},
    )
    call = HttpCall(None, request, None, signed=False)

    assert call.requested_calls() == [RequestedCall("c", "f", args)]
    assert (call.parse_reply(200).malformed is None) == (args is not None)
