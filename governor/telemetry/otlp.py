"""Private providers, for an application that has none but sets the standard OTLP variables."""

import functools
import importlib
import os
from typing import Any, Literal

from governor.telemetry.logs import log
from governor.util.threads import after_closers


def provider_from_environment(signal: Literal["TRACES", "METRICS"]) -> Any:
    """The tracer or meter provider that the variables ask for, or None."""
    if not _setting(signal, "ENDPOINT") or os.environ.get(f"OTEL_{signal}_EXPORTER") == "none":
        return None
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("OTEL_"))
    return _build_provider(signal, variables)


def _setting(signal: str, name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")


@functools.cache
def _build_provider(signal: str, variables: frozenset[tuple[str, str]]) -> Any:
    """There is one provider for each set of `variables`, however many Governors there are."""
    transport = "grpc" if _setting(signal, "PROTOCOL") == "grpc" else "http"
    build = _tracer_provider if signal == "TRACES" else _meter_provider
    try:
        provider = build(f"opentelemetry.exporter.otlp.proto.{transport}")
    except Exception as error:
        log.error("Nothing is exported, because the OTEL_ variables cannot be used: %s", error)
        return None
    after_closers(provider.shutdown)  # Governors flush into it at exit, so it must outlast them.
    return provider


def _tracer_provider(package: str) -> Any:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = importlib.import_module(f"{package}.trace_exporter").OTLPSpanExporter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _meter_provider(package: str) -> Any:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    exporter = importlib.import_module(f"{package}.metric_exporter").OTLPMetricExporter()
    return MeterProvider([PeriodicExportingMetricReader(exporter)], shutdown_on_exit=False)
