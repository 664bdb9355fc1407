"""What an audit says of one run, and of many."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal

Effect = Literal["refused", "rejected", "cut", "filtered", "escalated", "warned"]


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that the protocol would have done about one step."""

    step: str
    name: str
    place: str | None
    """In a file, such as `message 12`."""
    rule: str
    effect: Effect
    """`escalated` is for a call's own failure, over which the protocol would have stopped or steered the run."""
    code: str
    message: str
    action: str
    first: bool
    """Nothing earlier on its thread was found. After that, the agent might have acted otherwise."""


@dataclass(frozen=True, slots=True)
class Undecided:
    """A rule that applied to some steps, and that the recording could not decide there."""

    rule: str
    reason: str
    mend: str
    steps: int


@dataclass(slots=True)
class Saved:
    """The recorded calls that would not have been made: those refused, and all after a stop."""

    model_calls: int = 0
    tool_calls: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)
    estimated_calls: int = 0
    """The model calls that have no usage, whose tokens were estimated from their size."""
    unpriced_calls: int = 0
    """The model calls that have no price, and so are missing from `usd`."""

    def add(self, other: Saved) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass(frozen=True, slots=True)
class RunAudit:
    run: str
    origin: str
    thread: str | None
    findings: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    """Failures that would only have been recorded."""
    undecided: tuple[Undecided, ...]
    stopped: bool
    saved: Saved
    waited_seconds: float
    """How long its calls would have waited, in all, for their turn."""


@dataclass(slots=True)
class Count:
    runs: int = 0
    steps: int = 0


@dataclass(slots=True)
class RuleCount(Count):
    first: int = 0
    """The runs whose first finding it is."""


@dataclass(slots=True)
class Blind:
    """The rules that were left undecided for one reason."""

    mend: str
    rules: dict[str, Count] = field(default_factory=dict)


@dataclass(slots=True)
class Summary:
    """Its size depends on the protocol and the tools, and not on the number of runs."""

    runs: int = 0
    runs_with_findings: int = 0
    runs_stopped: int = 0
    rules: dict[str, RuleCount] = field(default_factory=dict)
    warnings: dict[str, Count] = field(default_factory=dict)
    undecided: dict[str, Blind] = field(default_factory=dict)
    """By reason."""
    saved: Saved = field(default_factory=Saved)
    waited_seconds: float = 0.0

    def add(self, run: RunAudit) -> None:
        self.runs += 1
        self.runs_with_findings += bool(run.findings)
        self.runs_stopped += run.stopped
        self.saved.add(run.saved)
        self.waited_seconds += run.waited_seconds
        for rule, found in _by_rule(run.findings).items():
            count = self.rules.setdefault(rule, RuleCount())
            _count(count, len(found))
            count.first += any(each.first for each in found)
        for rule, found in _by_rule(run.warnings).items():
            _count(self.warnings.setdefault(rule, Count()), len(found))
        for each in run.undecided:
            blind = self.undecided.setdefault(each.reason, Blind(each.mend))
            _count(blind.rules.setdefault(each.rule, Count()), each.steps)


def _by_rule(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    grouped: dict[str, list[Finding]] = {}
    for finding in findings:
        grouped.setdefault(finding.rule, []).append(finding)
    return grouped


def _count(count: Count, steps: int) -> None:
    count.runs += 1
    count.steps += steps
