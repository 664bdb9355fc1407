"""OpenTelemetry metrics for steps and runs. Without a meter provider there are none, and no work."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import metrics

from governor.events import Event, ThresholdEvent
from governor.records import Kind, Step
from governor.telemetry import attributes
from governor.telemetry.logs import log
from governor.telemetry.recorder import StepListener
from governor.telemetry.step_record import EndedStep, RunEnd

MAX_NAMES = 200
"""For each kind of step, the names that get a series of their own by succeeding."""
MAX_FAILED_NAMES = 20
"""And those that get one without. A model can invent tools, and they must not crowd out the real ones."""
MAX_NAME_LENGTH = 128
OTHER = "_OTHER"

# The boundaries that the GenAI conventions advise.
_CALL_SECONDS = [0.01 * 2**power for power in range(14)]
_WORKFLOW_SECONDS = [1, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200]
_TOKENS = [4**power for power in range(14)]


class MetricsListener(StepListener):
    """Measuring only adds to sums in memory, and the provider's own thread exports."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        self._provider = provider
        self._own_provider: Any = None
        self._instruments: Instruments | None = None
        self._warned = False

    def start(self) -> None:
        with self._warning_once():
            self._connect()

    def steps_ended(self, steps: Sequence[EndedStep]) -> None:
        with self._warning_once():
            self._connect()
        if instruments := self._instruments:
            for record, step in steps:
                with self._warning_once():
                    instruments.step_ended(record.run.task, step)

    def run_ended(self, end: RunEnd) -> None:
        with self._warning_once():
            self._connect()
            if self._instruments and end.status != "waiting":
                labels = {"governor.task": end.run.task, "governor.run.status": end.status}
                self._instruments.runs.record(end.seconds, labels)

    def event_emitted(self, event: Event) -> None:
        with self._warning_once():
            self._connect()
            if self._instruments:
                self._instruments.event_emitted(event)

    def close(self) -> None:
        if self._own_provider is not None:
            with self._warning_once():
                self._own_provider.force_flush(5000)

    def _connect(self) -> None:
        """Called for each batch, since an application may set its provider after it makes its Governor."""
        if self._instruments:
            return
        provider: metrics.MeterProvider | None = self._provider or metrics.get_meter_provider()
        if isinstance(provider, metrics.NoOpMeterProvider):
            return
        # Until a provider is set, the API returns a proxy, whose class is private.
        if type(provider).__module__.startswith("opentelemetry.metrics."):
            from governor.telemetry.otlp import provider_from_environment

            provider = self._own_provider = provider_from_environment("METRICS")
        if provider is not None:
            instruments = _by_provider.get(provider) or Instruments(provider.get_meter("governor"))
            self._instruments = _by_provider.setdefault(provider, instruments)

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                log.warning("Metrics could not be recorded: %r", error)


class _BoundedLabel:
    """Keeps the values of one label to a bounded set."""

    def __init__(self) -> None:
        self._succeeded: set[str] = set()
        self._never_succeeded: set[str] = set()
        self._lock = threading.Lock()

    def label(self, name: str, *, succeeded: bool) -> str:
        name = name[:MAX_NAME_LENGTH]
        if name in self._succeeded or name in self._never_succeeded:
            return name
        names = self._succeeded if succeeded else self._never_succeeded
        with self._lock:
            if len(names) >= (MAX_NAMES if succeeded else MAX_FAILED_NAMES):
                return OTHER
            names.add(name)
        return name


class Instruments:
    """The counters and histograms of one meter."""

    def __init__(self, meter: metrics.Meter) -> None:
        def histogram(name: str, unit: str, description: str, boundaries: Any) -> metrics.Histogram:
            return meter.create_histogram(
                name, unit, description, explicit_bucket_boundaries_advisory=boundaries
            )

        client = histogram("gen_ai.client.operation.duration", "s", "Model calls, retrievals", _CALL_SECONDS)
        self._durations: dict[Kind, metrics.Histogram] = {
            "model": client,
            "retriever": client,
            "tool": histogram("gen_ai.execute_tool.duration", "s", "Tool calls", _CALL_SECONDS),
            "node": histogram("gen_ai.invoke_workflow.duration", "s", "Nodes", _WORKFLOW_SECONDS),
        }
        self.runs = histogram("governor.run.duration", "s", "Runs, less their waits", _WORKFLOW_SECONDS)
        self._tokens = histogram("gen_ai.client.token.usage", "{token}", "Tokens, as reported", _TOKENS)
        self._cost = meter.create_counter("governor.cost", "{USD}", "Money charged")
        self._credits = meter.create_counter("governor.credits", "{credit}", "Credits charged")
        self._refusals = meter.create_counter("governor.refusals", "{step}", "Steps that were refused")
        self._failures = meter.create_counter("governor.failures", "{failure}", "Failures, by their code")
        self._events = meter.create_counter("governor.events", "{event}", "Events, by their name")
        self._names = {kind: _BoundedLabel() for kind in self._durations}
        self._answering_models = _BoundedLabel()

    def step_ended(self, task: str, step: Step) -> None:
        labels, cost = self._labels(task, step), step.cost
        error = {}
        if step.status != "ok":
            error["error.type"] = step.failures[-1].code if step.failures else step.status
        if step.status == "refused":
            if "switched" not in step.marks:
                self._refusals.add(1, labels | error)
        elif step.status != "interrupted":  # It is taken again after the pause, and measured then.
            self._durations[step.kind].record(step.duration_ms / 1000, labels | error)
        if cost.tokens and not cost.estimated:
            self._tokens.record(cost.input_tokens, labels | {"gen_ai.token.type": "input"})
            if not step.metered.get("embedding"):
                self._tokens.record(cost.output_tokens, labels | {"gen_ai.token.type": "output"})
        for counter, amount in ((self._cost, cost.usd), (self._credits, cost.credits)):
            if amount:
                counter.add(float(amount), labels | {"governor.cost.estimated": cost.estimated})
        for failure in step.failures:
            self._failures.add(1, labels | attributes.failure_attributes(failure, content=False))

    def event_emitted(self, event: Event) -> None:
        labels: dict[str, str | float] = {"governor.task": event.task, "governor.event.name": event.name}
        if isinstance(event, ThresholdEvent):
            labels["governor.threshold.share"] = event.share
        self._events.add(1, labels)

    def _labels(self, task: str, step: Step) -> dict[str, Any]:
        name = self._names[step.kind].label(step.name, succeeded=step.status == "ok")
        labels = {"governor.task": task} | attributes.start_attributes(attributes.operation_of(step), name)
        if step.provider:
            labels["gen_ai.provider.name"] = attributes.provider_name(step.provider)
        if step.model:
            labels["gen_ai.response.model"] = self._answering_models.label(step.model, succeeded=True)
        return labels


_by_provider: weakref.WeakKeyDictionary[metrics.MeterProvider, Instruments] = weakref.WeakKeyDictionary()
"""One set for each provider, so that the bounds on names hold however many Governors there are."""
