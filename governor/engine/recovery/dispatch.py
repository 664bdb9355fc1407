"""What follows an attempt: retries, then the fallback, then transitions, then the code's action."""

from __future__ import annotations

from governor.adapter.calls import NOTHING
from governor.engine import approvals
from governor.engine.attempt import Attempt
from governor.engine.policy import ActionSpec
from governor.engine.recovery import actions, retry
from governor.engine.recovery.actions import ACTIONS, Case, TakeStep
from governor.engine.recovery.retry import Again
from governor.errors import GovernorError
from governor.failures.fault import Fault
from governor.util.drivers import Outcome

RECOVERING = ("use_cached_if_available", "use_tool", "use_model", "use_value", "ask_human")
PREPARING = ("pause_and_continue", "mark_unreachable_and_continue")
"""These hand the failure to the model, unless its code has an action of its own."""
BESIDE_A_RESULT = ("continue_with_log", "stop_and_report", "finish", "call_tool", "ask_human")
"""These leave a good result standing."""


async def follow(attempt: Attempt, take_step: TakeStep) -> Outcome | Again:
    for notice in attempt.notices:
        _notice(Case(attempt, notice, take_step))
    if attempt.status == "ok" and attempt.fault is None and attempt.error is None:
        return Outcome(approvals.as_told(attempt))
    outcome = await _conclude(attempt, take_step)
    if isinstance(outcome, Outcome) and attempt.parent is not None and outcome.error is not None:
        attempt.parent.passed_on = outcome.error
    return outcome


async def _conclude(attempt: Attempt, take_step: TakeStep) -> Outcome | Again:
    fault, run = attempt.fault, attempt.run
    if fault is None:
        halted = attempt.error is None or isinstance(attempt.error, GovernorError)
        return actions.stopped(attempt) if halted and run.stop else Outcome(error=attempt.error)
    if fault.code == approvals.APPROVAL:
        if not approvals.nobody_to_ask(attempt):
            return approvals.ask(attempt, fault)
        attempt.fault = fault = approvals.unasked(fault)
    if fault.code == actions.OWED:
        return await actions.settle_debt(attempt, take_step)
    case = Case(attempt, fault, take_step)
    if again := retry.by_sdk(attempt, fault):
        case.note("retry")
        return again
    if attempt.rulebook.shadow or not _is_ours(attempt, fault):
        return _let_be(case)
    if again := retry.by_protocol(attempt, fault):
        case.note("retry")
        return again
    outcome = await _escalate(case)
    if run.stop is not None and isinstance(outcome, Outcome) and outcome.error is not None:
        return actions.stopped(attempt)
    return outcome


async def _escalate(case: Case) -> Outcome | Again:
    attempt, code = case.attempt, case.fault.code
    fallback = attempt.policy.fallback(code)
    if fallback and fallback.action in RECOVERING:
        if outcome := await _act(case, fallback):
            return outcome
        fallback = None
    _transit(case)
    for choice in ([fallback] if fallback else []) + attempt.policy.choices(code):
        outcome = await _act(case, choice)
        if outcome and not (
            choice is fallback and choice.action in PREPARING and attempt.rulebook.acts_on(code)
        ):
            return outcome
    raise AssertionError("the last choice always gives an outcome")


async def _act(case: Case, choice: ActionSpec) -> Outcome | Again | None:
    case.note(choice.action)
    return await ACTIONS[choice.action](case, choice)


def _is_ours(attempt: Attempt, fault: Fault) -> bool:
    """Whether the protocol handles a failure. An exception that it does not name goes on as it would."""
    if not fault.native or fault.code in attempt.policy.on_failure:
        return True
    return not _passing_through(attempt) and attempt.rulebook.names(
        fault.code, raised=attempt.error is not None
    )


def _passing_through(attempt: Attempt) -> bool:
    return attempt.error is not None and attempt.error is attempt.passed_on


def _let_be(case: Case) -> Outcome:
    attempt = case.attempt
    if not _passing_through(attempt):
        if _is_ours(attempt, case.fault):
            case.note(_would(case), shadow=True)
        else:
            case.note("continue_with_log" if attempt.error is None else "raise")
        _transit(case)
        if attempt.run.stop is not None and attempt.run.stop.failure is None:
            return actions.stopped(attempt)  # The failure led to a final state.
    return Outcome(None if attempt.result is NOTHING else attempt.result, attempt.error)


def _notice(case: Case) -> None:
    """A failure beside the step's result: a warning, a rule's finding, or a breach in shadow mode."""
    attempt, fault = case.attempt, case.fault
    if attempt.rulebook.shadow:
        if fault.code != actions.OWED:
            case.note(_would(case), shadow=True)
            _transit(case)
        return
    choice = _first_choice(case)
    if choice.action in BESIDE_A_RESULT and not retry.by_protocol(attempt, fault):
        case.note(choice.action)
        _transit(case)
        actions.beside_result(case, choice)
    elif attempt.fault is None and attempt.error is None:
        attempt.breach(fault)
    else:
        case.note("continue_with_log")


def _first_choice(case: Case) -> ActionSpec:
    code = case.fault.code
    return case.attempt.policy.fallback(code) or case.attempt.policy.choices(code)[0]


def _would(case: Case) -> str:
    if case.fault.code == approvals.APPROVAL:
        return "ask_human"
    return "retry" if retry.by_protocol(case.attempt, case.fault) else _first_choice(case).action


def _transit(case: Case) -> None:
    run = case.attempt.run
    if case.fault.transited or case.attempt.call.stands_for:
        return  # For a stand-in, the call that it stands for fires them.
    case.fault.transited = True
    with run.lock:
        if (state := run.rulebook.transition(run.state, case.fault.code)) is not None:
            run.move_to(state, case.attempt.id)
