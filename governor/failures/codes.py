"""The built-in failure codes."""

from governor.records import Level

LEVELS: dict[str, Level] = {
    "BUDGET_EXCEEDED_LLM": "FATAL",
    "BUDGET_EXCEEDED_TOOL": "FATAL",
    "PRICE_UNKNOWN": "FATAL",
    "RUN_TIMEOUT": "FATAL",
    "TOO_MANY_REFUSALS": "FATAL",
    "LABEL_MISSING": "FATAL",
    "STORE_UNAVAILABLE": "FATAL",
    "STOPPED_BY_OPERATOR": "FATAL",
    "TOOL_CALL_INVALID": "ERROR",
    "OUTPUT_INVALID": "ERROR",
    "INPUT_INVALID": "ERROR",
    "NETWORK_ERROR": "ERROR",
    "TIMEOUT": "ERROR",
    "RATE_LIMITED": "ERROR",
    "EXECUTION_ERROR": "ERROR",
    "TOOL_UNAVAILABLE": "ERROR",
    "TOOL_DRIFTED": "ERROR",
    "LOOP_DETECTED": "ERROR",
    "APPROVAL_DENIED": "ERROR",
    "LLM_RESPONSE_MALFORMED": "ERROR",
    "MAX_ITERATIONS_REACHED": "WARNING",
    "BUDGET_LOW": "WARNING",
    "OUTPUT_CLAMPED": "WARNING",
    "SLO_BREACHED": "WARNING",
}

GROUPS = {"BUDGET_EXCEEDED": ("BUDGET_EXCEEDED_LLM", "BUDGET_EXCEEDED_TOOL")}
"""Names that a protocol can use for several codes at once."""

ALIASES = {f"TOOL_CALL_{code}": code for code in ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED")}
"""Aliases of codes. The protocol loader replaces them, so no other code sees them."""


def expand_code(code: str) -> tuple[str, ...]:
    """The codes that a protocol means when it names `code`."""
    return GROUPS.get(code, (code,))
