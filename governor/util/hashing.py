"""Hashes of conversations and graph state, at a cost that depends on what is new in them."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any

from governor.util.serialization import Payload, canonical_json, to_payload

MAX_CHAINS = 64
EDIT_WINDOW = 100
"""The messages at each end of a conversation that are checked for edits in place."""
MAX_INLINE_BYTES = 1024
"""In a state's hash, a longer value is replaced by its own hash."""
_CONTENT = attrgetter("content")


@dataclass(slots=True)
class HashChain:
    """The incremental hash of an append-only list. The payload's hash covers it all, its `data` only the new items."""

    items: list[Any] = field(default_factory=list)
    hasher: Any = field(default_factory=lambda: hashlib.sha256(b"["))
    size: int = 1
    new_items: Sequence[Any] = ()
    payload: Payload = field(default_factory=lambda: to_payload([]))
    metadata: dict[str, Any] = field(default_factory=dict)
    """The caller's own data, copied to the chain that extends this one."""

    contents: list[Any] | None = None

    def catch_up(self, items: list[Any]) -> list[Any] | None:
        """If `items` begin with this chain's, append the rest and return them."""
        count = len(self.items)
        if not 0 < count <= len(items):
            return None
        new_items = items[count:]
        try:
            same_last_item = items[count - 1 : count] == self.items[-1:]
            if same_last_item and (self.contents is None or self.contents == _contents(self.items)):
                # Whole lists compare by identity first: no copy, quick for the same messages, right for equal ones.
                self.items += new_items
                if items == self.items:
                    return new_items
        except Exception:  # A copy's artifact may be an array, which has no plain equality.
            pass
        del self.items[count:]
        return None

    def extended(self, new_items: list[Any], as_data: Callable[[Any], Any]) -> "HashChain":
        encoded = canonical_json(list(map(as_data, new_items))) or b"[null]"
        added = (b"," if self.size > 1 else b"") + encoded[1:-1]
        hasher = self.hasher.copy()
        hasher.update(added)
        closed = hasher.copy()
        closed.update(b"]")
        size = self.size + len(added)
        digest = Payload(f"sha256:{closed.hexdigest()}", size + 1, encoded, False)
        return HashChain(self.items, hasher, size, new_items, digest, dict(self.metadata))


class HashChains:
    """A cache of recent chains, so that a conversation that has grown is hashed only for its new messages."""

    def __init__(self, *, watch_edits: bool = False) -> None:
        """`watch_edits` also notices a message whose content was changed in place."""
        self._watch_edits = watch_edits
        self._recent: list[HashChain] = []
        self._lock = threading.Lock()

    def update(self, items: list[Any], as_data: Callable[[Any], Any]) -> tuple[HashChain, bool]:
        """Return the chain for `items`, and whether it has just grown."""
        with self._lock:
            for at in range(len(self._recent) - 1, -1, -1):
                if (new_items := self._recent[at].catch_up(items)) is not None:
                    start = self._recent.pop(at)
                    break
            else:
                start, new_items = HashChain(list(items)), list(items)
            chain = start.extended(new_items, as_data) if new_items else start
            if self._watch_edits and chain is not start:
                chain.contents = _contents(items)
            self._recent.append(chain)
            del self._recent[:-MAX_CHAINS]
            return chain, chain is not start


def _contents(items: list[Any]) -> list[Any]:
    checked = items if len(items) <= 2 * EDIT_WINDOW else items[:EDIT_WINDOW] + items[-EDIT_WINDOW:]
    try:
        return list(map(_CONTENT, checked))
    except AttributeError:
        return [dict(item) if isinstance(item, dict) else getattr(item, "content", item) for item in checked]


class StateHasher:
    def __init__(self) -> None:
        self.histories = HashChains()
        self._values: dict[str, tuple[Any, int, Payload]] = {}

    def value(self, key: str, value: Any, *, written: bool) -> Payload:
        """A large value is hashed again only when a node writes it, or its length has changed in place."""
        length = len(value) if type(value) in (list, dict) else 0
        cached = self._values.get(key)
        if (
            written
            or cached is None
            or cached[0] is not value
            or cached[1] != length
            or cached[2].size <= MAX_INLINE_BYTES
        ):
            cached = self._values[key] = value, length, to_payload(value)
        return cached[2]


def join_payloads(parts: Mapping[str, Payload]) -> Payload:
    """Build the payload of a mapping from those of its values."""
    hashed, entries, size, opaque = [], [], 1, False
    for key in sorted(parts):
        part, name = parts[key], _encode_key(key)
        data = part.data or b'"[opaque]"'
        inline = part.data is not None and len(data) == part.size <= MAX_INLINE_BYTES
        hashed.append(name + (data if inline else f'"{part.hash}"'.encode()))
        entries.append(name + data)
        size, opaque = size + len(name) + part.size + 1, opaque or part.opaque
    digest = hashlib.sha256(b"{%b}" % b",".join(hashed)).hexdigest()
    return Payload(f"sha256:{digest}", max(size, 2), b"{%b}" % b",".join(entries), opaque)


@lru_cache(maxsize=1024)
def _encode_key(key: str) -> bytes:
    return (canonical_json(key) or b'""') + b":"
