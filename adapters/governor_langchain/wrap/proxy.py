"""Gives an object governed methods while it stays what it was: the same class name, fields and state."""

import functools
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel

from governor.adapter import Runtime, StepSpec

T = TypeVar("T")

_PYDANTIC_STATE = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


@dataclass(frozen=True, slots=True)
class ProxyBinding:
    """What a governed class knows. It is on the class, so that every kind of copy stays governed."""

    runtime: Runtime
    methods: type
    base: type
    name: str = "runnable"
    declared: StepSpec = field(default_factory=StepSpec)
    tracks_reads: bool = False
    """For a node: it is a user's function, whose reads of the state are tracked."""
    exposes_config: bool = False
    inline: bool = False
    """For a tool: its result goes to the model as it is, with no tool message around it."""


def make_proxy(original: T, methods: type, runtime: Runtime, base: type | None = None, **options: Any) -> T:
    """A proxy of `original` that also has the functions of `methods`."""
    binding = ProxyBinding(runtime, methods, base or type(original), **options)
    if (kind := runtime.adapter_cache.get(binding)) is None:
        functions = {name: value for name, value in vars(methods).items() if callable(value)}
        functions |= {"__governed__": binding, "__setattr__": _copy_on_write(binding.base)}
        kind = runtime.adapter_cache[binding] = make_subclass(binding.base, functions)
    return share_state(original, kind)


def binding_of(governed: Any) -> ProxyBinding:
    binding: ProxyBinding = type(governed).__governed__
    return binding


def find_binding(thing: Any, runtime: Runtime, methods: type) -> ProxyBinding | None:
    """The binding by which `runtime` already governs `thing`."""
    kind: Any = type(thing)
    while (binding := getattr(kind, "__governed__", None)) is not None:
        if binding.runtime is runtime and binding.methods is methods:
            found: ProxyBinding = binding
            return found
        kind = binding.base
    return None


def unwrap(governed: T) -> T:
    """The object as it was before its last `make_proxy`."""
    return share_state(governed, binding_of(governed).base)


def ungoverned_class(governed: Any) -> Any:
    """Its class before any Governor made a proxy of it."""
    return next(kind for kind in type(governed).__mro__ if not hasattr(kind, "__governed__"))


def make_subclass(base: type, functions: dict[str, Any]) -> type:
    """A subclass that looks like `base` in traces, drawings and cache keys."""
    namespace = {**functions, "__module__": base.__module__, "__qualname__": base.__qualname__}
    namespace["__doc__"] = base.__doc__
    if issubclass(base, BaseModel):
        namespace["model_config"] = {"defer_build": True}
    made: type = type(base)(base.__name__, (base,), namespace)
    return made


def share_state(original: T, kind: type) -> T:
    """An instance of `kind` that shares the state of `original`, so a model or tool that keeps count still does."""
    made: T = object.__new__(kind)
    object.__setattr__(made, "__dict__", original.__dict__)
    if isinstance(original, BaseModel):
        for slot in _PYDANTIC_STATE:
            object.__setattr__(made, slot, getattr(original, slot))
    return made


def _copy_on_write(base: Any) -> Any:
    @functools.wraps(base.__setattr__)
    def set_attribute(self: Any, name: str, value: Any) -> None:
        """Setting a field of the wrapped object must leave the original untouched."""
        if not name.startswith("_"):
            object.__setattr__(self, "__dict__", dict(self.__dict__))
            if isinstance(self, BaseModel):
                object.__setattr__(self, "__pydantic_fields_set__", set(self.model_fields_set))
        base.__setattr__(self, name, value)

    return set_attribute
