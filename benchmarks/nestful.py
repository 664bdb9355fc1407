"""Loads NESTFUL (IBM, arXiv 2409.03797): requests, each with a reference sequence of nested API calls."""

import json
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from governor.operations import AtomicOperation
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.writer import write_plan
from governor.util.serialization import map_children
from governor.util.text_index import json_leaves

REFERENCE = re.compile(r"\$(var\d+)([^$]*)\$")
"""The label of an earlier call, and a path into its result."""
_JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object")


class ApiDefinition(NamedTuple):
    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any]

    def as_operation(self) -> AtomicOperation:
        """For planning only."""
        attributes = {**self._asdict(), "run": lambda self, **arguments: {}}
        operation: AtomicOperation = type("Api", (AtomicOperation,), attributes)()
        return operation


class ReferenceCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    label: str


@dataclass(frozen=True)
class NestedRequest:
    text: str
    calls: list[ReferenceCall]
    definitions: dict[str, ApiDefinition]
    """Those that its calls use."""

    def reference_plan(self) -> str:
        steps = (
            PlanStep(each.label, each.name, (), each.label, _as_args(each.arguments)) for each in self.calls
        )
        return write_plan(Plan(tuple(steps)))


def load_definitions(folder: Path) -> list[ApiDefinition]:
    return list(map(_definition, json.loads((folder / "nestful/operations.json").read_bytes())))


def split_requests(folder: Path) -> dict[str, list[NestedRequest]]:
    """Two fixed halves. Only the first may be used to choose a prompt or a parameter."""
    requests = list(load_requests(folder))
    random.Random(0).shuffle(requests)
    return {"tuning": requests[::2], "held-out": requests[1::2]}


def load_requests(folder: Path, *, exact: bool = True) -> Iterator[NestedRequest]:
    """Leaves out those that use an operation, a parameter or a step that is not there.

    With `exact`, also those that omit a required parameter, or read a field that the definition does not have.
    """
    definitions = load_definitions(folder)
    for each in json.loads((folder / "nestful/requests.json").read_bytes()):
        calls = [ReferenceCall(**call) for call in each["output"] if call["name"] != "var_result"]
        # Some names have several definitions.
        used = {
            definition.name: definition
            for definition in definitions
            if (own := [call for call in calls if call.name == definition.name])
            and all(call.arguments.keys() <= definition.input_schema["properties"].keys() for call in own)
            and (not exact or all(_fits_exactly(call, definition, calls) for call in own))
        }
        if all(call.name in used for call in calls) and _reads_only_earlier_results(calls):
            yield NestedRequest(each["input"], calls, used)


def _definition(entry: Mapping[str, Any]) -> ApiDefinition:
    parameters = entry.get("query_parameters") or entry.get("parameters") or {}
    required = [name for name, each in parameters.items() if each.get("required")]
    input_schema = _object_schema(parameters) | {"required": required}
    return ApiDefinition(
        entry["name"], entry["description"], input_schema, _object_schema(entry["output_parameters"])
    )


def _object_schema(fields: Mapping[str, Any]) -> dict[str, Any]:
    def schema(field: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: field[key] for key in ("description", "enum") if key in field}
        return kept | {"type": field["type"] if field["type"] in _JSON_TYPES else "string"}

    return {"type": "object", "properties": {name: schema(each) for name, each in fields.items()}}


def _references(call: ReferenceCall) -> list[tuple[str, str]]:
    return [found for leaf in json_leaves(call.arguments) for found in REFERENCE.findall(str(leaf))]


def fields_read(call: ReferenceCall, calls: list[ReferenceCall]) -> set[str]:
    paths = (path for other in calls for label, path in _references(other) if label == call.label and path)
    return {re.split(r"[.\[]", path)[1] for path in paths}


def _fits_exactly(call: ReferenceCall, definition: ApiDefinition, calls: list[ReferenceCall]) -> bool:
    has_required = set(definition.input_schema["required"]) <= call.arguments.keys()
    return has_required and fields_read(call, calls) <= definition.output_schema["properties"].keys()


def _reads_only_earlier_results(calls: list[ReferenceCall]) -> bool:
    labels = [call.label for call in calls]
    read = ((at, label) for at, call in enumerate(calls) for label, _ in _references(call))
    return len(set(labels)) == len(labels) and all(label in labels[:at] for at, label in read)


def _as_args(value: Any) -> Any:
    if not isinstance(value, str):
        return map_children(value, _as_args)
    dollar_or_reference = f"{REFERENCE.pattern}|\\$"
    return re.sub(
        dollar_or_reference, lambda found: f"${{{found[1]}{found[2]}}}" if found[1] else "$$", value
    )
