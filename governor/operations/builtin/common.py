"""The base class, settings and errors of the built-in operations."""

from typing import Any, TypedDict

from governor.errors import ProtocolError
from governor.operations.base import AtomicOperation
from governor.util.error_text import did_you_mean

_MAX_LIMIT = 10**9
"""A read allocates its whole buffer up front, and drivers count rows in 32 bits."""


class OperationSettings(TypedDict, total=False):
    """The attributes of `AtomicOperation` that every built-in operation takes as keyword arguments."""

    name: str
    description: str
    output_schema: Any
    timeout_seconds: float | None
    rate_limit: str | None
    retries: int
    backoff_seconds: float


class CallNotAllowed(Exception):
    """The call's arguments are invalid, or the operation's settings forbid them."""

    recorded_code = "TOOL_CALL_INVALID"


class UnusableResult(Exception):
    """The result is too large, or cannot be decoded."""

    recorded_code = "OUTPUT_INVALID"


class BuiltinOperation(AtomicOperation):
    idempotent = _read_only = True

    def __init__(self, settings: OperationSettings) -> None:
        known = list(OperationSettings.__annotations__)
        for key in settings:
            if key not in known:
                raise self._config_error(f"there is no setting `{key}`. {did_you_mean(key, known)}")
        vars(self).update(settings)

    def _validate_limit(self, key: str, value: object) -> int:
        if type(value) is not int or not 1 <= value <= _MAX_LIMIT:
            raise self._config_error(f"`{key}` is a whole number from 1 to {_MAX_LIMIT:,}, not {value!r}.")
        return value

    def _config_error(self, reason: str) -> ProtocolError:
        return ProtocolError(f"Cannot make the operation {self.name}: {reason}")
