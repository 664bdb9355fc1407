"""Whether a failed attempt is tried again, and when."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from governor.adapter.calls import ModelCall
from governor.failures.classify import sdk_would_retry
from governor.failures.fault import Fault
from governor.protocol.model import RetryPolicy

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt

PASSING_REFUSALS = ("RATE_LIMITED", "STORE_UNAVAILABLE", "TOOL_UNAVAILABLE")
"""Any other refusal would only be repeated."""
JITTER = 0.25
SDK_MAX_BACKOFF, SDK_MAX_RETRY_AFTER = 8.0, 60.0


@dataclass(frozen=True, slots=True)
class Again:
    seconds: float = 0.0


def by_protocol(attempt: Attempt, fault: Fault) -> Again | None:
    rule = attempt.policy.on_failure.get(fault.code)
    if rule is None or rule.retry_policy is None or fault.declined:
        return None
    if attempt.executed:
        allowed = (
            attempt.call.kind == "model" or attempt.idempotent or fault.code in attempt.policy.own_retries
        )
    else:
        allowed = fault.code in PASSING_REFUSALS
    return _next(attempt, rule.retry_policy, fault.retry_after) if allowed else None


def by_sdk(attempt: Attempt, fault: Fault) -> Again | None:
    """The retries that the provider's SDK would have made, unless the protocol has its own."""
    call, error = attempt.call, attempt.error
    rule = attempt.policy.on_failure.get(fault.code)
    if rule is not None and rule.retry_policy is not None and not attempt.rulebook.shadow:
        return None
    if not isinstance(call, ModelCall) or error is None or not sdk_would_retry(error):
        return None
    asked = fault.retry_after if (fault.retry_after or 0) <= SDK_MAX_RETRY_AFTER else None
    return _next(attempt, RetryPolicy(max_attempts=call.own_retries + 1), asked, SDK_MAX_BACKOFF)


def _next(attempt: Attempt, policy: RetryPolicy, asked: float | None, longest: float = 3600) -> Again | None:
    import tenacity

    call = attempt.call
    if call.observed or not call.repeatable or attempt.unrepeatable or attempt.run.stop is not None:
        return None
    backoff = tenacity.wait_exponential(policy.backoff_seconds, longest, policy.backoff_factor)
    retrying = tenacity.Retrying(
        stop=tenacity.stop_after_attempt(policy.max_attempts),
        wait=backoff + tenacity.wait_random(0, policy.backoff_seconds * JITTER),
    )
    state = tenacity.RetryCallState(retrying, None, (), {})
    state.attempt_number = attempt.count
    if retrying.stop(state):
        return None
    return Again(retrying.wait(state) if asked is None else asked)
