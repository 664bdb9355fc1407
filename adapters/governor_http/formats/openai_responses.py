"""OpenAI's Responses API."""

from typing import Self
from urllib.parse import SplitResult

from governor.adapter import Attachment, extract_usage
from governor_http.formats.base import USUAL_SEARCHES, Json
from governor_http.formats.cache_markers import CacheMarkers
from governor_http.formats.errors import provider_error
from governor_http.formats.limits import OutputLimit
from governor_http.formats.openai_base import OpenAIRequest, add_uncounted
from governor_http.formats.values import (
    as_count,
    as_dict,
    as_dicts,
    as_json,
    as_list,
    as_text,
    dig,
    inline_data,
    pick,
)

_CLIENT_CALLS = (
    "function_call",
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
)
_SEARCH_TOOLS = ("web_search", "file_search")


class ResponsesRequest(OpenAIRequest):
    path = r"/responses(/compact)?/?$"
    billed_as = frozenset({"cache_write"})

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        items = body.get("input")
        items = [{"role": "user", "content": items}] if isinstance(items, str) else as_list(items)
        self.messages = CacheMarkers().strip(items)
        extras = {**body, "format": dig(body, "text", "format")}
        self.extras = pick(extras, "instructions", "tools", "tool_choice", "format", "prompt")
        conversation = dig(body, "conversation", "id") or body.get("conversation")
        references = [item.get("id") for item in as_dicts(items) if item.get("type") == "item_reference"]
        stored = [body.get("previous_response_id"), conversation, dig(body, "prompt", "id"), *references]
        self.continues = next(filter(as_text, stored), None)
        if any(str(tool.get("type")).startswith(_SEARCH_TOOLS) for tool in as_dicts(body.get("tools"))):
            self.web_searches = as_count(body.get("max_tool_calls")) or USUAL_SEARCHES
        self.clampable = not url.path.rstrip("/").endswith("/compact")
        if self.clampable:
            self._use_limit(OutputLimit(body, [("max_output_tokens",)], min_tokens=16))
        self._items: dict[str, Json] = {}
        self._has_deltas = False

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        has_input = isinstance(body.get("input"), str | list) or pick(
            body, "previous_response_id", "conversation"
        )
        stored_prompt = str(dig(body, "prompt", "id")).startswith("pmpt_")
        return cls(url, body) if stored_prompt or (has_input and as_text(body.get("model"))) else None

    def attachment_in(self, block: Json) -> Attachment | None:
        match block.get("type"):
            case "input_image" | "computer_screenshot":
                return Attachment(
                    "image", inline_data(block.get("image_url")), low_detail=block.get("detail") == "low"
                )
            case "image_generation_call":
                return Attachment("image", as_text(block.get("result")))
            case "input_file":
                return Attachment("file", as_text(block.get("file_data")))
            case "input_audio":
                return Attachment("audio", as_text(dig(block, "input_audio", "data")))
            case "input_video":
                return Attachment("video", inline_data(block.get("video_url")))
        return None

    def read(self, event: Json) -> None:
        kind = as_text(event.get("type")) or ""
        if kind == "response.output_text.delta":
            self._has_deltas |= self._add_output(event.get("delta"))
        elif kind.endswith(".delta"):
            if kind not in ("response.audio.delta", "response.shell_call_output_content.delta"):
                self._add_output(None, event.get("delta"))
            self._has_deltas = True
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._read_item(as_dict(event.get("item")), event.get("output_index"))
        elif kind in ("error", "response.error"):
            self.response.error = provider_error(event, event.get("error") or event)
        elif not kind or "response" in event:
            self._read_response(as_dict(event.get("response")) or event)

    def _read_response(self, body: Json) -> None:
        running = body.get("status") in ("queued", "in_progress")
        # Until the end, the tier is only the one that was asked for.
        self._identify(body.get("id"), body.get("model"), None if running else body.get("service_tier"))
        self.response.pending = running and self.body.get("background") is True
        self.response.truncated |= dig(body, "incomplete_details", "reason") in (
            "max_output_tokens",
            "max_tokens",
        )
        if error := body.get("error"):
            self.response.error = provider_error({"error": error}, error)
        if output := as_dicts(body.get("output")):
            self._items.clear()
            self.response.tool_calls.clear()
            self.response.arguments.clear()
        for index, item in enumerate(output):
            self._read_item(item, index)
            # A compaction returns the user's own messages too.
            if not (running or self._has_deltas or item.get("role") == "user"):
                self._read_output(item)
        if body.get("usage") and (usage := extract_usage(body, "openai", "responses")):
            self.response.unlimited_output = add_uncounted(usage, dig(body, "usage", "total_tokens"))
            done = [item for item in self._items.values() if item.get("status") != "failed"]
            # Opening a page and finding text in it have no fee.
            web = [item for item in done if dig(item, "action", "type") in ("search", None)]
            usage.web_searches = sum(item.get("type") == "web_search_call" for item in web)
            usage.storage_searches = sum(item.get("type") == "file_search_call" for item in done)
            self._set_usage(usage, final=not running)

    def _read_item(self, item: Json, index: object) -> None:
        """A stream sends each item when it starts and when it ends."""
        key, kind = str(index if index is not None else item.get("id")), item.get("type")
        if key not in self._items and kind in _CLIENT_CALLS:
            self._add_tool_call(item.get("call_id"), item.get("name") or str(kind).removesuffix("_call"), key)
        if kind == "function_call":
            self._add_arguments(item.get("arguments") or None, key, whole=True)
        self._items[key] = pick(item, "type", "status", "action")

    def _read_output(self, item: Json) -> None:
        for part in as_dicts(item.get("content")) + as_dicts(item.get("summary")):
            if part.get("type") == "output_text":
                self._add_output(part.get("text"))
            else:
                self._add_output(None, part.get("text"), part.get("refusal"))
        self._add_output(None, as_json(item.get("arguments") or item.get("input")))
