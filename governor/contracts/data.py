"""Converts a Python value to JSON data for validation, as pydantic would write it."""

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

from governor.util.serialization import dataclass_fields

Location = tuple[str | int, ...]

_MAX_DEPTH = 128
_TEXT_TYPES = (date, time, timedelta, UUID, PurePath, AnyUrl, IPv4Address, IPv6Address)


class Violation(NamedTuple):
    location: Location
    message: str


class JsonView:
    """A value converted to JSON data. The original is not changed, and no iterator in it is consumed."""

    def __init__(self, value: object) -> None:
        self.size = 0
        self.opaque: dict[Location, str] = {}
        """The type names of values with no JSON form. NaN replaces them, since it matches no JSON type."""
        self._ancestors: set[int] = set()
        self.value = self._convert(value, ())

    def describe(self, location: Location, value: object) -> str:
        """Describe the type and size of the `value` at `location`, never its content."""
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
            return _strip_surrogates(value)
        if id(value) not in self._ancestors and len(location) < _MAX_DEPTH:
            self._ancestors.add(id(value))
            try:
                return self._convert_object(value, location)
            except Exception:  # Whatever a user's object raises, it has no JSON form.
                pass
            finally:
                self._ancestors.remove(id(value))
        self.opaque[location] = type(value).__name__
        return math.nan

    def _convert_object(self, value: Any, location: Location) -> Any:
        if isinstance(value, Mapping):
            named = ((_key_text(key), item) for key, item in value.items())
            return {name: self._convert(item, (*location, name)) for name, item in named}
        if isinstance(value, list | tuple | Set | deque):
            return [self._convert(item, (*location, index)) for index, item in enumerate(value)]
        if isinstance(value, Decimal):
            return value if value.is_finite() else math.nan
        return self._convert(_to_builtin(value), location)


def _to_builtin(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    if dataclasses.is_dataclass(type(value)):
        return dataclass_fields(value)
    if isinstance(value, _TEXT_TYPES):
        return to_jsonable_python(value)
    for scalar in (str, int, float):
        if isinstance(value, scalar):
            return scalar(value)
    return value.tolist()  # Arrays and their scalars: numpy's, pandas' and the standard library's.


def _strip_surrogates(value: str) -> str:
    """Replace lone surrogates, which the validators cannot handle."""
    return value if value.isascii() else value.encode(errors="replace").decode()


def _key_text(key: object) -> str:
    return _strip_surrogates(str(key.value if isinstance(key, Enum) else key))
