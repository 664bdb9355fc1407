"""The action `wrap_up`: a run's last model call, which has no tools and so must answer."""

from typing import cast

from governor.adapter.calls import ModelCall
from governor.engine.attempt import Attempt
from governor.engine.recovery.context import FailureContext
from governor.engine.run import Run
from governor.engine.state import WrapUp
from governor.errors import StepFailed
from governor.util.drivers import Outcome, Poller

LAST_CALL_DUE = "LAST_CALL_DUE"
"""The code of a fault that is no failure: a model call gives way to the last call."""
CUT_MARGIN = 0.9


def request_wrap_up(context: FailureContext) -> None:
    """Make the run's next model call its last. The first cause is kept."""
    state, fault = context.run.stored.wrap_up, context.fault
    with context.run.lock:
        state.value = state.value or WrapUp(code=fault.code, message=fault.message, done=False)


def is_last(attempt: Attempt) -> bool:
    return isinstance(attempt.call, ModelCall) and attempt.call.is_last


def is_inside_tool(attempt: Attempt) -> bool:
    """Whether another model waits for its outcome, as for a subagent's. The last call is left to that model."""
    return any(each.call.kind == "tool" and each.call.call_id for each in attempt.ancestors)


def left_for_outer_model(error: BaseException | None) -> bool:
    """Whether a tool's error is that of a model call inside it, which must be reported for the run to wrap up."""
    return isinstance(error, StepFailed) and error.failure.action == "wrap_up"


async def claim_last_call(attempt: Attempt) -> bool:
    """False if the run has had it. A parallel branch waits for it, so as not to end the run before the answer."""
    run, poller = attempt.run, Poller(attempt.driver, attempt.max_wait)
    while True:
        with run.lock:
            if not run.in_last_call:
                run.in_last_call = not _state(run)["done"]
                return run.in_last_call
        if not await poller.wait():
            return False


async def make_last_call(context: FailureContext) -> Outcome | None:
    """Once it is claimed."""
    run, call = context.run, cast(ModelCall, context.call)
    try:
        last = call.last_call(1.0)
        outcome = None if last is None else await context.call_instead(last)
        if outcome is not None and outcome.error is None:
            run.stored.wrap_up.value = {**_state(run), "done": True}
            run.reserve = {}
            run.engine.reserves.drop(run.id)
        return outcome
    finally:
        run.in_last_call = False


async def shorten_last_call(context: FailureContext) -> Outcome | None:
    """The reserve was set aside before the latest tool results came, so they may have to be cut to fit."""
    if (share := context.fault.affordable_input) is None:
        return None
    shorter = cast(ModelCall, context.call).last_call(CUT_MARGIN * min(share, 1.0))
    return None if shorter is None else await context.call_instead(shorter)


def _state(run: Run) -> WrapUp:
    return cast(WrapUp, run.stored.wrap_up.value)
