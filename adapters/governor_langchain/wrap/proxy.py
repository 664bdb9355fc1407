"""Gives an object governed methods while it stays what it was: the same class name, fields and state."""

import copyreg
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar, cast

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


class ClassRecipe:
    """Stands in a pickle for a class that cannot be imported. It is loaded as the class that `make(*args)` returns."""

    kind: type

    def __init__(self, make: Callable[..., type], *args: Any) -> None:
        self._make, self._args = make, args

    def __reduce__(self) -> tuple[Any, ...]:
        args = (getattr(each, "__recipe__", each) if isinstance(each, type) else each for each in self._args)
        return self._make, tuple(args)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def make_proxy(original: T, methods: type, runtime: Runtime, base: type | None = None, **options: Any) -> T:
    """A proxy of `original` that also has the functions of `methods`."""
    return share_state(original, _proxy_class(runtime, methods, base or type(original), options))


def _proxy_class(runtime: Runtime, methods: type, base: type, options: dict[str, Any]) -> type:
    binding = ProxyBinding(runtime, methods, base, **options)
    if (kind := runtime.adapter_cache.get(binding)) is None:
        functions = {name: value for name, value in vars(methods).items() if callable(value)}
        functions |= {"__governed__": binding, "__setattr__": _copy_on_write(binding.base)}
        recipe = ClassRecipe(_proxy_class, runtime, methods, base, options)
        kind = runtime.adapter_cache[binding] = make_subclass(base, functions, recipe)
    return cast(type, kind)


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


def make_subclass(base: type, functions: dict[str, Any], recipe: ClassRecipe) -> type:
    """A subclass that looks like `base` in traces, drawings and cache keys."""
    namespace = {**functions, "__module__": base.__module__, "__qualname__": base.__qualname__}
    namespace |= {"__doc__": base.__doc__, "__recipe__": recipe, "__reduce_ex__": _reduce}
    for name in ("__copy__", "__deepcopy__"):
        if getattr(base, name, None) not in (None, getattr(BaseModel, name)):
            namespace[name] = _keeping_class(getattr(base, name))
    if issubclass(base, BaseModel):
        namespace["model_config"] = {"defer_build": True}
    recipe.kind = type(base)(base.__name__, (base,), namespace)
    return recipe.kind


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


# Copying and pickling


def _keeping_class(method: Any) -> Any:
    """A class's own way to copy may name that class, and so return an object that is not governed."""

    def copied(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = method(self, *args, **kwargs)
        return made if type(made) is type(self) else share_state(made, type(self))

    return copied


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    recipe = type(self).__recipe__
    plain = share_state(self, next(kind for kind in type(self).__mro__ if not hasattr(kind, "__recipe__")))
    # The state may hold a method of another object that shares it, which would get it half loaded.
    object.__setattr__(plain, "__dict__", dict(vars(plain)))
    reduced = plain.__reduce_ex__(max(protocol, 2))
    if reduced[:2] == (copyreg.__newobj__, (type(plain),)):  # type: ignore[attr-defined]
        return _new, (recipe,), *reduced[2:]  # Its state comes afterwards, and so may refer to it.
    return _from_plain, (recipe, plain)


def _new(kind: Any) -> Any:
    return object.__new__(_class_of(kind))


def _from_plain(kind: Any, plain: Any) -> Any:
    return share_state(plain, _class_of(kind))


def _class_of(kind: Any) -> Any:
    """`pickle` has turned the recipe into its class by now, but `copy` has not."""
    return kind.kind if isinstance(kind, ClassRecipe) else kind
