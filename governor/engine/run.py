"""A run: its spending, counters and steps, which outlast any one invocation."""

import asyncio
import json
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from governor.adapter.calls import RequestCall
from governor.adapter.context import RunHandle, StepHandle, Stop
from governor.adapter.runtime import Continuation
from governor.budget.estimates import PromptEstimator
from governor.budget.holds import Ledger
from governor.budget.leases import SharedHold
from governor.engine import stop_requests
from governor.engine.content_sources import ContentSources
from governor.engine.engine import Engine
from governor.engine.interceptor import CallInterceptor
from governor.engine.lineage import Lineage
from governor.engine.policy import CompiledProtocol
from governor.engine.run_lock import RunLock
from governor.engine.state import RunProgress, RunState
from governor.events import Event, RunStoppedEvent
from governor.failures.fault import Fault
from governor.records import RunReport, RunStatus, RunSummary, Step
from governor.stores.base import Store
from governor.stores.keys import make_key
from governor.telemetry import logs
from governor.telemetry.spans import context_of
from governor.telemetry.step_record import RecordedRun, WritePermit
from governor.util.drivers import Driver, Outcome
from governor.util.hashing import StateHasher
from governor.util.threads import cached_property

PROGRESS_KEY = make_key("progress", "")


class Run(RunHandle, RecordedRun):
    def __init__(
        self, engine: Engine, run_id: str, labels: Mapping[str, str], protocol: CompiledProtocol | None = None
    ) -> None:
        self.engine, self.id, self.labels = engine, run_id, dict(labels)
        self.protocol = protocol = protocol or engine.policies.current
        self.task, self.telemetry, self.redactor = protocol.task, protocol.config.telemetry, protocol.redactor
        self.interceptors: list[CallInterceptor] = []
        self.resumed = self.sandboxed = self._is_persisted = self._is_restored = False
        self.thread: str | None = None
        self.status: RunStatus = "running"
        self.state = "RUNNING"
        self.stop = None
        self.lock = threading.RLock()
        self.ledger = Ledger()
        self.reserve: Mapping[str, int] = {}
        """By unit, what its other calls leave for the last call of `wrap_up`."""
        self.in_last_call = False
        self.counters: Counter[str] = Counter()
        """The guards' counts. Their keys are stored data."""
        self.stored = RunState(ttl=protocol.retention, loaded=True)
        self.locks: dict[str, RunLock] = {}
        """By key, that of its latest invocation on each thread."""
        self.lineage = Lineage()
        self.reset_caches()
        self.steps: dict[str, Step] = {}
        self.pending_steps, self.permit = set(), WritePermit()
        self.observations: dict[Continuation, bool] = {}
        """The observed calls that have started and not ended."""
        self.contexts: dict[str, Any] = {}
        """By the names of its classes, the latest context that a framework has passed to a function."""
        self.span_contexts = {}
        self.unpausable_steps: set[str] = set()
        """The steps that run a graph which was compiled without checkpoints."""
        self.started_at = datetime.fromtimestamp(engine.timestamp(), UTC)
        self.stoppable_from = time.monotonic() + stop_requests.POLL_SECONDS
        """No request to stop a new run can have taken effect before then, so none is looked for."""
        self.first_span: tuple[str, str] | None = None
        """The trace and span ids of its first part, if it was resumed."""
        self._ended_at: datetime | None = None
        self._states: list[str] = []
        self._name_counts: Counter[str] = Counter()
        self._step_number = 0
        self._failure_counts: Counter[str] = Counter()
        self._seconds = 0.0
        self._waiting_calls = 0
        self._running_since: float | None = engine.clock.now()

    @cached_property
    def content_sources(self) -> ContentSources:
        return ContentSources()

    def reset_caches(self) -> None:
        """They keep its messages and results in memory."""
        self.hasher = StateHasher()
        self.estimator = PromptEstimator(self.hasher.texts, exact=bool(self.interceptors))

    def add_interceptor(self, interceptor: CallInterceptor) -> None:
        """Before its first step. An interceptor finds calls by their hashes, which must then be exact."""
        self.interceptors.append(interceptor)
        self.reset_caches()

    def enter_state(self, state: str, step: str) -> None:
        with self.lock:
            if state == self.state:
                return
            logs.state_changed(self.id, step, self.state, state)
            self._states.append(state)
            self.state = state
            if self.protocol.state(state).final:
                self.set_stop(Stop(f"The run has ended in the state {state}.", None, finish=True))

    def set_stop(self, stop: Stop, *, even_in_shadow: bool = False) -> None:
        with self.lock:
            if self.stop is not None or (self.protocol.shadow and not even_in_shadow):
                return
            self.stop = stop
        if stop.failure is not None:
            self.emit(RunStoppedEvent, failure=stop.failure)

    def emit(self, event: type[Event], **fields: Any) -> None:
        """Emit an event that has happened in this run. A replay emits none."""
        if not self.sandboxed:
            self.engine.events.emit(event(task=self.task, run_id=self.id, labels=self.labels, **fields))

    # Steps

    def new_step_id(self, name: str) -> tuple[str, int]:
        """A new step's id and number."""
        with self.lock:
            self._name_counts[name] += 1
            self._step_number += 1
            return f"{name}#{self._name_counts[name]}", self._step_number

    def has_step_named(self, name: str) -> bool:
        return name in self._name_counts

    def reserve_step_id(self, step_id: str) -> None:
        """Never use this id again, though its record may have been lost with its process."""
        name, _, count = step_id.rpartition("#")
        with self.lock:
            self._name_counts[name] = max(self._name_counts[name], int(count))

    def add_step(self, step: Step) -> None:
        with self.lock:
            self.steps[step.id] = step
            self.pending_steps.discard(step.id)
            for failure in step.failures:
                self._failure_counts[failure.code] += 1

    async def cancel_observed(self, driver: Driver, selected: Callable[[StepHandle], bool]) -> None:
        """End the selected observed calls, whose end was never reported."""
        for each in list(self.observations):
            step = each.step
            if step and selected(step) and not step.call.awaits_reader:
                await each.resume(driver, Outcome(error=asyncio.CancelledError()))

    def note_arriving_calls(self, *, has_args: bool) -> None:
        """A loop may start a tool call as soon as it has read it, before the stream has ended."""
        for each in list(self.observations):
            if (step := each.step) is not None and isinstance(step.call, RequestCall):
                calls = list(step.call.requested_calls())
                if calls and (calls[-1].args is None or (has_args and not calls[-1].args)):
                    calls.pop()  # Its arguments have yet to arrive.
                self.lineage.open_calls.add(step.id, calls)

    @property
    def replaces_model_calls(self) -> bool:
        return self.protocol.replaces_model_calls

    def tool_call_ran(self, call_id: str) -> bool:
        return self.lineage.tool_call_ran(call_id)

    def new_shared_hold(self) -> SharedHold:
        return SharedHold(self.engine.leases, self.task, fail_closed=self.protocol.fails_closed)

    # Time

    @property
    def seconds(self) -> float:
        """Only time spent `running` counts."""
        since = self._running_since
        return self._seconds + (0.0 if since is None else self.engine.clock.now() - since)

    def seconds_left(self) -> float:
        limit = self.protocol.config.execution.timeout_seconds
        return float("inf") if limit is None else limit - self.seconds

    def timeout_fault(self) -> Fault:
        limit = self.protocol.config.execution.timeout_seconds
        return Fault("RUN_TIMEOUT", f"The run has used its execution.timeout_seconds of {limit:g}")

    def set_status(self, status: RunStatus) -> None:
        with self.lock:
            status = "waiting" if status == "running" and self._waiting_calls else status
            if status != self.status and logs.events.isEnabledFor(logging.INFO):
                logs.status_changed(self.id, self.status, status)
            self._seconds, self.status = self.seconds, status
            self._running_since = self.engine.clock.now() if status == "running" else None
            is_open = status in ("running", "waiting")
            self._ended_at = None if is_open else datetime.fromtimestamp(self.engine.timestamp(), UTC)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """While a call waits for the approver."""
        with self.lock:
            self._waiting_calls += 1
            if self.status == "running":
                self.set_status("waiting")
        try:
            yield
        finally:
            with self.lock:
                self._waiting_calls -= 1
                if self.status == "waiting":
                    self.set_status("running")

    # Reporting

    def summary(self) -> RunSummary:
        trace_id, span_id = self.first_span or (self.span.trace_id, self.span.span_id)
        with self.lock:
            return RunSummary(
                id=self.id,
                task=self.task,
                status=self.status,
                state=self.state,
                states=tuple(self._states),
                labels=self.labels,
                thread=self.thread,
                protocol_hash=self.protocol.hash,
                started_at=self.started_at,
                ended_at=self._ended_at,
                spent=self.ledger.spent(),
                step_count=len(self.steps),
                failure_counts=dict(self._failure_counts),
                stopped_by=self.stop.failure if self.stop else None,
                trace_id=trace_id,
                span_id=span_id,
            )

    def report(self) -> RunReport:
        self.engine.recorder.wait_for_steps(self)
        with self.lock:
            return RunReport.of(self.summary(), list(self.steps.values()))

    # Storing and restoring

    @property
    def recorded(self) -> bool:
        """False while the store must not get it: another process has taken it over, or it may be no run at all."""
        return self.permit.granted

    @recorded.setter
    def recorded(self, value: bool) -> None:
        self.permit.granted = value

    @property
    def may_be_continued(self) -> bool:
        """True if it was given an id or was resumed, or if it is unfinished and its state is stored."""
        return self._is_restored or (self._is_persisted and self.status != "completed")

    def persist(self) -> None:
        """From now on, `stored.save()` writes to the store."""
        self._is_persisted = True
        self.stored.store, self.stored.space = self.engine.store, state_space(self.id)

    def snapshot_progress(self) -> None:
        with self.lock:
            self.stored.progress.value = self._progress(self.seconds)

    @property
    def has_unsaved_changes(self) -> bool:
        """Apart from the time that has passed."""
        with self.lock:
            last = self.stored.progress.value
            has_progressed = last is None or last != self._progress(last["seconds"])
        return has_progressed or self.stored.has_changes or self.stored.is_saving

    def _progress(self, seconds: float) -> RunProgress:
        return {
            "ledger": self.ledger.dump(),
            "tally": dict(self.counters),
            "states": list(self._states),
            "seconds": seconds,
            "labels": self.labels,
            "protocol": self.protocol.hash,
            "stop": self.stop.dump() if self.stop else None,
        }

    def restore(self) -> None:
        """Continue from what an earlier part has stored. Blocks, and raises `StoreError`."""
        self.stoppable_from, self._is_restored = 0.0, True
        self.persist()
        self.stored.load()
        for interceptor in self.interceptors:
            interceptor.load()
        if (report := self.engine.store.report(self.id)) is not None:
            self._restore_report(report)
        for entry in self.stored.journal.values():
            self.reserve_step_id(entry["step"])
        if (progress := self.stored.progress.value) is not None:
            self.ledger.restore(progress["ledger"])
            self.counters.update(progress["tally"])
            self.stop = Stop.load(progress["stop"]) if progress["stop"] else None
            self._states, self._seconds = progress["states"], progress["seconds"]
            self.state = self._states[-1] if self._states else self.state
            self.labels = {**self.labels, **progress["labels"]}

    def _restore_report(self, report: RunReport) -> None:
        if report.protocol_hash != self.protocol.hash:
            message = "The run %s began under the protocol %s, and goes on under %s."
            logs.log.warning(message, self.id, report.protocol_hash, self.protocol.hash)
        self.resumed, self.started_at = True, report.started_at
        self.first_span = report.trace_id, report.span_id
        self.labels = {**self.labels, **report.labels}
        self.steps = {step.id: step for step in report.steps}
        self.ledger.restore_from(report.spent)
        self._failure_counts.update(report.failure_counts)
        for step in report.steps:
            self.span_contexts[step.id] = context_of(step.trace_id, step.span_id, sampled=True)
            self._step_number = max(self._step_number, step.number)
            self.reserve_step_id(step.id)
        self.lineage.restore(self.stored.lineage.value, report.steps)


def state_space(run_id: str) -> str:
    return make_key("run", run_id)


def stored_protocol_hash(store: Store, run_id: str) -> str | None:
    """The hash of the protocol that a run started under. A process that was killed may have written no summary."""
    progress = json.loads(store.get(state_space(run_id), PROGRESS_KEY) or "{}")
    if found := progress.get("protocol"):
        return str(found)
    summary = store.summary(run_id)
    return None if summary is None else summary.protocol_hash
