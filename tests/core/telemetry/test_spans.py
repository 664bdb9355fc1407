"""One span for each step, which says what the stored graph says."""

import operator
import threading
from typing import Annotated, TypedDict

import pytest
from langgraph.graph import START, StateGraph
from langgraph.types import Send
from opentelemetry import trace
from opentelemetry.sdk.trace.export import SpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF
from opentelemetry.trace import SpanKind, StatusCode

from governor import RunStopped
from governor.testing import call
from tests.core.engine.pipeline.builders import HELLO, Body, agent, line, thread
from tests.core.telemetry.tracing import Traced

RETRY = {"tools": {"find": {"on_failure": [{"code": "TIMEOUT", "retry_policy": {}}]}}}


def hex_id(context):
    return f"{context.span_id:016x}"


def test_the_spans_are_the_stored_graph(drive):
    traced = Traced(RETRY)
    tools = [Body(TimeoutError(), "ok").tool("find"), Body().tool("look")]
    drive.invoke(agent(traced.gov, [[call("find"), call("look")]], tools, name="clerk"), HELLO)
    report, spans = traced.finish()

    root = spans.pop("invoke_agent clerk")
    assert (root.parent, hex_id(root.context)) == (None, report.span_id)
    assert sorted(spans) == sorted(step.id for step in report.steps)
    for step in report.steps:
        span = spans[step.id]
        assert (f"{span.context.trace_id:032x}", hex_id(span.context)) == (report.trace_id, step.span_id)
        assert span.parent.span_id == spans.get(step.parent, root).context.span_id
        assert span.attributes["governor.upstream"] == step.upstream
        assert {
            hex_id(link.context): link.attributes.get("governor.edge", "data") for link in span.links
        } == {
            hex_id(spans[each].context): "control" if each in step.control else "data"
            for each in step.upstream
        }
        assert span.attributes["governor.input.hash"] == step.input_hash
        assert span.attributes.get("governor.output.hash") == step.output_hash
        assert span.attributes["governor.cpu.ms"] == step.cpu_ms
        assert span.attributes["governor.memory.bytes"] == step.memory_bytes > 0
        assert span.start_time <= span.end_time == pytest.approx(step.ended_at.timestamp() * 1e9, abs=1e4)

    assert spans["find#2"].attributes["governor.upstream"] == ("scripted#1", "find#1")
    assert {"find#2", "look#1"} <= set(spans["scripted#2"].attributes["governor.upstream"])
    failed = {name: span for name, span in spans.items() if span.status.status_code is StatusCode.ERROR}
    assert {name: span.attributes["error.type"] for name, span in failed.items()} == {"find#1": "TIMEOUT"}
    [event] = spans["find#1"].events
    assert (event.name, event.attributes["governor.failure.action"]) == ("governor.failure", "retry")


def test_names_follow_the_genai_conventions(drive, openai_server):
    server, traced = openai_server([call("look") | {"id": "call_1"}, "Done"]), Traced()
    with traced.gov.run(tenant="acme"):
        drive.invoke(
            agent(traced.gov, server.model(), [Body().tool("look")], name="clerk"), HELLO, thread("t")
        )
    report, spans = traced.finish()

    def standard(name):
        return {key[7:]: value for key, value in spans[name].attributes.items() if key.startswith("gen_ai.")}

    cost = next(step.cost for step in report.steps if step.id == "gpt-4o#1")
    assert (spans["gpt-4o#1"].name, spans["gpt-4o#1"].kind) == ("chat gpt-4o", SpanKind.CLIENT)
    assert standard("gpt-4o#1").items() >= {
        ("operation.name", "chat"),
        ("provider.name", "openai"),
        ("request.model", "gpt-4o"),
        ("response.model", "gpt-4o-2024-08-06"),
        ("usage.input_tokens", cost.input_tokens),
        ("usage.output_tokens", cost.output_tokens),
    }
    assert spans["gpt-4o#1"].attributes["governor.cost.usd"] == float(cost.usd) > 0
    assert spans["look#1"].name == "execute_tool look"
    assert standard("look#1") == {
        "operation.name": "execute_tool",
        "tool.name": "look",
        "tool.call.id": "call_1",
    }
    assert spans["tools#1"].name == "invoke_workflow tools"
    assert standard("invoke_agent clerk") == {
        "operation.name": "invoke_agent",
        "agent.name": "clerk",
        "conversation.id": "t",
    }
    assert spans["invoke_agent clerk"].attributes["governor.label.tenant"] == "acme"
    keys = {key for span in spans.values() for key in span.attributes}
    assert all(key.startswith(("gen_ai.", "governor.")) for key in keys)


def test_a_stopped_run_is_an_error_with_its_code(drive):
    traced = Traced({"budget": {"max_tokens": 1}})
    with pytest.raises(RunStopped):
        drive.invoke(agent(traced.gov, [], [Body().tool("look")], name="clerk"), HELLO)
    root = traced.finish()[1]["invoke_agent clerk"]
    assert root.status.status_code is StatusCode.ERROR
    assert (root.attributes["error.type"], root.attributes["governor.run.status"]) == (
        "BUDGET_EXCEEDED_LLM",
        "stopped",
    )


def test_the_applications_own_spans_nest_and_the_global_provider_is_left_alone(drive):
    before, traced = trace.get_tracer_provider(), Traced()
    tracer = traced.provider.get_tracer("application")
    look = Body(lambda: tracer.start_span("query").end()).tool("look")
    with tracer.start_as_current_span("request") as request:
        drive.invoke(agent(traced.gov, [call("look")], [look], name="clerk"), HELLO)
        assert trace.get_current_span() is request
    _, spans = traced.finish()
    assert spans["invoke_agent clerk"].parent == spans["request"].context
    assert spans["query"].parent == spans["look#1"].context
    assert trace.get_tracer_provider() is before


def test_the_stored_graph_is_complete_when_nothing_is_sampled(drive):
    graphs = []
    for traced in (Traced(), Traced(sampler=ALWAYS_OFF)):
        drive.invoke(agent(traced.gov, [call("look")], [Body().tool("look")]), HELLO)
        report, spans = traced.finish()
        graphs.append([(step.id, step.parent, step.upstream) for step in report.steps])
    assert (graphs[1], spans) == (graphs[0], {})
    assert len({step.span_id for step in report.steps}) == len(report.steps) == 6


class Parts(TypedDict):
    parts: Annotated[list, operator.add]


def test_no_edge_is_lost_past_the_limit_on_links(drive):
    builder = StateGraph(Parts).add_node("part", lambda state: {"parts": [1]})
    builder.add_node("whole", lambda state: {"parts": [sum(state["parts"])]}).add_edge("part", "whole")
    builder.add_conditional_edges(START, lambda state: [Send("part", {})] * 140)
    traced = Traced()
    drive.invoke(traced.gov.wrap(builder.compile()), {})
    report, spans = traced.finish()
    assert len(report.steps[-1].upstream) == len(spans["whole#1"].attributes["governor.upstream"]) == 140


class Broken(SpanExporter):
    def __init__(self, hangs):
        self.hangs, self.released, self.returned = hangs, threading.Event(), 0

    def export(self, spans):
        if self.hangs:
            self.released.wait(60)
            self.returned += 1
        raise ConnectionError("The backend is down.")


@pytest.mark.parametrize("hangs", [False, True], ids=["raises", "hangs"])
def test_a_broken_exporter_neither_breaks_nor_blocks_a_run(drive, hangs):
    traced = Traced(exporter=(exporter := Broken(hangs)))
    graph = traced.gov.wrap(line(first=Body({"n": 1}), last=Body({"n": 2})))
    try:
        assert [drive.invoke(graph, {}) for _ in range(3)] == [{"n": 2}] * 3
        assert [len(report.steps) for report in traced.gov.runs()] == [2] * 3
        assert exporter.returned == 0
    finally:
        exporter.released.set()
        traced.gov.close()
