"""Compares the sizes and amounts in a step's profile with their usual ranges, and describes each difference."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from governor.attribution.baseline import (
    MAX_RESULT_HASHES,
    MIN_RUNS,
    Baseline,
    BaselineSample,
    Support,
    UsualRange,
    allowed_outliers,
)
from governor.attribution.columns import Column
from governor.attribution.profiles import Profile
from governor.records import Deviation, Step

WEAK = 0.3
"""A strength that is listed beside other evidence, but is not enough to make a step a suspect."""
MAX_DEVIATIONS = 6
MIN_UNIT_RATIO = 30
WIDE_RANGE = 5
CENTS = -2
"""The place of the last digit in most prices. A conversion leaves more decimals than that."""
SMALL_COUNT_OFFSET = 3
HASH_SUFFIX_LENGTH = 12
MIN_STALENESS_BYTES = 24
"""Shorter outputs repeat by chance."""


class Tolerance(NamedTuple):
    """The factors by which an amount must be below or above its usual range to deviate strongly."""

    below: float
    above: float
    width_exponent: float
    """Both factors are multiplied by (high / low) to this power, so a wide range tolerates more."""
    offset: float
    """Added to every amount, so that 1 against 0 is a finite ratio."""


TOLERANCES = {
    "rows": Tolerance(1.5, 3, 0.3, 1),
    "value": Tolerance(2, 2, 0.75, 0),
    "length": Tolerance(4, 6, 1, 8),
    "bytes": Tolerance(4, 6, 1, 32),
    "age": Tolerance(math.inf, 3, 1, 2),
    "latency": Tolerance(math.inf, 3, 1, 50),
}
ALWAYS_TOLERATED = 1.4
"""A factor that is below every tolerance."""
_STALE_MESSAGES = {
    "repeated": "the same result as before, for another input",
    "unchanged": "the same result as before, though it is usually new each time",
}


def broken_invariant(
    kind: str, strength: float, path: str, seen: str, usual: str, support: Support
) -> Deviation:
    """Says what was `seen` here, what is `usual`, and in how many runs that held."""
    message = f"{seen}; usually {usual} ({support})" if support.runs else seen
    return Deviation(kind=kind, strength=strength, message=message, field=path or None)


def compare_ranges(
    profile: Profile, baseline: Baseline, *, free_text: bool, min_rows: int
) -> Iterator[Deviation]:
    """The amounts that are far from usual.

    `free_text` marks a model's output, whose length is weak evidence. So are few rows, unless `min_rows` are usual.
    """
    for measure, amount in profile.amounts.items():
        metric, _, path = measure.partition(" ")
        if metric not in TOLERANCES or baseline.is_near_usual(measure, amount, ALWAYS_TOLERATED):
            continue
        if metric == "bytes" and any(map(baseline.range, _empty_lists(profile))):
            continue  # Its count of rows decides whether an empty result is a fault.
        usual = baseline.range(measure)
        if usual is None or usual.low <= amount <= usual.high:
            continue
        if (deviation := _compare_amount(metric, amount, usual, free_text, min_rows)) is not None:
            kind, strength, message = deviation
            yield Deviation(kind=kind, strength=strength, message=message, field=path or None)


def check_units(profile: Profile, baseline: Baseline, needed: int) -> Iterator[Deviation]:
    """Another unit moves the size of a number and the place of its last digit. A large customer moves only one."""
    for measure, place in profile.amounts.items():
        if not measure.startswith("precision "):
            continue
        path = measure.removeprefix("precision ")
        if baseline.is_near_usual(f"value {path}", amount := profile.amounts[f"value {path}"], 1):
            continue
        usual = baseline.range(f"value {path}", needed)
        if usual is None or not usual.high or usual.low <= amount <= usual.high:
            continue
        places = sorted(each.ranges[measure][0] for each in baseline.samples if measure in each.ranges)
        if len(places) >= needed and (change := _change_of_digits(amount, usual, place, places)):
            message = f"{_format_ratio(amount, usual)}, and {change} than in {len(places)} earlier runs"
            yield Deviation(kind="unit", strength=0.8, message=message, field=path or None)


def _change_of_digits(amount: float, usual: UsualRange, place: float, places: list[float]) -> str | None:
    """`place` is that of the last digit, and `places` are those of earlier runs, sorted."""
    shift = place - places[len(places) // 2]
    if shift >= 2 and amount > max(2 * usual.high, MIN_UNIT_RATIO * usual.low):
        return "ends in more zeros"
    is_divided = shift <= -2 and 0 < amount < min(usual.low / 2, usual.high / MIN_UNIT_RATIO)
    finest = places[allowed_outliers(len(places))]
    is_converted = len(places) >= MIN_RUNS and place < min(finest, CENTS) and finest >= 2 * CENTS
    return "has more decimals" if is_divided or is_converted else None


def check_empty_lists(columns: list[Column], baseline: Baseline, needed: int) -> Iterator[Deviation]:
    """For a list in a record that always had rows. A result's only list is what a search found, and may be empty."""
    lists = [column for column in columns if column.tables]
    for column in lists if len(lists) > 1 else ():
        if column.path and not any(column.tables):
            support = baseline.support(f"has rows {column.path}", partial(_has_rows, f"rows {column.path}"))
            if support.beyond_chance(needed):
                yield broken_invariant("rows", 0.6, column.path, "0 rows", "some", support)


def _has_rows(measure: str, sample: BaselineSample) -> bool | None:
    return sample.ranges[measure][0] > 0 if measure in sample.ranges else None


def check_staleness(
    step: Step, profile: Profile, baseline: Baseline, sample: BaselineSample
) -> list[Deviation]:
    """Flag a repeated result of a step whose results are usually new. Updates `profile` and `sample`."""
    if step.kind == "model" or step.output_size < MIN_STALENESS_BYTES or "opaque_output" in step.marks:
        return []  # The hash of an opaque value is incomplete.
    if _empty_lists(profile):
        return []  # Every search that finds nothing has the same result.
    input_hash = step.input_hash[-HASH_SUFFIX_LENGTH:]
    output_hash = (step.output_hash or "")[-HASH_SUFFIX_LENGTH:]
    earlier = baseline.outputs_for(input_hash)
    if input_hash in sample.results:
        earlier.append(sample.results[input_hash])
    if earlier:
        profile.amounts["unchanged "] = int(output_hash in earlier)
    known = output_hash in baseline.outputs or output_hash in sample.results.values()
    profile.amounts["repeated "] = int(known and output_hash not in earlier)
    if len(sample.results) < MAX_RESULT_HASHES:
        sample.results[input_hash] = output_hash
    metric = "unchanged" if output_hash in earlier else "repeated"
    if known and (usual := baseline.range(f"{metric} ")) is not None and usual.high == 0:
        return [Deviation(kind="stale", strength=0.6, message=_STALE_MESSAGES[metric])]
    return []


def _empty_lists(profile: Profile) -> list[str]:
    """The measures of a result's lists, if none of them has a row."""
    rows = {measure: amount for measure, amount in profile.amounts.items() if measure.startswith("rows ")}
    return [] if any(rows.values()) else list(rows)


def select_significant(deviations: list[Deviation]) -> tuple[Deviation, ...]:
    """The strongest deviations first, one of a kind for each field, without size changes that others explain."""
    if any(each.strong and each.kind not in ("size", "origin") for each in deviations):
        deviations = [each for each in deviations if each.kind != "size"]
    elif any(each.kind == "size" and "bytes" not in each.message for each in deviations):
        deviations = [each for each in deviations if "bytes" not in each.message]
    strongest: dict[tuple[str, str | None], Deviation] = {}
    for each in sorted(deviations, key=lambda each: -each.strength):
        strongest.setdefault(("range" if each.kind == "unit" else each.kind, each.field), each)
    return tuple(strongest.values())[:MAX_DEVIATIONS]


def _compare_amount(
    metric: str, amount: float, usual: UsualRange, free_text: bool, min_rows: int
) -> tuple[str, float, str] | None:
    strength = _strength(TOLERANCES[metric], amount, usual)
    if metric == "rows" and amount == 0:
        strength = max(strength, 0.7)
    if strength < 0.5:
        return None
    span = f"{usual.low:,.0f}" + (f" to {usual.high:,.0f}" if round(usual.high) > round(usual.low) else "")
    if metric == "rows":
        is_fault = usual.low > amount and usual.low >= min_rows
        return (
            "rows",
            strength if is_fault else WEAK,
            f"{amount:,.0f} row{'s' * (amount != 1)}; usually {span}",
        )
    if metric == "latency":
        return "latency", WEAK, f"took {amount:,.0f} ms; usually {span}"
    if metric == "age":
        return "stale", strength, "its newest date is much older than usual"
    if metric == "value":
        # A number that varies widely can come close to zero.
        is_ordinary = amount < usual.low < usual.high / WIDE_RANGE
        return "range", WEAK if is_ordinary else strength, _format_ratio(amount, usual)
    if free_text or amount > usual.high:
        strength = WEAK
    unit = "characters" if metric == "length" else "bytes"
    return "size", strength, f"{amount:,.0f} {unit}; usually {span}"


def _strength(tolerance: Tolerance, amount: float, usual: UsualRange) -> float:
    """0.5 for an amount at the edge of the tolerance, approaching 1 beyond it."""
    # A number has no natural unit, so its offset is 1% of the top of the range. Small counts vary much more.
    is_small_count = usual.high and usual.low < 10 and not any(each % 1 for each in (*usual, amount))
    if not (offset := tolerance.offset or max(usual.high / 100, SMALL_COUNT_OFFSET if is_small_count else 0)):
        return 0.0
    low, high, at = (math.log(each + offset) for each in (usual.low, usual.high, amount))
    distance, factor = (low - at, tolerance.below) if at < low else (at - high, tolerance.above)
    return round(distance / (distance + math.log(factor) + tolerance.width_exponent * (high - low)), 2)


def _format_ratio(amount: float, usual: UsualRange) -> str:
    middle = math.sqrt(usual.low) * math.sqrt(usual.high) or usual.high
    if amount == 0:
        return "zero; usually well above it"
    times = float(f"{max(amount / middle, middle / amount):.2g}")
    return f"about {times:,.12g} times {'larger' if amount > middle else 'smaller'} than usual"
