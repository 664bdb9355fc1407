"""Totals over runs, for the spending and failures pages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

from governor.records import Amounts, RunSummary


class SpendingTotal:
    """The sum of what each of several runs spent."""

    def __init__(self, name: str, amounts: Sequence[Amounts]) -> None:
        self.name, self.runs = name, len(amounts)
        self.usd = sum((each.usd for each in amounts), Decimal(0))
        self.tokens = sum(each.tokens for each in amounts)
        self.credits = sum((each.credits for each in amounts), Decimal(0))


class FailureTotal:
    """The runs that had a failure code, how often they had it, and how many it stopped."""

    def __init__(self, code: str, runs: Sequence[RunSummary]) -> None:
        self.code, self.runs = code, [run for run in runs if code in run.failure_counts]
        self.count = sum(run.failure_counts[code] for run in self.runs)
        self.stopped = sum(run.stopped_by.code == code for run in self.runs if run.stopped_by)


def total(runs: Sequence[RunSummary]) -> SpendingTotal:
    return SpendingTotal("All", [run.spent for run in runs])


def by_pool(runs: Sequence[RunSummary]) -> list[SpendingTotal]:
    return _sum_by_name(pool for run in runs for pool in run.spent.pools.items())


def by_task(runs: Sequence[RunSummary]) -> list[SpendingTotal]:
    return _sum_by_name((run.task, run.spent) for run in runs)


def by_code(runs: Sequence[RunSummary]) -> list[FailureTotal]:
    codes = {code for run in runs for code in run.failure_counts}
    return sorted((FailureTotal(code, runs) for code in codes), key=lambda each: (-each.count, each.code))


def _sum_by_name(charges: Iterable[tuple[str, Amounts]]) -> list[SpendingTotal]:
    """Most expensive first."""
    by_name = defaultdict(list)
    for name, amounts in charges:
        if amounts.usd or amounts.tokens or amounts.credits:
            by_name[name].append(amounts)
    totals = (SpendingTotal(name, amounts) for name, amounts in by_name.items())
    return sorted(totals, key=lambda each: (-each.usd, -each.tokens, each.name))
