"""Measures a step's output: its rows, keys, types, empty values and the size of its numbers."""

import functools
import re
import zlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from governor.telemetry.redaction import Redactor

MAX_ROWS_SAMPLED = 16
MAX_PATHS = 40
MAX_KEYS = 64
"""An object with more keys is treated as a table keyed by data."""

_TYPES = {str: "text", int: "number", float: "number", bool: "boolean", list: "list", dict: "object"}
# Any other key, such as an email address or an order number, is data and not a field name.
_FIELD_NAME = re.compile(r"[^\W\d](?:[^\W\d]|[ -]){0,40}(?:\d{1,2}[^\W\d]{0,20})?")
_IDENTIFIER = re.compile(r"(?:(?:^|[._ -])(?i:ids?)|[a-z]I[dD]s?)(?:\[\])?$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(slots=True)
class Profile:
    """The measures of one output, keyed by what is measured and where, as in `value rows[].price`."""

    amounts: dict[str, float] = field(default_factory=dict)
    shapes: dict[str, str] = field(default_factory=dict)
    """The types or keys that were found, sorted and joined by commas."""


def child_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def is_id_path(path: str) -> bool:
    return _IDENTIFIER.search(path) is not None


class Profiler:
    """Builds profiles. With `private` (`capture: none`), keys are hashed and no number or date is read."""

    def __init__(self, redactor: Redactor, *, private: bool) -> None:
        self.private = private
        self.key_layout = functools.lru_cache(maxsize=512)(functools.partial(_key_layout, redactor, private))

    def measure(self, data: Any, now: float, profile: Profile) -> None:
        """Add the measures of JSON data to `profile`."""
        amounts, queue = profile.amounts, [("", [data])]
        for count, (path, found) in enumerate(queue):  # Breadth first: the loop appends to the queue.
            if count == MAX_PATHS:
                break
            by_type: dict[str, list[Any]] = {}
            empty = 0
            for value in found:
                if not value and value != 0 and value != []:
                    empty += 1
                else:
                    by_type.setdefault(_TYPES[type(value)], []).append(value)
            amounts[f"empty {path}"] = round(empty / len(found), 2)
            if by_type:
                profile.shapes[f"type {path}"] = ",".join(sorted(by_type))
            if texts := by_type.get("text"):
                amounts[f"length {path}"] = sum(map(len, texts)) // len(texts)
                if not self.private and _DATE.match(texts[0]) and (age := _age_hours(texts, now)) is not None:
                    amounts[f"age {path}"] = _round_two_digits(age)
            if (numbers := by_type.get("number")) and not self.private and not is_id_path(path):
                amounts[f"value {path}"] = _round_two_digits(sorted(map(abs, numbers))[len(numbers) // 2])
            tables = by_type.get("list", [])
            if objects := by_type.get("object"):
                tables += self._measure_objects(path, objects, profile, queue)
            if tables:
                amounts[f"rows {path}"] = round(sum(map(len, tables)) / len(tables))
                if rows := _sample_rows(tables):
                    queue.append((f"{path}[]", rows))

    def _measure_objects(
        self, path: str, objects: list[dict[str, Any]], profile: Profile, queue: list[tuple[str, list[Any]]]
    ) -> list[list[Any]]:
        """Queue the objects' fields; or, if they are tables keyed by data, return their rows."""
        is_small = max(map(len, objects)) <= MAX_KEYS
        if not is_small or (key_layout := self.key_layout(frozenset().union(*objects))) is None:
            return [list(each.values()) for each in objects]
        profile.shapes[f"keys {path}"], readable = key_layout
        queue += [
            (child_path(path, name), [each[key] for each in objects if key in each]) for key, name in readable
        ]
        return []


def _key_layout(
    redactor: Redactor, private: bool, keys: frozenset[str]
) -> tuple[str, list[tuple[str, str]]] | None:
    """The keys as a shape, and (key, reported name) for each that is not secret. `None` if the keys are data."""
    plain = sorted(filter(_FIELD_NAME.fullmatch, keys))
    if 2 * len(plain) < len(keys) or len(keys) > MAX_KEYS:
        return None
    names = {key: f"{zlib.crc32(key.encode()):08x}" if private else key for key in plain}
    readable = [(key, name) for key, name in names.items() if redactor.redact_text(f"{key}=0") == f"{key}=0"]
    return ",".join(names.values()), readable


def _sample_rows(tables: list[list[Any]]) -> list[Any]:
    share = max(1, MAX_ROWS_SAMPLED // len(tables))
    return [row for table in tables for row in table[:: -(-len(table) // share) or 1]]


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
