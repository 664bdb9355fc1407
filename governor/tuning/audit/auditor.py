"""Finds what a protocol would have done to past runs, by simulating them in the real pipeline.

The simulation has its own engine, with an in-memory store and a virtual clock.
"""

from collections import deque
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
from governor.tuning.audit.simulation import RunSimulation
from governor.tuning.audit.unknown_facts import STATE, TAINT, SimulatedThread
from governor.tuning.audit.virtual_clock import SimulatedTask, VirtualClock
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep

_AUDITING = ContextVar("governor_auditing", default=False)
_SECONDS_BETWEEN_CONVERSATIONS = 3600.0
"""Long enough for the store to drop the holds that have ended."""

for _logger in (logs.log, logs.events):
    _logger.addFilter(lambda record: not _AUDITING.get())


def audit(protocol: Protocol, past_runs: Iterable[PastRun], *, partial: bool = False) -> Iterator[RunAudit]:
    """Yield the audit of each run as it ends. `past_runs` must be ordered oldest first."""
    with Auditor(protocol, partial=partial) as auditor:
        yield from auditor.audit(past_runs)


class Auditor:
    """Audits a stream of runs. It keeps only the runs in flight, and the state of stored threads."""

    def __init__(self, protocol: Protocol, *, partial: bool = False) -> None:
        """`partial` means that the oldest stored runs were left out, so a thread may have unread runs."""
        telemetry = protocol.telemetry.model_copy(update={"capture": "preview"})
        protocol = protocol.model_copy(update={"mode": "enforce", "telemetry": telemetry})
        self._protocol, self._partial = protocol, partial
        (context := Context()).run(_AUDITING.set, True)
        self._clock = VirtualClock(context)
        self._engine = AuditEngine(protocol, self._clock)
        self._runtime = AuditRuntime(RunManager(self._engine), guards=audited_guards())
        self._timed = AuditedProtocol(protocol)
        self._untimed = AuditedProtocol(_without_timed_limits(protocol))
        self._threads: dict[str | None, SimulatedThread] = {}
        self._finished: list[RunAudit] = []
        self._unmatched = {"tool": dict(protocol.tools), "node": dict(protocol.nodes)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._clock.close()
        self._engine.close()

    @property
    def notes(self) -> list[str]:
        """The warnings that Governor would have raised, and the entries that no step matched."""
        unmatched = ", ".join(f"{kind}s.{name}" for kind, names in self._unmatched.items() for name in names)
        return [*self._engine.warnings, *([f"No recorded step matches {unmatched}."] if unmatched else [])]

    def audit(self, past_runs: Iterable[PastRun]) -> Iterator[RunAudit]:
        for past_run in past_runs:
            yield from self.add(past_run)
        yield from self.finish()

    def add(self, past_run: PastRun) -> list[RunAudit]:
        """Start a run, and return the audits of those that ended before it. An untimed run ends at once."""
        for kind, name in {(step.kind, step.name) for step in past_run.steps if step.kind in self._unmatched}:
            for pattern in matching(self._unmatched[kind], name):
                del self._unmatched[kind][pattern]
        timed = past_run.is_timed
        thread = self._threads.get(past_run.thread) or self._new_thread(past_run)
        simulation = RunSimulation(self._runtime, self._timed if timed else self._untimed, past_run, thread)
        started = _start_of(past_run) if timed else self._clock.now() + _SECONDS_BETWEEN_CONVERSATIONS
        self._clock.run(until=started)
        thread.latest = self._clock.start(self._simulate(simulation, thread.latest, started))
        if timed:
            return self._pop_finished()
        self._mark_undecidable_in_files(simulation)
        return self.finish()

    def finish(self) -> list[RunAudit]:
        self._clock.run()
        return self._pop_finished()

    def _pop_finished(self) -> list[RunAudit]:
        finished, self._finished = self._finished, []
        return finished

    async def _simulate(self, simulation: RunSimulation, previous: SimulatedTask | None, at: float) -> None:
        if previous is not None:
            await previous
        if simulation.past_run.follows_skipped_run:
            simulation.thread.mark_unknown(self._timed.thread_facts(), MissingData.EARLIER_RUNS)
        audited = await simulation.run(at)  # `_finished` may be replaced meanwhile.
        self._finished.append(audited)

    def _new_thread(self, past_run: PastRun) -> SimulatedThread:
        thread = SimulatedThread()
        if not past_run.is_timed:
            self._threads.clear()  # A conversation's turns are consecutive.
            for name in self._protocol.nodes:
                thread.mark_no_outcome(self._timed.policy("node", name), MissingData.NODES)
        elif past_run.thread is not None and self._may_have_earlier_runs(past_run):
            thread.mark_unknown(self._timed.thread_facts(), MissingData.EARLIER_RUNS)
        elif any(step.args is UNKNOWN for step in _model_calls(past_run)[:1]) and self._timed.tracks_taint:
            thread.mark_unknown([TAINT], MissingData.TRUNCATED)  # The caller may have passed in a history.
        if past_run.thread is not None:
            self._threads[past_run.thread] = thread
        return thread

    def _may_have_earlier_runs(self, past_run: PastRun) -> bool:
        prompt = next((step.args for step in _model_calls(past_run)), UNKNOWN)
        if prompt is UNKNOWN:
            return self._partial
        return any(isinstance(message, dict) and message.get("role") == "ai" for message in prompt)

    def _mark_undecidable_in_files(self, simulation: RunSimulation) -> None:
        protocol = self._protocol
        if protocol.execution.timeout_seconds is not None:
            simulation.mark_undecided(MissingData.TIMES, "execution.timeout_seconds")
        for number, cap in enumerate(protocol.budget.shared):
            if cap not in self._untimed.config.budget.shared:
                missing = MissingData.TIMES if cap.window else MissingData.CAP_OWNER
                simulation.mark_undecided(missing, f"budget.shared[{number}]")
        simulation.mark_undecided(MissingData.NODES, *(f"nodes.{name}" for name in protocol.nodes))
        watched = {rule.after for rule in protocol.rules}
        if any(entry.enters or name in watched for name, entry in protocol.nodes.items()):
            simulation.unknown_facts[STATE] = MissingData.NODES


class AuditEngine(Engine):
    """An engine that records nothing, and collects its warnings."""

    def __init__(self, protocol: Protocol, clock: VirtualClock) -> None:
        client = StoreClient(open_store("memory://", clock=clock))
        super().__init__(PolicyProvider(CompiledProtocol(protocol)), client, clock)
        self.leases.seconds = 1e9  # They are renewed in real time, so they must not expire in virtual time.
        self.spend.charges = deque(maxlen=0)
        self.warnings: dict[str, None] = {}

    def warn_once(self, message: str, stacklevel: int = 1) -> None:
        self.warnings[message] = None


class AuditRuntime(EngineRuntime):
    def tool_call(self, info: InvocationInfo, name: str, args: object) -> NoReturn:
        raise Undecidable(MissingData.RECOVERY)


def _without_timed_limits(protocol: Protocol) -> Protocol:
    """The protocol without the run timeout and the shared caps that a conversation file cannot decide."""
    shared = tuple(cap for cap in protocol.budget.shared if not cap.window and cap.per in ("task", "thread"))
    budget = protocol.budget.model_copy(update={"shared": shared})
    execution = protocol.execution.model_copy(update={"timeout_seconds": None})
    return protocol.model_copy(update={"budget": budget, "execution": execution})


def _model_calls(past_run: PastRun) -> list[PastStep]:
    return [step for step in past_run.steps if step.kind == "model"]


def _start_of(past_run: PastRun) -> float:
    if past_run.summary is not None:
        return past_run.summary.started_at.timestamp()
    return min((step.started or 0.0 for step in past_run.steps), default=0.0)
