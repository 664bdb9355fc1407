"""Guards on the shape of what goes into a call and what comes out."""

import re
from dataclasses import replace

from governor.adapter.calls import Call
from governor.contracts import Arguments, Contract, lenient_contract
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard, evaluate
from governor.engine.policy import Policy
from governor.failures.fault import Fault
from governor.util.serialization import canonical_json

_CLIENT_REJECTION = re.compile(
    r"Invalid structured content returned by tool |has an output schema but did not return structured content"
)
"""The MCP client validates results too, and raises a plain `RuntimeError`."""


class ParseArguments(Guard):
    """Gives the later guards the arguments that the tool will really get."""

    id = "ParsedArguments"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" and policy.reads_args

    async def admit(self, attempt: Attempt) -> None:
        call = attempt.call
        if call.arguments is not None:
            call.use_arguments(call.arguments.for_retry() if attempt.count > 1 else call.arguments)
        elif (parser := call.argument_parser()) is not None:
            call.use_arguments(Arguments(parser, call.args))


class InputContract(Guard):
    id, setting = "InputContract", "{entry}.spec.input"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool" or policy.has_declared_contract or policy.input is not None

    async def admit(self, attempt: Attempt) -> None:
        call, policy = attempt.call, attempt.policy
        if call.rejection or call.unknown_tool_result is not None:
            raise Fault(
                "TOOL_CALL_INVALID", call.rejection or f"There is no tool named {self.name}", native=True
            )
        violation = None
        for contract in (call.declared.input, policy.input):
            if contract is not None and violation is None:
                violation = _input_violation(contract, call)
        if violation is None and policy.input is None and policy.protocol.exists:
            violation = call.schema_violation()
        if violation is not None:
            what = "arguments break" if self.kind == "tool" else "input breaks"
            raise self.invalid_call(f"The {what} the input contract of {self.name}", violation)


def _input_violation(contract: Contract, call: Call) -> str | None:
    # An operation's contract is what parses its arguments.
    if call.arguments is None or (contract is call.declared.input and call.declared.config is not None):
        return contract.violation(call.sent_args)
    parsed = call.supplied_args(contract.names if call.arguments.view.aliases else ())
    violation = contract.violation(parsed)
    if violation is None or contract.violation(call.sent_args) is not None:
        return violation
    from governor.contracts.sent_form import SentForm

    return contract.violation(parsed, SentForm(call.arguments).excuses)


class OutputContract(Guard):
    id, setting = "OutputContract", "{entry}.spec.output"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.has_declared_contract or policy.output is not None

    def verify(self, attempt: Attempt) -> None:
        value = attempt.mcp_result or attempt.value()
        if (violation := attempt.policy.output_violation(attempt.call, value)) is not None:
            what = "result" if self.kind == "tool" else "update"
            raise Fault("OUTPUT_INVALID", f"The {what} of {self.name} breaks its output contract", violation)


class ServerOutputSchema(Guard):
    """Checks an MCP result against its server's schema. It only warns, and only where there is no output contract."""

    id = "ServerOutputSchema"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind == "tool"

    def verify(self, attempt: Attempt) -> None:
        call, result = attempt.call, attempt.mcp_result
        if result is None or call.mcp_tool is None or (schema := call.mcp_tool.output_schema) is None:
            return
        if attempt.policy.output is not None or call.declared.output is not None:
            return
        # Servers send times with no zone as `date-time`, and the MCP client accepts them.
        if (contract := lenient_contract(canonical_json(schema), formats=False)) is None:
            attempt.run.engine.warn_once(
                f"The outputSchema of {self.name} is not a valid JSON Schema, so its results are not checked. "
                f"Give tools.{self.name} a spec.output."
            )
            return
        missing = result.structured is None
        if violation := "it has no structured content" if missing else contract.violation(result.structured):
            attempt.warnings.append(Fault("OUTPUT_INVALID", self._message, violation, advisory=True))

    async def settle(self, attempt: Attempt) -> None:
        """Gives the client's rejection its code, unless the protocol handles it as an `EXECUTION_ERROR`."""
        fault, policy = attempt.fault, attempt.policy
        if fault is None or type(attempt.error) is not RuntimeError or attempt.error is attempt.child_error:
            return
        handled = {*policy.on_failure, *policy.protocol.definitions}
        handled.update(each.on for each in policy.protocol.config.failure_states.transitions)
        if _CLIENT_REJECTION.search(fault.detail[:500]) and "EXECUTION_ERROR" not in handled:
            attempt.set_status(attempt.status, replace(fault, code="OUTPUT_INVALID", message=self._message))

    @property
    def _message(self) -> str:
        return f"The result of {self.name} breaks its server's outputSchema"


class RejectErrorResult(Guard):
    """Rejects a result that is really an error: marked so by the tool or by `error_when`, or a malformed reply."""

    id, setting = "ReportedError", "{entry}.error_when"

    @staticmethod
    def applies(policy: Policy) -> bool:
        return policy.kind != "node" or policy.config.error_when is not None

    def verify(self, attempt: Attempt) -> None:
        call, condition = attempt.call, self.config.error_when
        if attempt.reply is not None and attempt.reply.malformed is not None:
            message = f"The reply of {self.name} cannot be parsed"
            raise Fault("LLM_RESPONSE_MALFORMED", message, attempt.reply.malformed, native=True)
        if attempt.mcp_result is not None and attempt.mcp_result.is_error:
            raise Fault("EXECUTION_ERROR", f"{self.name} returned an error", attempt.text(), native=True)
        if self.kind == "tool" and (error := call.error_in(attempt.result)) is not None:
            raise Fault("EXECUTION_ERROR", f"{self.name} returned an error", error, native=True)
        if condition is not None and (verdict := evaluate(attempt, condition)):
            if verdict is True:
                raise Fault("EXECUTION_ERROR", f"{self.name} returned an error", attempt.text())
            raise Fault(
                "OUTPUT_INVALID", f"The result of {self.name} does not fit `error_when: {condition}`", verdict
            )
