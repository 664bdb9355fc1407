"""Audits two protocols on the same runs, to show what a change would do."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import tee

from governor.protocol import Protocol
from governor.tuning.audit.auditor import audit
from governor.tuning.audit.report import Finding, RunAudit
from governor.tuning.history.model import PastRun


@dataclass(frozen=True)
class RunDifference:
    """The findings in one run that the change would remove (`lifted`) and add."""

    run: str
    lifted: list[Finding]
    added: list[Finding]


@dataclass(frozen=True)
class AuditComparison:
    """The field names are keys of `protocol review --json`."""

    runs: int
    with_findings_now: int
    with_findings_after: int
    differences: list[RunDifference]
    undecided: list[str]


def compare_protocols(current: Protocol, proposed: Protocol, runs: Iterable[PastRun]) -> AuditComparison:
    """Audit both in one pass over `runs`, which may lack the earlier runs of their threads."""
    first, second = tee(runs)
    pairs = list(zip(audit(current, first, partial=True), audit(proposed, second, partial=True), strict=True))
    now, after = {old.run: old for old, _ in pairs}, [new for _, new in pairs]  # The orders may differ.
    differences = [
        RunDifference(new.run, _only_in(now[new.run], new), _only_in(new, now[new.run])) for new in after
    ]
    return AuditComparison(
        len(pairs),
        sum(bool(run.findings) for run in now.values()),
        sum(bool(run.findings) for run in after),
        [each for each in differences if each.lifted or each.added],
        sorted({f"{each.rule}: {each.reason}" for pair in pairs for run in pair for each in run.undecided}),
    )


def _only_in(run: RunAudit, other: RunAudit) -> list[Finding]:
    shared = {(each.step, each.rule) for each in other.findings}
    return [each for each in run.findings if (each.step, each.rule) not in shared]
