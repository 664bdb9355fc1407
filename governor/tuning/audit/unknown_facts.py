"""What is not known of a run's past, so that a rule which reads it is neither passed nor failed on a guess."""

from __future__ import annotations

import functools
import re

from governor.engine.policy import Policy
from governor.engine.state import ThreadState
from governor.tuning.audit.missing_data import MissingData
from governor.tuning.audit.virtual_clock import SimulatedTask

Fact = tuple[str, str]
"""A variable of conditions, or `succeeded` or `said`, with a key in it where it has keys."""
UnknownFacts = dict[Fact, MissingData]
GROUNDING, STATE, SPENT = ("said", ""), ("state", ""), ("spent", "")


class SimulatedThread:
    """What the runs of one thread pass on to each other."""

    latest: SimulatedTask | None = None
    diverged = False
    """Something has been found, so the agent might have acted otherwise since."""

    def __init__(self) -> None:
        self.state = ThreadState(loaded=True)
        self.unknown_facts: UnknownFacts = {}

    def mark_unknown(self, facts: list[Fact], missing: MissingData) -> None:
        self.unknown_facts.update(dict.fromkeys(self.not_yet_certain(facts), missing))

    def not_yet_certain(self, facts: list[Fact]) -> list[Fact]:
        """Without the successes that are known already, since those cannot be undone."""
        return [
            fact
            for fact in facts
            if fact[0] != "succeeded" or fact in self.unknown_facts or fact[1] not in self.state.succeeded
        ]


def written_by(policy: Policy) -> list[Fact]:
    """What a step's success tells its thread, apart from its text."""
    return [
        ("succeeded", policy.name),
        ("results", policy.name),
        *(("vars", name) for name in policy.config.sets),
    ]


def may_change_state(policy: Policy) -> bool:
    """Whether how a step ends can change its run's state."""
    return bool(policy.config.enters or policy.protocol.config.failure_states.transitions)


@functools.lru_cache(maxsize=1024)
def keys_read(source: str, variable: str) -> frozenset[str] | None:
    """The keys that a condition looks up in a variable, or `None` if it may read any."""
    found = re.findall(rf"""(?<![\w.]){variable}\b(?:\.(\w+)\b(?!\s*\()|\[["']([^"']+)["']\])?""", source)
    keys = frozenset(map("".join, found))
    return None if "" in keys else keys


def missing_data_in(
    source: str, variables: frozenset[str], unknown_facts: UnknownFacts
) -> MissingData | None:
    """Why a condition that reads `variables` cannot be decided, if it cannot."""
    for (variable, key), missing in unknown_facts.items():
        if variable in variables and (
            not key or (keys := keys_read(source, variable)) is None or key in keys
        ):
            return missing
    return None
