"""What a protocol would have done to past runs, found by taking them through the real step path.

It happens on an engine of its own, with a store in memory and a clock that follows the recordings.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import Context, ContextVar
from typing import Self, cast

from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor.protocol import Protocol
from governor.protocol.base import matching
from governor.stores import open_store
from governor.telemetry import logs
from governor.telemetry.recorder import Recorder
from governor.tuning.audit.calls import RecordedCall
from governor.tuning.audit.guards import AuditedRulebook
from governor.tuning.audit.missing_data import MissingData
from governor.tuning.audit.report import RunAudit
from governor.tuning.audit.simulation import Play, is_timed
from governor.tuning.audit.unknown_facts import STATE, Thread, written_by
from governor.tuning.audit.virtual_clock import Task, Timeline
from governor.tuning.history.model import UNKNOWN, PastRun

_AUDITING = ContextVar("governor_auditing", default=False)
_NEVER = 1e9
_BETWEEN_CONVERSATIONS = 3600.0
"""Seconds, so that the store forgets the holds that have ended."""

for _logger in (logs.log, logs.events):
    _logger.addFilter(lambda record: not _AUDITING.get())


def audit(protocol: Protocol, recordings: Iterable[PastRun], *, partial: bool = False) -> Iterator[RunAudit]:
    """One for each recording, as it ends. They must come oldest first."""
    with Auditor(protocol, partial=partial) as auditor:
        yield from auditor.audit(recordings)


class Auditor:
    """Keeps only the runs that are in flight, and what stored threads have learned."""

    def __init__(self, protocol: Protocol, *, partial: bool = False) -> None:
        """`partial` says that the oldest stored runs were left out, so that a thread may have an unseen past."""
        telemetry = protocol.telemetry.model_copy(update={"capture": "preview"})
        self._protocol = protocol.model_copy(update={"mode": "enforce", "telemetry": telemetry})
        self._partial = partial
        (context := Context()).run(_AUDITING.set, True)
        self._timeline = Timeline(context)
        self._engine = _Bench(self._protocol, self._timeline)
        self._timed, self._untimed = (
            AuditedRulebook(self._protocol),
            AuditedRulebook(_timeless(self._protocol)),
        )
        self._threads: dict[str | None, Thread] = {}
        self._done: list[RunAudit] = []
        self._unmet = [("tool", each) for each in protocol.tools] + [
            ("node", each) for each in protocol.nodes
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._timeline.close()
        self._engine.close()

    @property
    def notes(self) -> list[str]:
        """What Governor would have warned of, and the entries that were never put to the test."""
        unmet = ", ".join(f"{kind}s.{pattern}" for kind, pattern in self._unmet)
        return [*self._engine.notes, *([f"No recorded step matches {unmet}."] if unmet else [])]

    def audit(self, recordings: Iterable[PastRun]) -> Iterator[RunAudit]:
        for recording in recordings:
            yield from self.add(recording)
        yield from self.finish()

    def add(self, recording: PastRun) -> list[RunAudit]:
        """Gives the runs that have ended by the time this one starts. One without times ends at once."""
        timed = is_timed(recording)
        self._tick_off(recording)
        thread = self._threads.get(recording.thread) or self._new_thread(recording, timed)
        play = Play(self._engine, self._timed if timed else self._untimed, recording, thread)
        started = _start_of(recording) if timed else self._timeline.now() + _BETWEEN_CONVERSATIONS
        self._timeline.run(until=started)
        thread.latest = self._timeline.start(self._play(play, thread.latest, started))
        if not timed:
            self._note_what_files_lack(play)
            self._timeline.run()
        return self._taken()

    def finish(self) -> list[RunAudit]:
        self._timeline.run()
        return self._taken()

    def _tick_off(self, recording: PastRun) -> None:
        for kind, name in {(step.kind, step.name) for step in recording.steps} if self._unmet else ():
            if kind in ("tool", "node"):
                met = matching(self._protocol.entries(kind), name)
                self._unmet = [each for each in self._unmet if each[0] != kind or each[1] not in met]

    def _taken(self) -> list[RunAudit]:
        done, self._done = self._done, []
        return done

    async def _play(self, play: Play, earlier: Task | None, started: float) -> None:
        if earlier is not None:
            await earlier
        if play.recording.after_a_gap:
            play.thread.doubt(self._timed.thread_facts(), MissingData.EARLIER)
        audited = await play.play(started)
        self._done.append(audited)

    def _new_thread(self, recording: PastRun, timed: bool) -> Thread:
        thread, rulebook = Thread(), self._timed
        if not timed:
            self._threads.clear()  # A conversation's turns come one after another.
            for name in self._protocol.nodes:
                thread.doubt(written_by(rulebook.policy("node", name)), MissingData.NODES)
        elif recording.thread is not None and self._has_a_past(recording):
            thread.doubt(rulebook.thread_facts(), MissingData.EARLIER)
        if recording.thread is not None:
            self._threads[recording.thread] = thread
        return thread

    def _has_a_past(self, recording: PastRun) -> bool:
        """Whether the first run that is seen of a thread may not be its first."""
        prompt = next((step.args for step in recording.steps if step.kind == "model"), UNKNOWN)
        if prompt is UNKNOWN:
            return self._partial
        return any(isinstance(message, dict) and message.get("role") == "ai" for message in prompt)

    def _note_what_files_lack(self, play: Play) -> None:
        protocol = self._protocol
        if protocol.execution.timeout_seconds is not None:
            play.undecided(["execution.timeout_seconds"], MissingData.TIMES)
        for number, cap in enumerate(protocol.budget.shared):
            if cap not in self._untimed.protocol.budget.shared:
                play.undecided(
                    [f"budget.shared[{number}]"], MissingData.TIMES if cap.window else MissingData.OWNERS
                )
        play.undecided([f"nodes.{name}" for name in protocol.nodes], MissingData.NODES)
        watched = {rule.after for rule in protocol.rules}
        if any(entry.enters or name in watched for name, entry in protocol.nodes.items()):
            play.doubts[STATE] = MissingData.NODES


class _Bench(Engine):
    """An engine that records nothing, and hands each attempt to the run that it is replayed for."""

    def __init__(self, protocol: Protocol, timeline: Timeline) -> None:
        super().__init__(protocol, open_store("memory://", clock=timeline), clock=timeline)
        self.recorder = _Unrecorded(self.store)
        self.leases.seconds = _NEVER  # They are renewed in real time, which does not pass here.
        self.notes: dict[str, None] = {}

    def warn_once(self, message: str) -> None:
        self.notes[message] = None


class _Unrecorded(Recorder):
    def step_ended(self, attempt: Attempt) -> None:
        call = cast(RecordedCall, attempt.call)
        call.play.ended(attempt, call)


def _timeless(protocol: Protocol) -> Protocol:
    """Without the limits on whole runs that conversations cannot be held to."""
    shared = tuple(cap for cap in protocol.budget.shared if not cap.window and cap.per in ("task", "thread"))
    budget = protocol.budget.model_copy(update={"shared": shared})
    execution = protocol.execution.model_copy(update={"timeout_seconds": None})
    return protocol.model_copy(update={"budget": budget, "execution": execution})


def _start_of(recording: PastRun) -> float:
    if recording.summary is not None:
        return recording.summary.started_at.timestamp()
    return min((step.started or 0.0 for step in recording.steps), default=0.0)
