"""Describes operations, LangChain tools and plain functions for a plan."""

import functools
import inspect
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool
from pydantic import BaseModel, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema

from governor.adapter import StepSpec
from governor.errors import ProtocolError
from governor.operations.tools import tool_if_operation, undo_tool
from governor.planning.host import PlanTool, Violation
from governor_langchain.compat import private_api
from governor_langchain.operations import OperationTool
from governor_langchain.plans.call import is_async_only
from governor_langchain.wrap.tool_call import definition_of, model_errors


def plan_tool(operation: Any, name: str | None = None) -> PlanTool:
    tool = _as_tool(tool_if_operation(operation), name)
    validate = functools.partial(_model_violations, tool) if _is_model(tool.args_schema) else None
    if isinstance(tool, OperationTool):
        schemas, declared = (tool.spec.input_schema, tool.spec.output_schema), tool.spec.declared
        undo = (reverse := undo_tool(tool.spec)) and plan_tool(reverse)
    else:
        schemas, declared, undo = (_input_schema(tool), _output_schema(tool)), StepSpec(), None
    return PlanTool(
        tool.name, tool.description, *schemas, validate, declared, is_async_only(tool), undo, tool
    )


def _as_tool(given: Any, name: str | None) -> BaseTool:
    if isinstance(given, BaseTool):
        return given
    if isinstance(given, type):
        raise ProtocolError(f"{given.__name__} is a class. Pass an instance of it: {given.__name__}().")
    if not inspect.isroutine(given):
        raise ProtocolError(
            f"An operation is an AtomicOperation, a tool or a function, not {type(given).__name__}."
        )
    name = name or given.__name__
    if name == "<lambda>":
        raise ProtocolError("A lambda has no name for a plan to use. Pass a dict of operations by name.")
    return as_tool(name, description=inspect.getdoc(given) or name)(given)


class _LenientSchemaGenerator(GenerateJsonSchema):
    """Steps can pass each other objects that JSON has no form for."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def _is_model(schema: Any) -> bool:
    return isinstance(schema, type) and issubclass(schema, BaseModel)


def _input_schema(tool: BaseTool) -> dict[str, Any]:
    model: Any = tool.args_schema
    if model is None and hasattr(tool, "func"):  # A `Tool`, which takes one string.
        return {"type": "object", "properties": tool.args, "required": list(tool.args)}
    if not _is_model(model):
        return dict(definition_of(tool)["parameters"])
    # LangChain's own `tool_call_schema` drops a field's marks, and whether the model takes other keys.
    injected = private_api.injected_keys(tool)
    fields: Any = {
        name: (each.annotation, each) for name, each in model.model_fields.items() if name not in injected
    }
    shown = create_model("Arguments", __config__=model.model_config, **fields) if injected else model
    schema: dict[str, Any] = shown.model_json_schema(schema_generator=_LenientSchemaGenerator)
    return schema


def _output_schema(tool: BaseTool) -> Any:
    """What its function is annotated to return, if that can be told."""
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
    if function is not None and tool.response_format == "content":
        with suppress(Exception):  # An annotation can be any expression.
            returned = typing.get_type_hints(function)["return"]
            if typing.is_typeddict(returned):  # pydantic takes the standard one only from Python 3.12.
                fields: Any = {key: (kind, ...) for key, kind in typing.get_type_hints(returned).items()}
                returned = create_model("Result", **fields)
            return TypeAdapter(returned).json_schema(by_alias=False, schema_generator=_LenientSchemaGenerator)
    return True


def _model_violations(tool: BaseTool, args: Mapping[str, Any]) -> Iterator[Violation]:
    for each in model_errors(tool, args):
        missing = each["type"] == "missing"
        message = "is required, but missing" if missing else each["msg"].removeprefix("Input ")
        path = _existing_path(args, each["loc"][:-1] if missing else each["loc"])
        yield Violation(each["loc"] if missing and len(path) == len(each["loc"]) - 1 else path, message)


def _existing_path(value: Any, location: tuple[Any, ...]) -> tuple[Any, ...]:
    """As much of the location as is in the value. pydantic continues with the name of a union's branch."""
    for depth, part in enumerate(location):
        is_index = isinstance(value, list) and isinstance(part, int)
        if not (is_index or (isinstance(value, dict) and part in value)):
            return location[:depth]
        value = value[part]
    return location
