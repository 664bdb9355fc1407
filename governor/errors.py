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


class ResumeConflict(GovernorError):
    """Another call is continuing the thread, or has already continued it from there. This one was not applied."""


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


class PlanFailed(StepFailed):
    """A plan's step failed. `step` is the id of its node, and `outputs` are those of the steps that finished."""

    def __init__(self, failure: Failure, run_id: str, step: str, outputs: dict[str, Any]) -> None:
        super().__init__(failure)
        self.run_id, self.step, self.outputs = run_id, step, outputs

    def __str__(self) -> str:
        return f"step {self.step}, in the run {self.run_id}: {self.failure}"

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanFailed, (self.failure, self.run_id, self.step, self.outputs)


class PlanPaused(GovernorError):
    """A plan waits for a person. `questions` are the requests by their ids."""

    def __init__(self, run_id: str, questions: dict[str, Any], outputs: dict[str, Any]) -> None:
        super().__init__(run_id, questions, outputs)
        self.run_id, self.questions, self.outputs = run_id, questions, outputs

    def __str__(self) -> str:
        names = dict.fromkeys(each["action_requests"][0]["name"] for each in self.questions.values())
        return f"The run {self.run_id} waits for a person to decide on {', '.join(names)}."

    def __repr__(self) -> str:
        return f"PlanPaused({str(self)!r})"
