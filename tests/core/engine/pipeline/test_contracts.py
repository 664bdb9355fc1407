"""Contracts on tools and nodes, from the protocol and from code."""

import json
from dataclasses import dataclass

import pytest
from langchain_core.messages import ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from governor import StepFailed
from governor.testing import call
from tests.core.engine.pipeline.builders import (
    HELLO,
    Body,
    agent,
    answers,
    failures,
    govern,
    line,
    steps,
    thread,
    told,
)

WHOLE_N = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


class Count(BaseModel):
    n: int


class Loose(BaseModel):
    n: object


@dataclass
class Tally:
    n: object


@pytest.mark.parametrize("source", ["dict schema", "pydantic schema", "protocol", "code", "type in code"])
def test_a_bad_argument_is_refused_before_the_body_runs(drive, source):
    body = Body()
    gov = govern({"tools": {"count": {"spec": {"input": WHOLE_N}}}} if source == "protocol" else {})
    count = body.tool("count", {"dict schema": WHOLE_N, "pydantic schema": Count}.get(source))
    if source.endswith("code"):
        count = gov.tool(count, input=WHOLE_N if source == "code" else Count)
    state = drive.invoke(agent(gov, [call("count", n="x"), call("count", n=2)], [count]), HELLO)

    refusal, result = answers(state)
    assert (body.calls, result) == ([{"n": 2}], "ok")
    assert list(refusal) == ["status", "code", "error_message"]
    assert (refusal["status"], refusal["code"]) == ("error", "TOOL_CALL_INVALID")
    assert " n: " in refusal["error_message"]
    assert "integer" in refusal["error_message"]
    assert state["messages"][2].status == "error"
    assert [step.status for step in steps(gov, "tool")] == ["refused", "ok"]


def test_without_a_protocol_only_contracts_in_code_are_enforced(drive):
    gov = govern()
    tools = [Body().tool("loose", WHOLE_N), gov.tool(Body().tool("strict"), input=WHOLE_N)]
    state = drive.invoke(agent(gov, [call("loose", n="x"), call("strict", n="x")], tools), HELLO)
    assert told(state) == ["ok", "TOOL_CALL_INVALID"]


RESULTS = {
    "dict": lambda n: {"n": n},
    "JSON text": lambda n: json.dumps({"n": n}),
    "pydantic model": lambda n: Loose(n=n),
    "dataclass": Tally,
    "content blocks": lambda n: [{"type": "text", "text": json.dumps({"n": n})}],
}


@pytest.mark.parametrize("source", ["protocol", "type in code"])
@pytest.mark.parametrize("shape", RESULTS)
def test_a_result_is_checked_as_data_and_a_good_one_passes_untouched(drive, shape, source):
    good, bad = RESULTS[shape](1), RESULTS[shape]("x")
    gov = govern({"tools": {"count": {"spec": {"output": WHOLE_N}}}} if source == "protocol" else None)
    count = Body(good, bad).tool("count")
    count = count if source == "protocol" else gov.tool(count, output=Count)
    state = drive.invoke(agent(gov, [call("count")] * 2, [count]), HELLO)

    unwrapped = Body(good).tool("count").invoke(call("count") | {"id": "1"})
    assert state["messages"][2].content == unwrapped.content
    assert told(state)[1] == "OUTPUT_INVALID"
    assert "did run" in answers(state)[1]["error_message"]


def test_json_text_is_not_parsed_where_a_string_is_asked_for(drive):
    gov = govern({"tools": {"code": {"spec": {"output": {"type": "string", "maxLength": 3}}}}})
    state = drive.invoke(agent(gov, [call("code")] * 2, [Body("123", "1234").tool("code")]), HELLO)
    assert told(state) == ["123", "OUTPUT_INVALID"]


def test_the_contract_is_on_the_content_and_the_artifact_passes(drive):
    gov = govern({"tools": {"count": {"spec": {"output": WHOLE_N}}}})
    count = Body(({"n": 1}, b"raw"), ({"n": "x"}, b"raw")).tool(
        "count", response_format="content_and_artifact"
    )
    state = drive.invoke(agent(gov, [call("count")] * 2, [count]), HELLO)
    assert (told(state), state["messages"][2].artifact) == ([{"n": 1}, "OUTPUT_INVALID"], b"raw")


def test_a_tool_called_directly_answers_a_tool_call_and_raises_for_plain_arguments(drive):
    gov = govern({})

    @gov.tool(output=Count)
    def count(n: int) -> dict:
        """Counts."""
        return {"n": n or "none"}

    assert drive.invoke(count, {"n": 1}) == {"n": 1}
    for n, code in (("x", "TOOL_CALL_INVALID"), (0, "OUTPUT_INVALID")):
        answer = drive.invoke(count, call("count", n=n) | {"id": "call_1"})
        assert (type(answer), answer.status, answer.tool_call_id) == (ToolMessage, "error", "call_1")
        assert json.loads(answer.content)["code"] == code
        with pytest.raises(StepFailed) as caught:
            drive.invoke(count, {"n": n})
        assert (caught.value.failure.code, caught.value.failure.step) == (code, "count#1")


@pytest.mark.parametrize("source", ["protocol", "own schema"])
@pytest.mark.filterwarnings("ignore:.*matches nothing")
def test_a_tool_inside_a_node_can_be_refused(drive, source):
    body = Body()
    count = body.tool("count", WHOLE_N if source == "own schema" else None)
    gov = govern({"tools": {"count": {"spec": {"input": WHOLE_N}}}} if source == "protocol" else {})

    async def work(state):
        return {"text": await count.ainvoke({"n": "x"})}

    graph = line(work=work if drive.is_async else lambda state: {"text": count.invoke({"n": "x"})})
    with pytest.raises(StepFailed, match="TOOL_CALL_INVALID at count#1"):
        drive.invoke(gov.wrap(graph), {})
    assert body.calls == []


@pytest.mark.parametrize("update", [{"n": "x"}, Command(update={"n": "x"})], ids=["dict", "command"])
@pytest.mark.parametrize("source", ["protocol", "code"])
def test_a_bad_update_names_its_node_and_is_not_checkpointed(drive, source, update):
    gov = govern({"nodes": {"last": {"spec": {"output": WHOLE_N}}}} if source == "protocol" else None)
    last = Body(update) if source == "protocol" else gov.node(Body(update), name="last", output=Count)
    graph = line(InMemorySaver(), first=Body({"n": 1}), last=last)
    graph = gov.wrap(graph) if source == "protocol" else graph
    with pytest.raises(StepFailed) as caught:
        drive.invoke(graph, {}, thread("1"))
    assert (caught.value.failure.code, caught.value.failure.step) == ("OUTPUT_INVALID", "last#1")
    assert graph.get_state(thread("1")).values == {"n": 1}
    assert gov.report("last").status == "failed"


@pytest.mark.parametrize("source", ["protocol", "code"])
def test_a_node_is_refused_bad_input(drive, source):
    body = Body({"text": "ran"})
    gov = govern({"nodes": {"use": {"spec": {"input": WHOLE_N}}}} if source == "protocol" else None)
    graph = gov.wrap(line(use=body if source == "protocol" else gov.node(body, name="use", input=Count)))
    assert drive.invoke(graph, {"n": 1}) == {"n": 1, "text": "ran"}
    with pytest.raises(StepFailed, match="INPUT_INVALID at use#1"):
        drive.invoke(graph, {"n": "x"})
    assert len(body.calls) == 1


def test_error_when_makes_a_returned_error_a_failure(drive):
    gov = govern({"tools": {"find": {"error_when": 'text.startsWith("Error")'}}})
    state = drive.invoke(agent(gov, [call("find")] * 2, [Body("Error: no order", "ok").tool("find")]), HELLO)
    assert told(state) == ["EXECUTION_ERROR", "ok"]
    assert "Error: no order" in answers(state)[0]["error_message"]


def test_a_returned_error_can_be_retried(drive):
    entry = {"error_when": "result.n < 0", "on_failure": [{"code": "EXECUTION_ERROR", "retry_policy": {}}]}
    gov = govern({"nodes": {"work": entry}})
    assert drive.invoke(gov.wrap(line(work=Body({"n": -1}, {"n": 1}))), {}) == {"n": 1}
    assert failures(gov) == [("EXECUTION_ERROR", "retry")]
