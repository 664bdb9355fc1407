"""OpenAI's chat completions API, and the legacy completions API whose responses have the same outline."""

import re
from typing import Self
from urllib.parse import SplitResult

from governor.adapter import Attachment, Usage, extract_usage
from governor_http.formats.base import Json
from governor_http.formats.cache_markers import CacheMarkers
from governor_http.formats.errors import provider_error
from governor_http.formats.limits import KeyPath, OutputLimit
from governor_http.formats.openai_base import OpenAIRequest, add_uncounted, model_in
from governor_http.formats.values import (
    as_count,
    as_dict,
    as_dicts,
    as_json,
    as_list,
    as_text,
    dig,
    has_roles,
    inline_data,
    pick,
)

_EXTRAS = (
    *("tools", "tool_choice", "functions", "function_call", "response_format", "prediction", "documents"),
    *("guided_json", "structured_outputs", "json_schema", "chat_template", "chat_template_kwargs"),
)
_CACHE_READ_KEYS = ("prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")
"""Where DeepSeek, Mistral and Moonshot report cache reads."""
_MISTRAL_MODEL = re.compile(r"(open-)?[a-z]+tral-([a-z0-9-]+-)?(latest|\d{4})")
"""The names of Mistral's own API, which the clouds that resell it use too."""


class _ChoicesRequest(OpenAIRequest):
    """A request whose response is a list of choices."""

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        self.choices = max(as_count(body.get("n")), as_count(body.get("best_of")), 1)
        self._unfinished = as_count(body.get("n")) or 1
        self._asked_for_usage = False
        self._usage_is_current = False

    def request_usage(self) -> bool:
        options = as_dict(self.body.get("stream_options"))
        if not self.streams or options.get("include_usage") or self._is_mistral() or self._is_old_azure():
            return False
        self.body["stream_options"] = {**options, "include_usage": True}
        self._asked_for_usage = True
        return True

    def _is_mistral(self) -> bool:
        """Mistral refuses `stream_options`, and reports usage without it."""
        by_address = self._host.endswith("mistral.ai") or "/publishers/mistralai/" in self.url.path
        return by_address or bool(_MISTRAL_MODEL.fullmatch(self.model or ""))

    def is_usage_only(self, event: Json) -> bool:
        has_only_usage = bool(event.get("usage")) and not (event.get("choices") or event.get("error"))
        return self._asked_for_usage and has_only_usage

    def read(self, event: Json) -> None:
        self._identify(event.get("id"), event.get("model"), event.get("service_tier"))
        choices = as_dicts(event.get("choices"))
        for choice in choices or [event]:
            self._read_choice(choice)
        if error := event.get("error") or dig(event, "x_groq", "error") or dig(choices, 0, "error"):
            self.response.error = provider_error(event, error)
        counts = event.get("usage") or dig(event, "x_groq", "usage") or dig(choices, 0, "usage")
        if counts and (usage := self._usage_in(as_dict(counts))):
            self._set_usage(usage)
            self._usage_is_current = True
            if not self.streams or (usage.output and not choices):
                self._unfinished = 0
        # Some servers send running totals, which are final only when every choice has ended.
        self.response.usage_is_final = self._usage_is_current and self._unfinished <= 0

    def _read_choice(self, choice: Json) -> None:
        message = as_dict(choice.get("delta") or choice.get("message"))
        content = message.get("content")
        other = [message.get("reasoning_content") or message.get("reasoning"), message.get("refusal")]
        if isinstance(content, list):  # Mistral's reasoning models
            other += [dig(piece, "text") for part in content for piece in as_list(dig(part, "thinking"))]
            content = "".join(as_text(dig(part, "text")) or "" for part in content)
        for call in as_dicts(message.get("tool_calls") or message.get("function_call")):
            function = as_dict(call.get("function") or call.get("custom") or call)
            index = choice.get("index"), call.get("index")
            if not call.get("id") or (call["id"], function.get("name")) not in self.response.tool_calls:
                self._add_tool_call(call.get("id"), function.get("name"), index)
            self._add_arguments(function.get("arguments"), index)
            other.append(as_json(function.get("arguments") or function.get("input")))
        if self._add_output(content or choice.get("text") or dig(message, "audio", "transcript"), *other):
            self._usage_is_current = False
        if reason := choice.get("finish_reason"):
            self._unfinished -= 1
            self.response.truncated |= reason in ("length", "model_length")

    def _usage_in(self, counts: Json) -> Usage | None:
        response = {
            "usage": {key: counts.get(key) or 0 for key in ("prompt_tokens", "completion_tokens", *counts)}
        }
        if "citation_tokens" in counts or "num_search_queries" in counts:
            return extract_usage(response, "perplexity")
        if usage := extract_usage(response, "openai", "chat"):
            usage.cache_read = usage.cache_read or max(as_count(counts.get(key)) for key in _CACHE_READ_KEYS)
            usage.cache_write = usage.cache_write or as_count(counts.get("cache_creation_input_tokens"))
            usage.input_image = as_count(dig(counts, "prompt_tokens_details", "image_tokens"))
            usage.output_image = as_count(dig(counts, "completion_tokens_details", "image_tokens"))
            searches = dig(counts, "server_tool_use", "web_search_requests")
            usage.web_searches = self.web_searches if searches is None else as_count(searches)
            self.response.unlimited_output = add_uncounted(usage, counts.get("total_tokens"))
        return usage


class ChatCompletionsRequest(_ChoicesRequest):
    path = r"/chat/completions/?$|/publishers/mistralai/models/[^/]+(:|%3A)(rawPredict|streamRawPredict)$"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        markers = CacheMarkers()
        markers.note(body.get("cache_control"))
        self.messages = markers.strip(as_list(body.get("messages")))
        self.extras = {key: markers.strip(value) for key, value in pick(body, *_EXTRAS).items()}
        self.web_searches = int(body.get("web_search_options") is not None)
        self.billed_as = markers.billed_as | {"cache_write"} | self._modalities()
        paths: list[KeyPath] = [("max_tokens",), ("max_completion_tokens",)]
        if self._is_openai() and not self._is_old_azure():
            paths.reverse()
        thinking = [("reasoning", "max_tokens"), ("thinking", "budget_tokens")]
        min_thinking = 1024 if "claude" in (self.model or "") else 1
        self._use_limit(OutputLimit(body, paths, thinking=thinking, min_thinking=min_thinking))

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        return cls(url, body) if has_roles(body.get("messages")) else None

    def attachment_in(self, block: Json) -> Attachment | None:
        kind = as_text(block.get("type"))
        if kind is None or not (value := block.get(kind)):
            return None
        data = inline_data(dig(value, "url") or value)
        match kind:
            case "image_url":
                return Attachment("image", data, low_detail=dig(value, "detail") == "low")
            case "video_url":
                return Attachment("video", data)
            case "audio_url":
                return Attachment("audio", data)
            case "document_url":
                return Attachment("file", data)
            case "input_audio":
                encoding = as_text(dig(value, "format"))
                return Attachment(
                    "audio", as_text(dig(value, "data") or value), encoding and f"audio/{encoding}"
                )
            case "file":
                return Attachment("file", inline_data(dig(value, "file_data")))
        return None

    def _modalities(self) -> set[str]:
        names = {
            f"output_{kind}" for kind in ("audio", "image") if kind in as_list(self.body.get("modalities"))
        }
        for message in as_dicts(self.messages):
            if message.get("audio"):  # an earlier spoken reply
                names.add("input_audio")
            if (content := message.get("content")) and not isinstance(content, str):
                attachments = filter(None, map(self.attachment_in, as_dicts(content)))
                names.update(f"input_{each.kind}" for each in attachments if each.kind != "file")
        return names


class CompletionsRequest(_ChoicesRequest):
    path = r"(?<!/chat)/completions/?$"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        prompts = max(self._use_prompts(body.get("prompt")), 1)
        self.choices *= prompts
        self._unfinished *= prompts
        self.extras = pick(body, "suffix")
        default = 16 if self._is_openai() and "max_tokens" not in body else None
        self._use_limit(OutputLimit(body, [("max_tokens",)], default=default))

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        return cls(url, body) if model_in(url, body) and isinstance(body.get("prompt"), str | list) else None
