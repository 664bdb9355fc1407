"""Parses a tool's input ahead of its run, for the rules that read it."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.tools import BaseTool, Tool
from langchain_core.utils.pydantic import get_fields
from langgraph.prebuilt import ToolRuntime

from governor.contracts import ArgumentParser, Arguments
from governor.util.serialization import to_payload
from governor_langchain.compat import private_api

_parameters: WeakKeyDictionary[Any, Mapping[str, inspect.Parameter]] = WeakKeyDictionary()


class ToolInputParser:
    """Splits what LangChain's own parsing returns into the arguments and the rest, and joins them again."""

    def __init__(self, tool: BaseTool, tool_input: Any, call_id: str | None) -> None:
        self._tool, self._input, self._call_id = tool, tool_input, call_id
        self._hidden = private_api.injected_keys(tool)
        self._injected: dict[str, Any] = {}
        self._positional: list[str] = []

    def describe(self, sent: Mapping[str, Any], definition: Any) -> ArgumentParser:
        tool = self._tool

        def version() -> str | None:
            with suppress(Exception):  # A tool that no model calls need not have a JSON Schema.
                return to_payload(definition()).hash
            return None

        if isinstance(of_operation := getattr(vars(tool).get("spec"), "parser", None), ArgumentParser):
            return replace(of_operation, version=version)
        parameters = _parameters_of(tool)
        defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        listed = self._listed() if defaults or isinstance(tool, Tool) else []
        defaults = {name: defaults[name] for name in defaults if name in listed}
        if isinstance(tool, Tool) and listed:  # It takes one value, under any key.
            aliases = {listed[0]: (*sent, *list(parameters)[:1])} if tool.args_schema is None else {}
            return ArgumentParser(self._parse, tool.args_schema, aliases=aliases)
        is_storable = isinstance(self._input, dict) and not self._hidden
        return ArgumentParser(
            self._parse, tool.args_schema, defaults, version=version if is_storable else None
        )

    def call_arguments(self, arguments: Arguments, tool_input: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What the tool's function is called with, in a run that was given `tool_input`."""
        values = arguments.values
        positional = tuple(values.pop(name) for name in self._positional)
        given = tool_input if isinstance(tool_input, dict) else {}
        # Each attempt has a runtime of its own.
        runtimes = {key: given[key] for key in self._injected if isinstance(given.get(key), ToolRuntime)}
        return positional, {**values, **self._injected, **runtimes}

    def _parse(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        """`sent` is already in the input. LangChain writes the call's id into what it is given."""
        given = dict(self._input) if isinstance(self._input, dict) else self._input
        args, kwargs = private_api.parse_tool_input(self._tool, given, self._call_id)
        names = self._listed() if args else []
        self._positional = [names[at] if at < len(names) else f"input{at or ''}" for at in range(len(args))]
        self._injected = {key: value for key, value in kwargs.items() if key in self._hidden}
        named = {key: value for key, value in kwargs.items() if key not in self._hidden}
        return {**dict(zip(self._positional, args, strict=True)), **named}

    def _listed(self) -> list[str]:
        """The names of the arguments that a model can send."""
        tool, schema = self._tool, self._tool.args_schema
        if isinstance(schema, dict):
            return list(schema.get("properties") or ())
        if schema is not None or isinstance(tool, Tool):
            names = list(tool.args if schema is None else get_fields(schema))
        else:
            names = [name for name, each in _parameters_of(tool).items() if _is_for_model(each)]
        return [name for name in names if name not in self._hidden]


def _is_for_model(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    is_config = "RunnableConfig" in str(parameter.annotation)
    return not (is_variadic or is_config or parameter.name in ("self", "run_manager", "callbacks"))


def _parameters_of(tool: BaseTool) -> Mapping[str, inspect.Parameter]:
    function = private_api.tool_function(tool)
    with suppress(KeyError, TypeError):
        return _parameters[function]
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # A built-in function may have no signature.
        return {}
    with suppress(TypeError):  # Not every callable can be a weak key.
        _parameters[function] = parameters
    return parameters
