"""Any Python value as the JSON data that it stands for, and faults in such data."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from pydantic import AnyUrl, BaseModel
from pydantic_core import to_jsonable_python

Location = tuple[str | int, ...]

_MAX_DEPTH = 128
_WRITTEN_AS_TEXT = (date, time, timedelta, UUID, PurePath, AnyUrl, IPv4Address, IPv6Address)


class Violation(NamedTuple):
    location: Location
    message: str


class JsonView:
    """A value converted to JSON data. The original is not changed, and no iterator in it is consumed."""

    def __init__(self, value: object) -> None:
        self.size = 0
        self.opaque: dict[Location, str] = {}
        """What JSON has no form for, by type name. NaN stands in, since it has no JSON type either."""
        self._inside: set[int] = set()
        self.value = self._convert(value, ())

    def describe(self, location: Location, value: object) -> str:
        """The type and size of the `value` at `location`, and never its content."""
        match value:
            case _ if location in self.opaque:
                return f"a Python {self.opaque[location]}"
            case None:
                return "null"
            case bool():
                return "a boolean"
            case int():
                return "an integer"
            case float() if not math.isfinite(value):
                return "a number that is not finite"
            case float() | Decimal():
                return "a number"
            case str():
                return f"a string of length {len(value)}"
            case list() | tuple():
                return f"an array of length {len(value)}"
            case dict():
                return f"an object of size {len(value)}"
        return f"a Python {type(value).__name__}"

    def _convert(self, value: Any, location: Location) -> Any:
        self.size += 1
        if value is None or type(value) in (bool, int, float):
            return value
        if type(value) is str:
            return _text(value)
        if id(value) not in self._inside and len(location) < _MAX_DEPTH:
            self._inside.add(id(value))
            try:
                return self._open(value, location)
            except Exception:  # Whatever a user's object raises, it has no JSON form.
                pass
            finally:
                self._inside.remove(id(value))
        self.opaque[location] = type(value).__name__
        return math.nan

    def _open(self, value: Any, location: Location) -> Any:
        if isinstance(value, Mapping):
            named = ((_name(key), item) for key, item in value.items())
            return {name: self._convert(item, (*location, name)) for name, item in named}
        if isinstance(value, list | tuple | Set | deque):
            return [self._convert(item, (*location, index)) for index, item in enumerate(value)]
        if isinstance(value, Decimal):
            return value if value.is_finite() else math.nan
        return self._convert(_simpler(value), location)


def _simpler(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, _WRITTEN_AS_TEXT):
        return to_jsonable_python(value)
    for scalar in (str, int, float):
        if isinstance(value, scalar):
            return scalar(value)
    return value.tolist()  # Arrays and their scalars: numpy's, pandas' and the standard library's.


def _text(value: str) -> str:
    """Without lone surrogates, which the validators cannot take."""
    return value if value.isascii() else value.encode(errors="replace").decode()


def _name(key: object) -> str:
    return _text(str(key.value if isinstance(key, Enum) else key))
