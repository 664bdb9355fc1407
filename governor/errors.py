"""The exceptions that Governor raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from governor.records import Failure, RunReport


class GovernorError(Exception):
    """The base of every error that Governor raises."""


class ProtocolError(GovernorError):
    """A bad protocol or a misuse, found when loading or wrapping."""


class StoreError(GovernorError):
    """The store cannot be opened, reached or read."""


class StepFailed(GovernorError):
    """A step failed for good, and there was no model to hand the failure to."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class RunStopped(GovernorError):
    """The protocol ended the run."""

    def __init__(self, failure: Failure, report: RunReport) -> None:
        super().__init__(failure)
        self.failure = failure
        self._report = report

    @property
    def report(self) -> RunReport:
        return self._report

    def __reduce__(self) -> tuple[Any, ...]:
        return RunStopped, (self.failure, self.report)


class PlanProblem(NamedTuple):
    """One thing that is wrong with a plan. `step` is the id of its node."""

    message: str
    step: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = [f"{word} {at}" for word, at in (("line", self.line), ("step", self.step)) if at]
        return f"{', '.join(place)}: {self.message}" if place else self.message


class PlanError(GovernorError):
    """A plan cannot be read, checked or written. `problems` lists all that is wrong with it."""

    def __init__(self, *problems: PlanProblem | str) -> None:
        super().__init__(*problems)
        self.problems = tuple(PlanProblem(each) if isinstance(each, str) else each for each in problems)

    def __str__(self) -> str:
        shown, rest = self.problems[:100], self.problems[100:]
        return "\n".join([*map(str, shown), *([f"And {len(rest):,} more."] if rest else [])])
