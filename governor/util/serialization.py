"""What is kept of a step's input and output: canonical JSON, its hash, and a preview without secrets."""

import dataclasses
import hashlib
import math
import re
import sys
from collections import deque
from collections.abc import Collection, Iterable, Mapping, MappingView, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson
from pydantic import AnyUrl, BaseModel, RootModel
from pydantic_core import from_json

MAX_BYTES = 64 * 2**20
_MAX_DEPTH = 200
# orjson would write a dataclass's fields unsorted, and refuses some times.
_OPTIONS = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME
_AS_TEXT = (Decimal, Fraction, complex, range, timedelta, UUID, PurePath, AnyUrl, IPv4Address, IPv6Address)
_SIZED: tuple[type[Collection[Any]], ...] = (dict, str, list, bytes, bytearray, tuple)
_NEVER_NAN = {str, int, bool, type(None)}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(slots=True)
class Payload:
    hash: str
    size: int
    data: bytes | None
    opaque: bool  # the hash does not cover all of the value, so equal hashes do not mean equal values


def canonical_json(value: object) -> bytes | None:
    """Canonical JSON of any value, or None if it has a cycle or is too deep."""
    return _as_it_is(value) or _Encoder().encode(value)


def to_payload(value: object) -> Payload:
    """A value's JSON and hash. One that is too large or cannot be written is known by type and size."""
    size = len(value) if type(value) in _SIZED else _least_size(value)  # type: ignore[arg-type]
    if size <= MAX_BYTES:
        encoder = None
        if (data := _as_it_is(value) or (encoder := _Encoder()).encode(value)) is not None:
            size = len(data)
            if size <= MAX_BYTES:
                return Payload(_hash(data), size, data, encoder is not None and encoder.opaque)
    return Payload(_hash(f"{_type_name(value)} {size}".encode()), size, None, True)


def to_jsonable(value: object) -> Any:
    """The value as plain JSON data, or None if it cannot be."""
    try:
        return from_json(canonical_json(value) or b"null")  # orjson would read a long integer as a float
    except ValueError:
        return None


def is_json(value: object, depth: int = 0) -> bool:
    """Whether the value is JSON data already, and so comes back from a store as it went in."""
    if isinstance(value, dict):
        return all(type(key) is str for key in value) and is_json(list(value.values()), depth)
    if isinstance(value, list):
        return depth < _MAX_DEPTH // 2 and all(is_json(item, depth + 1) for item in value)
    return value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))


def maybe_parse_json(value: object) -> Any:
    """The data in a string that is JSON text; any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        return from_json(fix_surrogates(value), allow_inf_nan=False)
    except ValueError:
        return value


def fix_surrogates(text: str) -> str:
    """Valid Unicode: each lone surrogate becomes the replacement character."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def dataclass_fields(value: Any) -> dict[str, Any]:
    """Return a dataclass instance's fields by name, without copying their values."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _as_it_is(value: object) -> bytes | None:
    """The JSON of plain data, which most values are."""
    try:
        data = orjson.dumps(value, None, _OPTIONS)
    except orjson.JSONEncodeError:
        return None
    return None if b"null" in data else data


class _Encoder:
    """Lets orjson write what it can, and rewrites the rest as data that it can."""

    opaque = False

    def encode(self, value: object) -> bytes | None:
        try:
            try:
                data = orjson.dumps(value, self._rewrite, _OPTIONS)
                if b"null" not in data or _finite((value,)):  # orjson writes NaN as null
                    return data
            except orjson.JSONEncodeError:
                pass
            return _dumps(self._rewrite(value))
        except Exception:  # too deep, or changed by another thread meanwhile
            return None

    def _rewrite(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            # Escaped, not replaced, so that different strings keep different hashes.
            return value if value.isascii() else value.encode(errors="backslashreplace").decode()
        if value is None or kind is bool:
            return value
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            # Python will not write more than 4,300 decimal digits.
            return orjson.Fragment(str(value)) if value.bit_length() < 14_000 else hex(value)
        if kind is float:
            return value if math.isfinite(value) else str(Decimal(value))
        if depth > _MAX_DEPTH:
            raise RecursionError
        if kind is list or kind is tuple:
            return [self._rewrite(item, depth + 1) for item in value]
        if kind is set or kind is frozenset:
            return sorted((self._rewrite(item, depth + 1) for item in value), key=_dumps)
        if kind is dict:
            return self._object(value, depth + 1)
        try:
            simpler = _simpler(value)
        except RecursionError:
            raise
        except Exception:
            self.opaque = True
            return _type_name(value)
        return self._rewrite(simpler, depth + 1)

    def _object(self, value: dict[Any, Any], depth: int) -> dict[str, Any]:
        written = {self._key(key, depth): self._rewrite(item, depth) for key, item in value.items()}
        if len(written) == len(value):
            return written
        # Keys such as 1 and "1" read the same: number them all, so that no item is lost.
        items = [(self._key(k, depth), _type_name(k), self._rewrite(v, depth)) for k, v in value.items()]
        return {f"{key}#{n}": item for n, (key, _, item) in enumerate(sorted(items, key=_dumps))}

    def _key(self, key: object, depth: int) -> str:
        written = self._rewrite(key, depth)
        return written if isinstance(written, str) else _dumps(written).decode()


def _simpler(value: Any) -> Any:
    """The same data in a built-in type. It raises where there is none."""
    if isinstance(value, BaseModel):
        if isinstance(value, RootModel):
            return value.root
        held = vars(value)
        fields = {name: held[name] for name in _shown_fields(type(value)) if name in held}
        return fields | (value.__pydantic_extra__ or {})
    if isinstance(value, Enum):
        return value.value
    # A subclass of a built-in is read as orjson reads it, without running its own methods.
    if isinstance(value, dict):
        return dict(dict.items(value))
    if isinstance(value, list):
        return list.copy(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode("latin-1")  # loses nothing, and leaves ASCII for the redactor to read
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, _AS_TEXT):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | deque | MappingView):
        return list(value)  # type: ignore[arg-type]  # every view is iterable
    if isinstance(value, Set):
        return set(value)
    if _is_numpy(value) and value.nbytes <= MAX_BYTES:
        return value.tolist()
    raise TypeError


@lru_cache(maxsize=512)
def _shown_fields(model: type[BaseModel]) -> list[str]:
    return [name for name, field in model.model_fields.items() if not field.exclude]


def _finite(values: Iterable[Any]) -> bool:
    """Whether the containers that orjson walks by itself are free of NaN and infinity."""
    for value in values:
        kind = type(value)
        if kind in _NEVER_NAN:
            continue
        if kind is float:
            fine = math.isfinite(value)
        elif issubclass(kind, dict):
            fine = _finite(dict.values(value))
        elif issubclass(kind, list):
            fine = _finite(list.__iter__(value))
        elif kind is tuple:
            fine = _finite(value)
        else:
            fine = not issubclass(kind, Enum) or _finite((value.value,))
        if not fine:
            return False
    return True


def _least_size(value: Any) -> int:
    """A floor for the value's size, found without reading it."""
    for kind in _SIZED:
        if issubclass(type(value), kind):
            return kind.__len__(value)
    return int(value.nbytes) if _is_numpy(value) else 0


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), (getattr(numpy, "ndarray", ()), getattr(numpy, "generic", ())))


def _dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def _hash(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def _type_name(value: object) -> str:
    return f"<{type(value).__name__}>"
