"""One recorded run, simulated in the real pipeline at its recorded times."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import cast

from governor.adapter import InvocationInfo, Scope
from governor.clock import Clock
from governor.engine.attempt import Attempt
from governor.engine.invocation import Invocation
from governor.engine.policy import CompiledProtocol
from governor.engine.run import Run
from governor.engine.runtime import EngineRuntime
from governor.telemetry.spans import Span
from governor.tuning.audit.calls import NoOutcome, RecordedCall, SimulationView, make_call
from governor.tuning.audit.findings import finding, findings_in, savings_of
from governor.tuning.audit.guards import THREAD_STATE_GUARDS, entry_path, setting_for
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.report import Finding, RunAudit, Savings, UndecidedRule
from governor.tuning.audit.unknown_facts import (
    STATE,
    SimulatedThread,
    UnknownFacts,
    may_change_state,
    written_by,
)
from governor.tuning.audit.virtual_clock import SimulatedTask, VirtualClock
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep
from governor.util.drivers import Driver, Executable, Outcome


class RunSimulation(SimulationView):
    def __init__(
        self, runtime: EngineRuntime, protocol: CompiledProtocol, past_run: PastRun, thread: SimulatedThread
    ) -> None:
        self._runtime, self._protocol, self.past_run, self.thread = runtime, protocol, past_run, thread
        self.clock = cast(VirtualClock, runtime.engine.clock)
        self.timed = is_timed(past_run)
        self.unknown_facts, self.retried, self.malformed_replies = {}, set(), set()
        self.waited = 0.0
        self._inside: dict[str | None, list[PastStep]] = defaultdict(list)
        self._asked: dict[str | None, list[PastStep]] = defaultdict(list)
        self._findings: list[Finding] = []
        self._undecided: Counter[tuple[str, MissingData]] = Counter()
        self._saved = Savings()
        self._after_final_state = False
        self._arrange(past_run.steps)

    def _arrange(self, steps: Iterable[PastStep]) -> None:
        ids: set[str | None] = {step.id for step in steps}
        for step in steps:
            if step.stored is None and step.kind == "tool" and step.args is UNKNOWN:
                self.malformed_replies.add(step.place)
            elif step.stored is None or "forced" not in step.stored.marks:  # That reply is Governor's own.
                self._inside[step.parent if step.parent in ids else None].append(step)
                if step.kind == "tool" and not self.timed:
                    self._asked[step.place].append(step)
            if step.stored is not None and step.attempt > 1:
                self.retried.update(step.stored.upstream)

    async def run(self, started: float) -> RunAudit:
        """`started` is when the run began in the recording."""
        self._invocation = self._new_invocation()
        await self.run_steps_inside(None, None, self.clock.now() - started)
        findings = tuple(each for each in self._findings if each.effect != "warned")
        stop, past_run = self._invocation.run.stop, self.past_run
        return RunAudit(
            run=past_run.id,
            origin=past_run.origin,
            thread=past_run.thread,
            findings=findings,
            warnings=tuple(each for each in self._findings if each.effect == "warned"),
            undecided=tuple(
                UndecidedRule(rule, missing.reason, missing.fix, n)
                for (rule, missing), n in self._undecided.items()
            ),
            stopped=bool(findings) and stop is not None,
            saved=self._saved if findings else Savings(),
            waited_seconds=round(self.waited, 3),
        )

    def _new_invocation(self) -> Invocation:
        past_run = self.past_run
        thread = past_run.thread if self.timed else past_run.thread or past_run.id
        invocation = self._runtime.invocation(InvocationInfo("", "", thread=thread), Scope())
        invocation.run = Run(self._runtime.engine, past_run.id, past_run.labels, self._protocol)
        invocation.run.span, invocation.thread = Span("", ""), self.thread.state
        return invocation

    # Taking steps

    async def run_steps_inside(self, inside: str | None, parent: Attempt | None, lag: float) -> float:
        """The steps inside one, overlapping as they did. `lag` is how far behind its recording the run is."""
        running: list[tuple[PastStep, SimulatedTask]] = []
        for step in self._inside.get(inside, ()):
            ended = [(each, task) for each, task in running if not self._overlap(each, step)]
            if ended:
                running = [(each, task) for each, task in running if self._overlap(each, step)]
                lag = max([await task - _end(each) for each, task in ended])
            if step.started is not None:
                paused = not (parent or running) and any(_may_have_paused(each) for each, _ in ended)
                self._invocation.run.set_status("waiting" if paused else "running")
                await self.clock.until(step.started + lag)
                self._invocation.run.set_status("running")
            running.append((step, self.clock.start(self._run_step(step, parent))))
        return max([await task - _end(each) for each, task in running], default=lag)

    def _overlap(self, earlier: PastStep, later: PastStep) -> bool:
        if later.started is None:
            return earlier.kind == later.kind == "tool" and earlier.place == later.place
        return _end(earlier) > later.started

    async def _run_step(self, step: PastStep, parent: Attempt | None) -> None:
        run, call, found = self._invocation.run, make_call(self, step), len(self._findings)
        if step.status == "interrupted" and self._was_repeated(step):
            return  # It paused, and was made again as another step.
        if run.stop is not None:
            await self._skip(step)
            return
        try:
            await self._runtime.pipeline.take_step(call, self._invocation, parent, SimulatedDriver(call))
        except Undecidable as unknown:
            if step.id not in self.retried:
                self.undecided([f"{entry_path(call)}.on_failure"], unknown.missing)
                self.thread.mark_unknown(written_by(call.attempt.policy), unknown.missing)
        # The recording goes on without the call or the question that an action would have put next.
        run.stored.forced_calls.remove(*run.stored.forced_calls)
        run.stored.deferred_question.value = None
        attempt = call.attempt
        if not attempt.executed:
            await self._skip(step)
        elif attempt.status != "ok" and any(each.step == step.id for each in self._findings[found:]):
            await self._apply_to_thread(step)
        elif not call.has_outcome and step.status != "interrupted" and step.id not in self._inside:
            self.undecided([entry_path(call)], MissingData.NO_OUTCOME)
            self.thread.mark_unknown(written_by(attempt.policy), MissingData.NO_OUTCOME)

    def _was_repeated(self, step: PastStep) -> bool:
        """Only a call with nothing inside it can be passed over for its repeat."""
        if step.kind == "node" or step.id in self._inside:
            return False
        same = (each for each in reversed(self.past_run.steps) if each.input_hash == step.input_hash)
        return next(each for each in same if each.name == step.name) is not step

    async def _skip(self, step: PastStep) -> None:
        """A step that would not have been made, with all inside it."""
        call, run = make_call(self, step), self._invocation.run
        self._saved.add(savings_of(call, self._protocol))
        if run.stop and run.stop.failure is None and step.kind == "tool" and not self._after_final_state:
            self._after_final_state, rule = True, f"failure_states.states.{run.state}.final"
            if missing := self.unknown_facts.get(STATE):
                self.undecided([rule], missing)
            else:
                self._add_finding(finding(call, rule, "refused", run.stop.code, run.stop.reason, "finish"))
        for each in self._inside.get(step.id, ()):
            await self._skip(each)
        await self._apply_to_thread(step)

    async def _apply_to_thread(self, step: PastStep) -> None:
        """The agent did get this step's result, so what it did next is not refused for the lack of it."""
        if self._protocol.needs_thread_state:
            call = make_call(self, step, only=THREAD_STATE_GUARDS)
            try:
                await self._runtime.pipeline.take_step(
                    call, self._new_invocation(), None, SimulatedDriver(call)
                )
            except Undecidable as unknown:
                self.thread.mark_unknown(written_by(call.attempt.policy), unknown.missing)

    # What the pipeline reports

    def attempt_ended(self, call: RecordedCall) -> None:
        attempt = call.attempt
        if call.only is None and (attempt.failures or attempt.marks):
            for each in findings_in(attempt, call):
                self._add_finding(each)

    def _add_finding(self, found: Finding) -> None:
        self._findings.append(found)
        self.thread.diverged |= found.effect != "warned"

    def undecided(self, rules: Iterable[str], missing: MissingData) -> None:
        self._undecided.update((rule, missing) for rule in rules)

    # What is not known

    def parallel_calls(self, step: PastStep) -> list[PastStep]:
        """In a file, the other calls that the same reply asked for."""
        return [each for each in self._asked.get(step.place, ()) if each is not step and step.kind == "tool"]

    def unknown_facts_for(self, call: RecordedCall) -> UnknownFacts:
        unknown_facts = self.thread.unknown_facts | self.unknown_facts
        for other in self.parallel_calls(call.step):
            policy = self._protocol.policy("tool", other.name)
            facts = [
                *written_by(policy),
                ("calls", other.name),
                *([STATE] if may_change_state(policy) else []),
            ]
            unknown_facts = (
                dict.fromkeys(self.thread.not_yet_certain(facts), MissingData.PARALLEL) | unknown_facts
            )
        return unknown_facts


class SimulatedDriver(Driver):
    """Executes one call in simulated time."""

    def __init__(self, call: RecordedCall) -> None:
        self._call, self._simulation = call, cast(RunSimulation, call.simulation)
        self._clock = self._simulation.clock

    def monotonic(self) -> float:
        return self._clock.now()

    async def sleep(self, clock: Clock, seconds: float) -> None:
        if self._call.last is not None and self._call.last.executed:
            raise Undecidable(MissingData.RECOVERY)  # It is backing off, and a recorded step has one outcome.
        if self._simulation.timed and not self._call.attempt.executed:
            self._simulation.waited += seconds
        await self._clock.until(self._clock.now() + seconds)

    async def execute(self, call: Executable, timeout: float | None) -> Outcome | None:
        simulation, clock, step, attempt = self._simulation, self._clock, self._call.step, self._call.attempt
        began = clock.now()
        if self._call.only is not None:
            return self._call.outcome()
        if step.started is None:
            if timeout is not None:
                simulation.undecided([setting_for("TIMEOUT", self._call)], MissingData.TIMES)
            await clock.until(began)
            return self._call.outcome()
        lag = began - step.started - self._call.metered.get("waited_ms", 0) / 1000
        ends = _end(step) + await simulation.run_steps_inside(step.id, attempt, lag)
        if attempt.run.stop is not None and attempt.children:
            return Outcome(error=NoOutcome())
        if timeout is not None and ends - began > timeout:
            await clock.until(began + timeout)
            return None
        await clock.until(ends)
        return self._call.outcome()


def is_timed(past_run: PastRun) -> bool:
    return all(step.started is not None for step in past_run.steps)


def _may_have_paused(step: PastStep) -> bool:
    """The time until a resume does not count against a run."""
    return step.status == "interrupted" or (step.kind == "node" and step.status != "ok")


def _end(step: PastStep) -> float:
    return (step.started or 0.0) + (step.seconds or 0.0)
