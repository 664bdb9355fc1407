"""Values as JSON with their types, for the journal, plan checkpoints and recordings.

Loading imports nothing and calls none of the application's constructors.
It only fills in data classes and subclasses of built-in types that the application has loaded.
"""

import contextlib
import dataclasses
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from pathlib import Path
from typing import Any, cast
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from governor.errors import GovernorError
from governor.util.serialization import fields_as_dict, map_children

TAG = "$type"
_ESCAPED = {"token_usage": "$usage", "input_token_details": "$input", "output_token_details": "$output"}
"""Keys of a reply's metadata that would be taken for secrets."""
_UNESCAPED = {escaped: key for key, escaped in _ESCAPED.items()}
_RESERVED_KEYS = {TAG, *_UNESCAPED}
_TEXTS: dict[str, Any] = {
    "Decimal": Decimal,
    "UUID": UUID,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": lambda text: timedelta(microseconds=int(text)),
    "bytes": lambda text: text.encode("latin-1"),
    "bytearray": lambda text: bytearray(text, "latin-1"),
    "Path": Path,
    "Fraction": Fraction,
    "complex": complex,
}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, dict)}
_COLLECTIONS["deque"] = lambda items: deque(*items)
_BASES: dict[type, Callable[[Any], Any]] = {
    dict: lambda value: dict(value.items()),
    list: list,
    tuple: tuple,
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
}
"""The built-in types whose subclasses are kept, each with a function that returns the plain value."""
_NEED_THEIR_CLASS = (tuple, int)
"""A plain value cannot stand in for a subclass of these, such as a named tuple."""
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, dict, int, float, str, Counter, Decimal)
}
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
    if kind is list:
        return [dump(item) for item in value]
    if kind is dict:
        if all(type(key) is str for key in value) and _RESERVED_KEYS.isdisjoint(value):
            return {_ESCAPED.get(key, key): dump(item) for key, item in value.items()}
        return {TAG: "dict", "items": [dump(list(pair)) for pair in value.items()]}
    if kind in (tuple, set, frozenset):
        return {TAG: kind.__name__, "items": dump(list(value))}
    if kind is deque:
        return {TAG: "deque", "items": dump([list(value), value.maxlen])}
    if kind in (datetime, time):
        zone = {"zone": value.tzinfo.key} if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key else {}
        return {TAG: kind.__name__, "text": str(value), **zone, **({"fold": 1} if value.fold else {})}
    if kind in (Decimal, UUID, date, Fraction, complex):
        return {TAG: kind.__name__, "text": str(value)}
    if kind is timedelta:
        return {TAG: "timedelta", "text": str(value // timedelta(microseconds=1))}
    if kind in (bytes, bytearray):
        return {
            TAG: kind.__name__,
            "text": value.decode("latin-1"),
        }  # It leaves ASCII for the redactor to read.
    if isinstance(value, Path):
        return {TAG: "Path", "text": str(value)}
    return _dump_object(value)


def _dump_object(value: Any) -> Any:
    kind = type(value)
    for name, (registered, to_items) in _REGISTERED.items():
        if isinstance(value, registered):
            return {TAG: name, "items": dump(to_items(value))}
    if isinstance(value, Flag) and value.name not in kind.__members__:
        return {TAG: _class_name(kind), "flags": value.value}
    if isinstance(value, Enum):
        return {TAG: _class_name(kind), "member": value.name}
    if isinstance(value, BaseModel):
        fields = fields_as_dict(value)
        unset = " ".join(name for name in fields if name not in value.model_fields_set)
        rest = {"unset": unset, "private": _dump_state(value.__pydantic_private__)}
        return {TAG: _class_name(kind), "fields": dump(fields), **{k: v for k, v in rest.items() if v}}
    if dataclasses.is_dataclass(kind):
        fields = fields_as_dict(value)
        others = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
        rest = {"state": state} if (state := _dump_state(others)) else {}
        return {TAG: _class_name(kind), "fields": map_children(fields, dump), **rest}
    return _dump_subclass(value)


def _dump_subclass(value: Any) -> Any:
    kind, attributes = type(value), getattr(value, "__dict__", {})
    if (base := next((each for each in _BASES if issubclass(kind, each)), None)) is None:
        raise Unserializable(kind.__name__)
    plain, state = dump(_BASES[base](value)), _dump_state(attributes)
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    if has_slots or len(state) < len(attributes) or "<locals>" in kind.__qualname__:
        if base in _NEED_THEIR_CLASS:
            raise Unserializable(kind.__name__)
        return plain  # It could not be rebuilt whole, so only its data is kept.
    factory = value.default_factory if isinstance(value, defaultdict) else None
    known = {"factory": factory.__name__} if factory and factory in _FACTORIES.values() else {}
    return {TAG: _class_name(kind), "base": plain, "state": state, **known}


def _dump_state(attributes: Mapping[str, Any] | None) -> dict[str, Any]:
    """Attributes that are no part of a value's data. One that cannot be stored, such as a client, is left out."""
    state = {}
    for name, item in (attributes or {}).items():
        with contextlib.suppress(Unserializable, RecursionError):
            state[name] = dump(item)
    return state


def load(data: Any) -> Any:
    if not isinstance(data, dict):
        return map_children(data, load)
    if (name := data.get(TAG)) is None:
        return {_UNESCAPED.get(key, key): load(item) for key, item in data.items()}
    if "text" in data:
        value = _TEXTS[name](data["text"])
        value = value.replace(tzinfo=ZoneInfo(data["zone"])) if "zone" in data else value
        return value.replace(fold=1) if "fold" in data else value
    if "items" in data:
        items = load(data["items"])
        return _REGISTERED[name][0](*items) if name in _REGISTERED else _COLLECTIONS[name](items)
    if "base" in data:
        return _load_subclass(name, data)
    kind = _find_class(name, object)
    if issubclass(kind, Enum):
        return kind[data["member"]] if "member" in data else kind(data["flags"])
    if issubclass(kind, BaseModel):
        return _load_model(kind, data)
    if not dataclasses.is_dataclass(kind):
        raise GovernorError(f"The recording holds a {name}, which is not a data class in this application.")
    made: object = object.__new__(cast(type, kind))
    for field, item in (load(data["fields"]) | _load_state(data.get("state"))).items():
        object.__setattr__(made, field, item)
    return made


def _load_model(kind: type[BaseModel], data: dict[str, Any]) -> BaseModel:
    fields = load(data["fields"])
    made = kind.model_construct(**fields)
    # `model_construct` takes a name for another field's alias, where there is such an alias.
    attributes = vars(made) | fields
    own = {name: attributes[name] for name in kind.model_fields if name in attributes}
    object.__setattr__(made, "__dict__", own)
    if made.__pydantic_extra__ is not None:
        object.__setattr__(made, "__pydantic_extra__", {k: v for k, v in fields.items() if k not in own})
    object.__setattr__(made, "__pydantic_fields_set__", fields.keys() - data.get("unset", "").split())
    if made.__pydantic_private__ is not None:
        made.__pydantic_private__.update(_load_state(data.get("private")))
    return made


def _load_subclass(name: str, data: dict[str, Any]) -> Any:
    """A subclass of a built-in type. Where this process does not have the class, the equal built-in value."""
    value = load(data["base"])
    base: Any = type(value)
    try:
        kind = _find_class(name, base)
        made: Any = base.__new__(kind) if base in (dict, list) else base.__new__(kind, value)
    except (
        GovernorError,
        TypeError,
    ):  # A class that is written in C, such as NumPy's, needs its constructor.
        if base in _NEED_THEIR_CLASS:
            raise _unknown_class_error(name) from None
        return value
    if base is list:
        list.extend(made, value)
    elif base is dict:
        set_item = OrderedDict.__setitem__ if isinstance(made, OrderedDict) else dict.__setitem__
        for key, item in value.items():
            set_item(made, key, item)
    if isinstance(made, defaultdict):
        made.default_factory = _FACTORIES.get(data.get("factory", ""))
    if data["state"]:
        vars(made).update(_load_state(data["state"]))
    return made


def _load_state(state: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: load(item) for name, item in (state or {}).items()}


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
    raise _unknown_class_error(name)


def _unknown_class_error(name: str) -> GovernorError:
    return GovernorError(
        f"The recording holds a {name}, which this application has not imported or defines in a function."
    )
