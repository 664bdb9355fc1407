"""A guard is one rule of the protocol, applied to one attempt."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.contracts.conditions import ConditionError
from governor.engine.condition_context import Facts
from governor.failures.fault import Fault

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.policy import Policy
    from governor.errors import StoreError
    from governor.protocol.model import Constraints, StepConfig


class Guard:
    id: str
    """Stored with pending approvals, so it never changes once released."""
    admits = verifies = settles = False
    """The parts that it has, so that a step does not pay for the others."""

    def __init_subclass__(cls) -> None:
        cls.admits, cls.verifies, cls.settles = (
            getattr(cls, part) is not getattr(Guard, part) for part in ("admit", "verify", "settle")
        )

    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.call, self.run = attempt, attempt.call, attempt.run

    @property
    def entry(self) -> StepConfig:
        return self.attempt.policy.entry

    @property
    def limits(self) -> Constraints:
        return self.attempt.policy.entry.constraints

    @staticmethod
    def applies(policy: Policy) -> bool:
        """Asked once for each name, so that a step pays only for the rules that it has."""
        raise NotImplementedError

    async def admit(self) -> None:
        """Before the call. Raises a `Fault` to refuse it."""

    def verify(self) -> None:
        """After a call that returned. Raises a `Fault` to reject its result."""

    async def settle(self) -> None:
        """After every attempt that reached this guard, however it ended."""

    @property
    def succeeded(self) -> bool:
        return self.attempt.executed and self.attempt.status == "ok" and self.attempt.error is None

    def invalid(self, message: str, detail: str = "") -> Fault:
        return Fault("INPUT_INVALID" if self.call.kind == "node" else "TOOL_CALL_INVALID", message, detail)

    def judge(self, source: str) -> bool | str:
        """Whether a condition holds, or the reason why it cannot be evaluated."""
        try:
            return self.attempt.rulebook.condition(source).holds(Facts(self.attempt))
        except ConditionError as error:
            return f"it cannot be evaluated ({error})"

    def store_down(self, limit: str, error: StoreError) -> None:
        """A limit that needs the store cannot be checked: refuse the call, unless the protocol allows it."""
        if self.attempt.rulebook.protocol.budget.on_store_error == "deny":
            message = f"{self.call.name} was refused, because {limit} cannot be checked without the store"
            raise Fault("STORE_UNAVAILABLE", message, str(error))
        self.attempt.marks.append("unchecked")
