"""Guards on how often a call is made in one run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.engine.guards.base import Guard
from governor.failures.fault import Fault

if TYPE_CHECKING:
    from governor.engine.policy import Policy
    from governor.engine.run import Run


def calls_left(run: Run, policy: Policy) -> int | None:
    limit = policy.entry.constraints.max_calls_per_task
    return None if limit is None else limit - run.tally[f"taken {policy.kind} {policy.name}"]


class CallLimit(Guard):
    """A call takes its place when admitted, so that parallel ones cannot all pass, and gives it back if unused."""

    id = "CallLimit"

    _taken: str | None = None

    @staticmethod
    def applies(policy: Policy) -> bool:
        protocol = policy.rulebook.protocol
        if policy.kind == "model":
            return (protocol.execution.max_steps, protocol.budget.allocations.llm.max_calls) != (None, None)
        return policy.entry.constraints.max_calls_per_task is not None or policy.rulebook.counts

    async def admit(self) -> None:
        with self.run.lock:
            self.check()
            self._taken = (
                "taken model" if self.call.kind == "model" else f"taken {self.call.kind} {self.call.name}"
            )
            self.run.tally[self._taken] += 1

    def check(self) -> None:
        if self.call.kind == "model":
            protocol, made = self.attempt.rulebook.protocol, self.run.tally["taken model"]
            if (limit := protocol.execution.max_steps) is not None and made >= limit:
                key = "execution.max_steps"
                message = f"The run has made its {limit} model calls ({key})"
                raise Fault("MAX_ITERATIONS_REACHED", message, setting=key)
            if (limit := protocol.budget.allocations.llm.max_calls) is not None and made >= limit:
                key = "budget.allocations.llm.max_calls"
                message = f"The run has made its {limit} model calls ({key})"
                raise Fault("BUDGET_EXCEEDED_LLM", message, resource="model calls", setting=key)
        elif (left := calls_left(self.run, self.attempt.policy)) is not None and left <= 0:
            limit = self.limits.max_calls_per_task
            raise self.invalid(
                f"{self.call.name} has used its max_calls_per_task of {limit}. Go on without it"
            )

    async def settle(self) -> None:
        with self.run.lock:
            if not self.attempt.took_effect:
                if self._taken is not None:
                    self.run.tally[self._taken] -= 1
            elif self.call.kind != "model":
                self.run.tally[f"calls {self.call.name}"] += 1


class CallsLeft(Guard):
    """Nobody is asked to approve a call that its limit would then refuse."""

    id = "CallsLeft"

    @staticmethod
    def applies(policy: Policy) -> bool:
        limits = policy.entry.constraints
        return (
            limits.approval is not None and limits.max_calls_per_task is not None and policy.rulebook.enforces
        )

    async def admit(self) -> None:
        if CallLimit.id not in self.attempt.waived:
            CallLimit(self.attempt).check()


class Repeats(Guard):
    id = "Repeats"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.entry.constraints.max_repeats is not None

    @property
    def _key(self) -> str:
        return f"{self.call.kind} {self.call.name} {self.attempt.input.hash}"

    async def admit(self) -> None:
        _, count = self.run.memory.get("repeats", self._key, (None, 0))
        if count >= (self.limits.max_repeats or 0) and count and self.attempt.count == 1:
            raise Fault(
                "LOOP_DETECTED",
                f"{self.call.name} has given the same result for these arguments {count} times (max_repeats). "
                "Use that result, or try something else",
            )

    async def settle(self) -> None:
        attempt = self.attempt
        if not attempt.took_effect or attempt.input.opaque or (attempt.output and attempt.output.opaque):
            return
        result = attempt.output.hash if attempt.output else attempt.fault and attempt.fault.code
        with self.run.lock:
            last, count = self.run.memory.get("repeats", self._key, (None, 0))
            repeated = count + (attempt.count == 1) if result == last else 1
            self.run.memory.set("repeats", self._key, (result, repeated))
