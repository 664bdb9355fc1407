"""The actions, and the kinds of step that each one fits."""

from governor.failures.codes import expand_code

KINDS = ("tool", "node", "model")

ACTION_KINDS: dict[str, tuple[str, ...]] = {
    "retry_or_degrade": KINDS,
    "continue_with_log": KINDS,
    "stop_and_report": KINDS,
    "finish": KINDS,
    "ask_human": KINDS,
    "use_cached_if_available": ("tool", "node"),
    "pause_and_continue": ("tool",),
    "mark_unreachable_and_continue": ("tool",),
    "use_tool": ("tool",),
    "use_model": ("model",),
    "use_value": KINDS,
    "call_tool": KINDS,
}

TARGETS = {
    "use_tool": "the name of the tool that stands in",
    "use_model": "the model that stands in, such as openai:gpt-4o-mini",
    "use_value": "the value that stands in",
    "call_tool": "the name of the tool to call",
}
"""The actions that need a target, and what that target is."""

TAKE_ARGS = ("use_tool", "call_tool")

ENDING_ACTIONS = ("stop_and_report", "finish", "call_tool")
"""The actions that can follow MAX_ITERATIONS_REACHED, which always ends the run."""

POLICIES = tuple(action for action, kinds in ACTION_KINDS.items() if kinds == KINDS and action not in TARGETS)
"""What the escalation policy can choose: it applies to any step, and has no place for a target."""

# A code that is not listed can arise on any kind of step.
_ARISES_ON = {
    "BUDGET_EXCEEDED_LLM": ("model",),
    "PRICE_UNKNOWN": ("model",),
    "LLM_RESPONSE_MALFORMED": ("model",),
    "MAX_ITERATIONS_REACHED": ("model",),
    "OUTPUT_CLAMPED": ("model",),
    "BUDGET_EXCEEDED_TOOL": ("tool",),
    "TOOL_DRIFTED": ("tool",),
    "SLO_BREACHED": ("tool",),
    "INPUT_INVALID": ("node",),
    "TOOL_CALL_INVALID": ("tool", "node"),
    "TOOL_UNAVAILABLE": ("tool", "node"),
    "OUTPUT_INVALID": ("tool", "node"),
    "LOOP_DETECTED": ("tool", "node"),
    "APPROVAL_DENIED": ("tool", "node"),
}


def arises_on(code: str) -> tuple[str, ...]:
    """The kinds of step that can fail with `code`."""
    return tuple(
        kind for kind in KINDS if any(kind in _ARISES_ON.get(one, KINDS) for one in expand_code(code))
    )
