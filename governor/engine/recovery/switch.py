"""Makes a call with another model because of a threshold, or with its own again."""

from governor.engine.attempt import Attempt
from governor.engine.recovery.context import FailureContext
from governor.errors import StepFailed
from governor.util.drivers import Outcome

MODEL_SWITCHED = "MODEL_SWITCHED"
"""Its fault's `resource` is the target, or empty for the application's own model."""


def was_switched(attempt: Attempt) -> bool:
    return "switched" in attempt.marks


def switched_to(attempt: Attempt) -> str | None:
    """The target that this attempt was made for, or `None` if it does not follow a switch."""
    before = attempt.replaces
    return before.fault.resource if before is not None and before.fault and was_switched(before) else None


def is_fallback(attempt: Attempt) -> bool:
    """Whether it replaces an attempt that failed. A switch is no failure, so its call stands for the original."""
    before = attempt.replaces
    while before is not None and before.fault and before.fault.code == MODEL_SWITCHED:
        before = before.replaces
    return before is not None


def follows_failed_switch(attempt: Attempt) -> bool:
    before = attempt.replaces
    return bool(before and before.fault and before.fault.code == MODEL_SWITCHED and not was_switched(before))


async def switch_model(context: FailureContext) -> Outcome:
    """Unlike a fallback's, the other model's outcome is final, even if it is an error."""
    first, target = context.attempt, context.fault.resource
    while first.replaces is not None and was_switched(first.replaces):
        first = first.replaces
    try:
        call = first.call.fallback_call(first, target, None) if target else first.call
    except Exception as error:  # A missing key or package must not refuse an owner who has budget left.
        context.run.engine.warn_once(f"{target} cannot be set up, so no call is switched to it: {error}")
        context.fault.message = f"{target} cannot be set up, so the call stays with {context.call.name}"
        context.record("continue_with_log")
        return await context.call_instead(context.call)
    context.record("use_model")
    context.attempt.marks.append("switched")
    return Outcome(error=StepFailed(context.failure)) if call is None else await context.call_instead(call)
