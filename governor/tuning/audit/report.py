"""The results of an audit, for one run and in total. The field names are the keys of `audit --json`."""

from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, Self

Effect = Literal["refused", "rejected", "cut", "filtered", "escalated", "warned"]


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that the protocol would have done about one step."""

    step: str
    name: str
    place: str | None
    """The step's location in a file, such as `message 12`."""
    rule: str
    effect: Effect
    """`escalated` means that the call failed by itself, and the protocol would have stopped or redirected the run."""
    code: str
    message: str
    action: str
    first: bool
    """Whether it is the first finding on its thread. After that one, the agent might have acted differently."""


@dataclass(frozen=True, slots=True)
class UndecidedRule:
    """A rule that the recording lacks the data to check. `mend` is a hint on how to get that data."""

    rule: str
    reason: str
    mend: str
    steps: int


@dataclass(slots=True)
class Savings:
    """The recorded calls that would not have been made: the refused ones, and all after a stop."""

    model_calls: int = 0
    tool_calls: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)
    estimated_calls: int = 0
    """Model calls without usage, whose tokens were estimated from their size."""
    unpriced_calls: int = 0
    """Model calls without a price, which are missing from `usd`."""

    def add(self, other: Self) -> None:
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
    undecided: tuple[UndecidedRule, ...]
    stopped: bool
    saved: Savings
    waited_seconds: float
    """The total time that its calls would have waited for rate and concurrency limits."""


@dataclass(slots=True)
class RunStepCount:
    runs: int = 0
    steps: int = 0

    def add_run(self, steps: int) -> None:
        self.runs += 1
        self.steps += steps


@dataclass(slots=True)
class RuleCount(RunStepCount):
    first: int = 0
    """The number of runs in which this rule made the first finding."""


@dataclass(slots=True)
class UndecidedRules:
    """The rules that were left undecided for one reason."""

    hint: str
    rules: dict[str, RunStepCount] = field(default_factory=dict)


@dataclass(slots=True)
class Summary:
    """Totals over all audited runs. Its size does not grow with the number of runs."""

    runs: int = 0
    runs_with_findings: int = 0
    runs_stopped: int = 0
    rules: dict[str, RuleCount] = field(default_factory=dict)
    warnings: dict[str, RunStepCount] = field(default_factory=dict)
    undecided: dict[str, UndecidedRules] = field(default_factory=dict)
    """By reason."""
    saved: Savings = field(default_factory=Savings)
    waited_seconds: float = 0.0

    def add(self, run: RunAudit) -> None:
        self.runs += 1
        self.runs_with_findings += bool(run.findings)
        self.runs_stopped += run.stopped
        self.saved.add(run.saved)
        self.waited_seconds += run.waited_seconds
        for rule, steps in Counter(each.rule for each in run.findings).items():
            count = self.rules.setdefault(rule, RuleCount())
            count.add_run(steps)
            count.first += any(each.first for each in run.findings if each.rule == rule)
        for rule, steps in Counter(each.rule for each in run.warnings).items():
            self.warnings.setdefault(rule, RunStepCount()).add_run(steps)
        for each in run.undecided:
            group = self.undecided.setdefault(each.reason, UndecidedRules(each.mend))
            group.rules.setdefault(each.rule, RunStepCount()).add_run(each.steps)
