"""Validates an operation's declarations once, and converts them to contracts and a step configuration."""

import asyncio
import contextvars
import inspect
import json
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, Literal, NoReturn

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from governor.adapter import StepHandle, StepSpec
from governor.contracts import ArgumentParser, Contract
from governor.contracts.data import JsonView
from governor.errors import ProtocolError
from governor.operations.execution import GRACE_SECONDS, OperationContext, on_own_thread, seconds_allowed
from governor.protocol import load
from governor.protocol.model import StepConfig

TRANSIENT_CODES = ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED")
_PERMANENT_CODES = ("EXECUTION_ERROR", "TOOL_CALL_INVALID", "OUTPUT_INVALID", "LLM_RESPONSE_MALFORMED")
_OBJECT_KEYWORDS = ("type", "properties", "required", "additionalProperties", "allOf", "anyOf", "oneOf")
_MISNAMED = {"timeout": "timeout_seconds", "max_retries": "retries", "aundo": "undo"}
"""Attributes that would have no effect under these names."""


class OperationSpec:
    """The validated declarations of an `AtomicOperation`. Raises `ProtocolError` if one is invalid."""

    def __init__(self, operation: Any) -> None:
        self.operation = operation
        self.name = self._name()
        self.description = self._description()
        input_contract, self._output = self._contract("input_schema"), self._contract("output_schema")
        self.input_schema = self._object_schema(_json_schema(operation.input_schema, "validation"))
        self.output_schema = _json_schema(operation.output_schema, "serialization")
        self.declared = StepSpec(
            input_contract, self._output, operation.idempotent, self._config(), operation._read_only
        )
        typed = not isinstance(operation.input_schema, Mapping)
        self._adapter: TypeAdapter[Any] | None = TypeAdapter(operation.input_schema) if typed else None
        self._run, self._arun = getattr(operation, "run", None), getattr(operation, "arun", None)
        self._check_methods()
        self.undo_tool: Any = None
        self.parser = ArgumentParser(
            self.arguments, operation.input_schema if typed else self.input_schema, self._defaults()
        )

    # Running the body once, without any checks

    def run(self, args: Mapping[str, Any], step: StepHandle) -> Any:
        with OperationContext(step):
            return self._parse_result((self._run or self._run_on_own_loop)(**self._values(args, step)))

    async def arun(self, args: Mapping[str, Any], step: StepHandle) -> Any:
        if self._arun is None:
            return await on_own_thread(lambda: self._run_in_future(args, step))
        with OperationContext(step):
            return self._parse_result(await self._arun(**self._values(args, step)))

    def arguments(self, args: Mapping[str, Any]) -> Mapping[str, Any]:
        """If the input schema is a type, parse the arguments with it: defaults are added, and dates parsed."""
        if self._adapter is None:
            return args
        try:
            value = self._adapter.validate_python(dict(args))
        except ValidationError:  # A strict type takes a date as text only from JSON.
            value = self._adapter.validate_json(json.dumps(JsonView(args).value, default=float))
        if is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in fields(value)}
        return dict(value)

    def _values(self, args: Mapping[str, Any], step: StepHandle) -> Mapping[str, Any]:
        """Where rules have read the arguments, they are not parsed again."""
        return self.arguments(args) if step.call.arguments is None else step.call.arguments.values

    def _parse_result(self, result: Any) -> Any:
        """A contract validates JSON text as the value that it encodes, so the caller must get that value."""
        if isinstance(result, str) and self._output.violation(result) is not None:
            with suppress(ValueError, RecursionError):
                return json.loads(result)
        return result

    def _run_in_future(self, args: Mapping[str, Any], step: StepHandle) -> Any:
        try:
            return self.run(args, step)
        except StopIteration as error:  # A future cannot carry it, and would never end.
            raise RuntimeError("StopIteration") from error

    def _run_on_own_loop(self, /, **args: Any) -> Any:
        async def timed() -> Any:
            assert self._arun is not None
            seconds = seconds_allowed()
            async with asyncio.timeout(None if seconds is None else seconds + GRACE_SECONDS):
                return await self._arun(**args)

        # On another thread, since the caller's may have a loop of its own.
        with ThreadPoolExecutor(1, "governor-operation") as thread:
            return thread.submit(contextvars.copy_context().run, asyncio.run, timed()).result()

    # Reading the declarations

    def _name(self) -> str:
        name = getattr(self.operation, "name", None)
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII):
            self._refuse(
                "it needs a `name` of at most 64 letters, digits, _ and -, which models and plans call it by"
                + ("." if name is None else f", not {name!r}.")
            )
        return name

    def _description(self) -> str:
        # The subclasses of `AtomicOperation`, without that class itself and without mixins.
        mro = type(self.operation).__mro__
        docstrings = (cls.__doc__ for cls in mro if any(hasattr(base, "_retried") for base in cls.__bases__))
        text = getattr(self.operation, "description", None) or next(filter(None, docstrings), None)
        if not isinstance(text, str):
            self._refuse("it needs a docstring or a `description`, which tells a model what it does.")
        return inspect.cleandoc(text)

    def _contract(self, attribute: str) -> Contract:
        if not hasattr(self.operation, attribute):
            self._refuse(f"it needs an `{attribute}`: a JSON Schema or a type. `{{}}` allows anything.")
        try:
            return Contract(getattr(self.operation, attribute))
        except ProtocolError as error:
            self._refuse(f"{attribute}: {error}")

    def _object_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        if schema.keys() == {"$ref", "$defs"}:  # A type that contains itself.
            schema = {**schema["$defs"].get(schema["$ref"].rpartition("/")[2], {}), "$defs": schema["$defs"]}
        default_type = "object" if isinstance(self.operation.input_schema, Mapping) else None
        if schema.get("type", default_type) != "object":
            self._refuse(
                "its input_schema must be that of an object, whose keys are the arguments of run: "
                "a pydantic model, a TypedDict, a dataclass, or a JSON Schema with `type: object`."
            )
        if schema and not any(key in _OBJECT_KEYWORDS or key.startswith("$") for key in schema):
            self._refuse("its input_schema checks nothing. List the arguments under `properties`.")
        return {"type": "object", "properties": {}, **schema}

    def _config(self) -> StepConfig:
        operation = self.operation
        for wrong, right in _MISNAMED.items():
            if hasattr(type(operation), wrong) and not getattr(operation, right, None):
                self._refuse(f"its `{wrong}` would have no effect. Name it `{right}`.")
        if type(operation.retries) is not int or operation.retries < 0:
            self._refuse(f"`retries` is a whole number from 0, not {operation.retries!r}.")
        if not isinstance(operation.idempotent, bool):
            self._refuse(f"`idempotent` is True or False, not {operation.idempotent!r}.")
        policy = {"max_attempts": operation.retries + 1, "backoff_seconds": operation.backoff_seconds}
        retried = {"retry_policy": policy} if operation.retries else {}
        limits = {"timeout_seconds": operation.timeout_seconds, "rate_limit": operation.rate_limit}
        entry = {
            "constraints": {key: value for key, value in limits.items() if value is not None},
            # A listed code is returned as an error result. Any other is raised.
            "on_failure": [
                {"code": code, **(retried if code in operation._retried else {})}
                for code in TRANSIENT_CODES + _PERMANENT_CODES
            ],
        }
        try:
            return load({"tools": {self.name: entry}}).tools[self.name]
        except ProtocolError as error:
            self._refuse(re.sub(r"^.*?(constraints|retry_policy)\.", "", str(error).splitlines()[0]))

    def _defaults(self) -> dict[str, Any]:
        body: Any = self._run or self._arun
        listed = (
            each
            for each in inspect.signature(body).parameters.values()
            if each.name in self.input_schema["properties"]
        )
        return {each.name: each.default for each in listed if each.default is not each.empty}

    def _check_methods(self) -> None:
        if self._run is None and self._arun is None:
            self._refuse("it needs `def run(self, ...)`, `async def arun(self, ...)`, or both.")
        if inspect.iscoroutinefunction(self._run):
            self._refuse("its `run` is async. Name it `arun`.")
        if self._arun is not None and not inspect.iscoroutinefunction(self._arun):
            self._refuse("its `arun` is not async. Write `async def arun`, or name it `run`.")
        for name in ("run", "arun", "undo"):
            if (method := getattr(self.operation, name, None)) is not None:
                self._check_signature(name, method)

    def _check_signature(self, name: str, method: Callable[..., Any]) -> None:
        """The method must accept every argument in the schema, and require only the required ones."""
        if not callable(method):
            self._refuse(f"its `{name}` must be a method.")
        if (named := _field_names(self.operation.input_schema)) is not None:
            listed = required = named
        else:
            required = self.input_schema.get("required", [])
            if not (listed := [*self.input_schema["properties"], *required]):
                return
        positional = ["result"] if name == "undo" else []
        try:
            for names in (listed, required):
                inspect.signature(method).bind(*positional, **dict.fromkeys(names))
        except TypeError as error:
            parameters = ", ".join(["self", *positional, *dict.fromkeys(listed)])
            self._refuse(
                f"its `{name}` does not fit its input_schema ({error}). "
                f"Write {name}({parameters}), with a default for each argument that is not required."
            )

    def _refuse(self, reason: str) -> NoReturn:
        known_as = vars(self).get("name", type(self.operation).__name__)
        raise ProtocolError(f"Cannot make the operation {known_as}: {reason}") from None


def _field_names(declared: Any) -> list[str] | None:
    """The field names of a pydantic model or a dataclass. Every call passes all of them."""
    if isinstance(declared, type) and issubclass(declared, BaseModel):
        return list(declared.model_fields)
    return [field.name for field in fields(declared)] if is_dataclass(declared) else None


def _json_schema(declared: Any, mode: Literal["validation", "serialization"]) -> dict[str, Any]:
    """The JSON Schema of a declaration, or `{}` for a type that has none."""
    if isinstance(declared, Mapping):
        return dict(declared)
    try:
        return {} if isinstance(declared, bool) else TypeAdapter(declared).json_schema(mode=mode)
    except PydanticUserError:
        return {}
