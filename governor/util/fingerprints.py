"""Tells apart the values that canonical JSON gives only a type and a size: frames, cycles and huge values."""

import hashlib
from contextlib import suppress
from typing import Any

from governor.util.serialization import Payload, canonical_json, to_builtin

_LEAVES = (str, int, float, bool, type(None), set, frozenset)


def fingerprint(value: object, payload: Payload) -> str:
    """A hash of the content that `payload`, the value's own, leaves out. Empty if no more can be read."""
    if not payload.opaque:
        return ""
    hasher, pending = hashlib.sha256(), [value]
    may_have_cycle = is_better = payload.data is None
    seen: dict[int, tuple[int, Any]] = {}
    while pending:
        item = pending.pop()
        if type(item) in _LEAVES:
            hasher.update((canonical_json(item) or b"") + b",")
        elif may_have_cycle and id(item) in seen:
            hasher.update(b"@%d," % seen[id(item)][0])
        elif isinstance(item, bytes | bytearray):
            hasher.update(b"%b," % hashlib.sha256(item).digest())
        else:
            seen[id(item)] = len(seen), item
            parts, is_array = _parts_of(item)
            hasher.update(f"{type(item).__name__} {len(parts)},".encode())
            pending += parts
            is_better |= is_array and not hasattr(item, "flat")  # The payload has read NumPy's own.
    return hasher.hexdigest() if is_better else ""


def _parts_of(value: Any) -> tuple[list[Any], bool]:
    """What it holds, and whether it is an array or a frame."""
    with suppress(Exception):  # Whatever a user's object raises, it goes by its type.
        if type(value) is dict:
            return [part for key in sorted(value, key=str) for part in (key, value[key])], False
        if type(value) in (list, tuple):
            return list(value), False
        if not hasattr(type(value), "__array__"):
            return [to_builtin(value)], False
        array = value.__array__()
        names = [getattr(value, name, ()) for name in ("columns", "index")]
        content = array.tolist() if array.dtype.hasobject else array.tobytes()
        labels = [list(map(str, each)) for each in names if not callable(each)]
        return [str(array.dtype), array.shape, labels, content], True
    return [], False
