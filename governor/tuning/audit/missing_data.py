"""The kinds of data that a recording can lack, each with its reason and fix."""

from enum import Enum

_AUDIT_THE_STORE = "Record runs with Governor, and audit the store."
_USE_SHADOW = "Try the protocol with `mode: shadow`."


class MissingData(Enum):
    TIMES = "A conversation file has no timestamps.", _AUDIT_THE_STORE
    USAGE = "The recording has no token counts for the model's calls.", _AUDIT_THE_STORE
    PRICE = (
        "The recording names no model that has a price.",
        "Set budget.allocations.llm.model, or add the model to budget.prices.",
    )
    HOLD = (
        "The recording has a model call's cost, but not the size of its hold. "
        "Overspending is detected, but a live run may be refused earlier, even just below the limit.",
        _AUDIT_THE_STORE,
    )
    NODES = "A conversation file has no nodes.", _AUDIT_THE_STORE
    CAP_OWNER = "A conversation file does not say whose shared cap it used.", _AUDIT_THE_STORE
    LABELS = "A conversation's record lacks the label.", "Add it as a field beside the messages."
    PARALLEL = "A conversation file does not say which parallel call ended first.", _AUDIT_THE_STORE
    ERROR_STATUS = (
        "OpenAI's messages do not mark a tool's error, so each text result is assumed to be a success.",
        "Give the tool an error_when, which may be `false`.",
    )
    TRUNCATED = "The content was not recorded in full.", "Record with `telemetry: {capture: full}`."
    REDACTED = "A secret was redacted from the content.", _USE_SHADOW
    MESSAGES = "A node's messages are stored in a shorter form than its rules see.", _USE_SHADOW
    MCP_TEXT = (
        "Only the structured content of an MCP result was recorded, and the rule reads its text.",
        "Record with `telemetry: {capture: full}`.",
    )
    EARLIER_RUNS = (
        "The run's thread may have earlier runs that were not read.",
        "Audit all of the thread's runs, and keep them longer with telemetry.retention.",
    )
    SCHEMA = (
        "A recording does not have the schemas that tools declare in code.",
        "To audit a tool's arguments, give it a spec.input.",
    )
    APPROVAL = (
        "The call would have needed an approval, which no recording has. It is assumed to be approved.",
        "Check that someone can answer this many requests.",
    )
    NO_OUTCOME = (
        "This protocol allows a call whose own outcome was not recorded: "
        "it was refused, timed out, left unanswered or replaced at the time.",
        "Record new runs under this protocol to see what follows.",
    )
    RECOVERY = (
        "The protocol would have retried a call or made another, which the recording does not have.",
        "Test it with governor.testing.inject.",
    )

    def __init__(self, reason: str, fix: str) -> None:
        self.reason, self.fix = reason, fix


class Undecidable(BaseException):
    """A check needs data that the recording lacks.

    It is not an `Exception`, which the engine would treat as a failed condition, and so as a refusal.
    """

    def __init__(self, missing: MissingData) -> None:
        self.missing = missing
