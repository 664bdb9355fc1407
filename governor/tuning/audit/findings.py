"""What an attempt's failures mean for an audit, and what a call that is not made saves."""

from __future__ import annotations

from collections.abc import Iterator

from governor.budget.estimates import BYTES_PER_TOKEN
from governor.budget.prices import Usage
from governor.engine.attempt import Attempt
from governor.engine.policy import CompiledProtocol
from governor.failures.fault import Fault
from governor.tuning.audit.calls import RecordedCall, RecordedModelCall
from governor.tuning.audit.guards import entry_path, setting_for, setting_of_fault
from governor.tuning.audit.report import Effect, Finding, Savings
from governor.util.serialization import to_payload
from governor.util.units import from_units

_REDIRECTING_ACTIONS = ("stop_and_report", "finish", "ask_human", "call_tool")


def findings_in(attempt: Attempt, call: RecordedCall) -> Iterator[Finding]:
    """A call's own failure happened with or without the protocol, so it counts only by what would follow."""
    faults = {fault.code: fault for fault in (*attempt.warnings, attempt.fault) if fault is not None}
    if "filtered" in attempt.marks:
        message = (
            f"The result of {call.name} has records from outside its allowed_domains, which are dropped."
        )
        yield finding(call, setting_for("Domains", call), "filtered", "OUTPUT_INVALID", message, "filter")
    for failure in attempt.failures:
        if (fault := faults.get(failure.code)) is None:
            continue
        if not _is_own(fault):
            rule, effect = setting_of_fault(fault, call), _effect(attempt, fault, failure.action)
        elif failure.action in _REDIRECTING_ACTIONS:
            fallback = attempt.policy.fallback(fault.code)
            own = fallback is not None and fallback.action == failure.action
            rule, effect = f"{entry_path(call)}.on_failure" if own else "failure_states", "escalated"
        else:
            continue
        message = failure.message.replace(f"{call.name} raised RecordedError", f"{call.name} failed")
        yield finding(call, rule, effect, failure.code, message, failure.action)


def finding(call: RecordedCall, rule: str, effect: Effect, code: str, message: str, action: str) -> Finding:
    step, first = call.step, not call.simulation.thread.diverged
    return Finding(step.id, step.name, step.place, rule, effect, code, message, action, first)


def _is_own(fault: Fault) -> bool:
    return fault.native or (fault.guard, fault.code) == ("ReportedError", "EXECUTION_ERROR")


def _effect(attempt: Attempt, fault: Fault, action: str) -> Effect:
    if not attempt.executed:
        return "refused"
    if fault.code in ("OUTPUT_CLAMPED", "TIMEOUT", "RUN_TIMEOUT"):
        return "cut"
    if action == "continue_with_log":
        return "warned"
    return "rejected" if fault is attempt.fault else "escalated"


def savings_of(call: RecordedCall, protocol: CompiledProtocol) -> Savings:
    """At the audited protocol's prices, or else at those of the time."""
    step = call.step
    if not step.ran or step.kind not in ("tool", "model"):
        return Savings()
    if not isinstance(call, RecordedModelCall):
        return Savings(
            tool_calls=1, usd=protocol.config.tool_pool(step.name).cost_per_call or step.usd or Savings().usd
        )
    if call.metered.get("unbilled") or call.metered.get("free"):
        return Savings(model_calls=1)
    written = step.stored.output_size if step.stored else to_payload(step.result).size
    usage = call.usage or Usage((step.input_size or 0) // BYTES_PER_TOKEN, written // BYTES_PER_TOKEN)
    saved = Savings(model_calls=1, tokens=usage.input + usage.output, estimated_calls=int(call.usage is None))
    pool = protocol.config.budget.allocations.llm
    model = pool.model if step.name == "model" else step.name
    if model and (price := protocol.prices.find(step.provider or pool.provider, model)):
        saved.usd = from_units("usd", price.cost(usage))
    elif step.usd is not None:
        saved.usd = step.usd
    else:
        saved.unpriced_calls = 1
    return saved
