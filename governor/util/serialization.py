"""Canonical JSON and hashes of any Python value. Stored data is keyed by them, so the bytes must not change."""

import dataclasses
import gc
import hashlib
import math
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, MappingView, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address
from itertools import chain
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson
from pydantic import AnyUrl, BaseModel, RootModel
from pydantic_core import from_json

MAX_BYTES = 64 * 2**20
MAX_RECORDED_BYTES, MAX_RECORDED_ITEMS = 4096, 256
"""In a record, longer `bytes` and larger arrays are described by type and size."""
_MAX_DEPTH = 200
_MAX_SEARCHED_BYTES = 2**18
"""Searching longer JSON for a null takes about as long as looking for a NaN in the value."""
# orjson would write a dataclass's fields unsorted, and refuses some times.
_OPTIONS = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME
TEXT_TYPES = (timedelta, UUID, PurePath, AnyUrl, IPv4Address, IPv6Address)
_WRITTEN_WITH_STR = (Decimal, Fraction, complex, range, *TEXT_TYPES)
_SIZED: tuple[type[Collection[Any]], ...] = (dict, str, list, bytes, bytearray, tuple)
_NEVER_NAN = {str, int, bool, type(None), orjson.Fragment}
_SCALARS = {*_NEVER_NAN, float}
_NUMBER_DTYPES = "?bBhHiIlLqQefd"
_PLAIN = {dict, list, tuple, float}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(slots=True, eq=False)
class Payload:
    data: bytes | None
    size: int
    opaque: bool = False  # the hash does not cover all of the value, so equal hashes do not mean equal values
    known_hash: str | None = None  # by default it is that of `data`
    keys: tuple[str, ...] = ()  # of a state that was joined from the payloads of its values

    @property
    def hash(self) -> str:
        """Computed when it is first read, which for most steps is off the caller's thread."""
        if self.known_hash is None:
            self.known_hash = hash_bytes(self.data or b"")
        return self.known_hash


def canonical_json(value: object) -> bytes | None:
    """Canonical JSON of any value, or None if it has a cycle or is too deep."""
    return _dump_plain(value) or _CanonicalEncoder().encode(value)


def to_payload(value: object, *, exact: bool = True) -> Payload:
    """A value's JSON and hash. One that is too large or cannot be written is identified by type and size.

    Unless `exact`, so are the arrays, frames and bytes in it. That suits a record, and never a key.
    """
    size = len(value) if type(value) in _SIZED else _min_size(value)  # type: ignore[arg-type]
    if size <= MAX_BYTES:
        if (exact or _is_small(value)) and (data := _dump_plain(value)) and len(data) <= MAX_BYTES:
            return Payload(data, len(data))
        encoder = _CanonicalEncoder(exact)
        if (data := encoder.encode(value)) is not None:
            size = len(data) + encoder.described_size
            if len(data) <= MAX_BYTES:
                return Payload(data, size, encoder.opaque)
    return Payload(None, size, True, hash_bytes(f"{_type_name(value)} {size}".encode()))


def hash_bytes(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def to_jsonable(value: object) -> Any:
    """The value as plain JSON data, or None if it cannot be."""
    try:
        return from_json(canonical_json(value) or b"null")  # orjson would read a long integer as a float
    except ValueError:
        return None


def is_json(value: object, depth: int = 0) -> bool:
    """Whether the value is plain JSON data, which a store returns unchanged."""
    if isinstance(value, dict):
        return all(type(key) is str for key in value) and is_json(list(value.values()), depth)
    if isinstance(value, list):
        return depth < _MAX_DEPTH // 2 and all(is_json(item, depth + 1) for item in value)
    return value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))


def maybe_parse_json(value: object) -> Any:
    """Parse a string that is JSON text, and return any other value unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return from_json(fix_surrogates(value), allow_inf_nan=False)
    except ValueError:
        return value


def fix_surrogates(text: str) -> str:
    """Replace each lone surrogate with U+FFFD, so that the text is valid Unicode."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def fields_as_dict(value: Any) -> Any:
    """Return the fields of a model or dataclass without copying their values, and any other value unchanged."""
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, BaseModel) else value


def children(value: Any) -> Iterable[Any]:
    """The values of a dict or the items of a list. Anything else has none."""
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def map_children(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Copy a dict, list or tuple as JSON data with each child transformed. Return anything else unchanged."""
    if isinstance(value, dict):
        return {key: transform(item) for key, item in value.items()}
    return list(map(transform, value)) if isinstance(value, list | tuple) else value


def _is_small(value: Any, depth: int = 4) -> bool:
    """Whether it is a little plain data, and so has no cycle to look for."""
    if (kind := type(value)) is not dict and kind is not list:
        return kind in _SCALARS
    if not depth or len(value) > 16:
        return False
    for item in tuple(value.values()) if kind is dict else value:
        if type(item) not in _SCALARS and not _is_small(item, depth - 1):
            return False
    return True


def _dump_plain(value: object) -> bytes | None:
    """The fast path for plain data. Returns None for anything else, or if a null hides a NaN."""
    try:
        data = orjson.dumps(value, None, _OPTIONS)
        if (len(data) <= _MAX_SEARCHED_BYTES and b"null" not in data) or _all_finite(value):
            return data
    except Exception:  # not plain, or changed by another thread meanwhile
        pass
    return None


class _CanonicalEncoder:
    """Rewrites the values that orjson cannot encode as ones that it can."""

    opaque = False
    described_size = 0

    def __init__(self, exact: bool = True) -> None:
        self._exact = exact
        self._ancestors: set[int] = set()

    def encode(self, value: object) -> bytes | None:
        try:
            if _all_finite(value):  # orjson writes NaN as null
                try:
                    return orjson.dumps(value, self._rewrite, _OPTIONS)
                except orjson.JSONEncodeError:
                    self.described_size = 0
            return _dumps(self._rewrite(value))
        except Exception:  # cyclic, too deep, or changed by another thread meanwhile
            return None

    def _rewrite(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            # Escaped, not replaced, so that different strings keep different hashes.
            return value if value.isascii() else value.encode(errors="backslashreplace").decode()
        if value is None or kind is bool or kind is orjson.Fragment:
            return value
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            # Python will not write more than 4,300 decimal digits.
            return orjson.Fragment(str(value)) if value.bit_length() < 14_000 else hex(value)
        if kind is float:
            return value if math.isfinite(value) else str(Decimal(value))
        if depth > _MAX_DEPTH or id(value) in self._ancestors:
            raise RecursionError
        self._ancestors.add(id(value))
        try:
            if kind is list or kind is tuple:
                return [self._rewrite(item, depth + 1) for item in value]
            if kind is set or kind is frozenset:
                return sorted((self._rewrite(item, depth + 1) for item in value), key=_dumps)
            if kind is dict:
                return self._rewrite_dict(value, depth + 1)
            builtin = self._to_builtin(value)
            is_plain = _is_numpy(value) and value.dtype.char in _NUMBER_DTYPES and _all_finite(builtin)
            return builtin if is_plain else self._rewrite(builtin, depth + 1)
        finally:
            self._ancestors.remove(id(value))

    def _to_builtin(self, value: Any) -> Any:
        try:
            if self._exact or not (shape := _bulk_shape(value)):
                return to_builtin(value)
            self.opaque = True
            self.described_size += _min_size(value) or math.prod(shape)
            return f"<{type(value).__name__} {'x'.join(map(str, shape))}>"
        except RecursionError:
            raise
        except Exception:
            self.opaque = True
            return _type_name(value)

    def _rewrite_dict(self, value: dict[Any, Any], depth: int) -> dict[str, Any]:
        result = {self._key_text(key, depth): self._rewrite(item, depth) for key, item in value.items()}
        if len(result) == len(value):
            return result
        # Keys such as 1 and "1" read the same: number them all, so that no item is lost.
        items = [(self._key_text(k, depth), _type_name(k), self._rewrite(v, depth)) for k, v in value.items()]
        return {f"{key}#{n}": item for n, (key, _, item) in enumerate(sorted(items, key=_dumps))}

    def _key_text(self, key: object, depth: int) -> str:
        result = self._rewrite(key, depth)
        return result if isinstance(result, str) else _dumps(result).decode()


def to_builtin(value: Any) -> Any:
    """Convert one level of a value to a built-in type. Raises if there is none."""
    if isinstance(value, BaseModel):
        if isinstance(value, RootModel):
            return value.root
        attributes = vars(value)
        fields = {name: attributes[name] for name in _serialized_fields(type(value)) if name in attributes}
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
    if isinstance(value, _WRITTEN_WITH_STR):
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
def _serialized_fields(model: type[BaseModel]) -> list[str]:
    return [name for name, field in model.model_fields.items() if not field.exclude]


def _all_finite(value: object) -> bool:
    """Whether the containers that orjson walks by itself are surely free of NaN and infinity.

    It takes a whole level at a time, so that the loops run in C. Raises `RecursionError` on a cycle.
    """
    level: list[Any] = [value]
    seen: set[int] = set()
    finite, is_acyclic = True, False
    while level := [each for each in level if type(each) not in _NEVER_NAN]:
        if float in (kinds := set(map(type, level))):
            finite = finite and math.isfinite(sum([each for each in level if type(each) is float]))
        # What the collector does not track holds only scalars.
        nested = list(filter(gc.is_tracked, level))
        count = len(seen) + len(nested)
        seen.update(map(id, nested))
        if len(seen) < count:  # One is shared, or contains itself.
            is_acyclic = is_acyclic or _check_acyclic(value, {})
            level = list({id(each): each for each in level}.values())
        level = gc.get_referents(*level) if kinds <= _PLAIN else [*chain.from_iterable(map(_items_of, level))]
    return finite


def _items_of(value: Any) -> Iterable[Any]:
    """What orjson finds in a value by itself."""
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, list):
        return list.__iter__(value)
    return value if kind is tuple else (value.value,) if issubclass(kind, Enum) else ()


def _check_acyclic(value: object, finished: dict[int, bool]) -> bool:
    """Returns true, or raises `RecursionError`."""
    if (is_finished := finished.get(id(value))) is None:
        finished[id(value)] = False
        for item in _items_of(value):
            if type(item) not in _SCALARS:
                _check_acyclic(item, finished)
        finished[id(value)] = True
    elif not is_finished:
        raise RecursionError
    return True


def _bulk_shape(value: Any) -> tuple[int, ...] | None:
    """The dimensions of long bytes, a large array, or a frame or tensor of any size."""
    if isinstance(value, bytes | bytearray | memoryview):
        return (size,) if (size := memoryview(value).nbytes) > MAX_RECORDED_BYTES else None
    if _is_numpy(value):
        return value.shape if value.size > MAX_RECORDED_ITEMS else None
    kind = type(value)
    return tuple(map(int, value.shape)) if hasattr(kind, "__array__") and hasattr(kind, "shape") else None


def _min_size(value: Any) -> int:
    """A lower bound on the value's size, found without reading it."""
    for kind in _SIZED:
        if issubclass(type(value), kind):
            return kind.__len__(value)
    return int(value.nbytes) if _is_numpy(value) else 0


def _is_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), (getattr(numpy, "ndarray", ()), getattr(numpy, "generic", ())))


def _dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def _type_name(value: object) -> str:
    return f"<{type(value).__name__}>"
