"""Marks an object as governed, and finds the Governors that a call on an object is for."""

from collections.abc import Iterator
from typing import Any, TypeVar

from pydantic import BaseModel

from governor.adapter import SCOPES, Runtime, StepHandle
from governor_llamaindex.base import LlamaIndexCall

T = TypeVar("T")

_PYDANTIC_STATE = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


def make_proxy(original: T, runtime: Runtime, members: dict[str, Any] | None = None) -> T:
    """An object that shares the state of `original`, under a subclass of the same name that also has `members`.

    The mark is on the class, so that every kind of copy stays governed.
    """
    base, members = type(original), members or {}
    if (kind := runtime.adapter_cache.get(key := (make_proxy, base, *members))) is None:
        namespace = {
            "__module__": base.__module__,
            "__qualname__": base.__qualname__,
            "__doc__": base.__doc__,
        }
        if issubclass(base, BaseModel):
            namespace["model_config"] = {"defer_build": True}  # type: ignore[assignment]
        metaclass: Any = type(base)
        kind = metaclass(base.__name__, (base,), namespace)
        for name, member in {**members, "__governors__": (*governors_of(original), runtime)}.items():
            setattr(kind, name, member)
        runtime.adapter_cache[key] = kind
    proxy: T = _share_state(original, kind)
    return proxy


def unwrap(target: Any) -> Any:
    """The object as it was before any Governor wrapped it."""
    return _share_state(target, type(target).__mro__[len(governors_of(target))])


def _share_state(original: Any, kind: type) -> Any:
    made: Any = object.__new__(kind)
    object.__setattr__(made, "__dict__", original.__dict__)
    for slot in _PYDANTIC_STATE if isinstance(original, BaseModel) else ():
        object.__setattr__(made, slot, getattr(original, slot))
    return made


def governors_of(target: Any) -> tuple[Runtime, ...]:
    """Those that have wrapped it."""
    return getattr(type(target), "__governors__", ())


def runtimes_for(target: Any) -> Iterator[tuple[Runtime, StepHandle | None]]:
    """Those that have wrapped `target` or the LlamaIndex object that is calling it, each with its current step."""
    scopes, own = SCOPES.get(), governors_of(target)
    for runtime in own:
        yield runtime, scopes[runtime].step if runtime in scopes else None
    for runtime, scope in scopes.items():
        if runtime not in own and LlamaIndexCall.around(scope.step) is not None:
            yield runtime, scope.step
