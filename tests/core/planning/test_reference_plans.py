"""NESTFUL's reference plans run as a plain sequential evaluation would."""

import copy
import dataclasses
import json
import re
import zlib

import pytest
from langchain_core.tools import StructuredTool

from benchmarks.nestful import REFERENCE, fields_read, load_requests
from governor import Governor


def result_of(definition, arguments):
    """Each field depends on all the arguments, so a wrong one shows in every later result."""
    seed = json.dumps(arguments, sort_keys=True)
    fields = definition.output_schema["properties"]
    return {
        name: value_of(each["type"], zlib.crc32(f"{name}{seed}".encode())) for name, each in fields.items()
    }


def value_of(kind, number):
    values = {"array": [f"row {number}", "last"], "object": {"id": number}, "boolean": number % 2 == 0}
    return f"text {number}" if kind == "string" else values.get(kind, number)


def operation(definition):
    # With the names alone, since many references pass a field to a parameter of another type.
    schema = {"type": "object", "properties": {name: {} for name in definition.input_schema["properties"]}}
    return StructuredTool(
        name=definition.name,
        description=definition.description,
        args_schema=schema,
        func=lambda **arguments: result_of(definition, arguments),
    )


def evaluated_in_order(request):
    results = {}

    def look_up(found):
        value = results[found[1]]
        for key, index in re.findall(r"\.([^.\[]+)|\[(\d+)\]", found[2]):
            value = value[key or int(index)]
        return value

    def as_text(found):
        value = look_up(found)
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), sort_keys=True)

    def filled(value):
        if isinstance(value, dict):
            return {key: filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        if not isinstance(value, str):
            return value
        return look_up(whole) if (whole := REFERENCE.fullmatch(value)) else REFERENCE.sub(as_text, value)

    for call in request.calls:
        results[call.label] = result_of(request.definitions[call.name], filled(call.arguments))
    return results


def with_the_fields_it_reads(request):
    definitions = copy.deepcopy(request.definitions)
    for call in request.calls:
        for name in fields_read(call, request.calls):
            definitions[call.name].output_schema["properties"].setdefault(name, {"type": "string"})
    return dataclasses.replace(request, definitions=definitions)


@pytest.mark.slow
def test_every_consistent_reference_plan_gives_the_sequential_result(shared_data):
    requests = list(map(with_the_fields_it_reads, load_requests(shared_data, exact=False)))
    assert len(requests) == 169 - 22
    with Governor(store="memory://") as gov:
        for request in requests:
            outputs = gov.execute(
                request.reference_plan(), list(map(operation, request.definitions.values()))
            )
            assert outputs == evaluated_in_order(request), request.text
