"""Token counts and operations in spans, metrics and OTLP files."""

import json

import pytest
from opentelemetry.trace import SpanKind

from governor.export import otlp
from governor.export.otlp.run_builder import decode_attributes
from governor.records import Cost, RunReport
from governor.telemetry.metrics import Instruments
from governor.telemetry.spans import SpanFactory, StepSpan
from tests.conformance.stores import samples
from tests.core.telemetry.test_metrics import Measured
from tests.core.telemetry.tracing import Traced

COUNTS = {"tokens": 30, "input_tokens": 20, "output_tokens": 10}
EMBEDDING = {"cost": Cost(tokens=20, input_tokens=20), "metered": {"embedding": 1}}


def model_step(**fields):
    return samples.step(1, kind="model", **fields)


@pytest.mark.parametrize(
    ("fields", "operation", "counts"),
    [
        (
            {"cost": Cost(**COUNTS), "metered": {"cache_read": 8, "cache_write": 4, "reasoning": 2}},
            "chat",
            {
                "gen_ai.usage.input_tokens": "20",
                "gen_ai.usage.output_tokens": "10",
                "gen_ai.usage.cache_read.input_tokens": "8",
                "gen_ai.usage.cache_creation.input_tokens": "4",
                "gen_ai.usage.reasoning.output_tokens": "2",
            },
        ),
        (
            {"cost": Cost(**COUNTS, estimated=True), "metered": {"cache_read": 8}},
            "chat",
            {"governor.cost.input_tokens": "20", "governor.cost.output_tokens": "10"},
        ),
        (EMBEDDING, "embeddings", {"gen_ai.usage.input_tokens": "20"}),
    ],
    ids=["reported", "estimated", "embedding"],
)
def test_a_model_steps_counts_are_exported_and_read_back(tmp_path, fields, operation, counts):
    step, path = model_step(**fields), tmp_path / "spans.json"
    path.write_text(otlp.write(RunReport.of(samples.run().summary, [step])))
    _, span = json.loads(path.read_text())["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert (span["name"], span["kind"]) == (f"{operation} search", 3)  # CLIENT
    assert {key: value for key, value in decode_attributes(span).items() if key.endswith("_tokens")} == counts
    assert otlp.read(path)[0].steps == (step,)


@pytest.mark.parametrize(
    ("kind", "embeds", "name", "span_kind"),
    [
        ("model", True, "embeddings x", SpanKind.CLIENT),
        ("retriever", False, "retrieval x", SpanKind.CLIENT),
        ("tool", False, "execute_tool x", SpanKind.INTERNAL),
    ],
)
def test_a_live_spans_operation_and_kind(kind, embeds, name, span_kind):
    spans = SpanFactory(Traced().provider)
    run = spans.start_run("invoke_agent", "clerk", None, sampled=True)
    live = StepSpan(spans.starter(), kind, "x", run, embeds=embeds).started().live
    assert (live.name, live.kind) == (name, span_kind)


def test_an_embedding_call_is_measured_by_its_input():
    measured = Measured()
    Instruments(measured.provider.get_meter("governor")).step_ended("t", model_step(**EMBEDDING))
    assert measured.by("gen_ai.client.token.usage", "gen_ai.token.type", "sum") == {"input": 20}
    assert {point.attributes["gen_ai.operation.name"] for point in measured.points()} == {"embeddings"}
