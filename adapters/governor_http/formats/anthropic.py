"""Anthropic's Messages API, also on Vertex AI."""

import re
from dataclasses import fields
from typing import Self
from urllib.parse import SplitResult, unquote

from governor.adapter import Attachment, Usage, extract_usage
from governor_http.formats.base import USUAL_SEARCHES, ApiRequest, Json
from governor_http.formats.cache_markers import CacheMarkers
from governor_http.formats.errors import provider_error
from governor_http.formats.limits import KeyPath, OutputLimit
from governor_http.formats.values import (
    as_count,
    as_dict,
    as_dicts,
    as_json,
    as_list,
    as_text,
    dig,
    has_roles,
    pick,
)

MIN_THINKING_TOKENS = 1024
_VERTEX_PATH = (
    r"/publishers/anthropic/models/(?!count-tokens)([^/]+)(?::|%3A)(?:rawPredict|streamRawPredict)$"
)
_EXTRAS = ("system", "tools", "tool_choice", "format", "output_format", "mcp_servers")
_COUNTS = [each.name for each in fields(Usage) if each.name != "tier"]


class MessagesRequest(ApiRequest):
    path = rf"/messages/?$|{_VERTEX_PATH}"
    provider = "anthropic"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        vertex = re.search(_VERTEX_PATH, url.path)
        self.model = unquote(vertex[1]) if vertex else as_text(body.get("model"))
        self.streams = body.get("stream") is True
        markers = CacheMarkers()
        markers.note(body.get("cache_control"))
        self.messages = markers.strip(as_list(body.get("messages")))
        extras = pick({**body, "format": dig(body, "output_config", "format")}, *_EXTRAS)
        self.extras = {key: markers.strip(value) for key, value in extras.items()}
        self.billed_as = markers.billed_as
        self.continues = as_text(dig(body, "thread", "previous_message_id"))
        self.tier = "fast" if body.get("speed") == "fast" else None
        self.web_searches = sum(
            as_count(tool.get("max_uses")) or USUAL_SEARCHES
            for tool in as_dicts(body.get("tools"))
            if str(tool.get("type")).startswith("web_search")
        )
        # Each fallback model may have a limit and a thinking budget of its own.
        attempts: list[KeyPath] = [
            (),
            *(("fallbacks", n) for n in range(len(as_list(body.get("fallbacks"))))),
        ]
        limits = [(*each, "max_tokens") for each in attempts]
        thinking = [(*each, "thinking", "budget_tokens") for each in attempts]
        if body.get("max_tokens") == 0:  # It only fills the cache.
            self.max_tokens = self.min_tokens = 0
        else:
            self._use_limit(OutputLimit(body, limits, thinking=thinking, min_thinking=MIN_THINKING_TOKENS))
        self._counts: Json = {}

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        named = as_text(body.get("model")) or "anthropic_version" in body
        return cls(url, body) if named and "max_tokens" in body and has_roles(body.get("messages")) else None

    def attachment_in(self, block: Json) -> Attachment | None:
        kind, source = block.get("type"), as_dict(block.get("source"))
        if kind not in ("image", "document") or source.get("type") not in ("base64", "url", "file"):
            return None
        data, mime_type = as_text(source.get("data")), as_text(source.get("media_type"))
        return Attachment("image" if kind == "image" else "file", data, mime_type)

    def read(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                delta = as_dict(event.get("delta"))
                self._add_output(delta.get("text"), *map(delta.get, ("thinking", "partial_json", "content")))
                self._add_arguments(delta.get("partial_json"), event.get("index"))
            case "content_block_start":
                self._read_block(as_dict(event.get("content_block")), event.get("index"))
            case "message_start":
                self._read_message(as_dict(event.get("message")), final=False)
            case "message_delta":
                self._read_message({**as_dict(event.get("delta")), "usage": event.get("usage")}, final=True)
            case "message" | "error" | None:
                self._read_message(event, final=True)
                if error := event.get("error"):
                    self.response.error = provider_error(event, error)

    def _read_block(self, block: Json, index: object = None) -> None:
        self._add_output(block.get("text"), block.get("thinking"), as_json(block.get("input")))
        if block.get("type") == "tool_use":
            self._add_tool_call(block.get("id"), block.get("name"), index)
            self._add_arguments(block.get("input"), index)

    def _read_message(self, message: Json, *, final: bool) -> None:
        for block in as_dicts(message.get("content")):
            self._read_block(block)
        self.response.truncated |= message.get("stop_reason") in (
            "max_tokens",
            "model_context_window_exceeded",
        )
        # The last event repeats some counts as totals, and leaves out others, such as the cache's lifetimes.
        counts = {key: value for key, value in as_dict(message.get("usage")).items() if value}
        self._counts |= counts
        fast = self._counts.get("speed", self.tier) == "fast"
        tier = "fast" if fast else self._counts.get("service_tier", "standard")
        self._identify(message.get("id"), message.get("model"), tier)
        if counts:
            self._set_usage(_total_usage(self._counts), final=final)


def _total_usage(counts: Json) -> Usage:
    """The top-level counts leave out compactions and advisors, which only `iterations` lists."""
    top = _usage_in(counts)
    iterations = [_usage_in(each) for each in as_dicts(counts.get("iterations"))]
    for name in _COUNTS if iterations else ():
        setattr(top, name, max(getattr(top, name), sum(getattr(each, name) for each in iterations)))
    return top


def _usage_in(counts: Json) -> Usage:
    return extract_usage({"usage": {"input_tokens": 0, "output_tokens": 0, **counts}}, "anthropic") or Usage(
        0, 0
    )
