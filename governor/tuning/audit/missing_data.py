"""What a recording can lack, and how to get it."""

from enum import Enum

_FROM_THE_STORE = "Record runs with Governor, and audit the store."
_SHADOW = "Try the protocol with `mode: shadow`."


class MissingData(Enum):
    TIMES = "A conversation file has no times.", _FROM_THE_STORE
    USAGE = "The recording has no token counts for the model's calls.", _FROM_THE_STORE
    PRICE = (
        "The recording names no model that has a price.",
        "Set budget.allocations.llm.model, or add the model to budget.prices.",
    )
    HOLD = (
        "The recording has what a model call cost, but not what would have been held for it. "
        "A run that overspent is found, but live it may be refused sooner, and so may one that came close.",
        _FROM_THE_STORE,
    )
    NODES = "A conversation file has no nodes.", _FROM_THE_STORE
    OWNERS = "A conversation file does not say whose shared cap it drew on.", _FROM_THE_STORE
    LABELS = "A conversation's record lacks the label.", "Add it as a field beside the messages."
    PARALLEL = (
        "The verdict depends on which of one reply's calls ends first, and a conversation file does not say.",
        _FROM_THE_STORE,
    )
    UNMARKED = (
        "OpenAI's messages do not mark a tool's error, so each text was taken as a good result.",
        "Give the tool an error_when, which may be `false`.",
    )
    CUT = "The content was not kept whole.", "Record with `telemetry: {capture: full}`."
    REDACTED = "The content had a secret taken out.", _SHADOW
    MESSAGES = "A node's messages are stored in a shorter form than its rules see.", _SHADOW
    EARLIER = (
        "The run's thread may have earlier runs that were not read.",
        "Audit all of the thread's runs, and keep them longer with telemetry.retention.",
    )
    SCHEMA = (
        "A recording does not have the schemas that tools declare in code.",
        "To audit a tool's arguments, give it a spec.input.",
    )
    APPROVAL = (
        "A person would have been asked, and no recording has the answer. It is taken as yes.",
        "Check that someone can answer this often.",
    )
    NO_OUTCOME = (
        "This protocol lets a call run whose own outcome was not recorded: "
        "it was refused, cut short, left unanswered or replaced at the time.",
        "Record new runs under this protocol to see what follows.",
    )
    RECOVERY = (
        "The protocol would have retried a call or made another, which the recording does not have.",
        "Test it with governor.testing.inject.",
    )

    def __init__(self, reason: str, fix: str) -> None:
        self.reason, self.fix = reason, fix


class Undecidable(BaseException):
    """A check needs what the recording lacks.

    It is no `Exception`, because the engine would take one for a condition that fails, and so for a refusal.
    """

    def __init__(self, missing: MissingData) -> None:
        self.missing = missing
