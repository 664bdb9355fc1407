"""What is not known of a run's past, so that a rule which reads it is neither passed nor failed on a guess."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING

from governor.engine.state import Memory
from governor.tuning.audit.missing_data import MissingData
from governor.util.text_index import TextIndex

if TYPE_CHECKING:
    from governor.engine.policy import Policy
    from governor.tuning.audit.virtual_clock import Task

Fact = tuple[str, str]
"""A variable of conditions, or `succeeded` or `said`, with a key in it where it has keys."""
Doubts = dict[Fact, MissingData]
SAID, STATE, SPENT = ("said", ""), ("state", ""), ("spent", "")


class Thread:
    """What the runs of one thread hand on to each other."""

    latest: Task | None = None
    diverged = False
    """Something has been found, so the agent might have acted otherwise since."""

    def __init__(self) -> None:
        self.memory, self.origins = Memory(), TextIndex()
        self.doubts: Doubts = {}

    def doubt(self, facts: list[Fact], gap: MissingData) -> None:
        self.doubts.update(dict.fromkeys(self.unsure(facts), gap))

    def unsure(self, facts: list[Fact]) -> list[Fact]:
        """Without the successes that are known already, since those cannot be undone."""
        return [
            fact
            for fact in facts
            if fact[0] != "succeeded" or fact in self.doubts or not self.memory.get(*fact)
        ]


def written_by(policy: Policy) -> list[Fact]:
    """What a step's success tells its thread, beside its words."""
    return [
        ("succeeded", policy.name),
        ("results", policy.name),
        *(("vars", name) for name in policy.entry.sets),
    ]


def may_move(policy: Policy) -> bool:
    """Whether how a step ends can change its run's state."""
    return bool(policy.entry.enters or policy.rulebook.protocol.failure_states.transitions)


@functools.lru_cache(maxsize=1024)
def keys_read(source: str, variable: str) -> frozenset[str] | None:
    """The keys that a condition looks up in a variable, or `None` if it may read any."""
    found = re.findall(rf"""(?<![\w.]){variable}\b(?:\.(\w+)\b(?!\s*\()|\[["']([^"']+)["']\])?""", source)
    keys = frozenset(map("".join, found))
    return None if "" in keys else keys


def gap_in(source: str, variables: frozenset[str], doubts: Doubts) -> MissingData | None:
    """Why a condition that reads `variables` cannot be decided, if it cannot."""
    for (variable, key), gap in doubts.items():
        if variable in variables and (
            not key or (keys := keys_read(source, variable)) is None or key in keys
        ):
            return gap
    return None
