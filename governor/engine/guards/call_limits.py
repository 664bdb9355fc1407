"""Guards on how often calls are made, repeated or refused in one run."""

from governor.engine.approvals import APPROVAL_NEEDED
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.engine.policy import Policy
from governor.engine.recovery.switch import is_fallback
from governor.engine.recovery.wrap_up import is_last
from governor.engine.run import Run
from governor.failures.fault import Fault
from governor.util.serialization import to_payload

MODEL_CALLS = "taken model"
_REJECTED = "APPROVAL_DENIED"


def _counter(policy: Policy) -> str:
    return MODEL_CALLS if policy.kind == "model" else f"taken {policy.kind} {policy.name}"


def calls_left(run: Run, policy: Policy) -> int | None:
    limit = policy.constraints.max_calls_per_task
    return None if limit is None else limit - run.counters[_counter(policy)]


class CallLimitPrecheck(Guard):
    """Checks `CallLimit` early, so that nobody is asked to approve a call that it would then refuse."""

    id, setting, waived_with = "CallsLeft", "{entry}.constraints.max_calls_per_task", "CallLimit"

    @staticmethod
    def applies(policy: Policy) -> bool:
        limits = policy.constraints
        return None not in (limits.approval, limits.max_calls_per_task) and policy.protocol.enforces

    async def admit(self, attempt: Attempt) -> None:
        _check_calls_left(self, attempt)


class CallLimit(Guard):
    """A call is counted when it is admitted, so that parallel ones cannot all pass, and uncounted if it is unused."""

    id, setting = "CallLimit", "{entry}.constraints.max_calls_per_task"

    @staticmethod
    def applies(policy: Policy) -> bool:
        config = policy.protocol.config
        if policy.kind == "model":
            return (config.execution.max_steps, config.budget.allocations.llm.max_calls) != (None, None)
        return policy.constraints.max_calls_per_task is not None or policy.protocol.reads_call_counts

    async def admit(self, attempt: Attempt) -> None:
        if attempt.embeds:
            return
        with attempt.run.lock:
            if self.kind == "model":
                _check_model_calls(attempt)
            else:
                _check_calls_left(self, attempt)
            counter = attempt.guard_state[self] = _counter(attempt.policy)
            attempt.run.counters[counter] += 1

    async def settle(self, attempt: Attempt) -> None:
        with attempt.run.lock:
            if not attempt.took_effect:
                if self in attempt.guard_state:
                    attempt.run.counters[attempt.guard_state[self]] -= 1
            elif self.kind != "model":
                attempt.run.counters[f"calls {self.name}"] += 1


def _check_calls_left(guard: Guard, attempt: Attempt) -> None:
    if (left := calls_left(attempt.run, attempt.policy)) is not None and left <= 0:
        limit = guard.constraints.max_calls_per_task
        raise guard.invalid_call(f"{guard.name} has used its max_calls_per_task of {limit}. Go on without it")


def _check_model_calls(attempt: Attempt) -> None:
    config, made = attempt.run.protocol.config, attempt.run.counters[MODEL_CALLS]
    for limit, key, code, resource in (
        (config.execution.max_steps, "execution.max_steps", "MAX_ITERATIONS_REACHED", ""),
        (
            config.budget.allocations.llm.max_calls,
            "budget.allocations.llm.max_calls",
            "BUDGET_EXCEEDED_LLM",
            "model calls",
        ),
    ):
        if limit is None or made < limit - 1:
            continue
        if made >= limit:
            raise Fault(
                code, f"The run has made its {limit} model calls ({key})", resource=resource, setting=key
            )
        if attempt.policy.wraps_up(code) and not attempt.call.observed and not is_last(attempt):
            message = f"The run has come to the last of its {limit} model calls ({key})"
            raise Fault(code, message, resource=resource, setting=key)


class RepeatLimit(Guard):
    id, setting = "Repeats", "{entry}.constraints.max_repeats"

    async def admit(self, attempt: Attempt) -> None:
        for key in _repeat_keys(attempt) if attempt.count == 1 else ():
            last, count = attempt.run.stored.repeats.get(key, (None, 0))
            if count and count >= (self.constraints.max_repeats or 0):
                message = (
                    f"A person has rejected this call to {self.name} {count} times (max_repeats). Go on without it"
                    if last == _REJECTED
                    else f"{self.name} has given the same result for these arguments {count} times (max_repeats). "
                    "Use that result, or try something else"
                )
                raise Fault("LOOP_DETECTED", message)

    async def settle(self, attempt: Attempt) -> None:
        if attempt.took_effect and not (attempt.output and attempt.output.opaque):
            _count_repeat(
                attempt,
                attempt.output.hash if attempt.output else attempt.fault.code if attempt.fault else None,
            )


class RepeatedAnswerLimit(Guard):
    """An agent's structured answer counts as a call to a tool that has its schema's name."""

    id, setting = "RepeatedAnswers", "tools.*.constraints.max_repeats"

    @staticmethod
    def applies(policy: Policy) -> bool:
        tools = policy.protocol.config.tools.values()
        return policy.kind == "model" and any(each.constraints.max_repeats for each in tools)

    def verify(self, attempt: Attempt) -> None:
        run, reply = attempt.run, attempt.reply
        if reply is None or reply.answer is None or reply.malformed is None or not _is_new_turn(attempt):
            return
        name, key = reply.answer[0], "answer {} {}".format(*reply.answer)
        with run.lock:
            _, count = run.stored.repeats.get(key, (None, 0))
            run.stored.repeats[key] = None, count + 1
        if (
            limit := run.protocol.policy("tool", name).constraints.max_repeats
        ) is not None and count >= limit:
            message = f"{self.name} has given the same invalid {name} {count + 1} times (max_repeats)"
            raise Fault("LOOP_DETECTED", message, reply.malformed)


def _is_new_turn(attempt: Attempt) -> bool:
    return attempt.count == 1 and not (attempt.replaces and is_fallback(attempt))


def count_rejection(attempt: Attempt) -> None:
    """A call that a person has rejected reaches no guard, but counts towards `max_repeats` and `max_refusals`."""
    if attempt.policy.constraints.max_repeats is not None:
        _count_repeat(attempt, _REJECTED)
    if attempt.call.kind == "tool":
        with attempt.run.lock:
            attempt.run.counters["turn refused"] += 1


def _count_repeat(attempt: Attempt, result: str | None) -> None:
    repeats, keys = attempt.run.stored.repeats, _repeat_keys(attempt)
    with attempt.run.lock:
        for key in keys:
            last, count = repeats.get(key, (None, 0))
            repeats[key] = result, (count + (attempt.count == 1) if result == last else 1)


def _repeat_keys(attempt: Attempt) -> list[str]:
    """Calls are equal if they were sent the same, since a default may differ each time, or if they get the same."""
    call, payloads = attempt.call, {"": attempt.input}
    if call.arguments is not None:
        payloads["parsed "] = to_payload(call.args)
    return [
        f"{prefix}{call.kind} {call.name} {each.hash}" for prefix, each in payloads.items() if not each.opaque
    ]


class RefusalLimit(Guard):
    """Tool calls count whether they were refused, and each model call checks the turn before it.

    An agent's structured answer counts as a tool call, which is refused if it is invalid.
    """

    id, setting = "Refusals", "execution.max_refusals"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind != "node" and policy.protocol.exists

    async def admit(self, attempt: Attempt) -> None:
        if self.kind != "model" or attempt.embeds or not _is_new_turn(attempt):
            return
        limit, counters = attempt.run.protocol.config.execution.max_refusals, attempt.run.counters
        with attempt.run.lock:
            refused, ran = counters.pop("turn refused", 0), counters.pop("turn ran", 0)
            if (invalid := counters.pop("turn invalid", 0)) or ran or refused:
                counters["refused turns"] = 0 if ran else counters["refused turns"] + 1
            if limit is not None and counters["refused turns"] >= limit:
                turns = counters.pop("refused turns")
                what = "The structured answer was invalid" if invalid else "Every tool call was refused"
                message = f"{what} in {turns} model turns in a row (execution.max_refusals)"
                raise Fault("TOO_MANY_REFUSALS", message)

    async def settle(self, attempt: Attempt) -> None:
        if self.kind == "tool" and not (attempt.fault and attempt.fault.code == APPROVAL_NEEDED):
            refused = attempt.status == "refused" or attempt.would_refuse
            with attempt.run.lock:
                attempt.run.counters["turn refused" if refused else "turn ran"] += 1
        elif (reply := attempt.reply) is not None and reply.answer is not None:
            with attempt.run.lock:
                attempt.run.counters["turn ran" if reply.malformed is None else "turn invalid"] += 1
