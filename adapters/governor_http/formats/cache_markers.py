"""The marks that ask for a prompt to be cached, such as Anthropic's `cache_control`."""

from typing import Any

_MARKER_KEYS = frozenset({"cachePoint", "cache_control", "prompt_cache_breakpoint"})


class CacheMarkers:
    """Takes the markers out of a request's input, where they move from turn to turn, and notes their rates."""

    def __init__(self) -> None:
        self.billed_as: frozenset[str] = frozenset()

    def strip(self, blocks: Any) -> Any:
        """A list of messages, content blocks or tools without its markers. The original is not changed."""
        if not isinstance(blocks, list):
            return blocks
        stripped = []
        for block in blocks:
            if isinstance(block, dict):
                if not _MARKER_KEYS.isdisjoint(block):
                    if self.note(block.get("cachePoint")):
                        continue
                    block = dict(block)
                    self.note(block.pop("cache_control", None))
                    self.note(block.pop("prompt_cache_breakpoint", None))
                if isinstance(content := block.get("content"), list):
                    block = {**block, "content": _as_string_if_text(self.strip(content))}
            stripped.append(block)
        return stripped

    def note(self, marker: Any) -> bool:
        """Returns whether this is a marker."""
        if not isinstance(marker, dict):
            return False
        self.billed_as |= {"cache_write", "cache_write_1h"} if marker.get("ttl") == "1h" else {"cache_write"}
        return True


def _as_string_if_text(content: list[Any]) -> Any:
    """A client turns a string into a text block to mark it, and back when the marker moves on."""
    match content:
        case [{"type": "text", "text": text} as block] if len(block) == 2:
            return text
    return content
