"""A replay under way: it answers calls from the tape, and notes where it cannot."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING
from governor.engine.run import Run, Stop
from governor.errors import GovernorError
from governor.records import Failure, RunReport, Step
from governor.replay.recording import cue, tape_of
from governor.telemetry.spans import Span
from governor.util.drivers import Outcome

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.engine import Engine
    from governor.stores.base import Store

REHEARSAL: ContextVar[Rehearsal | None] = ContextVar("governor_rehearsal", default=None)
_REDACTED = "[redacted]"
_PAST = ("Approval", "RateLimit", "Concurrency")
"""The guards that a node has been through once, and that would reach outside the replay."""


class Rehearsal:
    def __init__(self, store: Store, report: RunReport, changes: Mapping[str, Any], *, live: bool) -> None:
        self.recorded, self.live = report, live
        self.tape = tape_of(store, report.id)
        self.tape.load()
        if not any(self.tape.all("turn")):
            raise GovernorError(
                f"Run {report.id} has no recording to replay. Put `telemetry: {{capture: full}}` in the "
                "protocol, and run the application again."
            )
        self.steps = {step.id: step for step in report.steps}
        self.changes = {self._changeable(name).id: value for name, value in changes.items()}
        self.runs: dict[Engine, Run] = {}
        self.made_live: list[str] = []
        self.unanswered: str | None = None
        self.resumed = self.redacted = False
        self._lock = threading.Lock()
        self._last: dict[str, Step] = {}
        self._queues: dict[str, deque[Step]] = defaultdict(deque)
        for step in report.steps:
            if (entry := self.tape.get("call", step.id)) is not None:
                self._queues[entry["cue"]].append(step)

    def run_for(self, engine: Engine) -> Run:
        with self._lock:
            if engine not in self.runs:
                run = self.runs[engine] = Run(engine, engine.runs.new_id(), self.recorded.labels)
                run.rehearsal, run.tape = self, None
                run.span = Span(self.recorded.trace_id, self.recorded.span_id)
            return self.runs[engine]

    def answer(self, attempt: Attempt) -> Outcome | None:
        """The recorded outcome, or `None` for a step that is really to be taken."""
        call = attempt.call
        if attempt.run.stop is not None:
            return None
        if call.kind == "node":
            attempt.waived = _PAST
            changed = (self.steps[name] for name in self.changes)
            same = (
                each for each in changed if (each.name, each.input_hash) == (call.name, attempt.input.hash)
            )
            return next((self._changed(attempt, step) for step in same if step.kind == "node"), None)
        step = None if call.observed else self._take(attempt)
        if step is not None and step.id in self.changes:
            return self._changed(attempt, step)
        entry = self.tape.get("call", step.id) if step else {}
        if step is None or not ("outcome" in entry or "stop" in entry):
            self._miss(attempt, "its result was not kept" if step else "no recorded call had this input")
            return None
        self.redacted = self.redacted or _REDACTED in (step.output or "")
        if (stop := entry.get("stop")) is not None:
            attempt.run.end_with(Stop.of(stop))
        if "outcome" not in entry:
            return None
        return self._served(attempt, call.untaped(entry["outcome"]), step, "replayed")

    def refuse(self, what: str) -> None:
        """A call that no Governor sees was not recorded either."""
        if not self.live:
            self.unanswered = (
                self.unanswered or f"{what} is called outside any governed step, so it was not recorded"
            )
            raise GovernorError(self.unanswered)
        self.made_live.append(what)

    def _take(self, attempt: Attempt) -> Step | None:
        key = cue(attempt.call, attempt.input.hash)
        with self._lock:
            if not self._queues.get(key) and self.redacted:
                key = self._by_text(attempt) or key
            if self._queues.get(key):
                self._last[key] = self._queues[key].popleft()
                return self._last[key]
            # A node that is resumed makes its calls again, and the journal answered those.
            return self._last.get(key) if self.resumed else None

    def _by_text(self, attempt: Attempt) -> str | None:
        """A result with a secret taken out changes the hashes after it, but not their redacted text."""
        text = attempt.rulebook.redactor.show(attempt.input.data or b"null", None)
        heads = ((key, queue[0]) for key, queue in self._queues.items() if queue)
        return next(
            (key for key, step in heads if (step.name, step.input) == (attempt.call.name, text)), None
        )

    def _miss(self, attempt: Attempt, why: str) -> None:
        if self.live:
            self.made_live.append(attempt.id)
            return
        reason = f"The recording cannot answer {attempt.id}: {why}"
        self.unanswered = self.unanswered or reason
        failure = Failure(
            code="REPLAY_ENDED", level="FATAL", message=reason, step=attempt.id, action="stop_and_report"
        )
        attempt.run.end_with(Stop(reason, failure, finish=False), in_shadow_too=True)

    def _changed(self, attempt: Attempt, step: Step) -> Outcome:
        result = attempt.call.result_of(self.changes[step.id])
        if result is NOTHING:
            raise GovernorError(f"The result of {step.id} cannot be set.")
        return self._served(attempt, Outcome(result), None, "set")

    def _served(self, attempt: Attempt, outcome: Outcome, step: Step | None, mark: str) -> Outcome:
        if outcome.error is None:
            attempt.returned(outcome.value)
        if step is not None:
            attempt.status = step.status
            attempt.output = attempt.output if step.output_hash else None
        attempt.marks.append(mark)
        return outcome

    def _changeable(self, name: str) -> Step:
        named = [step for step in self.steps.values() if name in (step.id, step.name)]
        step = next((each for each in named if each.kind == "node" or self.tape.get("call", each.id)), None)
        if step is None or (name != step.id and sum(each.attempt == 1 for each in named) > 1):
            options = ", ".join(each.id for each in named or list(self.steps.values())[:20])
            problem = (
                "was retried or paused; set the attempt that ended it"
                if step is None
                else "ran more than once"
            )
            raise GovernorError(
                f"{name!r} {problem if named else 'is not a step of this run'}. Steps: {options}."
            )
        above = step
        while above.parent is not None and (above := self.steps[above.parent]):
            if above.kind != "node":
                raise GovernorError(
                    f"{step.id} ran inside {above.id}, which a replay does not enter. Set {above.id}."
                )
        return step
