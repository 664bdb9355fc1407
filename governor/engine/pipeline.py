"""The step path: admit, execute, verify, settle, record. Every node, tool call and model call takes it.

What is checked on the way is in `guards`. What follows a failure is in `escalation`.
"""

from governor.adapter.calls import NOTHING, Call, ModelCall, Substitute
from governor.engine import approvals
from governor.engine.attempt import Attempt
from governor.engine.invocation import Invocation
from governor.engine.journal import Journal
from governor.engine.recovery import dispatch
from governor.engine.recovery.retry import Again
from governor.engine.scope import Inside
from governor.failures.classify import retry_after
from governor.failures.fault import Fault
from governor.replay.recording import keep_outcome
from governor.telemetry.recorder import record
from governor.util.drivers import Driver, Outcome, hand_over


async def take_step(call: Call, invocation: Invocation, parent: Attempt | None, driver: Driver) -> Outcome:
    journal = Journal(call, invocation, parent)
    if journal.key and (replayed := journal.replay()) is not None:
        return replayed
    attempt, rehearsal = None, invocation.run.rehearsal
    while True:
        attempt = Attempt(call, invocation, parent, driver, journal.key, previous=attempt)
        invocation.in_flight.add(attempt.id)
        try:
            outcome: Outcome | Again | None = rehearsal.answer(attempt) if rehearsal else None
            if outcome is None:
                await _attempt(attempt, journal)
                outcome = await dispatch.follow(attempt, take_step)
            if isinstance(outcome, Outcome):
                journal.end(attempt, outcome)
                keep_outcome(attempt, outcome)
                attempt.concluded = True
                call.concluded(attempt)
                if invocation.keeps_records:
                    await invocation.save(attempt.driver)
                return outcome
        finally:
            record(attempt)
            invocation.in_flight.discard(attempt.id)
        await _back_off(attempt, outcome)


async def _attempt(attempt: Attempt, journal: Journal) -> None:
    try:
        if journal.fault is not None:
            attempt.unrepeatable = attempt.breach(journal.fault)
        elif await _admit(attempt):
            journal.begin(attempt)
            await _execute(attempt)
            _verify(attempt)
    finally:
        attempt.stop_watch()
        await _settle(attempt)


async def _admit(attempt: Attempt) -> bool:
    if not attempt.engine.stops.none:
        await attempt.invocation.heed_operator(attempt)
    if attempt.run.stop is not None and not attempt.call.closes_history:
        attempt.status = "refused"
        return False
    if attempt.invocation.resumable and approvals.answer_first(attempt):
        return False
    for kind in attempt.policy.guards:
        if kind.id in attempt.waived:
            continue
        attempt.guards.append(guard := kind(attempt))
        try:
            if kind.admits:
                await guard.admit()
        except Fault as fault:
            fault.guard = kind.id
            if attempt.breach(fault):
                attempt.status = "refused"
                return False
    return True


async def _execute(attempt: Attempt) -> None:
    call, invocation = attempt.call, attempt.invocation
    if invocation.keeps_records and call.kind != "node":
        # The hold is stored first, so that a process that dies in the call still pays for it.
        await invocation.save(attempt.driver)
    timeout = attempt.begin()
    outcome = await (
        _substituted(attempt, timeout) if attempt.engine.substitutes else _made(attempt, timeout)
    )
    if invocation.observed:
        await invocation.sweep(attempt.driver, attempt)
    if outcome is None:
        attempt.breach(attempt.overdue())
    elif (error := outcome.error) is None:
        attempt.returned(outcome.value)
    elif (status := call.signal(error)) is not None:
        attempt.error, attempt.status = error, status
    else:
        attempt.error = error
        attempt.reply = call.reply_in(error) if isinstance(call, ModelCall) else None
        message = f"{call.name} raised {type(error).__name__}"
        attempt.breach(Fault(call.code_for(error), message, str(error), True, retry_after=retry_after(error)))


async def _made(attempt: Attempt, timeout: float | None) -> Outcome | None:
    if attempt.call.handed_over:
        return await hand_over(attempt)
    with Inside(attempt.invocation, attempt):
        return await attempt.driver.execute(attempt.call, timeout)


async def _substituted(attempt: Attempt, timeout: float | None) -> Outcome | None:
    """The call as `governor.testing` would have it go."""
    offers = (offer(attempt) for offer in list(attempt.engine.substitutes) if not attempt.call.observed)
    instead = next(filter(None, offers), Substitute())
    if instead.delay:
        await attempt.sleep(instead.delay if timeout is None else min(instead.delay, timeout))
        if timeout is not None and (timeout := timeout - instead.delay) <= 0:
            return None
    if instead.error is None and instead.value is NOTHING:
        return await _made(attempt, timeout)
    return Outcome(error=instead.error) if instead.error else Outcome(attempt.call.result_of(instead.value))


def _verify(attempt: Attempt) -> None:
    for guard in attempt.guards:
        if attempt.status != "ok" or attempt.error is not None:
            return
        try:
            if guard.verifies:
                guard.verify()
        except Fault as fault:
            attempt.breach(fault)


async def _settle(attempt: Attempt) -> None:
    """Every guard settles, even if the task is cancelled while an earlier one does."""
    interruption = None
    for guard in attempt.guards:
        try:
            if guard.settles:
                await guard.settle()
        except BaseException as error:
            interruption = error
    if interruption is not None:
        raise interruption


async def _back_off(attempt: Attempt, again: Again) -> None:
    attempt.invocation.replay_inside(attempt)
    await attempt.sleep(again.seconds)
