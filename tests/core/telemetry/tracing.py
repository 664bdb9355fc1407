"""A Governor whose spans can be read back."""

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.core.engine.pipeline.builders import govern


class Traced:
    def __init__(self, protocol=None, exporter=None, store="memory://", **provider_options):
        self.exporter = exporter or InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **provider_options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.gov = govern(protocol, store=store, tracer_provider=self.provider)

    def finish(self):
        """Closes the Governor. Gives its last report, and the spans by step id, or else by name."""
        report = self.gov.report("last")
        self.gov.close()
        spans = self.exporter.get_finished_spans()
        by_id = {span.attributes.get("governor.step.id", span.name): span for span in spans}
        assert len(by_id) == len(spans)
        return report, by_id
