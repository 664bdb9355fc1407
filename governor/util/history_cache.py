"""The hashes of long histories that any run has seen, since a caller may pass one again, with more at its end.

They are compared as bytes, so copies of a message match, and one that was edited in place does not.
"""

from typing import Any, NamedTuple

from governor.util.sized_cache import SizedCache

BLOCK_BYTES = 8192
"""Below this, hashing again costs about as much as a look-up."""
MAX_BYTES = 8 * 2**20


class Segment(NamedTuple):
    """Messages that were appended to a conversation together."""

    data: bytes
    """As a JSON list."""
    hasher: Any
    """It has read the conversation to their end, and is only ever copied."""
    notes: dict[str, Any]


_segments = SizedCache[tuple[bytes, int, bytes], Segment](MAX_BYTES)


def find_segment(before: Any, data: bytes, *, is_first: bool) -> Segment:
    """Hashes `data` only past the part that a known segment has. `before` has read all that precedes it."""
    after, blocks = before.digest(), (len(data) - 1) // BLOCK_BYTES
    # Later in a run, only a node's state and the prompt made from it have the same messages.
    for count in range(blocks, 0, -1)[: None if is_first else 1]:
        known = _segments.get(key := _key(after, data, count))
        if known is not None and data.startswith(memoryview(known.data)[:-1]):
            if len(data) == len(known.data):
                return known
            _segments.discard(key)
            segment, start = Segment(data, known.hasher.copy(), dict(known.notes)), len(known.data) - 1
            break
    else:
        segment, start = Segment(data, before, {}), 1
    segment.hasher.update(memoryview(data)[start:-1])
    _segments.put(_key(after, data, blocks), segment, len(data))
    return segment


def _key(after: bytes, data: bytes, blocks: int) -> tuple[bytes, int, bytes]:
    """A sample from late in the data, since many conversations begin alike."""
    return after, blocks, data[blocks * BLOCK_BYTES - 256 : blocks * BLOCK_BYTES]
