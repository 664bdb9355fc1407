"""How far above what was seen a limit must lie, so that good runs stay clear of it."""

import math
from collections import Counter
from decimal import ROUND_CEILING, Decimal

FEWEST = 5
"""Runs, or results, below which nothing is concluded."""
RISK = 0.01
"""The accepted chance that the next good run passes one limit."""
LEAST_FACTOR = 1.5
LEAST_SPARE = 2
"""Calls. A run may need a second try, and then a third."""
RUNAWAY = 4
"""A value in the top hundredth that is this many times all the others sets no limit."""


def factor(samples: int) -> float:
    """What to multiply the largest of so many samples by: 3.7 for 5, 2.3 for 10, and 1.5 from 25 on.

    Where the tail falls off exponentially, one more sample passes k times the largest of n with the chance
    k! n! / (n + k)!, whatever the scale.
    """
    k = LEAST_FACTOR
    while math.lgamma(k + 1) + math.lgamma(samples + 1) - math.lgamma(samples + k + 1) > math.log(RISK):
        k = round(k + 0.1, 1)
    return k


def rounded_up(value: float, digits: int = 2) -> Decimal:
    exact = Decimal(f"{value:.9g}")
    return exact.quantize(Decimal(1).scaleb(exact.adjusted() + 1 - digits), ROUND_CEILING)


class Spread:
    """One value from each run. They are kept to three digits, so it takes no more room for more runs."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self.runs = 0

    def add(self, value: float) -> None:
        self._counts[float(rounded_up(value, 3))] += 1
        self.runs += 1

    @property
    def enough(self) -> bool:
        return self.runs >= FEWEST

    @property
    def factor(self) -> float:
        return factor(self.runs)

    @property
    def median(self) -> float:
        return self._from_top((self.runs - 1) // 2)

    @property
    def most(self) -> float:
        """The largest, but for runaways."""
        usual = self._from_top(self.runs // 100)
        return max(value for value in self._counts if value <= RUNAWAY * usual or not usual)

    @property
    def runaways(self) -> int:
        most = self.most
        return sum(count for value, count in self._counts.items() if value > most)

    @property
    def count_limit(self) -> int:
        return max(math.ceil(round(self.most * self.factor, 6)), int(self.most) + LEAST_SPARE)

    def _from_top(self, rank: int) -> float:
        for value in sorted(self._counts, reverse=True):
            if (rank := rank - self._counts[value]) < 0:
                return value
        return 0.0
