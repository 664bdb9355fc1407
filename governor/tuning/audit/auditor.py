"""What a protocol would have done to past runs, found by taking them through the real pipeline.

It happens on an engine of its own, with a store in memory and a clock that follows the past_runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import Context, ContextVar
from typing import NoReturn, Self

from governor.adapter import InvocationInfo
from governor.engine.engine import Engine
from governor.engine.policy import CompiledProtocol
from governor.engine.policy_provider import PolicyProvider
from governor.engine.run_manager import RunManager
from governor.engine.runtime import EngineRuntime
from governor.protocol import Protocol
from governor.protocol.base import matching
from governor.stores import open_store
from governor.stores.client import StoreClient
from governor.telemetry import logs
from governor.tuning.audit.guards import AuditedProtocol, audited_guards
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.report import RunAudit
from governor.tuning.audit.simulation import RunSimulation, is_timed
from governor.tuning.audit.unknown_facts import STATE, SimulatedThread, written_by
from governor.tuning.audit.virtual_clock import SimulatedTask, VirtualClock
from governor.tuning.history.model import UNKNOWN, PastRun

_AUDITING = ContextVar("governor_auditing", default=False)
_NEVER = 1e9
_BETWEEN_CONVERSATIONS = 3600.0
"""Seconds, so that the store forgets the holds that have ended."""

for _logger in (logs.log, logs.events):
    _logger.addFilter(lambda record: not _AUDITING.get())


def audit(protocol: Protocol, past_runs: Iterable[PastRun], *, partial: bool = False) -> Iterator[RunAudit]:
    """One for each recording, as it ends. They must come oldest first."""
    with Auditor(protocol, partial=partial) as auditor:
        yield from auditor.audit(past_runs)


class Auditor:
    """Keeps only the runs that are in flight, and the state of stored threads."""

    def __init__(self, protocol: Protocol, *, partial: bool = False) -> None:
        """`partial` says that the oldest stored runs were left out, so that a thread may have an unseen past."""
        telemetry = protocol.telemetry.model_copy(update={"capture": "preview"})
        self._protocol = protocol.model_copy(update={"mode": "enforce", "telemetry": telemetry})
        self._partial = partial
        (context := Context()).run(_AUDITING.set, True)
        self._clock = VirtualClock(context)
        self._engine = AuditEngine(self._protocol, self._clock)
        self._runtime = AuditRuntime(RunManager(self._engine), guards=audited_guards())
        self._timed, self._untimed = (
            AuditedProtocol(self._protocol),
            AuditedProtocol(_without_timed_limits(self._protocol)),
        )
        self._threads: dict[str | None, SimulatedThread] = {}
        self._done: list[RunAudit] = []
        self._unmatched = [("tool", each) for each in protocol.tools] + [
            ("node", each) for each in protocol.nodes
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._clock.close()
        self._engine.close()

    @property
    def notes(self) -> list[str]:
        """What Governor would have warned of, and the entries that were never tested."""
        unmatched = ", ".join(f"{kind}s.{pattern}" for kind, pattern in self._unmatched)
        return [*self._engine.warnings, *([f"No recorded step matches {unmatched}."] if unmatched else [])]

    def audit(self, past_runs: Iterable[PastRun]) -> Iterator[RunAudit]:
        for past_run in past_runs:
            yield from self.add(past_run)
        yield from self.finish()

    def add(self, past_run: PastRun) -> list[RunAudit]:
        """Returns the runs that have ended by the time this one starts. One without times ends at once."""
        timed = is_timed(past_run)
        self._mark_matched(past_run)
        thread = self._threads.get(past_run.thread) or self._new_thread(past_run, timed)
        simulation = RunSimulation(self._runtime, self._timed if timed else self._untimed, past_run, thread)
        started = _start_of(past_run) if timed else self._clock.now() + _BETWEEN_CONVERSATIONS
        self._clock.run(until=started)
        thread.latest = self._clock.start(self._simulate(simulation, thread.latest, started))
        if not timed:
            self._note_what_files_lack(simulation)
            self._clock.run()
        return self._pop_finished()

    def finish(self) -> list[RunAudit]:
        self._clock.run()
        return self._pop_finished()

    def _mark_matched(self, past_run: PastRun) -> None:
        for kind, name in {(step.kind, step.name) for step in past_run.steps} if self._unmatched else ():
            if kind in ("tool", "node"):
                met = matching(self._protocol.entries(kind), name)
                self._unmatched = [each for each in self._unmatched if each[0] != kind or each[1] not in met]

    def _pop_finished(self) -> list[RunAudit]:
        done, self._done = self._done, []
        return done

    async def _simulate(
        self, simulation: RunSimulation, earlier: SimulatedTask | None, started: float
    ) -> None:
        if earlier is not None:
            await earlier
        if simulation.past_run.follows_skipped_run:
            simulation.thread.mark_unknown(self._timed.thread_facts(), MissingData.EARLIER)
        audited = await simulation.run(started)
        self._done.append(audited)

    def _new_thread(self, past_run: PastRun, timed: bool) -> SimulatedThread:
        thread, protocol = SimulatedThread(), self._timed
        if not timed:
            self._threads.clear()  # A conversation's turns come one after another.
            for name in self._protocol.nodes:
                thread.mark_unknown(written_by(protocol.policy("node", name)), MissingData.NODES)
        elif past_run.thread is not None and self._has_a_past(past_run):
            thread.mark_unknown(protocol.thread_facts(), MissingData.EARLIER)
        if past_run.thread is not None:
            self._threads[past_run.thread] = thread
        return thread

    def _has_a_past(self, past_run: PastRun) -> bool:
        """Whether the first run that is seen of a thread may not be its first."""
        prompt = next((step.args for step in past_run.steps if step.kind == "model"), UNKNOWN)
        if prompt is UNKNOWN:
            return self._partial
        return any(isinstance(message, dict) and message.get("role") == "ai" for message in prompt)

    def _note_what_files_lack(self, simulation: RunSimulation) -> None:
        protocol = self._protocol
        if protocol.execution.timeout_seconds is not None:
            simulation.undecided(["execution.timeout_seconds"], MissingData.TIMES)
        for number, cap in enumerate(protocol.budget.shared):
            if cap not in self._untimed.config.budget.shared:
                simulation.undecided(
                    [f"budget.shared[{number}]"], MissingData.TIMES if cap.window else MissingData.OWNERS
                )
        simulation.undecided([f"nodes.{name}" for name in protocol.nodes], MissingData.NODES)
        watched = {rule.after for rule in protocol.rules}
        if any(entry.enters or name in watched for name, entry in protocol.nodes.items()):
            simulation.unknown_facts[STATE] = MissingData.NODES


class AuditEngine(Engine):
    """Records nothing, and keeps its warnings."""

    def __init__(self, protocol: Protocol, clock: VirtualClock) -> None:
        client = StoreClient(open_store("memory://", clock=clock))
        super().__init__(PolicyProvider(CompiledProtocol(protocol)), client, clock)
        self.leases.seconds = _NEVER  # They are renewed in real time, which does not pass here.
        self.warnings: dict[str, None] = {}

    def warn_once(self, message: str) -> None:
        self.warnings[message] = None


class AuditRuntime(EngineRuntime):
    def tool_call(self, info: InvocationInfo, name: str, args: object) -> NoReturn:
        raise Undecidable(MissingData.RECOVERY)


def _without_timed_limits(protocol: Protocol) -> Protocol:
    """Without the limits on whole runs that conversations cannot be held to."""
    shared = tuple(cap for cap in protocol.budget.shared if not cap.window and cap.per in ("task", "thread"))
    budget = protocol.budget.model_copy(update={"shared": shared})
    execution = protocol.execution.model_copy(update={"timeout_seconds": None})
    return protocol.model_copy(update={"budget": budget, "execution": execution})


def _start_of(past_run: PastRun) -> float:
    if past_run.summary is not None:
        return past_run.summary.started_at.timestamp()
    return min((step.started or 0.0 for step in past_run.steps), default=0.0)
