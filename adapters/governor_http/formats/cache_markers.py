"""The marks that ask for a prompt to be cached, such as Anthropic's `cache_control`."""

from typing import Any

_MARKER_KEYS = frozenset({"cache_control", "prompt_cache_breakpoint"})


class CacheMarkers:
    """Takes the markers out of a request's input, where they move from turn to turn, and notes their rates."""

    def __init__(self) -> None:
        self.billed_as: frozenset[str] = frozenset()

    def strip(self, blocks: Any) -> Any:
        """A list of messages, content blocks or tools without its markers. The original is not changed."""
        if not isinstance(blocks, list):
            return blocks
        return [
            self._strip_block(block) if isinstance(block, dict) else block
            for block in blocks
            if not (isinstance(block, dict) and "cachePoint" in block and self.note(block["cachePoint"]))
        ]

    def note(self, marker: Any) -> bool:
        """Returns whether this is a marker."""
        if not isinstance(marker, dict):
            return False
        self.billed_as |= {"cache_write", "cache_write_1h"} if marker.get("ttl") == "1h" else {"cache_write"}
        return True

    def _strip_block(self, block: dict[str, Any]) -> dict[str, Any]:
        if not _MARKER_KEYS.isdisjoint(block):
            block = dict(block)
            for key in _MARKER_KEYS:
                self.note(block.pop(key, None))
        if isinstance(content := block.get("content"), list):
            return {**block, "content": _as_string_if_text(self.strip(content))}
        return block


def _as_string_if_text(content: list[Any]) -> Any:
    """A client turns a string into a text block to mark it, and back when the marker moves on."""
    match content:
        case [{"type": "text", "text": text} as block] if len(block) == 2:
            return text
    return content
