"""Totals over runs, for the spending and failures pages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from governor.records import Amounts, RunSummary


@dataclass
class SpendingTotal:
    name: str
    runs: int = 0
    usd: Decimal = Decimal(0)
    tokens: int = 0
    credits: Decimal = Decimal(0)

    def add(self, amounts: Amounts) -> None:
        self.runs += 1
        self.usd += amounts.usd
        self.tokens += amounts.tokens
        self.credits += amounts.credits


@dataclass
class FailureTotal:
    code: str
    count: int = 0
    stopped: int = 0
    runs: list[RunSummary] = field(default_factory=list)


def total(runs: Sequence[RunSummary]) -> SpendingTotal:
    overall = SpendingTotal("All")
    for run in runs:
        overall.add(run.spent)
    return overall


def by_pool(runs: Sequence[RunSummary]) -> list[SpendingTotal]:
    return _sum_by_name(pool for run in runs for pool in run.spent.pools.items())


def by_task(runs: Sequence[RunSummary]) -> list[SpendingTotal]:
    return _sum_by_name((run.task, run.spent) for run in runs)


def by_code(runs: Sequence[RunSummary]) -> list[FailureTotal]:
    totals: dict[str, FailureTotal] = {}
    for run in runs:
        for code, count in run.failure_counts.items():
            failures = totals.setdefault(code, FailureTotal(code))
            failures.count += count
            failures.stopped += run.stopped_by is not None and run.stopped_by.code == code
            failures.runs.append(run)
    return sorted(totals.values(), key=lambda each: (-each.count, each.code))


def _sum_by_name(charges: Iterable[tuple[str, Amounts]]) -> list[SpendingTotal]:
    """Most expensive first."""
    totals: dict[str, SpendingTotal] = {}
    for name, amounts in charges:
        if amounts.usd or amounts.tokens or amounts.credits:
            totals.setdefault(name, SpendingTotal(name)).add(amounts)
    return sorted(totals.values(), key=lambda each: (-each.usd, -each.tokens, each.name))
