import base64
import gzip
import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from google.protobuf import json_format
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from governor import Governor, GovernorError
from governor.attribution.diagnosis import diagnose
from governor.export import otlp, without_content
from governor.testing import ScriptedModel, call
from tests.core.viewer import runs

ID = re.compile(r'("(?:traceId|spanId|parentSpanId)": ?")([^"]*)')


def read(data):
    Path("spans.json").write_bytes(data.encode() if isinstance(data, str) else data)
    return otlp.read("spans.json")


def collected(spans):
    """JSON Lines as a collector writes them: protobuf's own JSON, but with ids in hex and enums as numbers."""
    batches = (encode_spans(spans[start : start + 3]) for start in range(0, len(spans), 3))
    lines = "".join(
        json_format.MessageToJson(b, indent=None, use_integers_for_enums=True) + "\n" for b in batches
    )
    return ID.sub(lambda found: found[1] + base64.b64decode(found[2]).hex(), lines)


def without_times(report):
    """A live span's clock is read a moment apart from its record's."""
    times = {"started_at": True, "ended_at": True, "duration_ms": True}
    return report.model_dump(exclude={**times, "steps": {"__all__": times}})


@pytest.fixture
def tracing():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter.get_finished_spans


@pytest.fixture
def written():
    return otlp.write(runs.agent("memory://", id="r"))


@pytest.mark.parametrize("make", [runs.agent, runs.stopped, runs.three_rows, runs.full_of_markup])
def test_an_export_reads_back_as_the_same_run_with_the_same_diagnoses(cli, store, make):
    report = make(store)
    [found] = read(cli("export", "--format", "otlp").out)
    assert found == report
    for step in (None, *(each.id for each in report.steps)):
        assert diagnose(found, step) == diagnose(report, step)


def test_an_export_is_valid_by_the_protobuf_definitions():
    report = runs.stopped("memory://")
    text = ID.sub(
        lambda found: found[1] + base64.b64encode(bytes.fromhex(found[2])).decode(), otlp.write(report)
    )
    root, *spans = json_format.Parse(text, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
    ids = {None: root.span_id} | {step.id: bytes.fromhex(step.span_id) for step in report.steps}
    for span, step in zip(spans, report.steps, strict=True):
        assert (span.trace_id.hex(), span.span_id) == (report.trace_id, ids[step.id])
        assert span.parent_span_id == ids[step.parent]
        assert [link.span_id for link in span.links] == [ids[source] for source in step.upstream]
        assert (span.status.code == span.status.STATUS_CODE_ERROR) == (step.status != "ok")
        assert (span.kind == span.SPAN_KIND_CLIENT) == (step.kind == "model")
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano


def test_live_spans_among_others_give_the_runs_and_the_suspect(store, tracing):
    provider, spans = tracing
    with provider.get_tracer("shop").start_as_current_span("GET /sales", attributes={"n": [1, 2]}):
        report = runs.three_rows(store, tracer_provider=provider)
    found = read('{"resourceMetrics":[]}\n' + collected(spans()) + collected(spans()[-5:]))
    assert len(found) == 23
    assert without_times(found[0]) == without_times(without_content(report))
    assert diagnose(found[0]).path == diagnose(report).path == ("query#1", "total#1", "answer#1")


def test_a_resumed_run_is_one_run_at_each_stage(tracing):
    provider, spans = tracing
    protocol = {**runs.PRICED, "tools": {"add": {"constraints": {"approval": True}}}}
    model, thread = ScriptedModel([call("add", a=1, b=2), "Done"]), {"configurable": {"thread_id": "t"}}
    with closing(Governor(protocol, store="memory://", tracer_provider=provider)) as gov:
        agent = gov.wrap(create_agent(model, [runs.add], checkpointer=InMemorySaver()))
        approve = Command(resume={"decisions": [{"type": "approve"}]})
        for given, status in ((runs.ASK, "waiting"), (approve, "completed")):
            agent.invoke(given, thread)
            gov.close()
            report = gov.report("last")
            [found] = read(collected(spans()[::-1]))
            assert (found.status, found.ended_at is None) == (status, status == "waiting")
            assert without_times(found) == without_times(without_content(report))
    steps = [span for span in spans() if "governor.step.id" in span.attributes]
    for unfinished in (spans()[:-1], steps):
        [found] = read(collected(unfinished))
        assert (found.status, found.spent, len(found.steps)) == ("running", report.spent, len(report.steps))


def test_a_missing_span_shows_in_the_count(written):
    request = json.loads(written)
    del request["resourceSpans"][0]["scopeSpans"][0]["spans"][3]
    [found] = read(json.dumps(request))
    assert (len(found.steps), found.step_count) == (11, 12)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n"),
        lambda text: f"\n{text}\r\n\r\n{text}",
        lambda text: f"[{text}]",
        lambda text: ID.sub(lambda found: found[1] + found[2].upper(), text),
        lambda text: re.sub(r'(intValue"|UnixNano"):"(\d+)"', r"\1:\2", text),
    ],
    ids=["bom", "utf-16", "indented-crlf", "twice", "array", "upper-case-ids", "bare-integers"],
)
def test_a_file_saved_another_way_gives_the_same_run(written, save):
    assert read(save(written)) == read(written)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "", "holds no run. It has no OTLP spans"),
        (lambda text: '{"steps": []}', "holds no run. It has no OTLP spans"),
        (lambda text: text.replace("governor.", "other."), "Its 13 spans lack the attribute"),
        (lambda text: text + text[:500], r"line 2, column \d+: not JSON .* cut short, remove it"),
        (lambda text: "task: brief", "line 1, column 1: not JSON"),
        (lambda text: "\n[1, 2]", "line 2: it does not have the shape of OTLP JSON"),
        (lambda text: "[" * 200_000, "too deep"),
        (lambda text: gzip.compress(text.encode(), mtime=0), "may be compressed"),
        (lambda text: text.replace('"refused"', '"odd"'), "span 'execute_tool add' has a bad status"),
        (lambda text: text.replace("endTimeUnixNano", "end"), "lacks endTimeUnixNano"),
        (lambda text: ID.sub(r"\1AAAAAAAAAAE=", text), "32 hex digits"),
    ],
)
def test_the_error_for_a_bad_file_gives_the_cause(written, spoil, message):
    with pytest.raises(GovernorError, match=f"^spans.json.*{message}"):
        read(spoil(written))


def test_a_file_that_is_missing_or_too_large_is_refused():
    with pytest.raises(GovernorError, match="cannot be read: No such file"):
        otlp.read("big.json")
    with Path("big.json").open("wb") as sparse:
        sparse.truncate(2**30 + 1)
    with pytest.raises(GovernorError, match="over the limit of 1 GB"):
        otlp.read("big.json")
