"""Hashes of conversations and graph state, at a cost that depends on what is new in them."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any

from governor.util.serialization import Payload, canonical_json, to_payload

CHAINS_KEPT = 64
WATCHED = 100
"""The messages at each end of a conversation that are checked for edits in place."""
INLINE_BYTES = 1024
"""In a state's hash, a longer value stands as its own hash."""
_CONTENT = attrgetter("content")


@dataclass(slots=True)
class HashChain:
    """A list that grows at its end. Its hash is that of its whole JSON, but its `data` is only the new part."""

    items: list[Any] = field(default_factory=list)
    hasher: Any = field(default_factory=lambda: hashlib.sha256(b"["))
    size: int = 1
    fresh: Sequence[Any] = ()
    payload: Payload = field(default_factory=lambda: to_payload([]))
    notes: dict[str, Any] = field(default_factory=dict)
    """Handed on to the chain that grows from this one."""

    contents: list[Any] | None = None

    def catch_up(self, items: list[Any]) -> list[Any] | None:
        """If `items` begin with this chain's, take on the rest and return them."""
        count = len(self.items)
        if not 0 < count <= len(items):
            return None
        fresh = items[count:]
        try:
            ends_alike = items[count - 1 : count] == self.items[-1:]
            if ends_alike and (self.contents is None or self.contents == _contents(self.items)):
                # Whole lists compare by identity first: no copy, quick for the same messages, right for equal ones.
                self.items += fresh
                if items == self.items:
                    return fresh
        except Exception:  # A copy's artifact may be an array, which has no plain equality.
            pass
        del self.items[count:]
        return None

    def grown(self, fresh: list[Any], as_data: Callable[[Any], Any]) -> "HashChain":
        encoded = canonical_json(list(map(as_data, fresh))) or b"[null]"
        added = (b"," if self.size > 1 else b"") + encoded[1:-1]
        hasher = self.hasher.copy()
        hasher.update(added)
        whole = hasher.copy()
        whole.update(b"]")
        size = self.size + len(added)
        digest = Payload(f"sha256:{whole.hexdigest()}", size + 1, encoded, False)
        return HashChain(self.items, hasher, size, fresh, digest, dict(self.notes))


class HashChains:
    def __init__(self, *, watch_edits: bool = False) -> None:
        """`watch_edits` also notices a message whose content was changed in place."""
        self._watch_edits = watch_edits
        self._recent: list[HashChain] = []
        self._lock = threading.Lock()

    def follow(self, items: list[Any], as_data: Callable[[Any], Any]) -> tuple[HashChain, bool]:
        """The chain for `items`, and whether it has just grown."""
        with self._lock:
            for at in range(len(self._recent) - 1, -1, -1):
                if (fresh := self._recent[at].catch_up(items)) is not None:
                    start = self._recent.pop(at)
                    break
            else:
                start, fresh = HashChain(list(items)), list(items)
            chain = start.grown(fresh, as_data) if fresh else start
            if self._watch_edits and chain is not start:
                chain.contents = _contents(items)
            self._recent.append(chain)
            del self._recent[:-CHAINS_KEPT]
            return chain, chain is not start


def _contents(items: list[Any]) -> list[Any]:
    watched = items if len(items) <= 2 * WATCHED else items[:WATCHED] + items[-WATCHED:]
    try:
        return list(map(_CONTENT, watched))
    except AttributeError:
        return [dict(item) if isinstance(item, dict) else getattr(item, "content", item) for item in watched]


class StateHasher:
    def __init__(self) -> None:
        self.histories = HashChains()
        self._values: dict[str, tuple[Any, int, Payload]] = {}

    def value(self, key: str, value: Any, *, written: bool) -> Payload:
        """A large value is hashed again only when a node writes it, or its length has changed in place."""
        length = len(value) if type(value) in (list, dict) else 0
        known = self._values.get(key)
        if (
            written
            or known is None
            or known[0] is not value
            or known[1] != length
            or known[2].size <= INLINE_BYTES
        ):
            known = self._values[key] = value, length, to_payload(value)
        return known[2]


def join_payloads(parts: Mapping[str, Payload]) -> Payload:
    """The payload of a mapping, from those of its values."""
    hashed, shown, size, opaque = [], [], 1, False
    for key in sorted(parts):
        part, name = parts[key], _as_key(key)
        data = part.data or b'"[opaque]"'
        whole = part.data is not None and len(data) == part.size <= INLINE_BYTES
        hashed.append(name + (data if whole else f'"{part.hash}"'.encode()))
        shown.append(name + data)
        size, opaque = size + len(name) + part.size + 1, opaque or part.opaque
    digest = hashlib.sha256(b"{%b}" % b",".join(hashed)).hexdigest()
    return Payload(f"sha256:{digest}", max(size, 2), b"{%b}" % b",".join(shown), opaque)


@lru_cache(maxsize=1024)
def _as_key(key: str) -> bytes:
    return (canonical_json(key) or b'""') + b":"
