"""Gets an error that is raised in a transport through the provider's SDK."""

import functools
import sys
from typing import Any

from governor_http.formats.base import ApiRequest


def passing_through(error: BaseException, api: ApiRequest) -> BaseException:
    """Anthropic's SDK retries any error but its own, and wraps it in a connection error. So it becomes one."""
    base = getattr(sys.modules.get("anthropic"), "AnthropicError", None)
    is_anthropic = api.provider == "anthropic" or "anthropic_version" in api.body
    if base is not None and is_anthropic and not isinstance(error, base):
        kind: Any = type(error)
        error.__class__ = _subclass(kind, base)
    return error


@functools.cache
def _subclass(kind: Any, base: Any) -> type[BaseException]:
    return type(kind.__name__, (kind, base), {"__module__": kind.__module__})
