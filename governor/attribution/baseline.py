"""What is usual for one step, and what always held, from one sample for each of its latest runs."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, takewhile
from typing import NamedTuple

from governor.attribution.profiles import Profile
from governor.util.threads import cached_property

FEW_RUNS = 3
"""The structure of a tool's results is learnt from this many different results."""
MIN_RUNS = 10
"""A range is compared only once this many runs have had it."""
RELIABLE_RUNS = 20
MAX_DEVIATION_STREAK = 10
"""After this many deviating runs in a row, the change counts as normal."""
MAX_MEASURES = 200
MAX_SHAPES_PER_MEASURE = 4
MAX_RESULT_HASHES = 8


@dataclass(slots=True)
class BaselineSample:
    """The measures of one step in one run. The field names are stored."""

    at: float
    ranges: dict[str, tuple[float, float]]
    shapes: dict[str, list[str]]
    results: dict[str, str]
    """Output hash by input hash, both truncated."""
    deviated: bool = False
    checks: dict[str, bool] = field(default_factory=dict)
    """Whether each candidate invariant held in all the calls that it applied to."""

    def add(self, profile: Profile) -> None:
        ranges, shapes = self.ranges, self.shapes
        for measure, amount in profile.amounts.items():
            if (known := ranges.get(measure)) is None:
                if len(ranges) < MAX_MEASURES:
                    ranges[measure] = amount, amount
            elif not known[0] <= amount <= known[1]:
                ranges[measure] = min(known[0], amount), max(known[1], amount)
        for measure, shape in profile.shapes.items():
            if (seen := shapes.get(measure)) is None:
                if len(shapes) < MAX_MEASURES:
                    shapes[measure] = [shape]
            elif shape not in seen and len(seen) < MAX_SHAPES_PER_MEASURE:
                seen.append(shape)
        for check, held in profile.checks.items():
            if check in self.checks or len(self.checks) < MAX_MEASURES:
                self.checks[check] = held and self.checks.get(check, True)


class UsualRange(NamedTuple):
    """The range of a measure over the baseline's runs, without the outliers."""

    low: float
    high: float


class Support(NamedTuple):
    """How well a property held in the earlier runs that it applied to."""

    runs: int
    exceptions: int
    distinct: int
    """The runs in which it held for a result that no run before had. Repeats of one result prove little."""
    results: int
    """How many such results there were, counting at most two for a run."""
    refuted: bool
    """An exception is known to be valid."""

    @property
    def nearly_always(self) -> bool:
        return not self.refuted and self.exceptions <= allowed_outliers(self.runs)

    def by_design(self, needed: int) -> bool:
        """For what an API is likely to guarantee, such as a type: a rare exception was a fault too."""
        return self.nearly_always and (self.results >= needed or self.runs >= MIN_RUNS)

    def beyond_chance(self, needed: int) -> bool:
        """For what may hold by chance, such as two equal values: a rare exception shows that it did."""
        return not self.refuted and self.exceptions <= self.runs // 50 and self.distinct >= needed

    def __str__(self) -> str:
        return f"{self.runs - self.exceptions} of {self.runs} earlier run{'s' * (self.runs != 1)}"


def allowed_outliers(runs: int) -> int:
    """How many of `runs` may be extreme without changing what counts as usual."""
    return 1 + runs // 20 if runs >= MIN_RUNS else 0


class Baseline:
    """Computed lazily from the samples, which are oldest first. No `trusted` sample is taken for an outlier."""

    def __init__(self, samples: Sequence[BaselineSample], trusted: Sequence[BaselineSample] = ()) -> None:
        self.trusted = trusted
        # Leave out the latest deviating runs, so that a recurring fault is still reported.
        latest = takewhile(lambda each: each.deviated and each not in trusted, reversed(samples))
        streak = sum(1 for _ in latest)
        self.samples = samples if streak >= MAX_DEVIATION_STREAK else samples[: len(samples) - streak]
        self._ranges: dict[tuple[str, int], UsualRange | None] = {}
        self._recent_ranges: dict[str, tuple[float, float]] = {}
        self._supports: dict[str, Support] = {}

    def range(self, measure: str, needed: int = MIN_RUNS) -> UsualRange | None:
        """`None` until `needed` runs have had the measure, or more if their results were often the same."""
        if (key := (measure, needed)) not in self._ranges:
            seen = [each.ranges[measure] for each in self.samples if measure in each.ranges]
            usual, runs = None, len(seen)
            is_repetitive = 1 < self._distinct_runs < needed
            if runs >= (min(3 * needed, RELIABLE_RUNS) if is_repetitive else needed):
                lows, highs = map(sorted, zip(*seen, strict=True))
                usual = UsualRange(lows[allowed_outliers(runs)], highs[-1 - allowed_outliers(runs)])
            self._ranges[key] = usual
        return self._ranges[key]

    def is_near_usual(self, measure: str, amount: float, factor: float) -> bool:
        """True only for an amount within `factor` of the usual range. It reads only a few samples."""
        if (recent := self._recent_ranges.get(measure)) is None:
            outliers = allowed_outliers(len(self.samples))
            latest = self.samples[-3 * (outliers + 1) :]
            seen = [each.ranges[measure] for each in latest if measure in each.ranges]
            recent = math.inf, -math.inf
            if len(seen) > outliers:
                lows, highs = zip(*seen, strict=True)
                recent = sorted(lows)[outliers], sorted(highs)[-1 - outliers]
            self._recent_ranges[measure] = recent
        return recent[0] <= amount * factor and recent[1] * factor >= amount

    def support(self, name: str, holds: Callable[[BaselineSample], bool | None]) -> Support:
        """Tally a property, which is cached by its `name`. `holds` returns `None` where it does not apply."""
        if name not in self._supports:
            outcomes = list(map(holds, self.samples))
            exceptions = outcomes.count(False)
            new = [count for count in compress(self._new_results, outcomes) if count]
            self._supports[name] = Support(
                runs=outcomes.count(True) + exceptions,
                exceptions=exceptions,
                distinct=len(new),
                results=sum(new),
                refuted=any(holds(each) is False for each in self.trusted),
            )
        return self._supports[name]

    def check_support(self, check: str) -> Support:
        return self.support(check, lambda each: each.checks.get(check))

    def zero_support(self, measure: str) -> Support:
        """For the property that an amount is zero."""
        return self.support(
            f"zero {measure}", lambda each: each.ranges[measure][1] == 0 if measure in each.ranges else None
        )

    def parts(self, measure: str) -> Counter[str]:
        """In how many runs each type, format or key was seen."""
        shapes = (",".join(each.shapes[measure]) for each in self.samples if measure in each.shapes)
        return Counter(part for shape in shapes for part in set(shape.split(",")) if part)

    @cached_property
    def steady_shapes(self) -> dict[str, list[str]]:
        """Shapes that are too frequent to be outliers, found without reading every sample."""
        latest = self.samples[-1 - allowed_outliers(len(self.samples)) :]
        steady = latest[-1].shapes if latest else {}
        for each in latest[:-1]:
            steady = {
                measure: shape for measure, shape in steady.items() if each.shapes.get(measure) == shape
            }
        return steady

    @cached_property
    def candidates(self) -> set[str]:
        """The checks that held in a recent run."""
        return {
            check for each in self.samples[-RELIABLE_RUNS:] for check, held in each.checks.items() if held
        }

    def outputs_for(self, input_hash: str) -> list[str]:
        """The output hashes seen for an input hash."""
        return [each.results[input_hash] for each in self.samples if input_hash in each.results]

    @cached_property
    def outputs(self) -> set[str]:
        return set().union(*[each.results.values() for each in self.samples])

    @cached_property
    def _new_results(self) -> list[int]:
        """For each sample, how many of its results no earlier one had, up to two."""
        seen: set[str] = set()
        counts = []
        for sample in self.samples:
            known = len(seen)
            seen.update(sample.results.values())
            counts.append(min(2, len(seen) - known) if sample.results else 1)
        return counts

    @cached_property
    def _distinct_runs(self) -> int:
        return len(self.samples) - self._new_results.count(0)
