"""The marks that ask for a prompt to be cached, such as Anthropic's `cache_control`."""

from typing import Any

from governor_http.formats.values import dig


class CacheMarkers:
    """Takes the markers out of a request's input, where they move from turn to turn, and notes their rates."""

    def __init__(self) -> None:
        self.billed_as: frozenset[str] = frozenset()

    def strip(self, blocks: Any) -> Any:
        """A list of messages, content blocks or tools without its markers. The original is not changed."""
        if not isinstance(blocks, list):
            return blocks
        return [self._strip_block(block) for block in blocks if not self.note(dig(block, "cachePoint"))]

    def note(self, marker: Any) -> bool:
        """Returns whether this is a marker."""
        if not isinstance(marker, dict):
            return False
        self.billed_as |= {"cache_write", "cache_write_1h"} if marker.get("ttl") == "1h" else {"cache_write"}
        return True

    def _strip_block(self, block: Any) -> Any:
        if not isinstance(block, dict):
            return block
        for key in ("cache_control", "prompt_cache_breakpoint"):
            if key in block:
                block = dict(block)
                self.note(block.pop(key))
        if not isinstance(block.get("content"), list):
            return block
        content = self.strip(block["content"])
        # A client turns a string into a text block to mark it, and back when the marker moves on.
        if len(content) == 1 and content[0] == {"type": "text", "text": (text := dig(content, 0, "text"))}:
            content = text
        return {**block, "content": content}
