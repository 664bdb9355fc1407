"""Values as JSON with their types, for the journal, plan checkpoints and recordings.

Loading imports nothing and calls none of the application's constructors.
It only fills in data classes that the application has loaded.
"""

import dataclasses
import sys
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, cast
from uuid import UUID

from pydantic import BaseModel

from governor.errors import GovernorError
from governor.util.serialization import fields_as_dict, map_children

TAG = "$type"
_ESCAPED = {"token_usage": "$usage", "input_token_details": "$input", "output_token_details": "$output"}
"""Keys of a reply's metadata that would be taken for secrets."""
_UNESCAPED = {escaped: key for key, escaped in _ESCAPED.items()}
_TEXTS: dict[str, Any] = {
    "Decimal": Decimal,
    "UUID": UUID,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda text: timedelta(microseconds=int(text)),
    "bytes": lambda text: text.encode("latin-1"),
    "Path": Path,
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "dict": dict}
_REGISTERED: dict[str, tuple[type, Callable[[Any], list[Any]]]] = {}
_STORED_NAMES: dict[type, str] = {}


class Unserializable(Exception):
    """Its argument is the name of the type."""


def register(name: str, kind: type, to_items: Callable[[Any], list[Any]]) -> None:
    """Add a framework's type. `to_items` returns the arguments that make an equal value."""
    _REGISTERED[name] = kind, to_items


def stored_as(name: str, kind: type) -> None:
    """Keep the `module:class` name under which a class was stored before it moved."""
    _STORED_NAMES[kind] = name


def dump(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, bool, float):
        return value
    if isinstance(value, list):
        return [dump(item) for item in value]
    if isinstance(value, dict) and TAG not in value and all(type(key) is str for key in value):
        return {_ESCAPED.get(key, key): dump(item) for key, item in value.items()}
    if isinstance(value, dict):
        return {TAG: "dict", "items": [dump(list(pair)) for pair in value.items()]}
    if kind in (tuple, set, frozenset):
        return {TAG: kind.__name__, "items": dump(list(value))}
    if kind in (Decimal, UUID, date, datetime, time):
        return {TAG: kind.__name__, "text": str(value)}
    if kind is timedelta:
        return {TAG: "timedelta", "text": str(value // timedelta(microseconds=1))}
    if kind is bytes:
        return {TAG: "bytes", "text": value.decode("latin-1")}  # which leaves ASCII for the redactor to read
    if isinstance(value, Path):
        return {TAG: "Path", "text": str(value)}
    for name, (registered, to_items) in _REGISTERED.items():
        if isinstance(value, registered):
            return {TAG: name, "items": dump(to_items(value))}
    if isinstance(value, Enum):
        return {TAG: _class_name(kind), "member": value.name}
    if isinstance(value, BaseModel):
        return {TAG: _class_name(kind), "fields": dump(fields_as_dict(value))}
    if dataclasses.is_dataclass(kind):
        return {TAG: _class_name(kind), "fields": map_children(fields_as_dict(value), dump)}
    if isinstance(value, str):
        return str(value)
    if isinstance(value, float):  # such as NumPy's
        return float(value)
    raise Unserializable(kind.__name__)


def load(data: Any) -> Any:
    if not isinstance(data, dict):
        return map_children(data, load)
    if (name := data.get(TAG)) is None:
        return {_UNESCAPED.get(key, key): load(item) for key, item in data.items()}
    if "text" in data:
        return _TEXTS[name](data["text"])
    if "items" in data:
        items = load(data["items"])
        return _REGISTERED[name][0](*items) if name in _REGISTERED else _COLLECTIONS[name](items)
    kind = _find_class(name, object)
    if "member" in data and issubclass(kind, Enum):
        return kind[data["member"]]
    if issubclass(kind, BaseModel):
        return kind.model_construct(**load(data["fields"]))
    if not dataclasses.is_dataclass(kind):
        raise GovernorError(f"The recording holds a {name}, which is not a data class in this application.")
    made: object = object.__new__(cast(type, kind))
    for field, item in load(data["fields"]).items():
        object.__setattr__(made, field, item)
    return made


def dump_error(error: BaseException, code: str) -> dict[str, Any]:
    return {
        "error": _class_name(type(error)),
        "text": str(error),
        "code": code,
        "failure": dump(getattr(error, "failure", None)),
    }


def load_error(data: dict[str, Any]) -> BaseException:
    """An exception that the application's handlers take for the original, with its message but not its details."""
    try:
        base = _find_class(data["error"], Exception)
    except GovernorError:
        base = Exception
    namespace = {
        "__str__": lambda self: data["text"],
        "__module__": base.__module__,
        "recorded_code": data["code"],
    }
    kind: Any = type(data["error"].rpartition(":")[2], (base,), namespace)
    error = kind.__new__(kind)
    error.args, error.failure = (data["text"],), load(data["failure"])
    return cast(BaseException, error)


def _class_name(kind: type) -> str:
    return _STORED_NAMES.get(kind) or f"{kind.__module__}:{kind.__qualname__}"


def _find_class(name: str, base: Any) -> Any:
    for moved, stored_name in _STORED_NAMES.items():
        if stored_name == name and issubclass(moved, base):
            return moved
    module, _, path = name.partition(":")
    # What was a script when it was recorded is an imported module now.
    for found in list(sys.modules.values()) if module == "__main__" else [sys.modules.get(module)]:
        kind: Any = found
        for part in path.split("."):
            kind = getattr(kind, "__dict__", {}).get(part)
        if isinstance(kind, type) and issubclass(kind, base):
            return kind
    raise GovernorError(
        f"The recording holds a {name}, which this application has not imported or defines in a function."
    )
