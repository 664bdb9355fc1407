"""The protocol's actions. Each returns the step's outcome, or `None` if it cannot, so that the next is tried."""

from collections.abc import Awaitable, Callable
from typing import Any

from governor.adapter.calls import NOTHING, Call, ModelCall
from governor.adapter.context import Stop
from governor.engine import taint
from governor.engine.attempt import Attempt
from governor.engine.policy import ActionSpec
from governor.engine.recovery import ask, cache, wrap_up
from governor.engine.recovery.context import FailureContext
from governor.engine.recovery.forced_calls import queue_forced_call, run_forced_calls
from governor.engine.recovery.retry import Retry
from governor.engine.recovery.switch import was_switched
from governor.errors import StepFailed
from governor.telemetry.logs import log
from governor.util.drivers import Outcome


def stopped_outcome(attempt: Attempt) -> Outcome:
    """A step's outcome in a run that has stopped: a tool call is answered, and any other call raises."""
    call, stop = attempt.call, attempt.run.stop
    assert stop is not None
    caused_it = stop.failure is not None and stop.failure.step == attempt.id
    prefix = (
        "" if caused_it else "This call was cut short. " if attempt.executed else "This call did not run. "
    )
    result = call.error_result({"status": "error", "code": stop.code, "error_message": prefix + stop.reason})
    if result is NOTHING and attempt.parent is None and not attempt.invocation.info.repairs_history:
        result = call.final_result(attempt, stop.reason, finish=stop.finish)
    return Outcome(error=call.stop_error(attempt)) if result is NOTHING else Outcome(result)


def act_keeping_result(context: FailureContext, spec: ActionSpec) -> None:
    """Take an action for a failure that leaves the step's result standing."""
    if spec.action in ("stop_and_report", "finish"):
        _set_stop(context, spec)
    elif spec.action == "wrap_up":
        wrap_up.request_wrap_up(context)
    elif spec.action == "call_tool":
        queue_forced_call(context, spec)
    elif spec.action == "ask_human":
        failure = context.failure
        context.run.stored.deferred_question.value = f"{failure.code}: {failure.message} Approve to go on."


async def degrade(context: FailureContext, spec: ActionSpec) -> Outcome:
    """Report the failure to the model, or else raise it."""
    cause = context.attempt.error
    if (result := context.error_result()) is not NOTHING:
        return Outcome(result)
    if context.call.kind == "model" and cause is not None:
        return Outcome(error=cause)
    error = StepFailed(context.failure)
    error.__cause__ = cause
    return Outcome(error=error)


async def continue_with_log(context: FailureContext, spec: ActionSpec) -> Outcome:
    attempt = context.attempt
    result = attempt.call.skipped_result() if attempt.result is NOTHING else attempt.result
    return await degrade(context, spec) if result is NOTHING else Outcome(result)


async def stop(context: FailureContext, spec: ActionSpec) -> Outcome:
    _set_stop(context, spec)
    result = context.error_result()
    return stopped_outcome(context.attempt) if result is NOTHING else Outcome(result)


async def ask_human(context: FailureContext, spec: ActionSpec) -> Outcome | Retry | None:
    if not ask.person_can_resolve(context.attempt, context.fault):
        return None
    return ask.ask(context.attempt, context.journal_key, context.fault, context.failure)


async def use_cached(context: FailureContext, spec: ActionSpec) -> Outcome | None:
    outcome = _replace_result(context.attempt, await cache.load_result(context.attempt), "stale")
    if outcome is not None and context.attempt.policy.untrusted:
        taint.add_output(context.attempt)
    return outcome


async def use_value(context: FailureContext, spec: ActionSpec) -> Outcome | None:
    attempt = context.attempt
    if attempt.policy.output_violation(attempt.call, spec.target) is not None:
        log.warning("The value of use_value for %s breaks its output contract.", attempt.call.name)
        return None
    return _replace_result(attempt, attempt.call.result_of(spec.target), "replaced")


async def use_fallback_call(context: FailureContext, spec: ActionSpec) -> Outcome | None:
    attempt, args = context.attempt, context.evaluate_args(spec)
    if args is None or attempt.call.observed:
        return None
    call = attempt.call.fallback_call(attempt, spec.target, args or None)
    if call is None or not attempt.call.repeatable:
        return None
    tried: Attempt | None = attempt
    while tried is not None:
        if _identity(tried.call) == _identity(call) and not was_switched(tried):
            return None
        tried = tried.replaces
    outcome = await context.call_instead(call)
    if outcome.error is None:
        return None if call.error_in(outcome.value) is not None and attempt.run.stop is None else outcome
    context.fault.fallback_interrupted = call.control_flow_status(outcome.error) is not None
    return outcome if context.fault.fallback_interrupted else None


async def pause(context: FailureContext, spec: ActionSpec) -> Outcome:
    retry_after = context.fault.retry_after
    await context.attempt.sleep(spec.backoff_seconds if retry_after is None else retry_after)
    return await degrade(context, spec)


async def mark_unreachable(context: FailureContext, spec: ActionSpec) -> Outcome:
    attempt = context.attempt
    attempt.run.stored.unreachable[attempt.input_key()] = attempt.id
    return await degrade(context, spec)


async def call_tool(context: FailureContext, spec: ActionSpec) -> Outcome | Retry | None:
    attempt, call = context.attempt, context.call
    if not queue_forced_call(context, spec):
        return None
    if call.kind == "tool":
        outcome = await degrade(context, spec)
        if outcome.error is not None:
            await run_forced_calls(attempt.invocation, attempt.parent, attempt.driver, context.take_step)
        return outcome
    if isinstance(call, ModelCall) and not call.observed and call.repeatable:
        return Retry()
    await run_forced_calls(attempt.invocation, attempt.parent, attempt.driver, context.take_step)
    result = call.skipped_result()
    return await degrade(context, spec) if result is NOTHING else Outcome(result)


async def wrap_up_run(context: FailureContext, spec: ActionSpec) -> Outcome | None:
    attempt, call = context.attempt, context.call
    if wrap_up.is_last(attempt):
        return await wrap_up.shorten_last_call(context)
    if call.kind == "tool" and call.call_id:
        wrap_up.request_wrap_up(context)
        return await degrade(context, spec)
    if wrap_up.is_inside_tool(attempt):
        wrap_up.request_wrap_up(context)
        return Outcome(error=StepFailed(context.failure))
    if call.kind != "model" or call.observed or not call.repeatable:
        return None
    wrap_up.request_wrap_up(context)
    if await wrap_up.claim_last_call(attempt):
        return await wrap_up.make_last_call(context)
    context.record("finish")
    return await stop(context, ActionSpec("finish"))


def _identity(call: Call) -> tuple[str | None, str]:
    """Another provider may serve a model of the same name."""
    return call.provider if isinstance(call, ModelCall) else None, call.name


def _set_stop(context: FailureContext, spec: ActionSpec) -> None:
    context.run.set_stop(Stop(context.failure.message, context.failure, finish=spec.action == "finish"))


def _replace_result(attempt: Attempt, result: Any, mark: str) -> Outcome | None:
    if result is NOTHING:
        return None
    attempt.set_result(result, mark, keep_status=True)
    return Outcome(result)


ACTIONS: dict[str, Callable[[FailureContext, ActionSpec], Awaitable[Outcome | Retry | None]]] = {
    "retry_or_degrade": degrade,
    "continue_with_log": continue_with_log,
    "stop_and_report": stop,
    "finish": stop,
    "wrap_up": wrap_up_run,
    "ask_human": ask_human,
    "use_cached_if_available": use_cached,
    "use_value": use_value,
    "use_tool": use_fallback_call,
    "use_model": use_fallback_call,
    "pause_and_continue": pause,
    "mark_unreachable_and_continue": mark_unreachable,
    "call_tool": call_tool,
}
