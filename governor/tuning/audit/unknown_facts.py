"""Tracks the facts that a recording lacks, so that a rule which reads one is reported as undecided."""

from collections import Counter, defaultdict

from governor.engine.policy import CompiledProtocol, Policy
from governor.engine.state import ThreadState
from governor.tuning.audit.missing_data import MissingData
from governor.tuning.audit.virtual_clock import SimulatedTask
from governor.tuning.history.model import PastRun, PastStep

Fact = tuple[str, str]
"""A condition variable (or `succeeded`, or `grounding`), and a key in it if it has keys."""
GROUNDING, STATE, SPENT, TAINT = ("grounding", ""), ("state", ""), ("spent", ""), ("tainted", "")


class SimulatedThread:
    """The state that the runs of one thread share."""

    def __init__(self) -> None:
        self.state = ThreadState(loaded=True)
        self.unknown_facts: dict[Fact, MissingData] = {}
        self.latest: SimulatedTask | None = None
        self.diverged = False
        """It has a finding, after which the agent might have acted differently."""

    def mark_unknown(self, facts: list[Fact], missing: MissingData) -> None:
        self.unknown_facts.update((fact, missing) for fact in facts if not self.is_certain(fact))

    def mark_no_outcome(self, policy: Policy, missing: MissingData) -> None:
        """What a step returned is unknown, and so is whether it returned anything."""
        self.mark_unknown([*facts_set_by(policy), *([TAINT] if policy.untrusted else [])], missing)

    def is_certain(self, fact: Fact) -> bool:
        """Whether the fact is a known success, which no later step can undo."""
        return fact[0] == "succeeded" and fact[1] in self.state.succeeded and fact not in self.unknown_facts


class AuditContext:
    """What calls and guards know about the run that is being simulated."""

    def __init__(self, protocol: CompiledProtocol, past_run: PastRun, thread: SimulatedThread) -> None:
        self.protocol, self.past_run, self.thread, self.timed = protocol, past_run, thread, past_run.is_timed
        self.unknown_facts: dict[Fact, MissingData] = {}
        """Those of this run only. The thread has the others."""
        self.undecided: Counter[tuple[str, MissingData]] = Counter()
        self.replies = {step.id for step in past_run.steps if step.kind == "model"}
        self.retried: set[str] = set()
        """The steps whose next attempt was recorded."""
        self.malformed_replies: set[str | None] = set()
        """In a file, the replies that request a call whose arguments are not JSON."""
        self.calls_by_reply: dict[str | None, list[PastStep]] = defaultdict(list)

    def mark_undecided(self, missing: MissingData, *rules: str) -> None:
        self.undecided.update((rule, missing) for rule in rules)

    def parallel_calls(self, step: PastStep) -> list[PastStep]:
        """In a file, the other tool calls that the same reply requested."""
        return [each for each in self.calls_by_reply[step.place] if each is not step and step.kind == "tool"]

    def unknown_facts_at(self, step: PastStep) -> dict[Fact, MissingData]:
        """All the unknown facts, including those that a parallel call may or may not have set yet."""
        unknown = self.thread.unknown_facts | self.unknown_facts
        for other in self.parallel_calls(step):
            policy = self.protocol.policy("tool", other.name)
            facts = [fact for fact in facts_set_by(policy) if not self.thread.is_certain(fact)]
            facts += [("calls", other.name), STATE] if may_change_state(policy) else [("calls", other.name)]
            unknown = dict.fromkeys(facts, MissingData.PARALLEL) | unknown
        return unknown


def facts_set_by(policy: Policy) -> list[Fact]:
    """The thread's facts that a successful step sets, apart from its grounding text."""
    variables = [("vars", name) for name in policy.config.sets]
    return [("succeeded", policy.name), ("results", policy.name), *variables]


def may_change_state(policy: Policy) -> bool:
    """Whether a step's outcome can change its run's state."""
    return bool(policy.config.enters or policy.protocol.config.failure_states.transitions)
