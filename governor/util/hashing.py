"""Hashes of conversations and graph state, at a cost that depends on what is new in them."""

import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import orjson

from governor.util.serialization import Payload, canonical_json, to_payload
from governor.util.sized_cache import SizedCache
from governor.util.threads import cached_property

MAX_CHAINS = 64
EDIT_WINDOW = 100
"""The messages at each end of a conversation that are checked for edits in place."""
SHORT_HISTORY = 4
"""A state with no more messages than this is recorded whole, and has no chain."""
MAX_INLINE_BYTES = 1024
"""In a state's hash, a longer value is replaced by its own hash."""
MAX_SEGMENT_BYTES = 8 * 2**20
LARGE_BYTES = 8192
"""Below this, doing the work again costs about as much as looking it up."""
MAX_KEPT_CHARACTERS = 16 * 2**20
EXCERPT_CHARACTERS = 4096
"""More than a preview reads."""
_PLACEHOLDER = b"\0"
"""JSON never has this byte."""
_CONTENT = attrgetter("content")


class LargeTexts:
    """The JSON of a run's latest long strings. A result passes through a tool's step, two nodes and a prompt."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._encoded: dict[int, tuple[str, bytes | None]] = {}
        self._results: dict[int, str] = {}
        """Both are by identity. Each string is kept, so that no other gets its id."""
        self._size = 0
        self._hashed: dict[tuple[bytes, int], tuple[bytes, Any]] = {}
        """By the digest of what came before a piece and by its identity, that piece and the hasher after it."""

    def add(self, text: str, data: bytes | None) -> bytes | None:
        if self._size > MAX_KEPT_CHARACTERS:
            self.clear()
        self._size += len(text)
        self._encoded[id(text)] = text, data
        return data

    def add_result(self, text: str) -> None:
        """A tool's step has recorded this text, so the records of messages need only its start."""
        if len(text) >= LARGE_BYTES and self._json_of(text) is not None:
            self._results[id(text)] = text

    def substitute(self, message: Any, results: list[str]) -> Any:
        """A message's data with JSON for its long strings. Results become placeholders, and go to `results`."""
        content = message.get("content") if type(message) is dict else None
        if type(content) is str and len(content) >= LARGE_BYTES:
            return message | {"content": self._fragment(content, results)}
        if type(content) is list:
            return message | {"content": [self._substitute_block(each, results) for each in content]}
        return message

    def fill_placeholders(self, data: bytes, results: list[str]) -> tuple[bytes, list[bytes]]:
        """The JSON with an excerpt of each result, and the whole JSON in pieces, which spares copying them."""
        first, *rest = data.split(_PLACEHOLDER)
        short, pieces = [first], [first]
        for text, after in zip(results, rest, strict=False):
            short += canonical_json(text[:EXCERPT_CHARACTERS]) or b"", after
            pieces += self._json_of(text) or b"", after
        return b"".join(short), pieces

    def hash_pieces(self, hasher: Any, pieces: list[bytes]) -> Any:
        """A hasher that has also read `pieces`. Cached, as a prompt often repeats the state just before it."""
        hasher.update(pieces[0])
        for result, after in zip(pieces[1::2], pieces[2::2], strict=True):
            if (found := self._hashed.get(key := (hasher.digest(), id(result)))) is None:
                hasher.update(result)
                found = self._hashed[key] = result, hasher
            hasher = found[1].copy()
            hasher.update(after)
        return hasher

    def _substitute_block(self, block: Any, results: list[str]) -> Any:
        text = block.get("text") if type(block) is dict else None
        if type(text) is str and len(text) >= LARGE_BYTES:
            return block | {"text": self._fragment(text, results)}
        return block

    def _fragment(self, text: str, results: list[str]) -> Any:
        if id(text) in self._results:
            results.append(text)
            return orjson.Fragment(_PLACEHOLDER)
        return text if (data := self._json_of(text)) is None else orjson.Fragment(data)

    def _json_of(self, text: str) -> bytes | None:
        found = self._encoded.get(id(text))
        return found[1] if found else self.add(text, canonical_json(text))


class _Segment(NamedTuple):
    """Messages that were appended to a conversation together."""

    data: bytes
    """As a JSON list."""
    hasher: Any
    """It has read the conversation to their end, and is only ever copied."""
    notes: dict[str, Any]


_segments = SizedCache[tuple[str, int, bytes], _Segment](MAX_SEGMENT_BYTES)
"""The long ones of all runs, since a caller may pass the same history again, with more at its end.

They are compared as bytes, so copies of a message match, and one that was edited in place does not.
"""


def _segment_key(after: str, data: bytes, blocks: int) -> tuple[str, int, bytes]:
    """A sample from late in the data, since many conversations begin alike."""
    return after, blocks, data[blocks * LARGE_BYTES - 256 : blocks * LARGE_BYTES]


def _find_segment(chain: "HashChain", data: bytes) -> _Segment:
    """The segment for long `data`, hashed only past the part that a known one has."""
    after, blocks = chain.payload.hash, (len(data) - 1) // LARGE_BYTES
    # Later in a run, only a node's state and the prompt made from it have the same messages.
    for count in range(blocks, 0, -1)[: None if chain.size == 1 else 1]:
        known = _segments.get(key := _segment_key(after, data, count))
        if known is not None and data.startswith(memoryview(known.data)[:-1]):
            if len(data) == len(known.data):
                return known
            _segments.discard(key)
            segment = _Segment(data, known.hasher.copy(), dict(known.notes))
            segment.hasher.update(memoryview(data)[len(known.data) - 1 : -1])
            break
    else:
        segment = _Segment(data, chain.hasher_after(memoryview(data)[1:-1]), {})
    _segments.put(_segment_key(after, data, blocks), segment, len(data))
    return segment


_NO_MESSAGES, _OPENED = to_payload([]), hashlib.sha256(b"[")


@dataclass(slots=True)
class HashChain:
    """The incremental hash of an append-only list. The payload's hash covers it all, its `data` only the new items."""

    items: list[Any] = field(default_factory=list)
    hasher: Any = _OPENED
    size: int = 1
    new_items: Sequence[Any] = ()
    payload: Payload = field(default_factory=lambda: _NO_MESSAGES)
    metadata: dict[str, Any] = field(default_factory=dict)
    """The caller's own data, copied to the chain that extends this one."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The caller's facts about the new items' JSON, or about a start of it that an earlier run has hashed."""
    pieces: Sequence[bytes] = ()
    """That JSON, whole. The payload's `data` has only the start of a long result."""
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
                    if items[count // 2] is not self.items[count // 2]:
                        self.items = list(items)  # Copies have taken their place, as from a checkpoint.
                    return new_items
        except Exception:  # A copy's artifact may be an array, which has no plain equality.
            pass
        del self.items[count:]
        return None

    def hasher_after(self, items: bytes | memoryview) -> Any:
        hasher = self.hasher.copy()
        if self.size > 1:
            hasher.update(b",")
        hasher.update(items)
        return hasher

    def extended(self, new_items: list[Any], as_data: Callable[[Any], Any], texts: LargeTexts) -> "HashChain":
        """`items` has the `new_items` already."""
        results: list[str] = []
        data = canonical_json([texts.substitute(as_data(each), results) for each in new_items]) or b"[null]"
        notes: dict[str, Any] = {}
        if results and data != b"[null]":
            data, pieces = texts.fill_placeholders(data, results)
            hasher = texts.hash_pieces(
                self.hasher_after(b""), [pieces[0][1:], *pieces[1:-1], pieces[-1][:-1]]
            )
        elif len(data) > LARGE_BYTES:
            data, hasher, notes = _find_segment(self, data)
            pieces = [data]
        else:
            hasher, pieces = self.hasher_after(data[1:-1]), [data]
        closed = hasher.copy()
        closed.update(b"]")
        size = self.size + sum(map(len, pieces)) - (1 if self.size > 1 else 2)
        payload = Payload("sha256:" + closed.hexdigest(), size + 1, data, False)
        return HashChain(self.items, hasher, size, new_items, payload, self.metadata.copy(), notes, pieces)


class HashChains:
    """A cache of recent chains, so that a conversation that has grown is hashed only for its new messages."""

    def __init__(self, texts: LargeTexts | None = None, *, watch_edits: bool = False) -> None:
        """`watch_edits` also notices a message whose content was changed in place."""
        self.texts, self._watch_edits = texts or LargeTexts(), watch_edits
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
            chain = start.extended(new_items, as_data, self.texts) if new_items else start
            if self._watch_edits and chain is not start:
                chain.contents = _ends((start.contents or []) + _contents(new_items))
            self._recent.append(chain)
            del self._recent[:-MAX_CHAINS]
            return chain, chain is not start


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

    def __init__(self, exact_for: "StateHasher | None" = None) -> None:
        self._exact = exact_for is not None
        self.histories: HashChains = exact_for.histories if exact_for else HashChains()
        self.texts = self.histories.texts
        self._values: dict[str, tuple[Any, int, Payload]] = {}

    @cached_property
    def exact(self) -> "StateHasher":
        """One for hashes that are used as keys. It reads arrays and bytes, which this one only describes."""
        return StateHasher(self)

    def payload(self, value: Any) -> Payload:
        payload = to_payload(value, exact=self._exact)
        if type(value) is str and len(value) >= LARGE_BYTES:
            self.texts.add(value, payload.data)
        return payload

    def messages(self, data: Any) -> Payload:
        """For the data of one message, or a list of such."""
        results: list[str] = []
        substitute = self.texts.substitute
        payload = to_payload(
            [substitute(each, results) for each in data] if type(data) is list else substitute(data, results)
        )
        if results and payload.data is not None:
            short, pieces = self.texts.fill_placeholders(payload.data, results)
            hasher = self.texts.hash_pieces(hashlib.sha256(), pieces)
            return Payload("sha256:" + hasher.hexdigest(), sum(map(len, pieces)), short, payload.opaque)
        return payload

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
        part, name, mark = parts[key], _encode_key(key), b"," if entries else b"{"
        data = part.data or b'"[opaque]"'
        inline = part.data is not None and len(data) == part.size <= MAX_INLINE_BYTES
        hashed += mark, name, data if inline else f'"{part.hash}"'.encode()
        entries += mark, name, data
        size, opaque = size + len(name) + part.size + 1, opaque or part.opaque
    end = b"}" if entries else b"{}"
    digest = hashlib.sha256(b"".join(hashed) + end).hexdigest()
    return Payload("sha256:" + digest, max(size, 2), b"".join([*entries, end]), opaque, tuple(parts))


@lru_cache(maxsize=1024)
def _encode_key(key: str) -> bytes:
    return (canonical_json(key) or b'""') + b":"
