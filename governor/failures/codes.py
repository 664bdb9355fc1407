"""The built-in failure codes."""

from governor.records import Level

_CODES_BY_LEVEL: dict[Level, tuple[str, ...]] = {
    "FATAL": (
        *("BUDGET_EXCEEDED_LLM", "BUDGET_EXCEEDED_TOOL", "PRICE_UNKNOWN", "RUN_TIMEOUT"),
        *("TOO_MANY_REFUSALS", "LABEL_MISSING", "STORE_UNAVAILABLE", "STOPPED_BY_OPERATOR"),
    ),
    "ERROR": (
        *("TOOL_CALL_INVALID", "OUTPUT_INVALID", "INPUT_INVALID"),
        *("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED", "EXECUTION_ERROR"),
        *("TOOL_UNAVAILABLE", "TOOL_DRIFTED", "LOOP_DETECTED", "APPROVAL_DENIED", "LLM_RESPONSE_MALFORMED"),
        "MODEL_UNAVAILABLE",
    ),
    "WARNING": ("MAX_ITERATIONS_REACHED", "BUDGET_LOW", "OUTPUT_CLAMPED", "SLO_BREACHED", "MODEL_SWITCHED"),
}
LEVELS = {code: level for level, codes in _CODES_BY_LEVEL.items() for code in codes}

OUTAGE_CODES = ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED")
"""The failures that a model's circuit breaker counts."""

GROUPS = {"BUDGET_EXCEEDED": ("BUDGET_EXCEEDED_LLM", "BUDGET_EXCEEDED_TOOL")}
"""Names that a protocol can use for several codes at once."""

ALIASES = {f"TOOL_CALL_{code}": code for code in ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED")}
"""Aliases of codes. The protocol loader replaces them, so no other code sees them."""


def expand_code(code: str) -> tuple[str, ...]:
    """The codes that a protocol means when it names `code`."""
    return GROUPS.get(code, (code,))
