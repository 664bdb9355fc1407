"""The action `call_tool` queues a call. It is made as the model's next reply, or else directly."""

from typing import Any

from governor.adapter.calls import NOTHING, ModelCall
from governor.engine.attempt import Attempt
from governor.engine.invocation import Invocation
from governor.engine.policy import ActionSpec
from governor.engine.recovery.context import FailureContext, TakeStep
from governor.engine.recovery.retry import Retry
from governor.engine.run import Run
from governor.errors import StepFailed
from governor.telemetry.logs import log
from governor.util.drivers import Driver, Outcome

FORCED_CALL_PENDING = "TOOL_CALL_OWED"
"""The code of a fault that is no failure: a model call gives way to the queued call."""


def queue_forced_call(context: FailureContext, spec: ActionSpec) -> bool:
    """A target that fails, or a limit that is still reached after the call, must not cause a loop."""
    stored, code = context.run.stored, context.fault.code
    if context.call.name == spec.target or (args := context.evaluate_args(spec)) is None:
        return False
    if context.call.kind != "tool" and not context.attempt.executed:
        if code in stored.forced_for_code:
            return False
        stored.forced_for_code[code] = True
    stored.forced_calls[spec.target] = args
    return True


async def inject_forced_call(attempt: Attempt, take_step: TakeStep) -> Outcome | Retry:
    """Make the queued call in place of a model call."""
    call, forced = attempt.call, _dequeue(attempt.run)
    reply = call.tool_call_reply(*forced) if forced and isinstance(call, ModelCall) else NOTHING
    if reply is not NOTHING:
        attempt.set_result(reply, "forced")
        return Outcome(reply)
    if forced is not None:
        await _call_directly(attempt.invocation, attempt.parent, attempt.driver, take_step, *forced)
    return Retry()


async def run_forced_calls(
    invocation: Invocation, parent: Attempt | None, driver: Driver, take_step: TakeStep
) -> None:
    """Make the queued calls, where no model call comes next."""
    for _ in range(len(invocation.run.stored.forced_calls)):
        if invocation.run.stop is None and (forced := _dequeue(invocation.run)) is not None:
            await _call_directly(invocation, parent, driver, take_step, *forced)


def _dequeue(run: Run) -> tuple[str, dict[str, Any]] | None:
    with run.lock:
        forced = next(iter(list(run.stored.forced_calls.items())), None)
        if forced is not None:
            run.stored.forced_calls.remove(forced[0])
        return forced


async def _call_directly(
    invocation: Invocation, parent: Attempt | None, driver: Driver, take_step: TakeStep, name: str, args: Any
) -> None:
    if (call := invocation.runtime.tool_call(invocation.info, name, args)) is None:
        log.error("call_tool names %r, which is not one of the governed tools.", name)
        return
    outcome = await take_step(call, invocation, parent, driver)
    if outcome.error is not None and call.control_flow_status(outcome.error) == "interrupted":
        invocation.run.stored.forced_calls[name] = args
    if not isinstance(outcome.error, StepFailed) and invocation.run.stop is None:
        outcome.unwrap()
