"""Hashes of conversations and graph state, at a cost that depends on what is new in them."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from governor.util.history_cache import BLOCK_BYTES, find_segment
from governor.util.large_texts import LARGE_CHARACTERS, LargeTexts, MessagesJson
from governor.util.serialization import Payload, canonical_json, hash_bytes, to_payload
from governor.util.threads import cached_property

MAX_CHAINS = 64
EDIT_WINDOW = 100
"""The messages at each end of a conversation that are checked for edits in place."""
SHORT_HISTORY = 4
"""A state with no more messages than this is recorded whole, and has no chain."""
MAX_INLINE_BYTES = 1024
"""In a state's hash, a longer value is replaced by its own hash."""
_CONTENT = attrgetter("content")


class HashChain:
    """The incremental hash of an append-only list. The payload's hash covers it all, its `data` only the new items."""

    hasher = hashlib.sha256(b"[")
    payload = to_payload([])
    new_items: Sequence[Any] = ()
    encoded = MessagesJson(b"[]", b"[]", 2)
    """The JSON of the new items."""
    contents: list[Any] | None = None

    def __init__(self, items: list[Any], metadata: dict[str, Any]) -> None:
        self.items = items
        self.metadata = metadata
        """The caller's own data, copied to the chain that extends this one."""
        self.notes: dict[str, Any] = {}
        """The caller's facts about `encoded.hashed`, or about a start of it that an earlier run has seen."""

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
                    if items[count // 2] is not self.items[count // 2]:
                        self.items = list(items)  # Copies have taken their place, as from a checkpoint.
                    return new_items
        except Exception:  # A copy's artifact may be an array, which has no plain equality.
            pass
        del self.items[count:]
        return None

    def extended(self, new_items: list[Any], encoded: MessagesJson) -> "HashChain":
        """`items` has the `new_items` already."""
        chain, hasher = HashChain(self.items, self.metadata.copy()), self.hasher.copy()
        hashed, is_first = encoded.hashed, not self.new_items
        if not is_first:
            hasher.update(b",")
        if len(hashed) > BLOCK_BYTES:
            _, hasher, chain.notes = find_segment(hasher, hashed, is_first=is_first)
        else:
            hasher.update(hashed[1:-1])
        closed = hasher.copy()
        closed.update(b"]")
        total = self.payload.size + encoded.size - (2 if is_first else 1)
        chain.payload = Payload(encoded.recorded, total, False, "sha256:" + closed.hexdigest())
        chain.hasher, chain.new_items, chain.encoded = hasher, new_items, encoded
        return chain


class HashChains:
    """A cache of recent chains, so that a conversation that has grown is hashed only for its new messages."""

    def __init__(
        self, texts: LargeTexts | None = None, *, exact: bool = False, watch_edits: bool = False
    ) -> None:
        """`exact` is as for a `StateHasher`. `watch_edits` also notices content that was changed in place."""
        self.texts = LargeTexts() if texts is None else texts
        self._exact, self._watch_edits = exact, watch_edits
        self._recent: list[HashChain] = []
        self._lock = threading.Lock()

    def update(self, items: list[Any], as_data: Callable[[Any], Any]) -> HashChain:
        with self._lock:
            recent = self._recent
            for at in range(len(recent) - 1, -1, -1):
                if (new_items := recent[at].catch_up(items)) is not None:
                    chain = recent.pop(at)
                    break
            else:
                chain, new_items = HashChain(list(items), {}), list(items)
                del recent[: -MAX_CHAINS + 1]
            if new_items:
                earlier = chain.contents or []
                chain = chain.extended(new_items, self._encode(list(map(as_data, new_items))))
                if self._watch_edits:
                    chain.contents = _ends(earlier + _contents(new_items))
            recent.append(chain)
            return chain

    def _encode(self, messages: list[Any]) -> MessagesJson:
        if _has_large_text(messages) and (encoded := self.texts.encode(messages, exact=self._exact)):
            return encoded
        data = canonical_json(messages) or b"[null]"
        return MessagesJson(data, data, len(data))


def _has_large_text(holders: list[Any], key: str = "content") -> bool:
    """For messages, or with the key `text` for content blocks."""
    for holder in holders:
        content = holder.get(key) if type(holder) is dict else None
        if type(content) is str:
            if len(content) >= LARGE_CHARACTERS:
                return True
        elif type(content) is list and key == "content" and _has_large_text(content, "text"):
            return True
    return False


def _ends(items: list[Any]) -> list[Any]:
    return items if len(items) <= 2 * EDIT_WINDOW else items[:EDIT_WINDOW] + items[-EDIT_WINDOW:]


def _contents(items: list[Any]) -> list[Any]:
    checked = _ends(items)
    try:
        return list(map(_CONTENT, checked))
    except AttributeError:
        return [dict(item) if isinstance(item, dict) else getattr(item, "content", item) for item in checked]


class StateHasher:
    """Hashes what the steps of one run take and give."""

    def __init__(self, texts: LargeTexts | None = None, *, exact: bool = False) -> None:
        """`exact` is for hashes that are stored as keys. They cover arrays, bytes and large texts as they are."""
        self.histories = HashChains(texts, exact=exact)
        self.texts, self._exact = self.histories.texts, exact
        self._values: dict[str, tuple[Any, int, Payload]] = {}

    @cached_property
    def exact(self) -> "StateHasher":
        return StateHasher(self.texts, exact=True)

    def payload(self, value: Any) -> Payload:
        payload = to_payload(value, exact=self._exact)
        if type(value) is str and len(value) >= LARGE_CHARACTERS:
            self.texts.add(value, payload)
        return payload

    def messages(self, data: Any) -> Payload:
        """For the data of one message, or a list of such."""
        listed = data if type(data) is list else [data]
        if not (_has_large_text(listed) and (encoded := self.texts.encode(listed, exact=self._exact))):
            return to_payload(data)
        hashed, recorded, size, _, opaque = encoded
        if listed is not data:
            hashed, recorded, size = hashed[1:-1], recorded[1:-1], size - 2
        return Payload(recorded, size, opaque, hash_bytes(hashed))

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
            cached = self._values[key] = value, length, self.payload(value)
        return cached[2]


def join_payloads(parts: Mapping[str, Payload]) -> Payload:
    """Build the payload of a mapping from those of its values."""
    hashed: list[bytes] = []
    entries: list[bytes] = []
    size, opaque = 1, False
    for key in sorted(parts):
        part, name = parts[key], _encode_key(key)
        entries.append(entry := name + (part.data or b'"[opaque]"'))
        inline = part.data is not None and len(part.data) == part.size <= MAX_INLINE_BYTES
        hashed.append(entry if inline else name + f'"{part.hash}"'.encode())
        size, opaque = size + len(name) + part.size + 1, opaque or part.opaque
    digest = None if hashed == entries else hash_bytes(b"{%b}" % b",".join(hashed))
    return Payload(b"{%b}" % b",".join(entries), size if parts else 2, opaque, digest, tuple(parts))


@lru_cache(maxsize=1024)
def _encode_key(key: str) -> bytes:
    return (canonical_json(key) or b'""') + b":"
