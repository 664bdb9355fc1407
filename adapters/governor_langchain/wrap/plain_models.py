"""Governs the plain chat models that a governed step calls, for a protocol that has to replace their calls.

Callbacks can refuse such a call, but cannot send it to another model or make it the last call of `wrap_up`.
"""

import functools
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any
from weakref import WeakSet

from langchain_core.language_models import BaseChatModel

from governor.adapter import SCOPES, Runtime
from governor_langchain.compat.private_api import STRUCTURED_FORMAT_KEY
from governor_langchain.structured_output import ParserFormat
from governor_langchain.wrap.model import govern_model

_lock = threading.Lock()
_patched: WeakSet[type] = WeakSet()


def govern_plain_models(runtime: Runtime) -> None:
    """Patch the model classes that exist by now. The patches stay, and act only in a run that needs them."""
    if runtime.may_replace_model_calls:
        with _lock:
            _patch(BaseChatModel)


def _patch(owner: Any) -> None:
    if owner not in _patched:
        _patched.add(owner)
        for name in vars(owner).keys() & _METHODS:
            original = vars(owner)[name]
            method = _METHODS[name](functools.partial(_call, owner, name, original))
            setattr(owner, name, functools.wraps(original)(method))
    for subclass in owner.__subclasses__():
        if not hasattr(subclass, "__governed__"):
            _patch(subclass)


def _call(owner: type, name: str, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    runtime = _runtime_to_govern()
    # Reached through `super()`, it would run the override a second time.
    if runtime is None or next(each for each in type(model).__mro__ if name in vars(each)) is not owner:
        return original(model, *args, **kwargs)
    if type(kwargs.get(STRUCTURED_FORMAT_KEY)) is dict:
        kwargs[STRUCTURED_FORMAT_KEY] = ParserFormat(kwargs, [], includes_raw=False)
    return getattr(govern_model(runtime, model), name)(*args, **kwargs)


def _runtime_to_govern() -> Runtime | None:
    for runtime, scope in SCOPES.get().items():
        step = scope.step
        if step is not None and step.call.kind != "model" and step.invocation.run.replaces_model_calls:
            return runtime
    return None


# Each is the same kind of function as its original, so that it reads the scope when it runs.


def _invoke(call: Callable[..., Any]) -> Any:
    def invoke(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    return invoke


def _ainvoke(call: Callable[..., Any]) -> Any:
    async def ainvoke(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return ainvoke


def _stream(call: Callable[..., Any]) -> Any:
    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from call(*args, **kwargs)

    return stream


def _astream(call: Callable[..., Any]) -> Any:
    async def astream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with aclosing(call(*args, **kwargs)) as chunks:
            async for chunk in chunks:
                yield chunk

    return astream


_METHODS = {"invoke": _invoke, "ainvoke": _ainvoke, "stream": _stream, "astream": _astream}
