"""Guards on the course of a run: its timeouts, and what an earlier action has queued for the next call."""

from governor.engine.approvals import APPROVAL_NEEDED
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.engine.policy import Policy
from governor.engine.recovery.forced_calls import FORCED_CALL_PENDING
from governor.engine.recovery.wrap_up import LAST_CALL_DUE, is_last
from governor.failures.fault import Fault


class RunDeadline(Guard):
    id, setting = "Deadline", "execution.timeout_seconds"

    async def admit(self, attempt: Attempt) -> None:
        if attempt.run.seconds_left() <= 0 and not attempt.call.closes_history:
            raise attempt.run.timeout_fault()


class ShadowTimeout(Guard):
    """In shadow mode no call is cancelled, so a timeout is detected afterwards."""

    id = "ShadowTimeout"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.protocol.shadow and policy.constraints.timeout_seconds is not None

    def verify(self, attempt: Attempt) -> None:
        if attempt.timer.executing > (self.constraints.timeout_seconds or 0):
            raise attempt.timeout_fault()


class ForcedCall(Guard):
    """After `call_tool`, the model is not asked what to do next."""

    id = "OwedCall"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model" and "call_tool" in policy.protocol.used_actions

    async def admit(self, attempt: Attempt) -> None:
        if attempt.run.stored.forced_calls and not attempt.embeds:
            raise Fault(FORCED_CALL_PENDING, "a forced tool call is queued")


class LastCall(Guard):
    """After `wrap_up`, the next model call is the run's last. An observed one cannot be changed, and is let through."""

    id = "LastCall"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "model" and "wrap_up" in policy.protocol.used_actions

    async def admit(self, attempt: Attempt) -> None:
        if not attempt.run.stored.wrap_up or is_last(attempt) or attempt.embeds:
            return
        # An agent over functions makes only observed calls, so it has no last call to wait for, and must end.
        is_own_loop = attempt.parent is None and attempt.invocation.runtime.functions
        if is_own_loop or not attempt.call.observed:
            raise Fault(LAST_CALL_DUE, "the run is wrapping up")


class DeferredApproval(Guard):
    """A failure that left its result standing, and asked for a person, pauses the next call."""

    id = "OwedQuestion"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return "ask_human" in policy.protocol.used_actions

    async def admit(self, attempt: Attempt) -> None:
        deferred = attempt.run.stored.deferred_question
        with attempt.run.lock:
            if (question := deferred.value) is not None and not attempt.call.closes_history:
                deferred.value = None
                raise Fault(APPROVAL_NEEDED, question)
