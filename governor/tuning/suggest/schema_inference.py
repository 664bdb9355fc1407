"""Infers each tool's output contract (a JSON Schema) and `error_when` condition from its results."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from governor.tuning.history.model import UNKNOWN, PastStep
from governor.tuning.suggest.draft import SuggestedValue, tool_pattern
from governor.tuning.suggest.margins import MIN_SAMPLES
from governor.util.formatting import pluralize
from governor.util.serialization import maybe_parse_json

MIN_RUNS_FOR_TYPE = 3
"""A result's type is fixed by the tool's code, so it needs less evidence than a limit."""
CONFIDENT_RESULTS = 30
"""What holds for this many results holds nine times in ten, with 95% confidence."""
MIN_TOOLS_TO_GENERALIZE = 3
MAX_PROPERTIES = 80
MAX_DEPTH = 3
MAX_ROWS = 50
MAX_HASHES = 200

ERROR_OBJECT = (
    "type(result) == map && size(result) <= 3 && has(result.error) "
    "&& type(result.error) in [string, map] && size(result.error) > 0"
)
"""CEL for a small object with an `error`. A larger one is more likely a record about an error."""
_ERROR_TEXT = re.compile(r"(?:Error|ERROR|error|Exception|Failed|FAILED|Traceback)\b(?::| \(most recent)?")
MALFORMED_PATTERN = r'^\s*(<(!DOCTYPE html|!doctype html|html)|[\[{][\s\[{]*"[\s\S]*[^\]}\s]\s*$)'
"""Matches what a bad connection returns in place of data: a web page, or truncated JSON."""
_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_FIELD_NAME = re.compile(r"[$@]?[^\W\d](?:[^\W\d]|[ .-]){0,40}(?:\d{1,2}[^\W\d]{0,20})?")
"""Any other key, such as an order number, is data."""
_NUMERAL = re.compile(r"-?\d+(\.\d+)?(E[-+]\d+)?")
"""A Decimal is stored as such a string, but validated as a number."""


class InferredSchema:
    """The types and fields seen at one path. Each result counts once, however many rows it has."""

    def __init__(self) -> None:
        self.results = 0
        self.types: set[str] = set()
        self.objects = 0
        self.fields: dict[str, InferredSchema] = {}
        """The fields that every object had."""
        self.varies = False
        self.rows: InferredSchema | None = None

    def add(self, values: list[Any], depth: int = 0) -> None:
        values = [value for value in values if value is not UNKNOWN]
        self.results += bool(values)
        for value in values:
            is_numeral = isinstance(value, str) and _NUMERAL.fullmatch(value)
            self.types.add("numeral" if is_numeral else _TYPES.get(type(value), "string"))
        if depth == MAX_DEPTH:
            return
        if objects := [value for value in values if isinstance(value, dict)]:
            if not self.objects:
                names = [key for key in objects[0] if _FIELD_NAME.fullmatch(key)][:MAX_PROPERTIES]
                self.fields = {key: InferredSchema() for key in names}
            self.objects += 1
            kept = {key: each for key, each in self.fields.items() if all(key in one for one in objects)}
            others = (key for one in objects for key in one.keys() - kept.keys())
            if not self.varies:
                self.varies = len(kept) < len(self.fields) or any(map(_FIELD_NAME.fullmatch, others))
            self.fields = kept
            for key, inferred in kept.items():
                inferred.add([one[key] for one in objects], depth + 1)
        if tables := [value for value in values if isinstance(value, list) and value]:
            self.rows = self.rows or InferredSchema()
            self.rows.add([row for table in tables for row in table[:MAX_ROWS]][:MAX_ROWS], depth + 1)

    def json_types(self) -> list[str]:
        """The one type other than null, or an empty list if there are several."""
        types = self.types - {"null"}
        if types - {"string"} == {"numeral"}:
            return ["string", "number"]
        return list(types) if len(types) == 1 else []

    def outline(self) -> Any:
        """A summary for a model: the fields that were always present, with their types."""
        if self.fields:
            return {key: inferred.outline() for key, inferred in self.fields.items()}
        return [self.rows.outline()] if self.rows else "|".join(self.json_types()[:1] or ["any"])

    def schema(self, quota: Iterator[int], *, top: bool = False) -> dict[str, Any]:
        """The JSON Schema. Each property takes one item from `quota`, which bounds its size."""
        schema: dict[str, Any] = {}
        if not (json_types := self.json_types()) or not (top or self.results >= MIN_SAMPLES):
            return schema
        if "null" in self.types or not (top or self.results >= CONFIDENT_RESULTS):
            json_types.append("null")
        schema["type"] = json_types[0] if len(json_types) == 1 else json_types
        # If some fields are optional, the others may be too, so require more evidence.
        if self.fields and self.objects >= (CONFIDENT_RESULTS if self.varies else MIN_SAMPLES):
            schema["required"] = sorted(self.fields)
            names = zip(sorted(self.fields), quota, strict=False)
            fields = {key: self.fields[key].schema(quota) for key, _ in names}
            if properties := {key: each for key, each in fields.items() if each}:
                schema["properties"] = properties
        if self.rows is not None and (rows := self.rows.schema(quota)):
            schema["items"] = rows
        return schema


class ResultStats:
    """One tool's results: their counts, inferred schema and errors."""

    def __init__(self) -> None:
        self.count = self.runs = self.outline_only = self.unknown = 0
        self.errors: Counter[str] = Counter()
        """Counts by `error_signature`."""
        self.inferred = InferredSchema()
        self._hashes: set[str | None] = set()
        self.has_malformed = self._has_empty = False
        self._last_run = -1

    def add(self, step: PastStep, run: int) -> None:
        if (error := error_signature(step)) is not None:
            self.errors[error] += 1
            return
        # It may have failed only under an `error_when` that the suggestion will not have.
        maybe_ok = step.stored is not None and step.error == "EXECUTION_ERROR" and step.output_hash
        if step.status != "ok" and not maybe_ok:
            return
        value = step.outline if step.result is UNKNOWN else maybe_parse_json(step.result)
        if value is UNKNOWN:
            self.unknown += 1
            return
        self.outline_only += step.result is UNKNOWN
        self.count, self.runs, self._last_run = self.count + 1, self.runs + (run != self._last_run), run
        self._has_empty |= value == ""
        self.has_malformed |= isinstance(value, str) and re.match(MALFORMED_PATTERN, value) is not None
        if step.output_hash not in self._hashes:  # A duplicate adds no evidence about its fields.
            self.inferred.add([value])
        if len(self._hashes) < MAX_HASHES and step.output_hash is not None:
            self._hashes.add(step.output_hash)

    @property
    def are_text(self) -> bool:
        return bool(self.inferred.types & {"string", "numeral"})

    @property
    def are_biased(self) -> bool:
        """Whether only short results were recorded, which may be atypical."""
        return self.unknown > 0 and not self.outline_only

    def contract(self, min_runs: int = MIN_RUNS_FOR_TYPE) -> dict[str, Any] | None:
        """A JSON Schema for the results, or `None` if the evidence is too weak."""
        if self.runs < min_runs or self.are_biased:
            return None
        if self.are_text:
            # No `type`: the tool may have returned any object that was converted to text.
            return {"minLength": 1} if self.count >= CONFIDENT_RESULTS and not self._has_empty else None
        return self.inferred.schema(iter(range(MAX_PROPERTIES)), top=True) or None


def error_signature(step: PastStep) -> str | None:
    """If a result looks like an error: its prefix, such as `Error:`, or `ERROR_OBJECT`."""
    text = step.outline if step.result is UNKNOWN else step.result
    if isinstance(text, str) and (found := _ERROR_TEXT.match(text)):
        return found[0]
    if isinstance(step.result, str) and '"error"' not in step.result:
        return None
    match maybe_parse_json(step.result):
        case {"error": str(error) | dict(error), **others} if error and len(others) < 3:
            return ERROR_OBJECT
    return None


class OutputContracts:
    """The suggestions for all of an agent's tools. A seldom called tool borrows evidence from the others."""

    def __init__(self, tools: Mapping[str, ResultStats]) -> None:
        self._tools = tools
        repeated = [each for each in tools.values() if each.count > 1]
        self._repeat_results = sum(each.count - 1 for each in repeated)
        """The results after each tool's first, which could have differed from it."""
        many = len(repeated) >= MIN_TOOLS_TO_GENERALIZE and self._repeat_results >= CONFIDENT_RESULTS
        types_are_stable = many and all(len(each.inferred.types) == 1 for each in repeated)
        self._rejects_malformed = many and not any(each.has_malformed for each in tools.values())
        min_runs = 1 if types_are_stable else MIN_RUNS_FOR_TYPE
        self._contracts = {name: each.contract(min_runs) for name, each in tools.items()}
        self._errors = {signature for each in tools.values() for signature in each.errors}

    def for_all_tools(self) -> Iterator[SuggestedValue]:
        if self._rejects_malformed:
            seen = sum(each.count for each in self._tools.values())
            text = (
                f"For tools with no contract below: none of {seen:,} results was a web page or cut-off JSON."
            )
            contract = {"not": {"type": "string", "pattern": MALFORMED_PATTERN}}
            yield SuggestedValue(("tools", "*", "spec", "output"), contract, text)

    def for_tool(self, name: str) -> Iterator[SuggestedValue]:
        entry, results, contract = ("tools", tool_pattern(name)), self._tools[name], self._contracts[name]
        if contract is not None:
            text = f"It fits {pluralize(results.count, 'result')} from {pluralize(results.runs, 'run')}."
            if results.runs < MIN_RUNS_FOR_TYPE:
                text += f" No tool changed its type, in {self._repeat_results:,} later results."
            if results.outline_only:
                text += f" Only the type and keys were kept of {results.outline_only:,}."
            yield SuggestedValue((*entry, "spec", "output"), contract, text)
        elif self._rejects_malformed and (results.are_text or results.are_biased):
            yield SuggestedValue((*entry, "spec", "output"), True, "Its results may be any text.")
        if condition := self._error_when(results, typed=contract is not None and not results.are_text):
            own = results.errors.total()
            total = own + results.count + results.unknown
            text = "It has returned no error yet. With this, an error will not count as a broken contract."
            if own:
                text = f"Errors came as results: {own:,} of this tool's {total:,}."
            yield SuggestedValue((*entry, "error_when"), condition, text)

    def omissions(self) -> Iterator[str]:
        """Notes on the tools that get no contract."""
        names_by_reason: dict[str, list[str]] = defaultdict(list)
        for name, results in self._tools.items():
            if self._contracts[name] is not None:
                continue
            reason = f"with results in fewer than {MIN_RUNS_FOR_TYPE} runs"
            if results.are_biased:
                reason = "whose results were not kept whole (see `telemetry.capture`)"
            elif results.are_text or results.runs >= MIN_RUNS_FOR_TYPE:
                reason = "whose results are text, or of several types"
            names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            yield f"Contracts for tools {reason}: {', '.join(names)}."

    def _error_when(self, results: ResultStats, *, typed: bool) -> str:
        if typed:  # A tool that has not failed yet probably reports errors as the others do.
            prefixes = {each.split()[0].rstrip(":") for each in self._errors - {ERROR_OBJECT}}
            signatures = {"Error", *prefixes, *self._errors & {ERROR_OBJECT}}
        else:  # Valid text may start with such a word too, but rarely with the colon.
            signatures = {signature for signature in results.errors if not signature.isalpha()}
        if not results.count:
            signatures.discard(ERROR_OBJECT)
        return " || ".join(
            f"({each})" if each == ERROR_OBJECT else f'text.startsWith("{each}")'
            for each in sorted(signatures)
        )
