import threading
from contextlib import closing

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from governor.attribution.columns import ColumnReader
from tests.core.attribution.parts import Shop, sales, step_of
from tests.support.redis import free_port, wait_until


def traced(protocol=None, exporter=None, **options):
    provider, exporter = TracerProvider(), exporter or InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return Shop(protocol, tracer_provider=provider, **options), exporter


@pytest.mark.parametrize("content", [False, True])
def test_the_report_the_store_the_span_and_the_log_all_have_a_deviation(content, store_url, caplog):
    shop, exporter = traced({"telemetry": {"span_content": content}}, store=store_url)
    report = shop.warm(10).run(sales(price="free"))
    step = step_of(report, "query#1")
    assert str(step.deviations[0]) == "[].price: text; usually a number (10 of 10 earlier runs)"
    assert step_of(shop.gov.report(report.id), "query#1") == step

    shop.gov.close()
    span = next(
        each for each in exporter.get_finished_spans() if f"{each.context.span_id:016x}" == step.span_id
    )
    assert span.attributes["governor.baseline.runs"] == 10
    assert span.attributes["governor.origins"] == '{"day":["input"]}'
    assert (span.events[0].name, span.events[0].attributes["governor.deviation.kind"]) == (
        "governor.deviation",
        "type",
    )
    assert ("price" in span.to_json()) == content

    logged = next(each.governor for each in caplog.records if "deviates" in each.message)
    assert logged == {
        "event": "deviation",
        "run": report.id,
        "step": "query#1",
        **step.deviations[0].model_dump(),
    }


def test_a_bug_in_the_analysis_loses_no_step(monkeypatch, caplog):
    monkeypatch.setattr(ColumnReader, "read", lambda *args: 1 / 0)
    shop, exporter = traced()
    assert [step.id for step in shop.gov.report(shop.run().id).steps] == ["fetch#1", "query#1", "tally#1"]
    shop.gov.close()
    assert len(exporter.get_finished_spans()) == 4
    assert caplog.text.count("could not be analysed") == 1


def test_with_the_store_down_spans_go_out_and_baselines_grow_in_memory():
    shop, exporter = traced(store=f"redis://127.0.0.1:{free_port()}/0")
    with closing(shop.gov):  # Or it would go on trying the port during later tests.
        assert step_of(shop.warm(10).run(sales(3)), "query#1").deviations[0].kind == "rows"
        wait_until(lambda: len(exporter.get_finished_spans()) == 44, "the spans")


def test_an_exporter_that_hangs_does_not_block_the_store():
    class Hanging(InMemorySpanExporter):
        def export(self, spans):
            free.wait()

    free = threading.Event()
    shop, _ = traced(exporter=Hanging())
    try:
        assert len(shop.gov.report(shop.warm(2).run().id).steps) == 3
    finally:
        free.set()
