"""Measures a step's output: its rows, keys, types, formats, empty values and the size of its numbers."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache

from governor.attribution.columns import Column, is_id_path
from governor.attribution.formats import TEMPORAL, format_of
from governor.attribution.sampling import count_rows

MAX_VALUES_PARSED = 8
"""How many of a column's values have their format or their precision read."""


@dataclass(slots=True)
class Profile:
    """The measures of one output, keyed by what is measured and where, as in `value rows[].price`."""

    amounts: dict[str, float] = field(default_factory=dict)
    shapes: dict[str, str] = field(default_factory=dict)
    """The types, formats or keys that were found, sorted and joined by commas."""
    checks: dict[str, bool] = field(default_factory=dict)
    """Whether each candidate invariant held."""


def measure(columns: list[Column], now: float, profile: Profile, *, private: bool) -> None:
    """Add the measures of an output to `profile`. With `private`, no number or date is read."""
    amounts, shapes = profile.amounts, profile.shapes
    for column in columns:
        path, texts, numbers, tables = column.path, column.texts, column.numbers, column.tables
        lists, objects = (0, len(tables)) if column.is_map else (len(tables), len(column.records))
        amounts[f"empty {path}"], types = _summarize_types(
            len(column.values), len(column.booleans), lists, len(numbers), objects, len(texts)
        )
        if types:
            shapes[f"type {path}"] = types
        if texts:
            amounts[f"length {path}"] = sum(map(len, texts)) // len(texts)
            formats = set(map(format_of, texts[:: -(-len(texts) // MAX_VALUES_PARSED)]))
            shapes[f"format {path}"] = ",".join(sorted(formats))
            if not private and formats <= TEMPORAL and (age := _age_hours(texts, now)) is not None:
                amounts[f"age {path}"] = _round_two_digits(age)
        if numbers and not private and not is_id_path(path):
            amounts[f"value {path}"] = _round_two_digits(sorted(map(abs, numbers))[len(numbers) // 2])
            if places := [_last_place(number) for number in numbers[:MAX_VALUES_PARSED] if number]:
                amounts[f"precision {path}"] = min(places)
        if tables:
            amounts[f"rows {path}"] = round(sum(map(count_rows, tables)) / len(tables))
        if records := column.records:
            shapes[f"keys {path}"] = ",".join(column.fields.values())
            if len(records) > 1:
                shared = set(records[0]).intersection(*records)
                shapes[f"optional {path}"] = ",".join(
                    n for key, n in column.fields.items() if key not in shared
                )


@lru_cache(maxsize=512)
def _summarize_types(
    total: int, booleans: int, lists: int, numbers: int, objects: int, texts: int
) -> tuple[float, str]:
    """The share of a column's values that are empty, and the names of the others' types."""
    counts = {"boolean": booleans, "list": lists, "number": numbers, "object": objects, "text": texts}
    return round(1 - sum(counts.values()) / total, 2), ",".join(filter(counts.get, counts))


def _last_place(number: float) -> int:
    """The power of ten of the last significant digit: -2 for 19.99, and 2 for 1,500."""
    digits, _, exponent = f"{number:.9e}".lstrip("-").partition("e")
    return int(exponent) - len(digits.rstrip("0")) + 2


def _age_hours(texts: list[str], now: float) -> float | None:
    """Hours since the newest of some ISO dates."""
    try:
        newest = datetime.fromisoformat(max(texts))
    except ValueError:
        return None
    return max(0.0, now - newest.replace(tzinfo=newest.tzinfo or UTC).timestamp()) / 3600


def _round_two_digits(number: float) -> float:
    """Two significant digits are enough for a range, and too few to identify anybody."""
    return float(f"{min(number, 1e300):.2g}")
