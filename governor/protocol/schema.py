"""The protocol's JSON Schema, for editors."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from governor.protocol.model import Constraints, Protocol


class _AsWritten(GenerateJsonSchema):
    """Describes the file as it can be typed, rather than the model as it is loaded."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = super().model_schema(schema)
        for name, described in section["properties"].items():
            if described.get("default", ...) is None:
                del described["default"]
            if name not in section.get("required", ()):
                _allow_empty(described)
        return section

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        array = super().tuple_schema(schema)
        return array if "$ref" in array["items"] else {"anyOf": [array, array["items"]]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        table = super().dict_schema(schema)
        if isinstance(table.get("additionalProperties"), dict):
            _allow_empty(table["additionalProperties"])
        return table


def json_schema() -> dict[str, Any]:
    """The schema of a protocol file. Loading checks more than a schema can."""
    schema = Protocol.model_json_schema(schema_generator=_AsWritten)
    for spelling, (key, kind) in Constraints.spellings.items():
        described = TypeAdapter(kind).json_schema() | {"description": f"Another way to write `{key}`."}
        _allow_empty(described)
        schema["$defs"]["Constraints"]["properties"][spelling] = described
    return {"$schema": _AsWritten.schema_dialect, **schema, "type": ["object", "null"]}


def _allow_empty(described: dict[str, Any]) -> None:
    null = {"type": "null"}
    if "$ref" in described:
        described["anyOf"] = [{"$ref": described.pop("$ref")}, null]
    elif "anyOf" in described and null not in described["anyOf"]:
        described["anyOf"] = [*described["anyOf"], null]
    elif types := described.get("type"):
        described["type"] = [*([types] if isinstance(types, str) else types), "null"]
