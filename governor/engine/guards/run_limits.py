"""Guards on the run as a whole."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.engine import approvals
from governor.engine.guards.base import Guard
from governor.engine.recovery import actions
from governor.failures.fault import Fault

if TYPE_CHECKING:
    from governor.engine.policy import Policy


class Deadline(Guard):
    id = "Deadline"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.rulebook.protocol.execution.timeout_seconds is not None

    async def admit(self) -> None:
        if self.run.seconds_left() <= 0 and not self.call.closes_history:
            raise self.run.overdue()


class OwedCall(Guard):
    """After `call_tool`, the model is not asked what to do next."""

    id = "OwedCall"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model" and policy.rulebook.uses("call_tool")

    async def admit(self) -> None:
        if self.run.memory.all("owed"):
            raise Fault(actions.OWED, "a tool call is owed")


class OwedQuestion(Guard):
    """A failure that left its result standing, and asked for a person, pauses the next call."""

    id = "OwedQuestion"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.rulebook.uses("ask_human")

    async def admit(self) -> None:
        with self.run.lock:
            question = self.run.memory.get("ask next")
            if question is not None and not self.call.closes_history:
                self.run.memory.remove("ask next", "")
                raise Fault(approvals.APPROVAL, question)


class Refusals(Guard):
    """Tool calls note how they fared, and each model call judges the turn before it."""

    id = "Refusals"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind != "node" and policy.rulebook.limits

    async def admit(self) -> None:
        if self.call.kind != "model":
            return
        limit, tally = self.attempt.rulebook.protocol.execution.max_refusals, self.run.tally
        with self.run.lock:
            refused, ran = tally.pop("turn refused", 0), tally.pop("turn ran", 0)
            if ran or refused:
                tally["refused turns"] = 0 if ran else tally["refused turns"] + 1
            if limit is not None and tally["refused turns"] >= limit:
                turns = tally.pop("refused turns")
                message = (
                    f"Every tool call was refused in {turns} model turns in a row (execution.max_refusals)"
                )
                raise Fault("TOO_MANY_REFUSALS", message)

    async def settle(self) -> None:
        fault = self.attempt.fault
        if self.call.kind == "tool" and not (fault and fault.code == approvals.APPROVAL):
            refused = self.attempt.status == "refused" or self.attempt.would_refuse
            with self.run.lock:
                self.run.tally["turn refused" if refused else "turn ran"] += 1
