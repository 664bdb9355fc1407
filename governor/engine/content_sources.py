"""Keeps a run's latest results and prompts in memory, so that a refusal can say where a value came from."""

import re
import threading
from collections import deque

from governor.detectors.encodings import unescape
from governor.util.serialization import canonical_json, maybe_parse_json

MAX_BYTES = 4 * 2**20
_SEPARATORS = re.compile(r"[\W_]+")
_SOURCE_BY_ROLE = {"human": "the user's message", "system": "the prompt", "tool": "an earlier tool result"}


class ContentSources:
    """Adding costs nothing but a reference. The data is read only once a call has been refused."""

    def __init__(self) -> None:
        self._entries: deque[tuple[str | None, bytes]] = deque()
        self._size = 0
        self._lock = threading.Lock()

    def add(self, step: str | None, data: bytes) -> None:
        """`data` is JSON: the result of `step` or, without one, the new messages of a prompt."""
        with self._lock:
            self._entries.append((step, data))
            self._size += len(data)
            while self._size > MAX_BYTES:
                self._size -= len(self._entries.popleft()[1])

    def first_with(self, value: str) -> str | None:
        """The first source that has the value, however it is spaced or encoded."""
        with self._lock:
            entries = list(self._entries)
        wanted = _comparable(value)
        for step, data in entries if wanted else ():
            if wanted in _comparable(text := data.decode()) and (source := step or _writer(text, wanted)):
                return source
        return None


def _writer(prompt: str, wanted: str) -> str | None:
    messages = maybe_parse_json(prompt)
    for message in messages if isinstance(messages, list) else ():
        if not isinstance(message, dict) or (role := str(message.get("role"))) not in _SOURCE_BY_ROLE:
            continue
        if wanted in _comparable((canonical_json(message.get("content")) or b"").decode()):
            is_named = role == "tool" and message.get("name")
            return f"an earlier result of {message['name']}" if is_named else _SOURCE_BY_ROLE[role]
    return None


def _comparable(text: str) -> str:
    return _SEPARATORS.sub("", unescape(text)).casefold()
