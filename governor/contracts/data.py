"""Converts a Python value to JSON data for validation, as pydantic would write it."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping, Set, Sized
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from governor.util.serialization import TEXT_TYPES, fields_as_dict, to_builtin

Location = tuple[str | int, ...]

_MAX_DEPTH = 128
_DESCRIPTIONS: dict[Any, str] = {
    type(None): "null",
    bool: "a boolean",
    int: "an integer",
    float | Decimal: "a number",
    str: "a string of length {}",
    list | tuple: "an array of length {}",
    dict: "an object of size {}",
}


class Violation(NamedTuple):
    location: Location
    message: str
    checks: Literal["value", "number", "text", "list"] | None = None
    """What the failed check applies to, if it says unconditionally what is allowed there."""


def json_type(value: object) -> str:
    """The JSON Schema type of plain JSON data. An integer is a `number`."""
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    return next((name for kind, name in kinds.items() if isinstance(value, kind)), "null")


class JsonView:
    """A value converted to JSON data. The original is not changed, and no iterator in it is consumed."""

    def __init__(self, value: object) -> None:
        self.size = 0
        self.opaque: dict[Location, str] = {}
        """The type names of values with no JSON form. NaN replaces them, since it matches no JSON type."""
        self._ancestors: set[int] = set()
        self.value = self._convert(value, ())

    def at(self, location: Location) -> Any:
        """The converted value at `location`."""
        value = self.value
        for part in location:
            if isinstance(value, dict | list):
                value = value.get(str(part)) if isinstance(value, dict) else value[int(part)]
        return value

    def describe(self, location: Location, value: object) -> str:
        """Describe the type and size of the `value` at `location`, never its content."""
        if location in self.opaque:
            return f"a Python {self.opaque[location]}"
        if isinstance(value, float) and not math.isfinite(value):
            return "a number that is not finite"
        for kinds, text in _DESCRIPTIONS.items():
            if isinstance(value, kinds):
                return text.format(len(value)) if isinstance(value, Sized) else text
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
        return self._convert(_as_pydantic_writes(value), location)


def _as_pydantic_writes(value: Any) -> Any:
    """Unlike canonical JSON, this runs a model's serializers, writes times in ISO 8601 and refuses bytes."""
    if isinstance(value, Enum | int | float):
        return to_builtin(value)
    if isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    if dataclasses.is_dataclass(type(value)):
        return fields_as_dict(value)
    if isinstance(value, (date, time, *TEXT_TYPES)):
        return to_jsonable_python(value)
    # Arrays and their scalars have `tolist`: numpy's, pandas' and the standard library's.
    return str(value) if isinstance(value, str) else value.tolist()


def _strip_surrogates(value: str) -> str:
    """Replace lone surrogates, which the validators cannot handle."""
    return value if value.isascii() else value.encode(errors="replace").decode()


def _key_text(key: object) -> str:
    return _strip_surrogates(str(key.value if isinstance(key, Enum) else key))
