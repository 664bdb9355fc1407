"""Encodes steps as fields of a run's hash, named `<step id>:<field>`. Strings are raw, other values are JSON."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any

import orjson

from governor.records import Step

_FIELD_COUNT = "fields"
"""How many other fields the step has, which tells a reader whether it has seen them all."""


@cache
def _json_fields() -> frozenset[str]:
    """The fields whose stored value may be something other than a string."""
    names = {_FIELD_COUNT}
    for name, schema in Step.model_json_schema(mode="serialization")["properties"].items():
        types = {option.get("type") for option in schema.get("anyOf", [schema])}
        if Step.model_fields[name].default is None:  # A default is never stored.
            types.discard("null")
        if types != {"string"}:
            names.add(name)
    return frozenset(names)


def encode(steps: Iterable[Step]) -> dict[bytes, bytes]:
    json_fields = _json_fields()
    fields = {}
    for step in steps:
        values = step.model_dump(mode="json", exclude_defaults=True)
        del values["id"]
        values.setdefault("upstream", [])
        values[_FIELD_COUNT] = len(values)
        for name, value in values.items():
            encoded = orjson.dumps(value) if name in json_fields else value.encode()
            fields[f"{step.id}:{name}".encode()] = encoded
    return fields


def absent_fields(steps: Iterable[Step], fields: dict[bytes, bytes]) -> list[bytes]:
    """The fields that these steps could have, and do not."""
    possible = (f"{step.id}:{name}".encode() for step in steps for name in Step.model_fields)
    return [field for field in possible if field not in fields]


def decode(batches: Iterable[dict[bytes, bytes]]) -> list[Step]:
    """A step that was written while the batches were being read may be incomplete, and is left out."""
    json_fields = _json_fields()
    values_by_step: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for batch in batches:
        for field, value in batch.items():
            step_id, colon, name = field.decode().rpartition(":")
            if colon:
                values_by_step[step_id][name] = orjson.loads(value) if name in json_fields else value.decode()
    return [
        Step.model_validate(values | {"id": step_id})
        for step_id, values in values_by_step.items()
        if values.pop(_FIELD_COUNT, None) == len(values)
    ]
