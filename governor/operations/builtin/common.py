"""What the built-in operations share: their common settings, and two ways to fail."""

from typing import Any, TypedDict

from governor.errors import ProtocolError
from governor.operations.base import AtomicOperation
from governor.util.messages import did_you_mean

_MOST = 10**9
"""A read sets aside the bytes that it may need, and drivers count rows in 32 bits."""


class Settings(TypedDict, total=False):
    """The attributes of `AtomicOperation` that each takes as keywords."""

    name: str
    description: str
    output_schema: Any
    timeout_seconds: float | None
    rate_limit: str | None
    retries: int
    backoff_seconds: float


class Refused(Exception):
    """The call asks for what the operation's settings do not allow."""

    recorded_code = "TOOL_CALL_INVALID"


class Unusable(Exception):
    """What came back is too large, or cannot be read."""

    recorded_code = "OUTPUT_INVALID"


class Builtin(AtomicOperation):
    idempotent = True

    def __init__(self, settings: Settings) -> None:
        known = list(Settings.__annotations__)
        for key in settings:
            if key not in known:
                raise self._misuse(f"there is no setting `{key}`. {did_you_mean(key, known)}")
        vars(self).update(settings)

    def _limit(self, key: str, value: object) -> int:
        if type(value) is not int or not 1 <= value <= _MOST:
            raise self._misuse(f"`{key}` is a whole number from 1 to {_MOST:,}, not {value!r}.")
        return value

    def _misuse(self, reason: str) -> ProtocolError:
        return ProtocolError(f"Cannot make the operation {self.name}: {reason}")
