"""A guard is one rule of the protocol, built once for each name that it applies to."""

from operator import attrgetter

from governor.contracts.conditions import ConditionError
from governor.engine.attempt import Attempt
from governor.engine.condition_context import ConditionContext
from governor.engine.policy import Policy
from governor.errors import StoreError
from governor.failures.fault import Fault

LOST_STATE = (
    "it cannot be evaluated, because the store has lost what came earlier in this thread, "
    "or no rule recorded that at the time"
)


class Guard:
    """It is shared by concurrent steps. What it needs between the stages of one goes in `attempt.guard_state`."""

    id: str
    """Stored with pending approvals, so it never changes once released."""
    setting = ""
    """The protocol's key for it, as an audit reports it. `{entry}` stands for, say, `tools.search`."""
    unset: object = ()
    """The value of `setting` that, like `None`, turns the rule off."""
    waived_with = ""
    """The id of another guard, whose waiver also waives this one."""
    admits = verifies = settles = False
    """The stages that it implements, so that a step does not pay for the others."""

    def __init_subclass__(cls) -> None:
        cls.admits, cls.verifies, cls.settles = (
            getattr(cls, stage) is not getattr(Guard, stage) for stage in ("admit", "verify", "settle")
        )

    def __init__(self, policy: Policy) -> None:
        """It must not keep `policy`, or old versions of a live protocol would never be freed."""
        self.kind, self.name = policy.kind, policy.name
        self.config, self.constraints = policy.config, policy.constraints

    @classmethod
    def applies(cls, policy: Policy) -> bool:
        """By default, wherever the protocol sets `setting`."""
        read = attrgetter(cls.setting.removeprefix("{entry}."))
        value = read(policy.config if cls.setting.startswith("{entry}.") else policy.protocol.config)
        return value is not None and value != cls.unset

    async def admit(self, attempt: Attempt) -> None:
        """Before the call. Raises a `Fault` to refuse it."""

    def verify(self, attempt: Attempt) -> None:
        """After a call that returned. Raises a `Fault` to reject its result."""

    async def settle(self, attempt: Attempt) -> None:
        """After every attempt that reached this guard, however it ended."""

    def invalid_call(self, message: str, detail: str = "") -> Fault:
        return Fault("INPUT_INVALID" if self.kind == "node" else "TOOL_CALL_INVALID", message, detail)


def evaluate(attempt: Attempt, condition: str) -> bool | str:
    """Whether a condition holds, or the reason why it cannot be evaluated."""
    if reads_lost_state(attempt, condition):
        return LOST_STATE
    try:
        return attempt.run.protocol.conditions[condition].holds(ConditionContext(attempt, condition))
    except ConditionError as error:
        return f"it cannot be evaluated ({error})"


def reads_lost_state(attempt: Attempt, condition: str) -> bool:
    return attempt.invocation.thread.has_lost(attempt.run.protocol.conditions[condition])


def handle_store_error(attempt: Attempt, limit: str, error: StoreError) -> None:
    """A limit that needs the store cannot be checked: refuse the call, unless the protocol allows it."""
    if attempt.run.protocol.config.budget.on_store_error == "deny":
        message = f"{attempt.call.name} was refused, because {limit} cannot be checked without the store"
        raise Fault("STORE_UNAVAILABLE", message, str(error))
    attempt.marks.append("unchecked")
