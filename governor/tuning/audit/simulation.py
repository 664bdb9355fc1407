"""One recorded run, taken through the step path again at its recorded times."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

from governor.engine.invocation import Invocation, Opening
from governor.engine.pipeline import take_step
from governor.engine.run import Run
from governor.telemetry.spans import Span
from governor.tuning.audit.calls import Left, RecordedCall, call_of
from governor.tuning.audit.findings import cost_of, finding, findings_in
from governor.tuning.audit.guards import LEARNING, entry_of, rule_named
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.report import Finding, RunAudit, Saved, Undecided
from governor.tuning.audit.unknown_facts import STATE, Doubts, Thread, may_move, written_by
from governor.tuning.audit.virtual_clock import Task, Timeline
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep
from governor.util.drivers import Driver, Outcome

if TYPE_CHECKING:
    from governor.adapter.calls import Call
    from governor.clock import Clock
    from governor.engine.attempt import Attempt
    from governor.engine.engine import Engine
    from governor.engine.policy import CompiledProtocol


class Play:
    def __init__(
        self, engine: Engine, rulebook: CompiledProtocol, recording: PastRun, thread: Thread
    ) -> None:
        self._engine, self._rulebook, self.recording, self.thread = engine, rulebook, recording, thread
        self.timeline = cast(Timeline, engine.clock)
        self.timed = is_timed(recording)
        self.doubts: Doubts = {}
        """Those that end with the run."""
        self.waited = 0.0
        self.retried: set[str] = set()
        """The steps whose next attempt is in the recording."""
        self.garbled: set[str | None] = set()
        """In a file, the replies that ask for a call with arguments that are not JSON."""
        self._inside: dict[str | None, list[PastStep]] = defaultdict(list)
        self._asked: dict[str | None, list[PastStep]] = defaultdict(list)
        self._findings: list[Finding] = []
        self._undecided: Counter[tuple[str, MissingData]] = Counter()
        self._saved = Saved()
        self._past_the_end = False
        self._arrange(recording.steps)

    def _arrange(self, steps: Iterable[PastStep]) -> None:
        ids: set[str | None] = {step.id for step in steps}
        for step in steps:
            if step.stored is None and step.kind == "tool" and step.args is UNKNOWN:
                self.garbled.add(step.place)
            elif step.stored is None or "forced" not in step.stored.marks:  # That reply is Governor's own.
                self._inside[step.parent if step.parent in ids else None].append(step)
                if step.kind == "tool" and not self.timed:
                    self._asked[step.place].append(step)
            if step.stored is not None and step.attempt > 1:
                self.retried.update(step.stored.upstream)

    async def play(self, started: float) -> RunAudit:
        """`started` is when the run began in the recording."""
        self._invocation = self._new_invocation()
        await self.take_all(None, None, self.timeline.now() - started)
        findings = tuple(each for each in self._findings if each.effect != "warned")
        stop, recording = self._invocation.run.stop, self.recording
        return RunAudit(
            run=recording.id,
            origin=recording.origin,
            thread=recording.thread,
            findings=findings,
            warnings=tuple(each for each in self._findings if each.effect == "warned"),
            undecided=tuple(
                Undecided(rule, gap.reason, gap.mend, n) for (rule, gap), n in self._undecided.items()
            ),
            stopped=bool(findings) and stop is not None,
            saved=self._saved if findings else Saved(),
            waited_seconds=round(self.waited, 3),
        )

    def _new_invocation(self) -> Invocation:
        recording = self.recording
        thread = recording.thread if self.timed else recording.thread or recording.id
        invocation = Invocation(self._engine, None, Opening(("", ""), thread=thread, tools=_no_such_call))
        invocation.run = run = Run(self._engine, recording.id, recording.labels, self._rulebook)
        run.span = Span("", "")
        invocation.thread, invocation.origins = self.thread.memory, self.thread.origins
        return invocation

    # Taking steps

    async def take_all(self, inside: str | None, parent: Attempt | None, lag: float) -> float:
        """The steps inside one, overlapping as they did. `lag` is how far behind its recording the run is."""
        running: list[tuple[PastStep, Task]] = []
        for step in self._inside.get(inside, ()):
            ended = [(each, task) for each, task in running if not self._overlap(each, step)]
            if ended:
                running = [(each, task) for each, task in running if self._overlap(each, step)]
                lag = max([await task - _end(each) for each, task in ended])
            if step.started is not None:
                paused = not (parent or running) and any(_may_have_paused(each) for each, _ in ended)
                self._invocation.run.set_status("waiting" if paused else "running")
                await self.timeline.until(step.started + lag)
                self._invocation.run.set_status("running")
            running.append((step, self.timeline.start(self._take(step, parent))))
        return max([await task - _end(each) for each, task in running], default=lag)

    def _overlap(self, earlier: PastStep, later: PastStep) -> bool:
        if later.started is None:
            return earlier.kind == later.kind == "tool" and earlier.place == later.place
        return _end(earlier) > later.started

    async def _take(self, step: PastStep, parent: Attempt | None) -> None:
        run, call, found = self._invocation.run, call_of(self, step), len(self._findings)
        if step.status == "interrupted" and self._made_again(step):
            return  # It paused, and was made again as another step.
        if run.stop is not None:
            await self._leave_out(step)
            return
        try:
            await take_step(call, self._invocation, parent, _Paced(call))
        except Undecidable as unknown:
            if step.id not in self.retried:
                self.undecided([f"{entry_of(call)}.on_failure"], unknown.gap)
                self.thread.doubt(written_by(call.attempt.policy), unknown.gap)
        # The recording goes on without the call or the question that an action would have put next.
        for kind in ("owed", "ask next"):
            for key, _ in run.memory.all(kind):
                run.memory.remove(kind, key)
        attempt = call.attempt
        if not attempt.executed:
            await self._leave_out(step)
        elif attempt.status != "ok" and any(each.step == step.id for each in self._findings[found:]):
            await self._learn_from(step)
        elif not call.has_outcome and step.status != "interrupted" and step.id not in self._inside:
            self.undecided([entry_of(call)], MissingData.NO_OUTCOME)
            self.thread.doubt(written_by(attempt.policy), MissingData.NO_OUTCOME)

    def _made_again(self, step: PastStep) -> bool:
        """Only a call with nothing inside it can be passed over for its repeat."""
        if step.kind == "node" or step.id in self._inside:
            return False
        same = (each for each in reversed(self.recording.steps) if each.input_hash == step.input_hash)
        return next(each for each in same if each.name == step.name) is not step

    async def _leave_out(self, step: PastStep) -> None:
        """A step that would not have been made, with all inside it."""
        call, run = call_of(self, step), self._invocation.run
        self._saved.add(cost_of(call, self._rulebook))
        if run.stop and run.stop.failure is None and step.kind == "tool" and not self._past_the_end:
            self._past_the_end, rule = True, f"failure_states.states.{run.state}.final"
            if gap := self.doubts.get(STATE):
                self.undecided([rule], gap)
            else:
                self._found(finding(call, rule, "refused", run.stop.code, run.stop.reason, "finish"))
        for each in self._inside.get(step.id, ()):
            await self._leave_out(each)
        await self._learn_from(step)

    async def _learn_from(self, step: PastStep) -> None:
        """The agent did get this step's result, so what it did next is not refused for the lack of it."""
        if self._rulebook.remembers:
            call = call_of(self, step, only=LEARNING)
            try:
                await take_step(call, self._new_invocation(), None, _Paced(call))
            except Undecidable as unknown:
                self.thread.doubt(written_by(call.attempt.policy), unknown.gap)

    # What the step path reports

    def ended(self, attempt: Attempt, call: RecordedCall) -> None:
        call.last = attempt
        if call.only is None and (attempt.failures or attempt.marks):
            for each in findings_in(attempt, call):
                self._found(each)

    def _found(self, found: Finding) -> None:
        self._findings.append(found)
        self.thread.diverged |= found.effect != "warned"

    def undecided(self, rules: Iterable[str], gap: MissingData) -> None:
        self._undecided.update((rule, gap) for rule in rules)

    # What is not known

    def beside(self, step: PastStep) -> list[PastStep]:
        """In a file, the other calls that the same reply asked for."""
        return [each for each in self._asked.get(step.place, ()) if each is not step and step.kind == "tool"]

    def doubts_of(self, call: RecordedCall) -> Doubts:
        doubts = self.thread.doubts | self.doubts
        for other in self.beside(call.step):
            policy = self._rulebook.policy("tool", other.name)
            facts = [*written_by(policy), ("calls", other.name), *([STATE] if may_move(policy) else [])]
            doubts = dict.fromkeys(self.thread.unsure(facts), MissingData.PARALLEL) | doubts
        return doubts


class _Paced(Driver):
    """Takes one call in recorded time."""

    def __init__(self, call: RecordedCall) -> None:
        self._call, self._play, self._timeline = call, call.play, call.play.timeline

    def monotonic(self) -> float:
        return self._timeline.now()

    async def sleep(self, clock: Clock, seconds: float) -> None:
        if self._call.last is not None and self._call.last.executed:
            raise Undecidable(MissingData.RECOVERY)  # It is backing off, and a recorded step has one outcome.
        if self._play.timed and not self._call.attempt.executed:
            self._play.waited += seconds
        await self._timeline.until(self._timeline.now() + seconds)

    async def execute(self, call: Call, timeout: float | None) -> Outcome | None:
        play, timeline, step, attempt = self._play, self._timeline, self._call.step, self._call.attempt
        began = timeline.now()
        if self._call.only is not None:
            return self._call.outcome()
        if step.started is None:
            if timeout is not None:
                play.undecided([rule_named("TIMEOUT", self._call)], MissingData.TIMES)
            await timeline.until(began)
            return self._call.outcome()
        lag = began - step.started - self._call.metered.get("waited_ms", 0) / 1000
        ends = _end(step) + await play.take_all(step.id, attempt, lag)
        if attempt.run.stop is not None and attempt.children:
            return Outcome(error=Left())
        if timeout is not None and ends - began > timeout:
            await timeline.until(began + timeout)
            return None
        await timeline.until(ends)
        return self._call.outcome()


def is_timed(recording: PastRun) -> bool:
    return all(step.started is not None for step in recording.steps)


def _may_have_paused(step: PastStep) -> bool:
    """The time until a resume does not count against a run."""
    return step.status == "interrupted" or (step.kind == "node" and step.status != "ok")


def _end(step: PastStep) -> float:
    return (step.started or 0.0) + (step.seconds or 0.0)


def _no_such_call(name: str, args: object) -> Call | None:
    raise Undecidable(MissingData.RECOVERY)
