"""A private tracer provider, for an application that has none but sets the standard OTLP variables."""

import functools
import os

from opentelemetry import trace

_SETTINGS = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


def tracer_provider_from_environment() -> trace.TracerProvider | None:
    if not any(map(os.environ.get, _SETTINGS)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    return _provider(tuple(sorted(item for item in os.environ.items() if item[0].startswith("OTEL_"))))


@functools.cache
def _provider(settings: tuple[tuple[str, str], ...]) -> trace.TracerProvider:
    """One for each set of settings, however many Governors there are."""
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    values = dict(settings)
    exporter: SpanExporter
    if (
        values.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or values.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    ) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        exporter = grpc.OTLPSpanExporter()
    else:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        exporter = http.OTLPSpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider
