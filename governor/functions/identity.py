"""Works out on whose behalf a function is called, for its cache key."""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from governor.functions.frameworks import application_data

_tokens: dict[int, str] = {}


def caller_identity(function: Callable[..., Any], passed: Mapping[str, Any]) -> Any:
    """What the function can learn of its caller. If a part has no JSON form, the result is not cached."""
    inner, found = inspect.unwrap(function), {}
    used_names = getattr(getattr(inner, "__code__", None), "co_names", ())
    for name, value in passed.items():
        if name in ("self", "cls"):
            found[name] = _token(value)
        else:
            fields = [each for each in used_names if each in getattr(value, "__dict__", ())]
            found[name] = list(map(_with_private_fields, application_data(value, fields)))
    if inspect.ismethod(function):
        found["self"] = _token(function.__self__)
    elif isinstance(inner, functools.partial) or getattr(inner, "__closure__", None):
        found["closure"] = _token(function)  # There may be one of this name for each user.
    return found, _context_variables(inner)


def _with_private_fields(data: Any) -> list[Any]:
    return [data, getattr(data, "__dict__", None), getattr(data, "__pydantic_private__", None)]


def _token(thing: Any) -> Any:
    """A name that no other object ever has, in any process."""
    if id(thing) not in _tokens:
        try:
            weakref.finalize(thing, _tokens.pop, id(thing), None)
        except TypeError:
            return _with_private_fields(thing)
        _tokens.setdefault(id(thing), os.urandom(16).hex())
    return _tokens[id(thing)], os.getpid()


def _context_variables(function: Callable[..., Any]) -> dict[str, Any]:
    """The values of those that its own code names."""
    with suppress(TypeError, ValueError):
        seen = inspect.getclosurevars(function)
        named = {**seen.globals, **seen.nonlocals}
        return {name: each.get(None) for name, each in named.items() if isinstance(each, ContextVar)}
    return {}
