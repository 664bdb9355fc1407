"""The guards, in the order in which they admit a call, verify its result and settle.

A new rule is a `Guard` and a line here. Cheap checks come first, then a person, then whatever holds or waits.
"""

from governor.engine.guards import (
    conditions,
    contracts,
    counts,
    health,
    pacing,
    permissions,
    running,
    spending,
    threads,
)
from governor.engine.guards.base import Guard

GUARDS: tuple[type[Guard], ...] = (
    spending.Labelled,
    running.Deadline,
    threads.Listening,
    running.OwedCall,
    running.Refusals,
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
    threads.ThreadKnown,
    threads.After,
    threads.Grounded,
    conditions.Requires,
    conditions.Ensures,
    counts.Repeats,
    counts.CallsLeft,
    conditions.Approval,
    running.OwedQuestion,
    counts.CallLimit,
    health.Withholding,
    spending.ModelSpending,
    spending.ToolSpending,
    pacing.Concurrency,
    pacing.RateLimit,
    pacing.ShadowTimeout,
    health.ServiceLevel,
    threads.Remembering,
    conditions.Consequences,
)
