"""The pipeline that every node, tool call, model call and retrieval goes through:

    admit -> execute -> verify -> settle -> record

The checks on the way are in `guards`. What follows a failure is in `recovery`.
"""

import logging
import os
import time
import types
from collections.abc import Generator, Sequence
from typing import Any, cast

from governor.adapter.calls import NOTHING, Call
from governor.adapter.context import Stop
from governor.engine.approvals import apply_approvals
from governor.engine.approver import ask_approver
from governor.engine.attempt import Attempt, GuardChain
from governor.engine.guards.base import Guard
from governor.engine.interceptor import InjectedFault
from governor.engine.invocation import Invocation
from governor.engine.journal import Journal
from governor.engine.policy import Policy
from governor.engine.recovery import ask, dispatch
from governor.engine.recovery.retry import Retry
from governor.failures.fault import Fault
from governor.records import Failure
from governor.telemetry import logs
from governor.util.drivers import Driver, Outcome


class Pipeline:
    def __init__(self, guards: Sequence[type[Guard]]) -> None:
        self._guards = guards

    async def take_step(
        self,
        call: Call,
        invocation: Invocation,
        parent: Attempt | None,
        driver: Driver,
        replaces: Attempt | None = None,
        previous: Attempt | None = None,
    ) -> Outcome:
        """Make attempts at a call until one is final. `replaces` and `previous` are as for an `Attempt`."""
        if not _may_be_repeated(call, invocation, parent):
            return await self._make_attempts(call, invocation, parent, driver, replaces, previous)
        async with Journal(call, invocation, parent, driver) as journal:
            if (earlier := journal.earlier_outcome()) is not None:
                return earlier
            if journal.in_doubt is not None:
                return _refuse_repeat(Attempt(call, invocation, parent, driver, previous, replaces), journal)
            return await self._make_attempts(call, invocation, parent, driver, replaces, previous, journal)

    async def _make_attempts(
        self,
        call: Call,
        invocation: Invocation,
        parent: Attempt | None,
        driver: Driver,
        replaces: Attempt | None,
        attempt: Attempt | None,
        journal: Journal | None = None,
    ) -> Outcome:
        # It names the call in a question to a person.
        key = journal.key if journal else None if invocation.engine.approver is None else os.urandom(8).hex()
        while True:
            attempt = Attempt(call, invocation, parent, driver, attempt, replaces)
            invocation.in_flight.add(attempt)
            try:
                outcome = await self._attempt(attempt, journal, key)
                if isinstance(outcome, Outcome):
                    _conclude(attempt, journal, outcome)
                    return await _save(attempt, outcome) if invocation.persists else outcome
            finally:
                call.on_end(attempt)
                _record(attempt)
                invocation.in_flight.discard(attempt)
            if call.kind == "node":
                invocation.rewind_journal_keys(call.namespace)
            if outcome.question is None:
                await attempt.sleep(outcome.delay)
            else:
                await ask_approver(attempt, outcome.question)
                attempt = None

    async def retry_in_place(self, attempt: Attempt, error: BaseException, driver: Driver) -> bool:
        """A client retries while its call is executing: record the failed try, and admit the next."""
        failed, own_driver = attempt.split_off(), attempt.driver
        failed.use_driver(driver)
        failed.set_error(error)
        failed.timer.stop()
        await _settle(failed)
        dispatch.record_retry(failed)
        _record(failed)
        attempt.use_driver(driver)
        try:
            if admitted := await self._admit(attempt, None):
                attempt.start_executing()
            return admitted
        finally:
            attempt.use_driver(own_driver)

    async def _attempt(self, attempt: Attempt, journal: Journal | None, key: str | None) -> Outcome | Retry:
        if attempt.run.interceptors and (intercepted := _intercept(attempt)) is not None:
            return intercepted
        try:
            if journal is not None and journal.fault is not None:
                attempt.retry.forbidden = attempt.fail(journal.fault)
            elif await self._admit(attempt, key) and (
                attempt.call.kind == "node" or await _claim(attempt, journal)
            ):
                await _execute(attempt)
                _verify(attempt)
        finally:
            attempt.timer.stop()
            if attempt.guards.settling:
                await _settle(attempt)
        clean = attempt.status == "ok" and attempt.error is None and not (attempt.warnings or attempt.marks)
        if clean:
            return Outcome(attempt.result)
        return await dispatch.recover(attempt, key, self.take_step)

    async def _admit(self, attempt: Attempt, key: str | None) -> bool:
        """Whether the call may run. The guards that it gets to become `attempt.guards`, and will be settled."""
        run = attempt.run
        if time.monotonic() >= run.stoppable_from and not run.sandboxed:
            await _check_stop_request(attempt)
        if run.stop is not None and not attempt.call.closes_history:
            attempt.set_status("refused")
            return False
        if run.stored.questions and (attempt.invocation.resumable or run.engine.approver is not None):
            if run.stored.has_new_answers.value:
                apply_approvals(run)
            if (waived := () if key is None else ask.apply_decision(attempt, key)) is None:
                return False
            attempt.skip_guards(waived)
        guards = attempt.policy.guards.get(self) or self._compile(attempt.policy)
        if attempt.skipped_guards:
            guards = guards.without(attempt.skipped_guards)
        attempt.set_guards(guards)
        for guard in guards.admitting:
            try:
                await guard.admit(attempt)
            except Fault as fault:
                fault.guard = guard.id
                if attempt.fail(fault, "refused"):
                    attempt.set_guards(guards.up_to(guard))
                    return False
            except BaseException:
                attempt.set_guards(guards.up_to(guard))
                raise
        return True

    def _compile(self, policy: Policy) -> GuardChain:
        """Guards are chosen and built once for each name, so a step pays only for the rules that it has."""
        guards = GuardChain(each(policy) for each in self._guards if each.applies(policy))
        return cast(GuardChain, policy.guards.setdefault(self, guards))


def _may_be_repeated(call: Call, invocation: Invocation, parent: Attempt | None) -> bool:
    """Only a resume, or a retry of the step or the node around it, can make a call a second time."""
    if not invocation.run.protocol.enforces:
        return False
    if invocation.resumable or (parent is not None and parent.retry.possible):
        return True
    return call.kind == "tool" and call.may_be_retried()


async def _claim(attempt: Attempt, journal: Journal | None) -> bool:
    """Whether the call may start. Its hold is stored first, so that a process that dies in it still pays for it."""
    call, invocation = attempt.call, attempt.invocation
    if call.kind == "tool" and not attempt.policy.idempotent:
        if journal is not None and journal.has_entry:
            return await journal.claim(attempt)
        attempt.forbid_enclosing_retries()
    if invocation.persists:
        await invocation.save(attempt.driver)
        if (conflict := invocation.conflict) is not None:
            attempt.set_error(call.conflict_error(conflict))
            return False
    return True


def _refuse_repeat(attempt: Attempt, journal: Journal) -> Outcome:
    """No retry or fallback follows, since either could have the effect a second time."""
    outcome = journal.refuse_repeat(attempt)
    attempt.conclude(outcome.error)
    attempt.call.on_end(attempt)
    _record(attempt)
    return outcome


async def _execute(attempt: Attempt) -> None:
    timeout = attempt.start_executing()
    make_call = _make_call_with_faults if attempt.run.engine.interceptors else _make_call
    outcome = await make_call(attempt, timeout)
    if attempt.run.observations:
        await attempt.run.cancel_observed(attempt.driver, lambda step: step.parent is attempt)
    if not attempt.executed:
        return  # Its request was refused, whatever error its client made of that.
    if outcome is None:
        attempt.fail(attempt.timeout_fault())
    elif outcome.error is None:
        attempt.set_result(outcome.value)
    else:
        attempt.set_error(outcome.error)


async def _make_call(attempt: Attempt, timeout: float | None) -> Outcome | None:
    """Returns `None` on a timeout."""
    if attempt.call.observed or attempt.call.streamed:
        return await _suspend(attempt)
    with attempt.invocation.activate(attempt):
        return await attempt.driver.execute(attempt.call, timeout)


@types.coroutine
def _suspend(attempt: Attempt) -> Generator[Attempt, Any, Outcome | None]:
    """The call is made outside the pipeline. A `SuspendedStep` gets the attempt, and sends back its outcome."""
    outcome: Outcome | None = yield attempt
    return outcome


def _verify(attempt: Attempt) -> None:
    for guard in attempt.guards.verifying:
        if attempt.status != "ok" or attempt.error is not None:
            return
        try:
            guard.verify(attempt)
        except Fault as fault:
            attempt.fail(fault)


async def _settle(attempt: Attempt) -> None:
    """Every guard settles, even if the task is cancelled while an earlier one does."""
    interruption = None
    for guard in attempt.guards.settling:
        try:
            await guard.settle(attempt)
        except BaseException as error:
            interruption = error
    if interruption is not None:
        raise interruption


def _conclude(attempt: Attempt, journal: Journal | None, outcome: Outcome) -> None:
    if journal is not None:
        journal.end(attempt, outcome)
    for interceptor in attempt.run.interceptors if attempt.status != "interrupted" else ():
        declined = attempt.fault is not None and attempt.fault.declined and not attempt.executed
        interceptor.after_call(attempt.call, attempt.id, outcome, declined=declined)
    attempt.conclude(outcome.error)


async def _save(attempt: Attempt, outcome: Outcome) -> Outcome:
    invocation = attempt.invocation
    if attempt.parent is None and outcome.error is not None:
        invocation.claims.unhandled.append(outcome.error)
    await invocation.save(attempt.driver)
    if (conflict := invocation.conflict) is not None and isinstance(outcome.error, Exception | None):
        return Outcome(error=attempt.call.conflict_error(conflict))
    return outcome


def _record(attempt: Attempt) -> None:
    """The agent waits for this, so it only leaves a record. The recorder's thread does the rest."""
    run = attempt.run
    run.engine.recorder.step_ended(record := attempt.to_record())
    # Logged here, since the application's log filters may read its context variables.
    if (
        record.failures or record.charge.over_hold or logs.events.isEnabledFor(logging.INFO)
    ) and not run.sandboxed:
        logs.step_ended(run.id, record.id, record.charge.as_cost(), record.failures)


# Outside influences on a step


async def _check_stop_request(attempt: Attempt) -> None:
    run, code = attempt.run, "STOPPED_BY_OPERATOR"
    reason = await run.engine.stop_requests.find_reason(
        attempt.driver, run.id, run.labels, run.started_at.timestamp()
    )
    if reason is not None and run.stop is None:
        action = "finish" if run.protocol.actions(code)[0].action == "finish" else "stop_and_report"
        failure = Failure(code=code, level="FATAL", message=reason, step=attempt.id, action=action)
        attempt.failures.append(failure)
        run.set_stop(Stop(reason, failure, action == "finish"), even_in_shadow=True)


def _intercept(attempt: Attempt) -> Outcome | None:
    for interceptor in attempt.run.interceptors:
        if (found := interceptor.before_admit(attempt.call, attempt.id, attempt.input)) is not None:
            if found.outcome is not None:
                attempt.set_intercepted(found)
            attempt.skip_guards(found.skipped_guards)
            return found.outcome
    return None


async def _make_call_with_faults(attempt: Attempt, timeout: float | None) -> Outcome | None:
    interceptors = () if attempt.call.observed else list(attempt.run.engine.interceptors)
    fault = next(filter(None, (each.before_execute(attempt.call) for each in interceptors)), InjectedFault())
    if fault.delay:
        await attempt.sleep(fault.delay if timeout is None else min(fault.delay, timeout))
        if timeout is not None and (timeout := timeout - fault.delay) <= 0:
            return None
    if fault.error is None and fault.value is NOTHING:
        return await _make_call(attempt, timeout)
    return Outcome(error=fault.error) if fault.error else Outcome(attempt.call.result_of(fault.value))
