"""The guards, in the order in which they admit a call, verify its result and settle.

A new rule is a `Guard` and a line here. Cheap checks come first, then a person, then whatever holds or waits.
"""

from governor.engine.guards import (
    budget,
    call_limits,
    conditions,
    contracts,
    health,
    history,
    permissions,
    rate_limits,
    run_limits,
)
from governor.engine.guards.base import Guard

GUARDS: tuple[type[Guard], ...] = (
    budget.Labelled,
    run_limits.Deadline,
    history.Listening,
    run_limits.OwedCall,
    run_limits.Refusals,
    permissions.OutOfReach,
    permissions.Listed,
    permissions.AllowedInState,
    permissions.Reachable,
    health.Probed,
    health.Pinned,
    health.CircuitBreaker,
    contracts.InputContract,
    contracts.ReportedError,
    permissions.Domains,
    contracts.OutputContract,
    history.ThreadKnown,
    history.After,
    history.Grounded,
    conditions.Requires,
    conditions.Ensures,
    call_limits.Repeats,
    call_limits.CallsLeft,
    conditions.Approval,
    run_limits.OwedQuestion,
    call_limits.CallLimit,
    health.Withholding,
    budget.ModelSpending,
    budget.ToolSpending,
    rate_limits.Concurrency,
    rate_limits.RateLimit,
    rate_limits.ShadowTimeout,
    health.ServiceLevel,
    history.Remembering,
    conditions.Consequences,
)
