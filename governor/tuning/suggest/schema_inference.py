"""What a tool's results have in common: a JSON Schema, and the way in which it reports errors."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from governor.tuning.history.model import UNKNOWN, PastStep
from governor.tuning.suggest.margins import FEWEST
from governor.util.serialization import maybe_parse_json

FEWEST_RUNS = 3
"""For a result's type, which is fixed by the tool's code and so needs less proof than a limit."""
MANY = 30
"""Results. What was so in all of this many is, with 95% confidence, so nine times in ten."""
MOST_PARTS = 80
DEEPEST = 3
ROWS_READ = 50
HASHES_KEPT = 200

ERROR_FIELD = (
    "type(result) == map && size(result) <= 3 && has(result.error) "
    "&& type(result.error) in [string, map] && size(result.error) > 0"
)
"""A record that tells of some other thing's error has more to it."""
_ERROR_TEXT = re.compile(r"(?:Error|ERROR|error|Exception|Failed|FAILED|Traceback)\b(?::| \(most recent)?")
DEBRIS = r'^\s*(<(!DOCTYPE html|!doctype html|html)|[\[{][\s\[{]*"[\s\S]*[^\]}\s]\s*$)'
"""What a connection leaves in the place of data: a web page, or JSON that breaks off."""
_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_FIELD = re.compile(r"[$@]?[^\W\d](?:[^\W\d]|[ .-]){0,40}(?:\d{1,2}[^\W\d]{0,20})?")
"""Any other key, such as an order's number, is data."""
_NUMERAL = re.compile(r"-?\d+(\.\d+)?(E[-+]\d+)?")
"""A Decimal is stored as such a text, and checked as a number."""


class Shape:
    """The values at one place in the results. Each result has one say, however many rows it has."""

    def __init__(self) -> None:
        self.results = 0
        self.types: set[str] = set()
        self.objects = 0
        self.fields: dict[str, Shape] = {}
        """Those that every object had."""
        self.varies = False
        self.rows: Shape | None = None

    def add(self, values: list[Any], depth: int = 0) -> None:
        values = [value for value in values if value is not UNKNOWN]
        self.results += bool(values)
        self.types.update(map(_type_of, values))
        if depth == DEEPEST:
            return
        if objects := [value for value in values if isinstance(value, dict)]:
            if not self.objects:
                names = [key for key in objects[0] if _FIELD.fullmatch(key)][:MOST_PARTS]
                self.fields = {key: Shape() for key in names}
            self.objects += 1
            kept = {key: each for key, each in self.fields.items() if all(key in one for one in objects)}
            others = (key for one in objects for key in one.keys() - kept.keys())
            self.varies = self.varies or len(kept) < len(self.fields) or any(map(_FIELD.fullmatch, others))
            self.fields = kept
            for key, shape in kept.items():
                shape.add([one[key] for one in objects], depth + 1)
        if tables := [value for value in values if isinstance(value, list) and value]:
            self.rows = self.rows or Shape()
            self.rows.add([row for table in tables for row in table[:ROWS_READ]][:ROWS_READ], depth + 1)

    def kinds(self) -> list[str]:
        """The one type beside null, or none if there are several."""
        types = self.types - {"null"}
        if types - {"string"} == {"numeral"}:
            return ["string", "number"]
        return list(types) if len(types) == 1 else []

    def outline(self) -> Any:
        """For a model to read: the fields that were always there, with their types."""
        if self.fields:
            return {key: shape.outline() for key, shape in self.fields.items()}
        return [self.rows.outline()] if self.rows else "|".join(self.kinds()[:1] or ["any"])

    def schema(self, room: Iterator[int], *, top: bool = False) -> dict[str, Any]:
        """`room` runs out once the schema is large enough."""
        schema: dict[str, Any] = {}
        if not (kinds := self.kinds()) or not (top or self.results >= FEWEST):
            return schema
        if "null" in self.types or not (top or self.results >= MANY):
            kinds.append("null")
        schema["type"] = kinds[0] if len(kinds) == 1 else kinds
        # Where some fields come and go, the others may too.
        if self.fields and self.objects >= (MANY if self.varies else FEWEST):
            schema["required"] = sorted(self.fields)
            fields = {
                key: self.fields[key].schema(room) for key, _ in zip(sorted(self.fields), room, strict=False)
            }
            if properties := {key: each for key, each in fields.items() if each}:
                schema["properties"] = properties
        if self.rows is not None and (rows := self.rows.schema(room)):
            schema["items"] = rows
        return schema


class Results:
    def __init__(self) -> None:
        self.count = self.runs = self.outlined = self.unread = 0
        self.errors: Counter[str] = Counter()
        """By how their text begins, or as `ERROR_FIELD`."""
        self.shape = Shape()
        self._hashes: set[str | None] = set()
        self.has_debris = self._has_empty = False
        self._last_run = -1

    def add(self, step: PastStep, run: int) -> None:
        if (error := error_in(step)) is not None:
            self.errors[error] += 1
            return
        # It may have failed only by an `error_when` of the time, which the suggestion will not have.
        disputed = step.stored is not None and step.error == "EXECUTION_ERROR" and step.output_hash
        if step.status != "ok" and not disputed:
            return
        value = step.outline if step.result is UNKNOWN else maybe_parse_json(step.result)
        if value is UNKNOWN:
            self.unread += 1
            return
        self.outlined += step.result is UNKNOWN
        self.count, self.runs, self._last_run = self.count + 1, self.runs + (run != self._last_run), run
        self._has_empty |= value == ""
        self.has_debris |= isinstance(value, str) and re.match(DEBRIS, value) is not None
        if step.output_hash not in self._hashes:  # The same again proves no more about its fields.
            self.shape.add([value])
        if len(self._hashes) < HASHES_KEPT and step.output_hash is not None:
            self._hashes.add(step.output_hash)

    @property
    def are_text(self) -> bool:
        return bool(self.shape.types & {"string", "numeral"})

    @property
    def are_biased(self) -> bool:
        """Only the short ones were kept, and those may be the odd ones."""
        return self.unread > 0 and not self.outlined

    def contract(self, fewest_runs: int = FEWEST_RUNS) -> dict[str, Any] | None:
        if self.runs < fewest_runs or self.are_biased:
            return None
        if self.are_text:
            # No `type`: what a model reads as text may have been any object.
            return {"minLength": 1} if self.count >= MANY and not self._has_empty else None
        return self.shape.schema(iter(range(MOST_PARTS)), top=True) or None


def error_in(step: PastStep) -> str | None:
    """How a result that the tool did not mark as an error reads as one."""
    text = step.outline if step.result is UNKNOWN else step.result
    if isinstance(text, str) and (found := _ERROR_TEXT.match(text)):
        return found[0]
    if isinstance(step.result, str) and '"error"' not in step.result:
        return None
    match maybe_parse_json(step.result):
        case {"error": str(error) | dict(error), **others} if error and len(others) < 3:
            return ERROR_FIELD
    return None


def _type_of(value: Any) -> str:
    if isinstance(value, str):
        return "numeral" if _NUMERAL.fullmatch(value) else "string"
    return _TYPES[type(value)]
