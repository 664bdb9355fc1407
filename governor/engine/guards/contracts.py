"""Guards on the shape of what goes into a call and what comes out."""

from __future__ import annotations

from typing import TYPE_CHECKING

from governor.engine.guards.base import Guard
from governor.failures.fault import Fault

if TYPE_CHECKING:
    from governor.engine.policy import Policy


class InputContract(Guard):
    id = "InputContract"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" or policy.declared or policy.input is not None

    async def admit(self) -> None:
        call, policy = self.call, self.attempt.policy
        if call.missing is not None:
            self.attempt.result = call.missing
            raise Fault("TOOL_CALL_INVALID", f"There is no tool named {call.name}", native=True)
        violation = None
        for contract in (call.declared.input, policy.input):
            if contract is not None and violation is None:
                violation = contract.violation(call.args)
        if violation is None and policy.input is None and policy.rulebook.limits:
            violation = call.own_violation()
        if violation is not None:
            what = "arguments break" if call.kind == "tool" else "input breaks"
            raise self.invalid(f"The {what} the input contract of {call.name}", violation)


class OutputContract(Guard):
    id = "OutputContract"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.declared or policy.output is not None

    def verify(self) -> None:
        call, policy = self.call, self.attempt.policy
        if (violation := policy.output_violation(call, call.value(self.attempt.result))) is not None:
            what = "result" if call.kind == "tool" else "update"
            raise Fault("OUTPUT_INVALID", f"The {what} of {call.name} breaks its output contract", violation)


class ReportedError(Guard):
    """A result that is really an error: marked so by the tool or by `error_when`, or a reply that is garbled."""

    id = "ReportedError"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind != "node" or policy.entry.error_when is not None

    def verify(self) -> None:
        call, attempt, condition = self.call, self.attempt, self.entry.error_when
        if attempt.reply is not None and attempt.reply.malformed is not None:
            message = f"The reply of {call.name} cannot be parsed"
            raise Fault("LLM_RESPONSE_MALFORMED", message, attempt.reply.malformed, native=True)
        if (error := call.error_in(attempt.result)) is not None:
            raise Fault("EXECUTION_ERROR", f"{call.name} returned an error", error, native=True)
        if condition is not None and (verdict := self.judge(condition)):
            if verdict is True:
                raise Fault("EXECUTION_ERROR", f"{call.name} returned an error", call.text(attempt.result))
            raise Fault(
                "OUTPUT_INVALID", f"The result of {call.name} does not fit `error_when: {condition}`", verdict
            )
