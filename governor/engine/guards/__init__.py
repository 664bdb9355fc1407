"""The guards, in the order in which they admit a call, verify its result and settle.

A new rule is a `Guard` and a line here. Cheap checks come first, then a person, then whatever holds or waits.
"""

from governor.engine.guards import (
    budget,
    call_limits,
    conditions,
    content,
    contracts,
    grounded,
    health,
    history,
    model_budget,
    permissions,
    rate_limits,
    run_control,
    taint,
)
from governor.engine.guards.base import Guard

GUARDS: tuple[type[Guard], ...] = (
    budget.RequireLabels,
    run_control.RunDeadline,
    taint.TrackTaint,
    history.TrackMessages,
    run_control.ForcedCall,
    call_limits.RefusalLimit,
    permissions.WarnUnenforceable,
    permissions.ToolAllowlist,
    permissions.AllowedInState,
    permissions.RefuseUnreachable,
    health.RequireHealthyProbe,
    health.RequirePinnedDefinition,
    health.CircuitBreakerGuard,
    contracts.ParseArguments,
    content.DenyContent,  # before any guard whose refusal may quote an argument
    content.TrackContentSources,
    contracts.InputContract,
    call_limits.RepeatedAnswerLimit,
    contracts.RejectErrorResult,
    permissions.AllowedDomains,
    contracts.OutputContract,
    history.RequireThreadState,
    history.CallOrder,
    grounded.GroundedArguments,
    conditions.Precondition,
    conditions.Postcondition,
    call_limits.RepeatLimit,
    call_limits.CallLimitPrecheck,
    conditions.RequireApproval,
    run_control.DeferredApproval,
    call_limits.CallLimit,
    health.HideUnavailableTools,
    model_budget.ModelBudget,
    budget.ToolBudget,
    rate_limits.ConcurrencyLimit,
    rate_limits.RateLimitGuard,
    run_control.ShadowTimeout,
    health.TrackServiceLevel,
    history.TrackResults,
    conditions.ApplyEffects,
)
