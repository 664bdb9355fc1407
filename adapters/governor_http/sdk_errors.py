"""Gets an error that is raised in a transport through the provider's SDK."""

import functools
import sys
from typing import Any

_BASE_ERRORS = {"anthropic": "AnthropicError", "openai": "OpenAIError"}
"""An SDK lets its own errors through. It may retry any other, and wrap it in a connection error."""


def passing_through(error: BaseException) -> BaseException:
    """The same error, made an instance of the base error of each SDK that is in use as well."""
    bases = (getattr(sys.modules.get(module), name, None) for module, name in _BASE_ERRORS.items())
    if missing := tuple(base for base in bases if base is not None and not isinstance(error, base)):
        kind: Any = type(error)
        error.__class__ = _subclass((kind, *missing))
    return error


@functools.cache
def _subclass(bases: tuple[Any, ...]) -> type[BaseException]:
    return type(bases[0].__name__, bases, {"__module__": bases[0].__module__})
