"""Simulates one past run in the real pipeline, at its recorded times."""

from collections import defaultdict
from typing import cast

from governor.adapter import InvocationInfo, Scope
from governor.clock import Clock
from governor.engine.attempt import Attempt
from governor.engine.invocation import Invocation
from governor.engine.policy import CompiledProtocol
from governor.engine.run import Run
from governor.engine.runtime import EngineRuntime
from governor.telemetry.spans import Span
from governor.tuning.audit.calls import NoOutcome, RecordedCall, RecordedModelCall
from governor.tuning.audit.findings import findings_in, make_finding, savings_of
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.report import Finding, RunAudit, Savings, UndecidedRule
from governor.tuning.audit.unknown_facts import STATE, AuditContext, SimulatedThread
from governor.tuning.audit.virtual_clock import SimulatedTask, VirtualClock
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep
from governor.util.drivers import Driver, Executable, Outcome


class RunSimulation(AuditContext):
    def __init__(
        self, runtime: EngineRuntime, protocol: CompiledProtocol, past_run: PastRun, thread: SimulatedThread
    ) -> None:
        super().__init__(protocol, past_run, thread)
        self._runtime, self.clock = runtime, cast(VirtualClock, runtime.engine.clock)
        self.waited = 0.0
        self._children: dict[str | None, list[PastStep]] = defaultdict(list)
        self._findings: list[Finding] = []
        self._saved = Savings()
        self._reported_final_state = False
        ids = {step.id for step in past_run.steps}
        for step in past_run.steps:
            if step.stored is None and step.kind == "tool" and step.args is UNKNOWN:
                self.malformed_replies.add(step.place)
            elif step.stored is None or "forced" not in step.stored.marks:  # Governor wrote a forced reply.
                self._children[step.parent if step.parent in ids else None].append(step)
                if step.kind == "tool" and not self.timed:
                    self.calls_by_reply[step.place].append(step)
            if step.stored is not None and step.attempt > 1:
                self.retried.update(step.stored.upstream)

    async def run(self, started: float) -> RunAudit:
        """`started` is the run's recorded start time."""
        self._invocation = self._new_invocation()
        await self.run_children(None, None, self.clock.now() - started)
        self._runtime.engine.reserves.drop(self.past_run.id)
        findings = tuple(each for each in self._findings if each.effect != "warned")
        undecided = (UndecidedRule(rule, why.reason, why.fix, n) for (rule, why), n in self.undecided.items())
        return RunAudit(
            run=self.past_run.id,
            origin=self.past_run.origin,
            thread=self.past_run.thread,
            findings=findings,
            warnings=tuple(each for each in self._findings if each.effect == "warned"),
            undecided=tuple(undecided),
            stopped=bool(findings) and self._invocation.run.stop is not None,
            saved=self._saved if findings else Savings(),
            waited_seconds=round(self.waited, 3),
        )

    def _new_invocation(self) -> Invocation:
        thread = self.past_run.thread if self.timed else self.past_run.thread or self.past_run.id
        invocation = self._runtime.invocation(InvocationInfo("", "", thread=thread), Scope())
        invocation.run = Run(self._runtime.engine, self.past_run.id, self.past_run.labels, self.protocol)
        invocation.run.span, invocation.thread = Span("", ""), self.thread.state
        return invocation

    def _new_call(self, step: PastStep) -> RecordedCall:
        return (RecordedModelCall if step.kind == "model" else RecordedCall)(self, step, self._on_attempt_end)

    async def run_children(self, parent_id: str | None, parent: Attempt | None, lag: float) -> float:
        """Run a step's children, overlapping as recorded. Takes and returns the lag behind the recording."""
        running: list[tuple[PastStep, SimulatedTask]] = []
        for step in self._children.get(parent_id, ()):
            if ended := [(each, task) for each, task in running if not _overlap(each, step)]:
                running = [(each, task) for each, task in running if _overlap(each, step)]
                lag = max([await task - each.ended for each, task in ended])
            if step.started is not None:
                paused = not (parent or running) and any(_may_have_paused(each) for each, _ in ended)
                self._invocation.run.set_status("waiting" if paused else "running")
                await self.clock.until(step.started + lag)
                self._invocation.run.set_status("running")
            running.append((step, self.clock.start(self._run_step(step, parent))))
        return max([await task - each.ended for each, task in running], default=lag)

    async def _run_step(self, step: PastStep, parent: Attempt | None) -> None:
        run, call, earlier_findings = self._invocation.run, self._new_call(step), len(self._findings)
        if step.status == "interrupted" and self._was_repeated(step):
            return
        if run.stop is not None:
            await self._skip(step)
            return
        await self._take_step(call, self._invocation, parent)
        # The recording does not have the call or the question that an action would have added.
        run.stored.forced_calls.remove(*run.stored.forced_calls)
        run.stored.deferred_question.value = None
        has_finding = any(each.step == step.id for each in self._findings[earlier_findings:])
        if not call.attempt.executed:
            await self._skip(step)
        elif call.attempt.status != "ok" and has_finding:
            await self._apply_to_thread(step)
        elif not call.has_outcome and step.status != "interrupted" and step.id not in self._children:
            self.mark_undecided(MissingData.NO_OUTCOME, call.entry)
            self.thread.mark_no_outcome(call.attempt.policy, MissingData.NO_OUTCOME)

    async def _take_step(self, call: RecordedCall, invocation: Invocation, parent: Attempt | None) -> None:
        try:
            await self._runtime.pipeline.take_step(call, invocation, parent, SimulatedDriver(self, call))
        except Undecidable as undecidable:
            if call.state_only or call.step.id not in self.retried:
                self.thread.mark_no_outcome(call.attempt.policy, undecidable.missing)
                if not call.state_only:
                    self.mark_undecided(undecidable.missing, f"{call.entry}.on_failure")

    def _was_repeated(self, step: PastStep) -> bool:
        """Whether a later step repeats a paused call, and so replaces it. One with children is never replaced."""
        if step.kind == "node" or step.id in self._children:
            return False
        same = (each for each in reversed(self.past_run.steps) if each.input_hash == step.input_hash)
        return next(each for each in same if each.name == step.name) is not step

    async def _skip(self, step: PastStep) -> None:
        """Count the savings of a step that would not have run, and of its children."""
        call, run, stop = self._new_call(step), self._invocation.run, self._invocation.run.stop
        self._saved.add(savings_of(call))
        if stop and stop.failure is None and step.kind == "tool" and not self._reported_final_state:
            self._reported_final_state, rule = True, f"failure_states.states.{run.state}.final"
            if missing := self.unknown_facts.get(STATE):
                self.mark_undecided(missing, rule)
            else:
                self._add_finding(make_finding(call, rule, "refused", stop.code, stop.reason, "finish"))
        for each in self._children.get(step.id, ()):
            await self._skip(each)
        await self._apply_to_thread(step)

    async def _apply_to_thread(self, step: PastStep) -> None:
        """The recorded agent did get this result, so its next calls must not be refused for lacking it."""
        if self.protocol.needs_thread_state:
            call = self._new_call(step)
            call.state_only = True
            await self._take_step(call, self._new_invocation(), None)

    def _on_attempt_end(self, call: RecordedCall) -> None:
        for each in () if call.state_only else findings_in(call):
            self._add_finding(each)

    def _add_finding(self, finding: Finding) -> None:
        self._findings.append(finding)
        self.thread.diverged |= finding.effect != "warned"


class SimulatedDriver(Driver):
    """Executes one call in virtual time."""

    def __init__(self, simulation: RunSimulation, call: RecordedCall) -> None:
        self._simulation, self._call, self._clock = simulation, call, simulation.clock

    def monotonic(self) -> float:
        return self._clock.now()

    async def sleep(self, clock: Clock, seconds: float) -> None:
        if self._call.was_executed:  # This is a backoff, and a recorded step has only one outcome.
            raise Undecidable(MissingData.RECOVERY)
        if self._simulation.timed and not self._call.attempt.executed:
            self._simulation.waited += seconds
        await self._clock.until(self._clock.now() + seconds)

    async def execute(self, call: Executable, timeout: float | None) -> Outcome | None:
        recorded, step, attempt, began = self._call, self._call.step, self._call.attempt, self._clock.now()
        if recorded.state_only:
            return recorded.outcome()
        ends = began
        if step.started is not None:
            lag = began - step.started - step.metered.get("waited_ms", 0) / 1000
            ends = step.ended + await self._simulation.run_children(step.id, attempt, lag)
            if attempt.run.stop is not None and attempt.children:
                return Outcome(error=NoOutcome())
            if timeout is not None and ends - began > timeout:
                await self._clock.until(began + timeout)
                return None
        elif timeout is not None:
            rule = f"{recorded.entry}.constraints.timeout_seconds"
            self._simulation.mark_undecided(MissingData.TIMES, rule)
        await self._clock.until(ends)
        return recorded.outcome()


def _overlap(earlier: PastStep, later: PastStep) -> bool:
    if later.started is None:
        return earlier.kind == later.kind == "tool" and earlier.place == later.place
    return earlier.ended > later.started


def _may_have_paused(step: PastStep) -> bool:
    """The time until a resume does not count against a run's timeout."""
    return step.status == "interrupted" or (step.kind == "node" and step.status != "ok")
