"""Operations, LangChain tools and plain functions, as the tools and signatures that a plan is made of."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool
from pydantic import BaseModel, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from governor.contracts.data import Violation
from governor.contracts.json_schema import SchemaCheck
from governor.errors import ProtocolError
from governor.planning.shapes import Shape, Signature
from governor.util.messages import quoted
from governor_langchain.compat import private_api
from governor_langchain.operations import parts_of
from governor_langchain.wrap.tool_call import definition_of


@dataclass(frozen=True)
class Catalog:
    tools: dict[str, BaseTool] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    signatures: dict[str, Signature] = field(default_factory=dict)


def catalog(operations: Any) -> Catalog:
    """`operations` is a list, or a dict by the names that plans use."""
    if isinstance(operations, str | BaseTool) or not isinstance(operations, Iterable):
        kind = "class" if isinstance(operations, type) else type(operations).__name__
        raise ProtocolError(f"Operations come as a list, not as a {kind}.")
    found = Catalog()
    named = operations.items() if isinstance(operations, Mapping) else ((None, each) for each in operations)
    for name, given in named:
        parts = parts_of(given)
        tool = parts.tool if parts else _tool(given, name)
        if name not in (None, tool.name):
            raise ProtocolError(
                f"The key {quoted(name)} holds {quoted(tool.name)}. Rules go by name: use one."
            )
        if found.given.setdefault(tool.name, given) is not given:
            raise ProtocolError(f"Two operations are named {quoted(tool.name)}. Rename one.")
        takes = parts.input_schema if parts else _input_schema(tool)
        gives = parts.output_schema if parts else _output_schema(tool)
        found.tools[tool.name] = tool
        found.signatures[tool.name] = Signature(
            tool.description, Shape(takes), Shape(gives), _judge(tool, takes)
        )
    return found


def _tool(given: Any, name: str | None) -> BaseTool:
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


class _AnyType(GenerateJsonSchema):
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
    hidden = private_api.injected_keys(tool)
    fields: Any = {
        name: (each.annotation, each) for name, each in model.model_fields.items() if name not in hidden
    }
    shown = create_model("Arguments", __config__=model.model_config, **fields) if hidden else model
    schema: dict[str, Any] = shown.model_json_schema(schema_generator=_AnyType)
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
            return TypeAdapter(returned).json_schema(by_alias=False, schema_generator=_AnyType)
    return True


def _judge(tool: BaseTool, schema: dict[str, Any]) -> Any:
    """The same judge as when it runs, so that no plan is refused that would have worked."""
    if _is_model(tool.args_schema):
        return functools.partial(_model_faults, tool)
    try:
        return SchemaCheck(schema).faults
    except ProtocolError:
        return lambda args: ()


def _model_faults(tool: Any, args: Mapping[str, Any]) -> Iterator[Violation]:
    try:
        tool.args_schema.model_validate(dict(args))
    except ValidationError as error:
        hidden = private_api.injected_keys(tool)
        for each in error.errors(include_url=False):
            if hidden.isdisjoint(each["loc"][:1]):
                missing = each["type"] == "missing"
                message = "is required, but missing" if missing else each["msg"].removeprefix("Input ")
                place = _place(args, each["loc"][:-1] if missing else each["loc"])
                whole = missing and len(place) == len(each["loc"]) - 1
                yield Violation(each["loc"] if whole else place, message)
    except Exception:
        return  # A validator that needs a value which is not there yet.


def _place(value: Any, location: tuple[Any, ...]) -> tuple[Any, ...]:
    """As much of the location as is in the value. pydantic goes on with the name of a union's branch."""
    for depth, part in enumerate(location):
        if not (
            part in value if isinstance(value, dict) else isinstance(value, list) and isinstance(part, int)
        ):
            return location[:depth]
        value = value[part]
    return location
