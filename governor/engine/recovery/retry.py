"""Whether a failed attempt is tried again, and when."""

from dataclasses import dataclass

from governor.adapter.calls import ModelCall, RequestCall
from governor.engine.attempt import Attempt
from governor.failures.classify import sdk_would_retry
from governor.failures.fault import Fault
from governor.protocol.model import RetryPolicy

TRANSIENT_REFUSALS = ("RATE_LIMITED", "STORE_UNAVAILABLE", "TOOL_UNAVAILABLE", "MODEL_UNAVAILABLE")
"""Any other refusal would only be repeated."""
JITTER = 0.25
SDK_MAX_BACKOFF, SDK_MAX_RETRY_AFTER = 8.0, 60.0


@dataclass(frozen=True, slots=True)
class Retry:
    delay: float = 0.0
    question: str | None = None
    """The key of a question that the approver must answer first. The call then starts afresh, as on a resume."""


def protocol_retry(attempt: Attempt, fault: Fault) -> Retry | None:
    policy = attempt.policy
    rule = policy.on_failure.get(fault.code)
    if rule is None or rule.retry_policy is None or fault.declined or fault.keeps_result:
        return None
    if attempt.executed:
        allowed = policy.kind == "model" or policy.idempotent or fault.code in policy.explicit_retries
        if not allowed:
            _explain_ignored_hint(attempt)
    else:
        allowed = fault.code in TRANSIENT_REFUSALS
    return _next_retry(attempt, rule.retry_policy, fault.retry_after) if allowed else None


def _explain_ignored_hint(attempt: Attempt) -> None:
    call, unset = attempt.call, "idempotent" not in attempt.policy.config.model_fields_set
    if unset and call.mcp_tool is not None and call.mcp_tool.hints.get("idempotentHint"):
        attempt.run.engine.warn_once(
            f"{call.name} is not retried on its server's idempotentHint alone. "
            f"If you trust the hint, set tools.{call.name}.idempotent to true."
        )


def sdk_retry(attempt: Attempt, fault: Fault) -> Retry | None:
    """The retries that the provider's SDK would have made, unless the protocol has its own."""
    call, error = attempt.call, attempt.error
    rule = attempt.policy.on_failure.get(fault.code)
    if rule is not None and rule.retry_policy is not None and not attempt.run.protocol.shadow:
        return None
    if not isinstance(call, ModelCall) or error is None or not sdk_would_retry(error):
        return None
    retry_after = fault.retry_after if (fault.retry_after or 0) <= SDK_MAX_RETRY_AFTER else None
    return _next_retry(attempt, RetryPolicy(max_attempts=call.sdk_retries + 1), retry_after, SDK_MAX_BACKOFF)


def client_may_retry(attempt: Attempt, fault: Fault) -> bool:
    """Only its client can retry a request, so the protocol's fallback waits until the policy's attempts are used."""
    rule = attempt.policy.on_failure.get(fault.code) if isinstance(attempt.call, RequestCall) else None
    return (
        rule is not None and rule.retry_policy is not None and attempt.count < rule.retry_policy.max_attempts
    )


def _next_retry(
    attempt: Attempt, policy: RetryPolicy, retry_after: float | None, max_backoff: float = 3600
) -> Retry | None:
    import tenacity

    call = attempt.call
    if call.observed or not call.repeatable or attempt.retry.forbidden or attempt.run.stop is not None:
        return None
    backoff = tenacity.wait_exponential(policy.backoff_seconds, max_backoff, policy.backoff_factor)
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(policy.max_attempts),
        wait=backoff + tenacity.wait_random(0, policy.backoff_seconds * JITTER),
    )
    state = tenacity.RetryCallState(retrying, None, (), {})
    state.attempt_number = attempt.count
    if retrying.stop(state):
        return None
    return Retry(retrying.wait(state) if retry_after is None else retry_after)
