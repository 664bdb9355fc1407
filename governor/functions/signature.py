"""Tells a function's arguments from what its framework passes through, and checks them against their annotations."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo

from governor.contracts import coerce_scalars
from governor.functions.frameworks import context_name
from governor.util.serialization import is_json
from governor.util.threads import cached_property

MAX_REPORTED = 5
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ANY_CLASS = ConfigDict(arbitrary_types_allowed=True)


class SplitArguments(NamedTuple):
    args: dict[str, Any]
    """By name, those that a model can send."""
    passed: dict[str, Any]
    """The contexts, and the object of a method."""


class FunctionSignature:
    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises `ValueError` if it has no signature."""
        signature, self.inner = inspect.signature(function), function
        while isinstance(self.inner, functools.partial):
            self.inner = self.inner.func
        self._signature, self._parameters = signature, signature.parameters
        self._adapters: dict[tuple[str, bool], TypeAdapter[Any] | None] = {}

    # Annotations are read at the first call, since they may name a class that is defined after the function.

    @cached_property
    def passed_through(self) -> dict[str, str]:
        """For each parameter that no model fills, the name of its class."""
        found = {name: context_name(self._annotation(name, extras=True)) for name in self._parameters}
        first = next(iter(self._parameters), None)
        if first in ("self", "cls"):
            found[first] = self.inner.__qualname__.rpartition(".")[0].rpartition(".")[2]
        return {name: kind for name, kind in found.items() if kind is not None}

    def _annotation(self, name: str, *, extras: bool) -> Any:
        """Each is resolved on its own, so that one which was only imported for type checking spoils no other."""
        if (written := self._parameters[name].annotation) is Parameter.empty:
            return Any
        namespace = getattr(inspect.unwrap(self.inner), "__globals__", {})
        try:
            holder = SimpleNamespace(__annotations__={name: written})
            return get_type_hints(holder, namespace, include_extras=extras)[name]
        except Exception:
            return written

    @cached_property
    def named(self) -> dict[str, Parameter]:
        """The parameters that a model can fill by name."""
        parameters = (each for each in self._parameters.values() if each.kind not in _VARIADIC)
        return {each.name: each for each in parameters if each.name not in self.passed_through}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        found = {name: each.default for name, each in self.named.items() if _has_default(each)}
        return {
            name: each.get_default(call_default_factory=True) if isinstance(each, FieldInfo) else each
            for name, each in found.items()
        }

    def accepts(self, name: str) -> bool:
        """Whether a call can have an argument of this name."""
        if name in self._parameters:
            return name not in self.passed_through
        return any(each.kind is Parameter.VAR_KEYWORD for each in self._parameters.values())

    # From a call to named arguments, and back

    def split(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> SplitArguments:
        """Missing and unknown arguments are left to `violation`. Raises `TypeError` for too many positional ones."""
        named = dict(self._signature.bind_partial(*args).arguments)
        if repeated := named.keys() & kwargs.keys():
            raise TypeError(f"{self.inner.__name__}() got multiple values for argument {repeated.pop()!r}")
        split = SplitArguments({}, {})
        for name, value in (named | dict(kwargs)).items():
            is_passed = name in self.passed_through or context_name(type(value)) is not None
            (split.passed if is_passed else split.args)[name] = value
        return split

    def join(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments of a call with these values."""
        args, kwargs = [], dict(values)
        is_variadic = any(each.kind is Parameter.VAR_POSITIONAL for each in self._parameters.values())
        for name, each in self._parameters.items():
            if name in self.defaults and (isinstance(each.default, FieldInfo) or is_variadic):
                kwargs.setdefault(name, self.defaults[name])
            if each.kind is Parameter.VAR_POSITIONAL:
                args.extend(kwargs.pop(name, ()))
            elif each.kind is Parameter.POSITIONAL_ONLY or (
                is_variadic and each.kind < Parameter.VAR_POSITIONAL
            ):
                args.append(kwargs.pop(name, each.default))
        return args, kwargs

    # Types

    def convert(self, name: str, value: Any) -> Any:
        """JSON data as the type of its parameter. Raises `ValidationError`."""
        adapter = self._adapter(name)
        return value if adapter is None else adapter.validate_python(value)

    def coerce(self, name: str, value: Any) -> Any:
        """A caller's value as it is, apart from numbers and flags that it has in another type."""
        if is_json(value):
            with suppress(Exception):  # `violation` reports it.
                return coerce_scalars(value, self.convert(name, value))
        return value

    def violation(
        self, args: Mapping[str, Any], passed: Mapping[str, Any], *, extras: bool = False
    ) -> str | None:
        """How the arguments break the signature."""
        supplied = {*args, *passed, *self.defaults}
        found = [f"{name}: Field required" for name in self.named if name not in supplied]
        for name, value in args.items():
            if not self.accepts(name):
                found.append(f"{name}: There is no such argument")
            # Validation would use an iterator up.
            elif not (
                isinstance(value, Iterator) or (name in self.defaults and value is self.defaults[name])
            ):
                found += self._errors_in(name, value, extras=extras)
        return "; ".join(found[:MAX_REPORTED]) or None

    def request_violation(self, args: Mapping[str, Any]) -> str | None:
        """As `violation`, for a model's arguments before a framework has parsed them and checked their bounds."""
        if len(self.named) == 1 and self.named.keys().isdisjoint(args):
            (only,) = self.named
            if _has_fields(self._annotation(only, extras=False)):
                args = {only: args}  # A framework may offer the fields of a lone parameter in its place.
        return self.violation(args, {}, extras=True)

    def _errors_in(self, name: str, value: Any, *, extras: bool) -> list[str]:
        try:
            if (adapter := self._adapter(name, extras=extras)) is not None:
                adapter.validate_python(value)
        except ValidationError as error:
            errors = error.errors(include_url=False)
            return [f"{'.'.join(map(str, (name, *each['loc'])))}: {each['msg']}" for each in errors]
        except Exception as error:  # A validator can raise anything.
            return [f"{name}: its validator raised {type(error).__name__}"]
        return []

    def _adapter(self, name: str, *, extras: bool = False) -> TypeAdapter[Any] | None:
        """`extras` adds the validators in `Annotated`, which may change a value that a framework has parsed."""
        if name in self.named and (name, extras) not in self._adapters:
            self._adapters[name, extras] = _adapter_for(self._annotation(name, extras=extras))
        return self._adapters.get((name, extras))

    @cached_property
    def definition(self) -> dict[str, Any]:
        """Its `description` and `parameters`. A type that has no JSON Schema is shown as any value."""
        fields: dict[str, Any] = {}
        for place, (name, each) in enumerate(self.named.items()):
            kind = self._annotation(name, extras=True) if _has_schema(self._adapter(name)) else Any
            # A default may be a secret, or differ in each process.
            field: Any = Field(alias=name, default_factory=dict) if _has_default(each) else Field(alias=name)
            fields[f"field{place}"] = kind, field
        schema = create_model(self.inner.__name__, **fields).model_json_schema()
        return {"description": inspect.getdoc(self.inner) or "", "parameters": schema}


def _has_default(parameter: Parameter) -> bool:
    default = parameter.default
    return not default.is_required() if isinstance(default, FieldInfo) else default is not Parameter.empty


def _has_fields(kind: Any) -> bool:
    """Whether it is a model, a dataclass or a `TypedDict`."""
    return any(hasattr(kind, name) for name in ("model_fields", "__dataclass_fields__", "__required_keys__"))


def _adapter_for(annotation: Any) -> TypeAdapter[Any] | None:
    """`None` for a type that pydantic cannot check."""
    if annotation is Any or isinstance(annotation, str):
        return None
    with suppress(Exception):
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=_ANY_CLASS)
        except PydanticUserError:  # A model, a dataclass or a TypedDict has its own config.
            adapter = TypeAdapter(annotation)
        return adapter if adapter.pydantic_complete else None
    return None


def _has_schema(adapter: TypeAdapter[Any] | None) -> bool:
    with suppress(Exception):
        return adapter is not None and adapter.json_schema() is not None
    return False
