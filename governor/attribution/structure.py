"""Checks an output against the structure that its step always had: types, formats, keys and filled fields."""

from collections.abc import Collection, Iterator

from governor.attribution.baseline import MIN_RUNS, Baseline, BaselineSample, Support, allowed_outliers
from governor.attribution.columns import Column, child_path, parent_path
from governor.attribution.deviations import WEAK, broken_invariant
from governor.attribution.formats import MARKUP, OTHER, PLACEHOLDER, TEMPORAL
from governor.attribution.profiles import Profile
from governor.records import Deviation

MANY_ROWS = 5
EMPTY_MARGIN = 0.4
"""How far above usual the share of empty values must be, in a field that is sometimes empty."""
_TYPE_NAMES = {"text": "text", "object": "an object"}


class StructureCheck:
    """`needed` runs show what is unlikely to vary. Whatever often varies in real data takes `MIN_RUNS`."""

    def __init__(self, profile: Profile, baseline: Baseline, needed: int) -> None:
        self._profile, self._baseline, self._needed = profile, baseline, needed

    def deviations(self, columns: list[Column]) -> Iterator[Deviation]:
        if not self._baseline.samples:
            return
        steady = self._baseline.steady_shapes
        unsteady = {
            measure: shape.split(",")
            for measure, shape in self._profile.shapes.items()
            if shape and shape not in steady.get(measure, ())
        }
        for column in columns:
            path = column.path
            if share := self._profile.amounts[f"empty {path}"]:
                yield from self._check_empty(column, share)
            if not unsteady:
                continue
            if types := unsteady.get(f"type {path}"):
                yield from self._check_types(path, types)
            if formats := unsteady.get(f"format {path}"):
                yield from self._check_formats(path, formats)
            if keys := unsteady.get(f"keys {path}"):
                yield from self._check_keys(column, keys)
            if optional := unsteady.get(f"optional {path}"):
                yield from self._check_optional(column, optional)

    def _never(self, measure: str, part: str) -> Support:
        def holds(sample: BaselineSample) -> bool | None:
            shapes = sample.shapes.get(measure)
            return None if shapes is None else all(part not in shape.split(",") for shape in shapes)

        return self._baseline.support(f"never {part} {measure}", holds)

    def _always(self, measure: str, part: str) -> Support:
        def holds(sample: BaselineSample) -> bool | None:
            shapes = sample.shapes.get(measure)
            return None if shapes is None else all(part in shape.split(",") for shape in shapes)

        return self._baseline.support(f"always {part} {measure}", holds)

    def _usual(self, measure: str) -> set[str]:
        return {
            part for part in self._baseline.parts(measure) if not self._never(measure, part).nearly_always
        }

    def _check_types(self, path: str, types: list[str]) -> Iterator[Deviation]:
        measure = f"type {path}"
        for name in types:
            if (never := self._never(measure, name)).by_design(self._needed - 1):
                yield broken_invariant("type", 0.85, path, _name([name]), _name(self._usual(measure)), never)

    def _check_formats(self, path: str, formats: list[str]) -> Iterator[Deviation]:
        measure = f"format {path}"
        for name in formats:
            if not (never := self._never(measure, name)).by_design(self._needed - 1):
                continue
            usual = self._usual(measure)
            is_fixed = len(usual) == 1 and OTHER not in usual and never.beyond_chance(MIN_RUNS)
            if usual and (usual <= TEMPORAL or name == MARKUP or is_fixed):
                yield broken_invariant("format", 0.8, path, name, " or ".join(sorted(usual)), never)
            elif name == PLACEHOLDER and never.beyond_chance(MIN_RUNS):
                yield broken_invariant("format", 0.6, path, name, "a real value", never)

    def _check_keys(self, column: Column, keys: list[str]) -> Iterator[Deviation]:
        path, measure = column.path, f"keys {column.path}"
        seen = self._baseline.parts(measure)
        required = {key for key in seen if self._always(measure, key).nearly_always}
        missing = sorted(
            key for key in required.difference(keys) if self._in_every_row(path, key).nearly_always
        )
        new = [key for key in keys if self._never(measure, key).nearly_always]
        # Rows of several variants have different keys, and a few runs may have shown only one variant.
        is_uniform = required == seen.keys() and not column.in_rows
        is_renamed = len(missing) == len(new) == 1
        needed = self._needed - 1 if is_renamed else self._needed if is_uniform else MIN_RUNS
        for key in missing:
            if (always := self._always(measure, key)).by_design(needed):
                yield broken_invariant("keys", 0.85, child_path(path, key), "missing", "there", always)
        for key in new if required and len(self._baseline.samples) >= self._needed else ():
            yield broken_invariant(
                "keys", WEAK, child_path(path, key), "new", "not there", self._never(measure, key)
            )

    def _in_every_row(self, path: str, key: str) -> Support:
        return self._never(f"optional {path}", key)

    def _check_optional(self, column: Column, optional: list[str]) -> Iterator[Deviation]:
        path, records = column.path, column.records
        for key, name in column.fields.items():
            if (
                name in optional
                and (support := self._in_every_row(path, name)).beyond_chance(MIN_RUNS)
                and self._always(f"keys {path}", name).nearly_always
            ):
                seen = f"missing in {sum(key not in each for each in records)} of {len(records)} rows"
                yield broken_invariant("keys", 0.7, child_path(path, name), seen, "in every row", support)

    def _check_empty(self, column: Column, share: float) -> Iterator[Deviation]:
        path, measure = column.path, f"empty {column.path}"
        seen = "empty" if share == 1 else f"{share:.0%} empty"
        if (filled := self._baseline.zero_support(measure)).nearly_always:
            is_clear = share >= EMPTY_MARGIN and (len(column.values) >= MANY_ROWS or not path)
            if path and not self._has_nullable_sibling(path):
                is_invariant = filled.by_design(self._needed)
            else:
                is_invariant = filled.by_design(MIN_RUNS) if is_clear else filled.beyond_chance(2 * MIN_RUNS)
            if is_invariant:
                yield broken_invariant("empty", round(0.6 + 0.3 * share, 2), path, seen, "not empty", filled)
        elif (usual := self._baseline.range(measure)) and share - usual.high >= EMPTY_MARGIN:
            strength = round(0.3 + 0.6 * (share - usual.high), 2) if len(column.values) >= MANY_ROWS else WEAK
            message = f"{seen}; usually at most {usual.high:.0%} empty"
            yield Deviation(kind="empty", strength=strength, message=message, field=path or None)

    def _has_nullable_sibling(self, path: str) -> bool:
        """Where some fields are known to be optional, others are likely to be."""
        parent = parent_path(path)
        keys = self._profile.shapes.get(f"keys {parent}", "").split(",")
        supports = (self._baseline.zero_support(f"empty {child_path(parent, key)}") for key in keys)
        return any(each.exceptions > allowed_outliers(each.runs) for each in supports)


def _name(types: Collection[str]) -> str:
    return " or ".join(_TYPE_NAMES.get(name, f"a {name}") for name in sorted(types))
