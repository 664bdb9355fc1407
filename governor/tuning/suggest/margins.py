"""Safety margins: how far above the observed values a limit must be, so that good runs do not hit it."""

import math
from collections import Counter
from decimal import ROUND_CEILING, Decimal

MIN_SAMPLES = 5
"""Nothing is inferred from fewer runs or results."""
ACCEPTED_RISK = 0.01
"""The probability that the next good run exceeds one limit."""
MIN_FACTOR = 1.5
MIN_SPARE_CALLS = 2
"""Room for two retries."""
OUTLIER_FACTOR = 4
"""A value in the top 1% that is this many times all the others is ignored."""


def safety_factor(samples: int) -> float:
    """The multiplier for the largest of `samples` values: 3.7 for 5, 2.3 for 10, and 1.5 from 25 on.

    With an exponential tail, the next sample exceeds k times the largest of n with probability
    k! n! / (n + k)!, whatever the scale.
    """
    k, log_risk = MIN_FACTOR, math.log(ACCEPTED_RISK)
    while math.lgamma(k + 1) + math.lgamma(samples + 1) - math.lgamma(samples + k + 1) > log_risk:
        k = round(k + 0.1, 1)
    return k


def round_up(value: float, digits: int = 2) -> Decimal:
    """Round up to `digits` significant digits."""
    exact = Decimal(f"{value:.9g}")
    return exact.quantize(Decimal(1).scaleb(exact.adjusted() + 1 - digits), ROUND_CEILING)


class Distribution:
    """One value for each run, rounded to three digits so that memory does not grow with the runs."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self.runs = 0

    def add(self, value: float) -> None:
        self._counts[float(round_up(value, 3))] += 1
        self.runs += 1

    @property
    def has_enough(self) -> bool:
        return self.runs >= MIN_SAMPLES

    @property
    def safety_factor(self) -> float:
        return safety_factor(self.runs)

    @property
    def median(self) -> float:
        return self._nth_largest((self.runs - 1) // 2)

    @property
    def maximum(self) -> float:
        """The largest value that is not an outlier."""
        usual = self._nth_largest(self.runs // 100)
        return max(value for value in self._counts if value <= OUTLIER_FACTOR * usual or not usual)

    @property
    def outliers(self) -> int:
        maximum = self.maximum
        return sum(count for value, count in self._counts.items() if value > maximum)

    @property
    def count_limit(self) -> int:
        """The limit to suggest, if the values are counts of calls."""
        maximum = self.maximum
        return max(math.ceil(round(maximum * self.safety_factor, 6)), int(maximum) + MIN_SPARE_CALLS)

    def _nth_largest(self, rank: int) -> float:
        for value in sorted(self._counts, reverse=True):
            if (rank := rank - self._counts[value]) < 0:
                return value
        return 0.0
