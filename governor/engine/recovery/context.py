"""One fault of one attempt, while the protocol's response to it is worked out."""

from collections.abc import Awaitable, Callable
from typing import Any

from governor.adapter.calls import NOTHING, Call
from governor.contracts.conditions import ConditionError
from governor.engine.attempt import Attempt
from governor.engine.condition_context import ConditionContext
from governor.engine.policy import ActionSpec
from governor.failures.fault import Fault
from governor.records import Failure
from governor.telemetry.logs import log
from governor.util.drivers import Outcome
from governor.util.serialization import fix_surrogates

MAX_DETAIL_FOR_MODEL = 2000


TakeStep = Callable[..., Awaitable[Outcome]]
"""`Pipeline.take_step`, for the actions that make another call."""


class FailureContext:
    failure: Failure
    """The fault as it is recorded. Set by `record`."""

    def __init__(self, attempt: Attempt, fault: Fault, journal_key: str | None, take_step: TakeStep) -> None:
        self.attempt, self.fault, self.journal_key, self.take_step = attempt, fault, journal_key, take_step
        self.call, self.run = attempt.call, attempt.run
        self._index: int | None = None

    def record(self, action: str, *, shadow: bool = False) -> None:
        """Record the action that follows. A later action for the same fault replaces an earlier one."""
        attempt, code = self.attempt, self.fault.code
        message = self._message(self.run.protocol.redact_detail(self.fault.detail, self.run.redactor))
        level = "WARNING" if self.fault.advisory else self.run.protocol.level(code)
        self.failure = Failure(
            code=code, level=level, message=message, step=attempt.id, action=action, shadow=shadow
        )
        if self._index is None:
            self._index = len(attempt.failures)
            attempt.failures.append(self.failure)
        attempt.failures[self._index] = self.failure

    async def call_instead(self, call: Call) -> Outcome:
        """Take a step that replaces the failed one."""
        attempt = self.attempt
        return await self.take_step(call, attempt.invocation, attempt.parent, attempt.driver, attempt)

    def error_result(self) -> Any:
        """A result that reports the failure to the model, or `NOTHING`."""
        message = self._message(self.fault.detail[:MAX_DETAIL_FOR_MODEL])
        return self.call.error_result({"status": "error", "code": self.fault.code, "error_message": message})

    def evaluate_args(self, spec: ActionSpec) -> dict[str, Any] | None:
        """The action's `args`, or `None` if one cannot be evaluated."""
        conditions = self.run.protocol.conditions
        try:
            return {
                name: conditions[source].value(ConditionContext(self.attempt, source, self.failure))
                for name, source in spec.args.items()
            }
        except ConditionError as error:
            log.warning("The args of %s for %s cannot be evaluated: %s", spec.action, self.fault.code, error)
            return None

    def _message(self, detail: str) -> str:
        attempt, fault = self.attempt, self.fault
        message = f"{fault.message}: {detail}" if detail else fault.message
        if not message.endswith((".", "?", "!")):
            message += "."
        if attempt.executed and self.call.kind == "tool" and not attempt.policy.idempotent:
            if attempt.result is NOTHING and fault.code in ("TIMEOUT", "NETWORK_ERROR"):
                message += (
                    " Its outcome is unknown: it may have taken effect, so check before calling it again."
                )
            elif attempt.output and fault.code != "EXECUTION_ERROR" and attempt.fault is fault:
                message += " The call did run."
        return fix_surrogates(self.run.protocol.format_message(fault, attempt.id, message))
