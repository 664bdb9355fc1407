"""Gets an error that is raised in a transport through the SDK that called it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IN_SDK = ContextVar("governor_in_sdk", default=False)


class _Uncaught(BaseException):
    """Not an `Exception`, so that the SDK neither retries nor wraps it."""


def passing_through(error: BaseException) -> BaseException:
    return _Uncaught(error) if _IN_SDK.get() else error


@contextmanager
def unwrapping() -> Iterator[None]:
    """Around an SDK's request."""
    token = _IN_SDK.set(True)
    try:
        yield
    except _Uncaught as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    finally:
        _IN_SDK.reset(token)
