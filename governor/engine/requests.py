"""Makes a model call and the provider request inside it one step, and links a client's retries."""

from collections.abc import Collection
from contextvars import ContextVar
from typing import cast
from weakref import ref

from governor.adapter.calls import ModelCall, RequestCall
from governor.adapter.runtime import Continuation, Runtime
from governor.engine.attempt import Attempt, SentRequest
from governor.engine.guards.model_budget import ModelBudget
from governor.engine.pipeline import Pipeline
from governor.engine.run import Run
from governor.errors import GovernorError
from governor.failures.fault import Fault
from governor.util.drivers import Driver, Outcome

MAX_GOVERNORS = 4
_ANSWER_TOOL = "final_result"
"""How pydantic-ai asks for a structured answer. It runs nothing."""

_OBSERVED: ContextVar[tuple[ref[Attempt], ...]] = ContextVar("governor_observed_models", default=())
"""The observed model calls that were started here. Unlike governed ones, they are not in the scope."""
_DIRECT: ContextVar[tuple[Attempt, ...]] = ContextVar("governor_direct_requests", default=())
"""For each Governor, the last request made here that was a step of its own."""


class RequestRefused(GovernorError):
    """Unwinds a client to the model call that it was made for. That call's step has the reason."""


class JoinedRequest(Continuation):
    def __init__(self, attempt: Attempt, *, admitted: bool) -> None:
        self._attempt, self._request = attempt, attempt.request
        self.step = attempt if admitted else None
        self.outcome = Outcome(error=None if admitted else RequestRefused(f"{attempt.id} was refused."))

    async def resume(self, driver: Driver, executed: Outcome | None = None) -> None:
        """It is charged now, as the call may end much later: with all the other prompts of a batch, say."""
        assert executed is not None and self._request is not None
        request, error, self.step, self.outcome = self._request, executed.error, None, executed
        request.error = error
        request.reply = request.call.reply_in(error) if error else request.call.parse_reply(executed.value)
        for budget in _budgets(self._attempt) if request is self._attempt.request else ():
            await budget.charge(self._attempt, driver, request.reply, error)


def note_started(attempt: Attempt) -> None:
    """An observed model call has been admitted."""
    if isinstance(attempt.call, RequestCall):
        others = [each for each in _DIRECT.get() if each.run is not attempt.run and each.status != "ok"]
        _DIRECT.set((*others[-MAX_GOVERNORS:], attempt))
    else:
        _OBSERVED.set(tuple(map(ref, (*_observed_calls(), attempt))))


def retried_by(call: RequestCall, run: Run) -> Attempt | None:
    """The failed request that `call` repeats."""
    for each in _DIRECT.get():
        failed = each.run is run and each.status == "failed" and each.call.name == call.name
        if failed and each.input.hash == call.measure_prompt(run.estimator).payload.hash:
            return each
    return None


def warn_of_ungoverned_tools(run: Run, functions: Collection[str]) -> None:
    """For each tool that has rules, and whose result a model has been sent though it had no step."""
    config, known = run.protocol.config, run.engine.policies.tools
    for name, is_renamed in run.lineage.open_calls.pop_answered().items():
        common_rules = not is_renamed and (config.unlisted_tools == "deny" or "*" in config.tools)
        if (
            not (common_rules or config.lists("tool", name))
            or name == _ANSWER_TOOL
            or run.has_step_named(name)
        ):
            continue
        if name in functions:
            run.engine.warn_once(
                f"The model's call to {name} was answered without the function that gov.function returned. "
                "If the agent has the original, its rules are not applied: give it the governed one."
            )
        elif name not in known:
            run.engine.warn_once(
                f"The model has called {name:.100}, and no governed tool has that name, so the protocol's rules for "
                "it were not applied. Give the agent a function of that name that gov.function has wrapped."
            )


async def find_owner(
    call: RequestCall, runtime: Runtime, step: Attempt | None, driver: Driver
) -> Attempt | None:
    """The model call that sends this request. Any other model call around it only delegates, and is not charged."""
    if call.embeds:
        return None
    observed = [each for each in _observed_calls() if each.invocation.runtime is runtime]
    expected = [
        each for each in observed if each.parent is step and _model(each).sends_request and _is_waiting(each)
    ]
    if len(observed) > 1 or not expected:
        observed = [each for each in observed if _model(each).is_on_stack()] or expected[:1]
    enclosing = (step, *step.ancestors) if step else ()
    around = [
        each for each in (*observed[::-1], *enclosing) if each.call.kind == "model" and not each.timer.stopped
    ]
    innermost = next((each for each in around if step in (each, each.parent)), None)
    owner = innermost if innermost is not None and _is_waiting(innermost) else None
    for each in around:
        for budget in _budgets(each) if each is not owner and each.request is None else ():
            await budget.release(each, driver)
    return owner


async def join(pipeline: Pipeline, attempt: Attempt, call: RequestCall, driver: Driver) -> JoinedRequest:
    """Admit a request as part of `attempt`, or of the next attempt if it is a retry."""
    if not attempt.executed:  # Its client is retrying a refusal.
        return JoinedRequest(attempt, admitted=False)
    error = attempt.request.error if attempt.request else None
    if error is not None and not await pipeline.retry_in_place(attempt, error, driver):
        return JoinedRequest(attempt, admitted=False)
    attempt.set_request(request := SentRequest(call, call.measure_prompt(attempt.run.estimator)))
    for budget in _budgets(attempt):
        try:
            await budget.admit_request(attempt, driver, request)
        except Fault as fault:
            fault.guard = budget.id
            if attempt.refuse_request(fault):
                return JoinedRequest(attempt, admitted=False)
    if attempt.invocation.persists:
        await attempt.invocation.save(driver)
    request.admitted = not attempt.timer.stopped
    return JoinedRequest(attempt, admitted=request.admitted)


def _observed_calls() -> list[Attempt]:
    return [each for found in _OBSERVED.get() if (each := found()) is not None and not each.timer.stopped]


def _is_waiting(attempt: Attempt) -> bool:
    """Whether the next request is its own: it has sent none, or the last one failed or was refused."""
    request = attempt.request
    return request is None or isinstance(request.error, Exception) or not attempt.executed


def _model(attempt: Attempt) -> ModelCall:
    return cast(ModelCall, attempt.call)


def _budgets(attempt: Attempt) -> list[ModelBudget]:
    return [guard for guard in attempt.guards.all if isinstance(guard, ModelBudget)]
