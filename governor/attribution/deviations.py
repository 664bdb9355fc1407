"""Compares a step's profile with its baseline, and describes each difference."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from governor.attribution.baselines import MAX_RESULT_HASHES, Baseline, BaselineSample, UsualRange
from governor.attribution.profiles import Profile, child_path
from governor.records import Deviation, Step

WEAK = 0.3
"""A strength that is listed beside other evidence, but is not enough to make a step a suspect."""
MAX_DEVIATIONS = 6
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
_STALE_MESSAGES = {
    "repeated": "the same result as before, for another input",
    "unchanged": "the same result as before, though it is usually new each time",
}
_TYPE_NAMES = {"text": "text", "object": "an object"}


def compare_with_baseline(profile: Profile, baseline: Baseline, *, free_text: bool) -> list[Deviation]:
    """The profile's deviations. `free_text` marks a model's output, whose length is weak evidence."""
    found = []
    for measure, amount in profile.amounts.items():
        usual = baseline.range(measure)
        if usual is not None and not usual.low <= amount <= usual.high:
            metric, _, path = measure.partition(" ")
            if (deviation := _compare_amount(metric, amount, usual, free_text)) is not None:
                kind, strength, message = deviation
                found.append(Deviation(kind=kind, strength=strength, message=message, field=path or None))
    for measure, shape in profile.shapes.items():
        found += _compare_shape(measure, shape, baseline)
    return found


def check_staleness(
    step: Step, profile: Profile, baseline: Baseline, sample: BaselineSample
) -> list[Deviation]:
    """Flag a repeated result of a step whose results are usually new. Updates `profile` and `sample`."""
    if step.kind == "model" or step.output_size < MIN_STALENESS_BYTES or "opaque_output" in step.marks:
        return []  # The hash of an opaque value is incomplete.
    input_hash = step.input_hash[-HASH_SUFFIX_LENGTH:]
    output_hash = (step.output_hash or "")[-HASH_SUFFIX_LENGTH:]
    earlier = list(baseline.results.get(input_hash, ()))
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


def select_significant(deviations: list[Deviation]) -> tuple[Deviation, ...]:
    """The strongest deviations first, without size changes that the others explain."""
    if any(each.strong and each.kind not in ("size", "origin") for each in deviations):
        deviations = [each for each in deviations if each.kind != "size"]
    elif any(each.kind == "size" and "bytes" not in each.message for each in deviations):
        deviations = [each for each in deviations if "bytes" not in each.message]
    return tuple(sorted(deviations, key=lambda each: -each.strength)[:MAX_DEVIATIONS])


def _compare_amount(
    metric: str, amount: float, usual: UsualRange, free_text: bool
) -> tuple[str, float, str] | None:
    if metric == "empty":
        if amount - usual.high < 0.4:
            return None
        share = "empty" if amount == 1 else f"{amount:.0%} empty"
        before = f"at most {usual.high:.0%}" if usual.high else "not"
        return "empty", round(0.3 + 0.6 * (amount - usual.high), 2), f"{share}; usually {before} empty"
    if metric not in TOLERANCES:
        return None
    strength = _strength(TOLERANCES[metric], amount, usual)
    if metric == "rows" and amount == 0:
        strength = max(strength, 0.7)
    if strength < 0.5:
        return None
    span = f"{usual.low:,.0f}" + (f" to {usual.high:,.0f}" if round(usual.high) > round(usual.low) else "")
    if metric == "rows":
        return "rows", strength, f"{amount:,.0f} row{'s' * (amount != 1)}; usually {span}"
    if metric == "latency":
        return "latency", WEAK, f"took {amount:,.0f} ms; usually {span}"
    if metric == "age":
        return "stale", strength, "its newest date is much older than usual"
    if metric == "value":
        middle = math.sqrt(usual.low) * math.sqrt(usual.high) or usual.high
        return "range", strength, _format_ratio(amount, middle)
    if free_text or amount > usual.high:
        strength = WEAK
    unit = "characters" if metric == "length" else "bytes"
    return "size", strength, f"{amount:,.0f} {unit}; usually {span}"


def _strength(tolerance: Tolerance, amount: float, usual: UsualRange) -> float:
    """0.5 for an amount at the edge of the tolerance, approaching 1 beyond it."""
    # A number has no natural unit, so its offset is 1% of the top of the range.
    if not (offset := tolerance.offset or usual.high / 100):
        return 0.0
    low, high, at = (math.log(each + offset) for each in (usual.low, usual.high, amount))
    distance, factor = (low - at, tolerance.below) if at < low else (at - high, tolerance.above)
    return round(distance / (distance + math.log(factor) + tolerance.width_exponent * (high - low)), 2)


def _format_ratio(amount: float, middle: float) -> str:
    if amount == 0:
        return "zero; usually well above it"
    times = float(f"{max(amount / middle, middle / amount):.2g}")
    return f"about {times:,.12g} times {'larger' if amount > middle else 'smaller'} than usual"


def _compare_shape(measure: str, shape: str, baseline: Baseline) -> Iterator[Deviation]:
    usual = baseline.shapes(measure)
    if usual is None or usual.required <= (parts := set(shape.split(","))) <= usual.known:
        return
    metric, _, path = measure.partition(" ")
    new = parts - usual.known
    if metric == "type":
        if new and usual.known:
            message = f"{_format_types(new)}; usually {_format_types(usual.known)}"
            yield Deviation(kind="type", strength=0.85, message=message, field=path or None)
        return
    changes = [(key, 0.85, "missing; usually there") for key in sorted(usual.required - parts)]
    changes += [(key, WEAK, "new; usually not there") for key in sorted(new) if usual.required]
    for key, strength, message in changes:
        yield Deviation(kind="keys", strength=strength, message=message, field=child_path(path, key))


def _format_types(names: set[str] | frozenset[str]) -> str:
    return " or ".join(_TYPE_NAMES.get(name, f"a {name}") for name in sorted(names))
