"""Compares a step's profile with its baseline, and says in plain words how it differs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from governor.attribution.baselines import MOST_RESULTS, Baseline, Entry, Range
from governor.attribution.profiles import Profile, child
from governor.records import Deviation, Step

WEAK = 0.3
"""Worth a mention beside other evidence, but it makes no suspect."""
MOST_DEVIATIONS = 6
HASH_KEPT = 12


class Scale(NamedTuple):
    """How far outside its usual range an amount must be, as a factor. The wider the range, the further."""

    below: float
    above: float
    caution: float
    """The power of the range's own factor, from low to high, that is added to those."""
    slack: float
    """Added to every amount, since 1 against 0 is no infinite change."""


SCALES = {
    "rows": Scale(1.5, 3, 0.3, 1),
    "value": Scale(2, 2, 0.75, 0),
    "length": Scale(4, 6, 1, 8),
    "bytes": Scale(4, 6, 1, 32),
    "age": Scale(math.inf, 3, 1, 2),
    "latency": Scale(math.inf, 3, 1, 50),
}
_STALE = {
    "repeated": "the very result that it gave before, for another input",
    "unchanged": "the very result that it gave before, though it is usually new each time",
}
_ARTICLES = {"text": "text", "object": "an object"}


def compare(profile: Profile, baseline: Baseline, *, free_text: bool) -> list[Deviation]:
    """`free_text` is for what a model wrote, whose length says little."""
    found = []
    for measure, amount in profile.amounts.items():
        usual = baseline.range(measure)
        if usual is not None and not usual.low <= amount <= usual.high:
            what, _, path = measure.partition(" ")
            if (deviation := _of_amount(what, amount, usual, free_text)) is not None:
                kind, strength, message = deviation
                found.append(Deviation(kind=kind, strength=strength, message=message, field=path or None))
    for measure, shape in profile.shapes.items():
        found += _of_shape(measure, shape, baseline)
    return found


def staleness(step: Step, profile: Profile, baseline: Baseline, entry: Entry) -> list[Deviation]:
    """A result that has been seen before, from a step whose results are otherwise new."""
    given, gave = step.input_hash[-HASH_KEPT:], (step.output_hash or "")[-HASH_KEPT:]
    earlier = [*baseline.results.get(given, ()), *([entry.results[given]] if given in entry.results else ())]
    if earlier:
        profile.amounts["unchanged "] = int(gave in earlier)
    known = gave in baseline.outputs or gave in entry.results.values()
    profile.amounts["repeated "] = int(known and gave not in earlier)
    if len(entry.results) < MOST_RESULTS:
        entry.results[given] = gave
    what = "unchanged" if gave in earlier else "repeated"
    if known and (usual := baseline.range(f"{what} ")) is not None and usual.high == 0:
        return [Deviation(kind="stale", strength=0.6, message=_STALE[what])]
    return []


def telling(deviations: list[Deviation]) -> tuple[Deviation, ...]:
    """The strongest first, without those that only follow from the others."""
    if any(each.strong and each.kind not in ("size", "origin") for each in deviations):
        deviations = [each for each in deviations if each.kind != "size"]
    elif any(each.kind == "size" and "bytes" not in each.message for each in deviations):
        deviations = [each for each in deviations if "bytes" not in each.message]
    return tuple(sorted(deviations, key=lambda each: -each.strength)[:MOST_DEVIATIONS])


def _of_amount(what: str, amount: float, usual: Range, free_text: bool) -> tuple[str, float, str] | None:
    if what == "empty":
        if amount - usual.high < 0.4:
            return None
        share = "empty" if amount == 1 else f"{amount:.0%} empty"
        before = f"at most {usual.high:.0%}" if usual.high else "not"
        return "empty", round(0.3 + 0.6 * (amount - usual.high), 2), f"{share}; usually {before} empty"
    if what not in SCALES:
        return None
    strength = _strength(SCALES[what], amount, usual)
    if what == "rows" and amount == 0:
        strength = max(strength, 0.7)
    if strength < 0.5:
        return None
    span = f"{usual.low:,.0f}" + (f" to {usual.high:,.0f}" if round(usual.high) > round(usual.low) else "")
    if what == "rows":
        return "rows", strength, f"{amount:,.0f} row{'s' * (amount != 1)}; usually {span}"
    if what == "latency":
        return "latency", WEAK, f"took {amount:,.0f} ms; usually {span}"
    if what == "age":
        return "stale", strength, "its newest date is much older than usual"
    if what == "value":
        return (
            "range",
            strength,
            _as_ratio(amount, math.sqrt(usual.low) * math.sqrt(usual.high) or usual.high),
        )
    unit = "characters" if what == "length" else "bytes"
    return (
        "size",
        WEAK if free_text or amount > usual.high else strength,
        f"{amount:,.0f} {unit}; usually {span}",
    )


def _strength(scale: Scale, amount: float, usual: Range) -> float:
    """A half where the amount is just far enough out, and towards 1 as it goes further."""
    # A number has no natural unit, so its slack is a share of the range's top.
    if not (slack := scale.slack or usual.high / 100):
        return 0.0
    low, high, at = (math.log(each + slack) for each in (usual.low, usual.high, amount))
    distance, factor = (low - at, scale.below) if at < low else (at - high, scale.above)
    return round(distance / (distance + math.log(factor) + scale.caution * (high - low)), 2)


def _as_ratio(amount: float, middle: float) -> str:
    if amount == 0:
        return "zero; usually well above it"
    times = float(f"{max(amount / middle, middle / amount):.2g}")
    return f"about {times:,.12g} times {'larger' if amount > middle else 'smaller'} than usual"


def _of_shape(measure: str, shape: str, baseline: Baseline) -> Iterator[Deviation]:
    usual = baseline.shapes(measure)
    if usual is None or usual.required <= (parts := set(shape.split(","))) <= usual.known:
        return
    what, _, path = measure.partition(" ")
    new = parts - usual.known
    if what == "type":
        if new and usual.known:
            message = f"{_types(new)}; usually {_types(usual.known)}"
            yield Deviation(kind="type", strength=0.85, message=message, field=path or None)
        return
    for key in sorted(usual.required - parts):
        yield Deviation(kind="keys", strength=0.85, message="missing; usually there", field=child(path, key))
    for key in sorted(new) if usual.required else ():
        yield Deviation(kind="keys", strength=WEAK, message="new; usually not there", field=child(path, key))


def _types(names: set[str] | frozenset[str]) -> str:
    return " or ".join(_ARTICLES.get(name, f"a {name}") for name in sorted(names))
