"""The failure actions, and the kinds of step that each one applies to."""

from governor.failures.codes import expand_code

STEP_KINDS = ("tool", "node", "model")

POLICY_ACTIONS = (
    "retry_or_degrade",
    "continue_with_log",
    "stop_and_report",
    "finish",
    "wrap_up",
    "ask_human",
)
"""The actions that an escalation policy can use: they apply to any step and need no target."""

ACTION_KINDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(POLICY_ACTIONS, STEP_KINDS),
    "use_cached_if_available": ("tool", "node"),
    "pause_and_continue": ("tool",),
    "mark_unreachable_and_continue": ("tool",),
    "use_tool": ("tool",),
    "use_model": ("model",),
    "use_value": STEP_KINDS,
    "call_tool": STEP_KINDS,
}

ACTION_TARGETS = {
    "use_tool": "the name of the fallback tool",
    "use_model": "the fallback model, such as openai:gpt-4o-mini",
    "use_value": "the fallback value",
    "call_tool": "the name of the tool to call",
}
"""The actions that need a target, and what that target is."""

ACTIONS_WITH_ARGS = ("use_tool", "call_tool")

ENDING_ACTIONS = ("stop_and_report", "finish", "wrap_up", "call_tool")
"""The actions that can follow MAX_ITERATIONS_REACHED, which always ends the run."""

RESULT_KEEPING_ACTIONS = (
    "continue_with_log",
    "stop_and_report",
    "finish",
    "wrap_up",
    "call_tool",
    "ask_human",
)
BUDGET_LOW_ACTIONS = (*RESULT_KEEPING_ACTIONS, "use_model")
"""BUDGET_LOW comes with a result that was paid for, so any other action is ignored."""

# A code that is not listed can occur on any kind of step.
_KINDS_BY_CODE = {
    **dict.fromkeys(("BUDGET_EXCEEDED_LLM", "PRICE_UNKNOWN", "OUTPUT_CLAMPED"), ("model",)),
    **dict.fromkeys(("LLM_RESPONSE_MALFORMED", "MAX_ITERATIONS_REACHED"), ("model",)),
    **dict.fromkeys(("MODEL_UNAVAILABLE", "MODEL_SWITCHED"), ("model",)),
    **dict.fromkeys(("BUDGET_EXCEEDED_TOOL", "TOOL_DRIFTED", "SLO_BREACHED"), ("tool",)),
    **dict.fromkeys(("TOOL_CALL_INVALID", "TOOL_UNAVAILABLE", "OUTPUT_INVALID"), ("tool", "node")),
    "APPROVAL_DENIED": ("tool", "node"),
    "INPUT_INVALID": ("node",),
}


def step_kinds_for(code: str) -> tuple[str, ...]:
    """Return the kinds of step that can fail with `code`."""
    kinds = {kind for each in expand_code(code) for kind in _KINDS_BY_CODE.get(each, STEP_KINDS)}
    return tuple(kind for kind in STEP_KINDS if kind in kinds)
