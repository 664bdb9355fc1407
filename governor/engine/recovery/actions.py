"""The protocol's actions. Each gives the step's outcome, or `None` where it cannot, so that the next is tried."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING, Call, ModelCall
from governor.contracts.conditions import ConditionError
from governor.engine import approvals
from governor.engine.condition_context import Facts
from governor.engine.recovery import cache
from governor.engine.recovery.retry import Again
from governor.engine.run import Stop
from governor.errors import StepFailed
from governor.failures.fault import Fault
from governor.records import Failure
from governor.telemetry import logs
from governor.util.drivers import Driver, Outcome
from governor.util.serialization import fix_surrogates

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.invocation import Invocation
    from governor.engine.policy import ActionSpec

TakeStep = Callable[[Call, "Invocation", "Attempt | None", Driver], Awaitable[Outcome]]

OWED = "TOOL_CALL_OWED"
"""No failure: a model call gives way to the tool that `call_tool` named."""
DETAIL_LIMIT = 2000


class Case:
    """One fault of one attempt, and the `Failure` that it is recorded as."""

    failure: Failure

    def __init__(self, attempt: Attempt, fault: Fault, take_step: TakeStep) -> None:
        self.attempt, self.fault, self.take_step = attempt, fault, take_step
        self._index: int | None = None

    def note(self, action: str, *, shadow: bool = False) -> None:
        """Record what follows. A later action for the same fault replaces an earlier one."""
        attempt, rulebook = self.attempt, self.attempt.rulebook
        message = self._message(rulebook.recordable(self.fault.detail))
        level = rulebook.level(self.fault.code)
        self.failure = Failure(
            code=self.fault.code, level=level, message=message, step=attempt.id, action=action, shadow=shadow
        )
        if self._index is None:
            self._index = len(attempt.failures)
            attempt.failures.append(self.failure)
        attempt.failures[self._index] = self.failure

    def for_model(self) -> dict[str, str]:
        message = self._message(self.fault.detail[:DETAIL_LIMIT])
        return {"status": "error", "code": self.fault.code, "error_message": message}

    def arguments(self, choice: ActionSpec) -> dict[str, Any] | None:
        """The action's `args`, evaluated; `None` if one cannot be."""
        facts = Facts(self.attempt, self.failure)
        try:
            return {
                name: self.attempt.rulebook.condition(source).value(facts)
                for name, source in choice.args.items()
            }
        except ConditionError as error:
            logs.log.warning(
                "The args of %s for %s cannot be evaluated: %s", choice.action, self.fault.code, error
            )
            return None

    def _message(self, detail: str) -> str:
        attempt, fault = self.attempt, self.fault
        message = f"{fault.message}: {detail}" if detail else fault.message
        if not message.endswith((".", "?", "!")):
            message += "."
        lost = attempt.executed and attempt.result is NOTHING and fault.code in ("TIMEOUT", "NETWORK_ERROR")
        if attempt.call.kind == "tool" and not attempt.idempotent:
            if lost:
                message += (
                    " Its outcome is unknown: it may have taken effect, so check before calling it again."
                )
            elif (
                attempt.executed
                and attempt.output
                and fault.code != "EXECUTION_ERROR"
                and attempt.fault is fault
            ):
                message += " The call did run."
        return fix_surrogates(attempt.rulebook.worded(fault, attempt.id, message))


def stopped(attempt: Attempt) -> Outcome:
    """A step's outcome in a run that is over: tool calls are answered, and all else leaves."""
    call, stop = attempt.call, attempt.run.stop
    assert stop is not None
    own = stop.failure is not None and stop.failure.step == attempt.id
    fate = "" if own else "This call was cut short. " if attempt.executed else "This call did not run. "
    result = call.error_answer({"status": "error", "code": stop.code, "error_message": fate + stop.reason})
    if result is NOTHING and attempt.parent is None and not attempt.invocation.opening.tidies_up:
        result = call.closing(attempt, stop.reason, finish=stop.finish)
    return Outcome(error=call.halt(attempt)) if result is NOTHING else Outcome(result)


def beside_result(case: Case, choice: ActionSpec) -> None:
    """Take an action for a failure that leaves the step's result standing."""
    if choice.action in ("stop_and_report", "finish"):
        _end(case, choice)
    elif choice.action == "call_tool":
        _owe(case, choice)
    elif choice.action == "ask_human":
        approvals.ask_at_next_call(case.attempt.run, case.failure)


async def settle_debt(attempt: Attempt, take_step: TakeStep) -> Outcome | Again:
    """Make the tool call that is owed: as the model's reply where that can be replaced, else directly."""
    call = attempt.call
    attempt.fault = None
    debt = _take_debt(attempt.invocation)
    if debt is not None and isinstance(call, ModelCall) and (reply := call.calling(*debt)) is not NOTHING:
        attempt.returned(reply)
        attempt.marks.append("forced")
        return Outcome(reply)
    if debt is not None:
        await _call_directly(attempt.invocation, attempt.parent, attempt.driver, take_step, *debt)
    return Again()


async def pay_debt(
    invocation: Invocation, parent: Attempt | None, driver: Driver, take_step: TakeStep
) -> None:
    """Call the tool that is owed, if any, where no model call comes next to do it."""
    for _ in invocation.run.memory.all("owed"):
        if invocation.run.stop is None and (debt := _take_debt(invocation)) is not None:
            await _call_directly(invocation, parent, driver, take_step, *debt)


def _take_debt(invocation: Invocation) -> tuple[str, dict[str, Any]] | None:
    run = invocation.run
    with run.lock:
        debt = next(iter(run.memory.all("owed")), None)
        if debt is not None:
            run.memory.remove("owed", debt[0])
        return debt


async def _call_directly(
    invocation: Invocation, parent: Attempt | None, driver: Driver, take_step: TakeStep, name: str, args: Any
) -> None:
    call = invocation.opening.tools(name, args)
    if call is None:
        logs.log.error("call_tool names %r, which is not one of the governed tools.", name)
        return
    outcome = await take_step(call, invocation, parent, driver)
    if outcome.error is not None and call.signal(outcome.error) == "interrupted":
        invocation.run.memory.set("owed", name, args)
    if not isinstance(outcome.error, StepFailed) and invocation.run.stop is None:
        outcome.unwrap()


def _end(case: Case, choice: ActionSpec) -> None:
    case.attempt.run.end_with(Stop(case.failure.message, case.failure, finish=choice.action == "finish"))


def _owe(case: Case, choice: ActionSpec) -> bool:
    attempt = case.attempt
    # A target that fails, or a limit that is still reached after the call, must not loop.
    if attempt.call.name == choice.target or (args := case.arguments(choice)) is None:
        return False
    if attempt.call.kind != "tool" and not attempt.executed:
        if attempt.run.memory.get("called_for", case.fault.code):
            return False
        attempt.run.memory.set("called_for", case.fault.code, True)
    attempt.run.memory.set("owed", choice.target, args)
    return True


def _given(attempt: Attempt, result: Any, mark: str) -> Outcome | None:
    if result is NOTHING:
        return None
    attempt.output = attempt.call.output_payload(attempt.run, result)
    attempt.result = result
    attempt.marks.append(mark)
    return Outcome(result)


async def degrade(case: Case, choice: ActionSpec) -> Outcome:
    attempt = case.attempt
    if (answer := attempt.call.error_answer(case.for_model())) is not NOTHING:
        return Outcome(answer)
    if attempt.call.kind == "model" and attempt.error is not None:
        return Outcome(error=attempt.error)
    error = StepFailed(case.failure)
    error.__cause__ = attempt.error
    return Outcome(error=error)


async def continue_with_log(case: Case, choice: ActionSpec) -> Outcome:
    attempt = case.attempt
    result = attempt.call.skipped() if attempt.result is NOTHING else attempt.result
    return await degrade(case, choice) if result is NOTHING else Outcome(result)


async def stop(case: Case, choice: ActionSpec) -> Outcome:
    _end(case, choice)
    answer = case.attempt.call.error_answer(case.for_model())
    return stopped(case.attempt) if answer is NOTHING else Outcome(answer)


async def ask_human(case: Case, choice: ActionSpec) -> Outcome | None:
    return (
        approvals.ask(case.attempt, case.fault, case.failure)
        if approvals.can_help(case.attempt, case.fault)
        else None
    )


async def use_cached(case: Case, choice: ActionSpec) -> Outcome | None:
    return _given(case.attempt, await cache.recall(case.attempt), "stale")


async def use_value(case: Case, choice: ActionSpec) -> Outcome | None:
    attempt = case.attempt
    if attempt.policy.output_violation(attempt.call, choice.target) is not None:
        logs.log.warning("The value of use_value for %s breaks its output contract.", attempt.call.name)
        return None
    return _given(attempt, attempt.call.result_of(choice.target), "replaced")


async def use_other(case: Case, choice: ActionSpec) -> Outcome | None:
    attempt = case.attempt
    args = case.arguments(choice)
    call = (
        None
        if args is None or attempt.call.observed
        else attempt.call.stand_in(attempt, choice.target, args or None)
    )
    tried: Attempt | None = attempt
    while call is not None and tried is not None:
        if tried.call.name == call.name:
            return None
        tried = tried.call.stands_for
    if call is None or not attempt.call.repeatable:
        return None
    call.stands_for = attempt
    outcome = await case.take_step(call, attempt.invocation, attempt.parent, attempt.driver)
    if outcome.error is None:
        return None if call.error_in(outcome.value) is not None and attempt.run.stop is None else outcome
    attempt.stood_in = call.signal(outcome.error) is not None
    return outcome if attempt.stood_in else None


async def pause(case: Case, choice: ActionSpec) -> Outcome:
    asked = case.fault.retry_after
    await case.attempt.sleep(choice.backoff_seconds if asked is None else asked)
    return await degrade(case, choice)


async def mark_unreachable(case: Case, choice: ActionSpec) -> Outcome:
    attempt = case.attempt
    attempt.run.memory.set("unreachable", f"{attempt.call.name} {attempt.input.hash}", attempt.id)
    return await degrade(case, choice)


async def call_tool(case: Case, choice: ActionSpec) -> Outcome | Again | None:
    attempt, call = case.attempt, case.attempt.call
    if not _owe(case, choice):
        return None
    if call.kind == "tool":
        outcome = await degrade(case, choice)
        if outcome.error is not None:
            await pay_debt(attempt.invocation, attempt.parent, attempt.driver, case.take_step)
        return outcome
    if isinstance(call, ModelCall) and not call.observed and call.repeatable:
        return Again()
    await pay_debt(attempt.invocation, attempt.parent, attempt.driver, case.take_step)
    result = call.skipped()
    return await degrade(case, choice) if result is NOTHING else Outcome(result)


ACTIONS: dict[str, Callable[[Case, ActionSpec], Awaitable[Outcome | Again | None]]] = {
    "retry_or_degrade": degrade,
    "continue_with_log": continue_with_log,
    "stop_and_report": stop,
    "finish": stop,
    "ask_human": ask_human,
    "use_cached_if_available": use_cached,
    "use_value": use_value,
    "use_tool": use_other,
    "use_model": use_other,
    "pause_and_continue": pause,
    "mark_unreachable_and_continue": mark_unreachable,
    "call_tool": call_tool,
}
