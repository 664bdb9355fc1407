"""Serialises and hashes a large text once, though it passes through a tool's step, two nodes and a prompt."""

from typing import Any, NamedTuple

import orjson

from governor.util.serialization import Payload, canonical_json, to_payload

LARGE_CHARACTERS = 2**15
"""Below this, doing the work again costs little beside the rest of a step."""
MAX_KEPT_CHARACTERS = 16 * 2**20
EXCERPT_CHARACTERS = 4096
"""More than a preview reads."""
_PLACEHOLDER = b"\0"
"""JSON never has this byte."""


class MessagesJson(NamedTuple):
    hashed: bytes
    """What their hash covers. It may have the hash of a large text in place of the text."""
    recorded: bytes
    """It has only the start of a large result, which its tool's step has recorded."""
    size: int
    """Of the whole JSON."""
    omitted: tuple[bytes, ...] = ()
    """The JSON of each text that `hashed` leaves out."""
    opaque: bool = False


class _Text(NamedTuple):
    text: str
    """Kept so that no other string gets its id."""
    payload: Payload
    excerpt: bytes | None


class LargeTexts(dict[int, _Text]):
    """A run's latest large strings, by identity."""

    def add(self, text: str, payload: Payload) -> _Text:
        if sum(len(each.text) for each in list(self.values())) > MAX_KEPT_CHARACTERS:
            self.clear()
        found = self[id(text)] = _Text(text, payload, None)
        return found

    def add_result(self, text: str) -> None:
        """A tool's step has recorded this text, so the records of messages need only its start."""
        if len(text) >= LARGE_CHARACTERS:
            self[id(text)] = self._find(text)._replace(excerpt=canonical_json(text[:EXCERPT_CHARACTERS]))

    def encode(self, messages: list[Any], *, exact: bool) -> MessagesJson | None:
        """`None` if they cannot be written. With `exact`, the hash covers each text itself."""
        texts: list[_Text] = []
        stripped = to_payload([self._replace_large_texts(message, "content", texts) for message in messages])
        if stripped.data is None:
            return None
        first, *rest = stripped.data.split(_PLACEHOLDER)
        hashed, recorded, size, omitted = [first], [first], stripped.size, []
        for (_, payload, excerpt), after in zip(texts, rest, strict=False):
            whole = payload.data or b""
            hashed += whole if exact else f'"{payload.hash}"'.encode(), after
            recorded += excerpt or whole, after
            omitted += [] if exact else [whole]
            size += len(whole) - len(_PLACEHOLDER)
        return MessagesJson(b"".join(hashed), b"".join(recorded), size, tuple(omitted), stripped.opaque)

    def _replace_large_texts(self, holder: Any, key: str, texts: list[_Text]) -> Any:
        """A message or a content block with a placeholder for each large text, which goes to `texts`."""
        content = holder.get(key) if type(holder) is dict else None
        if type(content) is list and key == "content":
            return holder | {key: [self._replace_large_texts(block, "text", texts) for block in content]}
        if type(content) is not str or len(content) < LARGE_CHARACTERS:
            return holder
        if (found := self._find(content)).payload.data is None:
            return holder
        texts.append(found)
        return holder | {key: orjson.Fragment(_PLACEHOLDER)}

    def _find(self, text: str) -> _Text:
        return self.get(id(text)) or self.add(text, to_payload(text))
