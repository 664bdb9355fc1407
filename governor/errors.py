"""The exceptions that Governor raises."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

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
