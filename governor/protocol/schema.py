"""The protocol's JSON Schema, for editors."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from governor.protocol.model import Constraints, Protocol


class _FileSchemaGenerator(GenerateJsonSchema):
    """Describes the file as it can be written, not the loaded model."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = super().model_schema(schema)
        for name, subschema in section["properties"].items():
            if subschema.get("default", ...) is None:
                del subschema["default"]
            if name not in section.get("required", ()):
                _allow_null(subschema)
        return section

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        array = super().tuple_schema(schema)
        return array if "$ref" in array["items"] else {"anyOf": [array, array["items"]]}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        table = super().dict_schema(schema)
        if isinstance(table.get("additionalProperties"), dict):
            _allow_null(table["additionalProperties"])
        return table


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of a protocol file. Loading checks more than a schema can."""
    schema = Protocol.model_json_schema(schema_generator=_FileSchemaGenerator)
    for spelling, (key, kind) in Constraints.spellings.items():
        subschema = TypeAdapter(kind).json_schema() | {"description": f"Another way to write `{key}`."}
        _allow_null(subschema)
        schema["$defs"]["Constraints"]["properties"][spelling] = subschema
    return {"$schema": _FileSchemaGenerator.schema_dialect, **schema, "type": ["object", "null"]}


def _allow_null(subschema: dict[str, Any]) -> None:
    null = {"type": "null"}
    if "$ref" in subschema:
        subschema["anyOf"] = [{"$ref": subschema.pop("$ref")}, null]
    elif "anyOf" in subschema and null not in subschema["anyOf"]:
        subschema["anyOf"] = [*subschema["anyOf"], null]
    elif types := subschema.get("type"):
        subschema["type"] = [*([types] if isinstance(types, str) else types), "null"]
