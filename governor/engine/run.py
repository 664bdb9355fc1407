"""A run's state: its spending, counts and steps, which outlast any one invocation."""

from __future__ import annotations

import json
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import SpanContext

from governor.budget.estimates import Prompts
from governor.budget.ledger import Ledger
from governor.engine.lineage import Lineage
from governor.engine.state import Memory
from governor.failures.fault import Fault
from governor.records import Failure, RunReport, RunStatus, RunSummary, Step
from governor.replay.recording import tape_of
from governor.stores.keys import make_key
from governor.telemetry import logs
from governor.telemetry.spans import context_of
from governor.util.hashing import StateHasher

if TYPE_CHECKING:
    from governor.budget.holds import BudgetHold
    from governor.engine.engine import Engine
    from governor.engine.policy import CompiledProtocol
    from governor.replay.replayer import Rehearsal
    from governor.stores.base import Store
    from governor.telemetry.spans import Span


@dataclass(frozen=True, slots=True)
class Stop:
    """Why a run is over. Once set it stays, so user code that swallows one exception cannot go on."""

    reason: str
    failure: Failure | None
    """`None` where the run reached a final state."""
    finish: bool
    """Return the state so far, rather than raise."""

    @property
    def code(self) -> str:
        """For the tool calls that it leaves unmade."""
        return self.failure.code if self.failure else "TOOL_UNAVAILABLE"

    @property
    def status(self) -> RunStatus:
        return "stopped" if self.failure else "completed"

    def dump(self) -> list[Any]:
        return [self.reason, self.failure and self.failure.model_dump(), self.finish]

    @classmethod
    def of(cls, dumped: list[Any]) -> Stop:
        reason, failure, finish = dumped
        return cls(reason, failure and Failure.model_validate(failure), finish)


class Run:
    span: Span
    labels: dict[str, str]

    def __init__(
        self, engine: Engine, run_id: str, labels: Mapping[str, str], rulebook: CompiledProtocol | None = None
    ) -> None:
        self.engine, self.id = engine, run_id
        self.rulebook = rulebook or engine.rulebook
        self.labels = dict(labels)
        self.rehearsal: Rehearsal | None = None
        """Set in a replay, which leaves no trace."""
        full = self.rulebook.protocol.telemetry.capture == "full"
        self.tape = tape_of(engine.store, run_id, self.rulebook.retention) if full else None
        self.thread: str | None = None
        self.status: RunStatus = "running"
        self.states: list[str] = []
        self.stop: Stop | None = None
        self.lock = threading.RLock()
        self.ledger = Ledger()
        self.fixed_holds: set[BudgetHold] = set()
        """Those of tools, which will be spent in full, so that waiting for them is no use."""
        self.tally: Counter[str] = Counter()
        """The guards' counters."""
        self.memory = Memory(None, make_key("run", run_id), self.rulebook.retention)
        self.lineage = Lineage()
        self.digests = StateHasher()
        self.prompts = Prompts()
        self.steps: dict[str, Step] = {}
        self.unrecorded: set[str] = set()
        """The steps that have ended, and are on their way to `steps`."""
        self.cannot_pause: set[str] = set()
        """The steps that run a graph which was compiled to keep no checkpoints."""
        self.span_ids: dict[str, SpanContext] = {}
        self.started_at = datetime.now(UTC)
        self.ended_at: datetime | None = None
        self.root_ids: tuple[str, str] | None = None
        """The trace and span of its first part, where it was resumed."""
        self._names: Counter[str] = Counter()
        self._number = 0
        self._failures: Counter[str] = Counter()
        self._seconds = 0.0
        self._running_since: float | None = engine.clock.now()

    @property
    def state(self) -> str:
        return self.states[-1] if self.states else "RUNNING"

    def move_to(self, state: str, step: str) -> None:
        with self.lock:
            if state == self.state:
                return
            logs.state_changed(self.id, step, self.state, state)
            self.states.append(state)
            if self.rulebook.state(state).final:
                self.end_with(Stop(f"The run has ended in the state {state}.", None, finish=True))

    def end_with(self, stop: Stop, *, in_shadow_too: bool = False) -> None:
        with self.lock:
            if self.stop is None and (in_shadow_too or not self.rulebook.shadow):
                self.stop = stop

    # Steps

    def enter(self, name: str) -> tuple[str, int]:
        """A new step's id and number."""
        with self.lock:
            self._names[name] += 1
            self._number += 1
            return f"{name}#{self._names[name]}", self._number

    def reserve(self, step_id: str) -> None:
        """Never give out this id again, though its record may have died with its process."""
        name, _, count = step_id.rpartition("#")
        with self.lock:
            self._names[name] = max(self._names[name], int(count))

    def leave(self, step: Step) -> None:
        with self.lock:
            self.steps[step.id] = step
            self.unrecorded.discard(step.id)
            for failure in step.failures:
                self._failures[failure.code] += 1

    # Time

    @property
    def seconds(self) -> float:
        since = self._running_since
        return self._seconds + (0.0 if since is None else self.engine.clock.now() - since)

    def seconds_left(self) -> float:
        limit = self.rulebook.protocol.execution.timeout_seconds
        return float("inf") if limit is None else limit - self.seconds

    def overdue(self) -> Fault:
        limit = self.rulebook.protocol.execution.timeout_seconds
        return Fault("RUN_TIMEOUT", f"The run has used its execution.timeout_seconds of {limit:g}")

    def set_status(self, status: RunStatus) -> None:
        """Only time spent `running` counts against the run."""
        with self.lock:
            if status != self.status:
                logs.status_changed(self.id, self.status, status)
            self._seconds, self.status = self.seconds, status
            self._running_since = self.engine.clock.now() if status == "running" else None
            self.ended_at = None if status in ("running", "waiting") else datetime.now(UTC)

    # Storing and resuming

    def summary(self) -> RunSummary:
        trace_id, span_id = self.root_ids or (self.span.trace_id, self.span.span_id)
        with self.lock:
            return RunSummary(
                id=self.id,
                task=self.rulebook.task,
                status=self.status,
                state=self.state,
                states=tuple(self.states),
                labels=self.labels,
                thread=self.thread,
                protocol_hash=self.rulebook.hash,
                started_at=self.started_at,
                ended_at=self.ended_at,
                spent=self.ledger.spent(),
                step_count=len(self.steps),
                failure_counts=dict(self._failures),
                stopped_by=self.stop.failure if self.stop else None,
                trace_id=trace_id,
                span_id=span_id,
            )

    def report(self) -> RunReport:
        self.engine.recorder.catch_up(self)
        with self.lock:
            return RunReport.of(self.summary(), list(self.steps.values()))

    def note_progress(self) -> None:
        """Put what a resume needs into the working record."""
        with self.lock:
            progress = {
                "ledger": self.ledger.dump(),
                "tally": dict(self.tally),
                "states": list(self.states),
                "seconds": self.seconds,
                "labels": self.labels,
                "protocol": self.rulebook.hash,
                "stop": self.stop and self.stop.dump(),
            }
            self.memory.set("progress", "", progress)

    @staticmethod
    def began_under(store: Store, run_id: str) -> str | None:
        """The hash of a stored run's protocol. A process that was killed may not have written its summary."""
        progress = json.loads(store.get(make_key("run", run_id), make_key("progress", "")) or "{}")
        if found := progress.get("protocol"):
            return str(found)
        summary = store.summary(run_id)
        return None if summary is None else summary.protocol_hash

    def restore(self) -> None:
        """Take up from the store where an earlier part left off. Blocks, and raises `StoreError`."""
        store = self.engine.store
        self.memory.store = store
        self.memory.load()
        if self.tape is not None:
            self.tape.load()
        if (report := store.report(self.id)) is not None:
            if report.protocol_hash != self.rulebook.hash:
                message = "The run %s began under the protocol %s, and goes on under %s."
                logs.log.warning(message, self.id, report.protocol_hash, self.rulebook.hash)
            self.started_at, self.root_ids = report.started_at, (report.trace_id, report.span_id)
            self.labels = {**self.labels, **report.labels}
            self.steps = {step.id: step for step in report.steps}
            self.ledger.restore_from(report.spent)
            self._failures.update(report.failure_counts)
            for step in report.steps:
                self.span_ids[step.id] = context_of(step.trace_id, step.span_id, sampled=True)
                self._number = max(self._number, step.number)
                self.reserve(step.id)
            self.lineage.restore(self.memory.get("lineage"), report.steps)
        progress: dict[str, Any] | None = self.memory.get("progress")
        if progress is not None:
            self.ledger.restore(progress["ledger"])
            self.tally.update(progress["tally"])
            self.stop = progress["stop"] and Stop.of(progress["stop"])
            self.states, self._seconds = progress["states"], progress["seconds"]
            self.labels = {**self.labels, **progress["labels"]}
