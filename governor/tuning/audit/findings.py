"""Converts an attempt's failures to findings, and computes the savings of a call that would not have run."""

from collections.abc import Iterator

from governor.budget.estimates import BYTES_PER_TOKEN
from governor.budget.prices import Usage
from governor.engine.attempt import Attempt
from governor.engine.guards import GUARDS, contracts, permissions
from governor.failures.fault import Fault
from governor.tuning.audit.calls import RecordedCall, RecordedModelCall
from governor.tuning.audit.report import Effect, Finding, Savings
from governor.util.serialization import to_payload
from governor.util.units import from_units

_REDIRECTING_ACTIONS = ("stop_and_report", "finish", "ask_human", "call_tool")
_SETTING_BY_CODE = {
    "TIMEOUT": "{entry}.constraints.timeout_seconds",
    "RUN_TIMEOUT": "execution.timeout_seconds",
    "PRICE_UNKNOWN": "budget.prices",
    "BUDGET_LOW": "budget.warn_at",
    "SLO_BREACHED": "{entry}.slo",
}


def findings_in(call: RecordedCall) -> Iterator[Finding]:
    """The findings of its latest attempt. Its own error is one only if the action would redirect the run."""
    attempt = call.attempt
    faults = {fault.code: fault for fault in (*attempt.warnings, attempt.fault) if fault is not None}
    if "filtered" in attempt.marks:
        rule = call.setting_of(permissions.AllowedDomains)
        text = f"The result of {call.name} has records from outside its allowed_domains, which are dropped."
        yield make_finding(call, rule, "filtered", "OUTPUT_INVALID", text, "filter")
    for failure in attempt.failures:
        if (fault := faults.get(failure.code)) is None:
            continue
        is_error_result = (fault.guard, fault.code) == (contracts.RejectErrorResult.id, "EXECUTION_ERROR")
        if not (fault.native or is_error_result):
            rule, effect = fault.setting or _setting_of(fault, call), _effect(attempt, fault, failure.action)
        elif failure.action in _REDIRECTING_ACTIONS:
            fallback = attempt.policy.fallback(fault.code)
            own = fallback is not None and fallback.action == failure.action
            rule, effect = f"{call.entry}.on_failure" if own else "failure_states", "escalated"
        else:
            continue
        message = failure.message.replace(f"{call.name} raised RecordedError", f"{call.name} failed")
        yield make_finding(call, rule, effect, failure.code, message, failure.action)


def make_finding(
    call: RecordedCall, rule: str, effect: Effect, code: str, message: str, action: str
) -> Finding:
    step, first = call.step, not call.context.thread.diverged
    return Finding(step.id, step.name, step.place, rule, effect, code, message, action, first)


def _setting_of(fault: Fault, call: RecordedCall) -> str:
    """The protocol key of the rule that caused a fault."""
    guard = next((each for each in GUARDS if each.id == fault.guard), None)
    if guard is permissions.AllowedInState:
        return guard.setting.replace("*", call.state_at_start)
    if fault.code == "OUTPUT_CLAMPED" and isinstance(call, RecordedModelCall):
        limit = call.context.protocol.config.budget.allocations.llm.max_output_tokens
        return "budget.allocations.llm.max_output_tokens" if call.clamp == limit else "budget"
    if guard is not None and (guard.setting or fault.code not in _SETTING_BY_CODE):
        return call.setting_of(guard)
    return _SETTING_BY_CODE.get(fault.code, "{entry}.").format(entry=call.entry)


def _effect(attempt: Attempt, fault: Fault, action: str) -> Effect:
    if not attempt.executed:
        return "refused"
    if fault.code in ("OUTPUT_CLAMPED", "TIMEOUT", "RUN_TIMEOUT"):
        return "cut"
    if action == "continue_with_log":
        return "warned"
    return "rejected" if fault is attempt.fault else "escalated"


def savings_of(call: RecordedCall) -> Savings:
    """The call's cost at the audited protocol's prices, or else its recorded cost."""
    step, protocol = call.step, call.context.protocol
    if not step.ran or step.kind == "node":
        return Savings()
    if not isinstance(call, RecordedModelCall):
        usd = protocol.config.tool_pool(step.name, retriever=step.kind != "tool").cost_per_call or step.usd
        return Savings(tool_calls=int(step.kind == "tool"), usd=usd or Savings().usd)
    if step.is_free:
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
