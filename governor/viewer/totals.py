"""Sums over runs, for the pages of spending and failures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from governor.records import Amounts, RunSummary


@dataclass
class Spending:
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
class Failures:
    code: str = ""
    count: int = 0
    stopped: int = 0
    runs: list[RunSummary] = field(default_factory=list)


def total(runs: Sequence[RunSummary]) -> Spending:
    whole = Spending("All")
    for run in runs:
        whole.add(run.spent)
    return whole


def by_pool(runs: Sequence[RunSummary]) -> list[Spending]:
    return _dearest_first(pool for run in runs for pool in run.spent.pools.items())


def by_task(runs: Sequence[RunSummary]) -> list[Spending]:
    return _dearest_first((run.task, run.spent) for run in runs)


def by_code(runs: Sequence[RunSummary]) -> list[Failures]:
    found: defaultdict[str, Failures] = defaultdict(Failures)
    for run in runs:
        for code, count in run.failure_counts.items():
            failures = found[code]
            failures.code = code
            failures.count += count
            failures.stopped += run.stopped_by is not None and run.stopped_by.code == code
            failures.runs.append(run)
    return sorted(found.values(), key=lambda each: (-each.count, each.code))


def _dearest_first(charges: Iterable[tuple[str, Amounts]]) -> list[Spending]:
    found: dict[str, Spending] = {}
    for name, amounts in charges:
        if amounts.usd or amounts.tokens or amounts.credits:
            found.setdefault(name, Spending(name)).add(amounts)
    return sorted(found.values(), key=lambda each: (-each.usd, -each.tokens, each.name))
