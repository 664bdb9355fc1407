"""Private providers, for an application that has none but sets the standard OTLP variables."""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

from opentelemetry import metrics, trace

from governor.telemetry.logs import log
from governor.util.threads import after_closers

P = TypeVar("P")
_Settings = tuple[tuple[str, str], ...]


def tracer_provider_from_environment() -> trace.TracerProvider | None:
    return _built(_tracer_provider, _settings()) if _is_asked_for("TRACES") else None


def meter_provider_from_environment() -> metrics.MeterProvider | None:
    return _built(_meter_provider, _settings()) if _is_asked_for("METRICS") else None


def _is_asked_for(signal: str) -> bool:
    return bool(_setting(signal, "ENDPOINT")) and os.environ.get(f"OTEL_{signal}_EXPORTER") != "none"


def _setting(signal: str, name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(
        f"OTEL_EXPORTER_OTLP_{name}"
    )


def _settings() -> _Settings:
    """There is one provider for each set of these, however many Governors there are."""
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith("OTEL_")))


def _exporters(signal: str, module: str) -> Any:
    transport = "grpc" if _setting(signal, "PROTOCOL") == "grpc" else "http"
    return importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}")


@functools.cache
def _built(build: Callable[[], P], settings: _Settings) -> P | None:
    try:
        return build()
    except Exception as error:
        log.error("Nothing is exported, because the OTEL_ variables cannot be used: %s", error)
        return None


def _tracer_provider() -> trace.TracerProvider:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporters("TRACES", "trace_exporter").OTLPSpanExporter()))
    after_closers(provider.shutdown)  # Governors flush into it at exit, so it must outlast them.
    return provider


def _meter_provider() -> metrics.MeterProvider:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    exporter = _exporters("METRICS", "metric_exporter").OTLPMetricExporter()
    provider = MeterProvider([PeriodicExportingMetricReader(exporter)], shutdown_on_exit=False)
    after_closers(provider.shutdown)
    return provider
