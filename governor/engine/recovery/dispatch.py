"""Chooses what follows an attempt: a retry, then the fallback, then transitions, then the code's action."""

from typing import cast

from governor.adapter.calls import NOTHING
from governor.engine.approvals import APPROVAL_NEEDED
from governor.engine.attempt import Attempt
from governor.engine.policy import RECOVERING_ACTIONS, ActionSpec
from governor.engine.recovery import ask
from governor.engine.recovery.actions import ACTIONS, act_keeping_result, stopped_outcome
from governor.engine.recovery.context import FailureContext, TakeStep
from governor.engine.recovery.forced_calls import FORCED_CALL_PENDING, inject_forced_call
from governor.engine.recovery.retry import Retry, client_may_retry, protocol_retry, sdk_retry
from governor.engine.recovery.switch import MODEL_SWITCHED, is_fallback, switch_model
from governor.engine.recovery.wrap_up import LAST_CALL_DUE, left_for_outer_model
from governor.errors import GovernorError
from governor.failures.fault import Fault
from governor.protocol.actions import BUDGET_LOW_ACTIONS, RESULT_KEEPING_ACTIONS
from governor.util.drivers import Outcome

PREPARATORY_ACTIONS = ("pause_and_continue", "mark_unreachable_and_continue")
"""These report the failure to the model, unless its code has an action of its own."""


async def recover(attempt: Attempt, journal_key: str | None, take_step: TakeStep) -> Outcome | Retry:
    for warning in attempt.warnings:
        _handle_warning(FailureContext(attempt, warning, journal_key, take_step))
    fault, run = attempt.fault, attempt.run
    if fault is None:
        if attempt.status == "ok" and attempt.error is None:
            return Outcome(ask.with_reviewer_note(attempt))
        stopped = run.stop is not None and isinstance(attempt.error, GovernorError | None)
        return stopped_outcome(attempt) if stopped else Outcome(error=attempt.error)
    if fault.code == APPROVAL_NEEDED:
        if not ask.must_refuse_unasked(attempt):
            return ask.ask(attempt, journal_key, fault)
        attempt.set_status(attempt.status, fault := ask.unasked_fault(attempt, fault))
    if fault.code == FORCED_CALL_PENDING:
        return await inject_forced_call(attempt, take_step)
    if fault.code == LAST_CALL_DUE:
        return await _wrap_up_as_requested(attempt, take_step)
    context = FailureContext(attempt, fault, journal_key, take_step)
    if fault.code == MODEL_SWITCHED:
        return await switch_model(context)
    handled = not run.protocol.shadow and _is_handled(attempt, fault)
    retry = Retry() if fault.retry_at_once else sdk_retry(attempt, fault)
    if retry := retry or (protocol_retry(attempt, fault) if handled else None):
        context.record("retry")
        return retry
    if not handled:
        return _propagate(context)
    outcome = await _escalate(context)
    if run.stop is not None and isinstance(outcome, Outcome) and outcome.error is not None:
        return stopped_outcome(attempt)
    return outcome


def record_retry(attempt: Attempt) -> None:
    """Record the failure of a try that its client is repeating."""
    assert attempt.fault is not None
    FailureContext(attempt, attempt.fault, None, cast(TakeStep, None)).record("retry")


async def _wrap_up_as_requested(attempt: Attempt, take_step: TakeStep) -> Outcome | Retry:
    """The failure was an earlier step's, which has applied its transition."""
    cause = attempt.run.stored.wrap_up.value
    assert cause is not None
    context = FailureContext(attempt, Fault(cause["code"], cause["message"]), None, take_step)
    outcome = await _act(context, ActionSpec("wrap_up")) or await _act(context, ActionSpec("finish"))
    assert outcome is not None
    return outcome


async def _escalate(context: FailureContext) -> Outcome | Retry:
    policy, code = context.attempt.policy, context.fault.code
    fallback = policy.fallback(code)
    if fallback and fallback.action in RECOVERING_ACTIONS:
        if outcome := await _act(context, fallback):
            return outcome
        fallback = None
    _apply_transition(context)
    for spec in ([fallback] if fallback else []) + policy.actions(code):
        outcome = await _act(context, spec)
        only_prepares = (
            spec is fallback and spec.action in PREPARATORY_ACTIONS and policy.protocol.has_action_for(code)
        )
        if outcome and not only_prepares:
            return outcome
    raise AssertionError("the last action always returns an outcome")


async def _act(context: FailureContext, spec: ActionSpec) -> Outcome | Retry | None:
    context.record(spec.action)
    return await ACTIONS[spec.action](context, spec)


def _is_handled(attempt: Attempt, fault: Fault) -> bool:
    """Whether the protocol handles a failure. An exception that it does not name propagates as it would."""
    if fault.native and client_may_retry(attempt, fault):
        return False
    if not fault.native or fault.code in attempt.policy.on_failure:
        return True
    if attempt.call.kind == "tool" and attempt.call.call_id and left_for_outer_model(attempt.error):
        return True
    return not _raised_by_child(attempt) and attempt.run.protocol.handles(
        fault.code, raised=attempt.error is not None
    )


def _raised_by_child(attempt: Attempt) -> bool:
    return attempt.error is not None and attempt.error is attempt.child_error


def _propagate(context: FailureContext) -> Outcome:
    """Record the failure, and let the call's own result or error through."""
    attempt, run = context.attempt, context.run
    if not _raised_by_child(attempt):
        if _is_handled(attempt, context.fault):
            context.record(_shadow_action(context), shadow=True)
        else:
            context.record("continue_with_log" if attempt.error is None else "raise")
        _apply_transition(context)
        if run.stop is not None and run.stop.failure is None:
            return stopped_outcome(attempt)  # The failure led to a final state.
    return Outcome(None if attempt.result is NOTHING else attempt.result, attempt.error)


def _handle_warning(context: FailureContext) -> None:
    """A fault that came with a result: a warning, a rule's finding, or any rule's fault in shadow mode."""
    attempt, fault = context.attempt, context.fault
    if fault.advisory:
        context.record("continue_with_log")
        return
    if context.run.protocol.shadow:
        if fault.code != FORCED_CALL_PENDING:
            context.record(_shadow_action(context), shadow=True)
            _apply_transition(context)
        return
    spec = attempt.policy.first_action(fault.code)
    if fault.keeps_result and spec.action not in BUDGET_LOW_ACTIONS:
        spec = ActionSpec("continue_with_log")
    if fault.keeps_result or (spec.action in RESULT_KEEPING_ACTIONS and not protocol_retry(attempt, fault)):
        context.record(spec.action)
        _apply_transition(context)
        act_keeping_result(context, spec)
    elif attempt.fault is None and attempt.error is None:
        attempt.fail(fault)
    else:
        context.record("continue_with_log")


def _shadow_action(context: FailureContext) -> str:
    """What would have followed under enforcement."""
    attempt, fault = context.attempt, context.fault
    if fault.code == APPROVAL_NEEDED:
        return "ask_human"
    return "retry" if protocol_retry(attempt, fault) else attempt.policy.first_action(fault.code).action


def _apply_transition(context: FailureContext) -> None:
    run, fault = context.run, context.fault
    if fault.transitioned or is_fallback(context.attempt):
        return  # For a fallback, the call that it replaces applies the transition.
    fault.transitioned = True
    with run.lock:
        if (state := run.protocol.next_state(run.state, fault.code)) is not None:
            run.enter_state(state, context.attempt.id)
