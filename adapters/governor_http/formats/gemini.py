"""Google's Gemini API, also on Vertex AI. A request may spell each key in camelCase or in snake_case."""

import re
from functools import cache
from itertools import product
from typing import Any, Literal, Self
from urllib.parse import SplitResult, unquote

from governor.adapter import Attachment, Usage, extract_usage
from governor_http.formats.base import USUAL_SEARCHES, ApiRequest, Json, tier_name
from governor_http.formats.errors import provider_error
from governor_http.formats.limits import KeyPath, OutputLimit
from governor_http.formats.values import as_count, as_dict, as_dicts, as_json, as_list, as_text, dig, pick

_MEDIA: tuple[Literal["image", "audio", "video"], ...] = ("image", "audio", "video")
_SCHEMA_KEYS = ("responseSchema", "responseJsonSchema", "responseFormat")
_SEARCH_TOOLS = ("googleSearch", "googleSearchRetrieval", "enterpriseWebSearch")
_FEE_PER_PROMPT = re.compile(r"gemini-[12]\b")
"""Models whose grounding is billed once for a prompt. Later ones are billed for each query."""


@cache
def _spellings(key: str) -> tuple[str, str]:
    return key, re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", key)


def _get(value: Any, key: str) -> Any:
    camel, snake = _spellings(key)
    found = dig(value, camel)
    return dig(value, snake) if found is None else found


class _GeminiRequest(ApiRequest):
    provider = "google_genai"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        self.model, _, self._method = unquote(url.path).rpartition("/")[2].rpartition(":")

    def attachment_in(self, block: Json) -> Attachment | None:
        source = _get(block, "inlineData") or _get(block, "fileData")
        if not (dig(source, "data") or _get(source, "fileUri")):
            return None
        mime_type = as_text(_get(source, "mimeType"))
        # Only a video's address comes without a type.
        kind = next((kind for kind in _MEDIA if (mime_type or "video").startswith(kind)), None)
        return Attachment(kind or "file", as_text(source.get("data")), mime_type)

    def _input_modalities(self) -> frozenset[str]:
        parts = [part for content in self.messages for part in as_dicts(dig(content, "parts"))]
        parts += [inner for part in parts for inner in as_dicts(dig(_get(part, "functionResponse"), "parts"))]
        kinds = {each.kind for each in map(self.attachment_in, parts) if each}
        # A document's pages are billed as images, and a video's sound as audio.
        rates = {"file": ("image",), "video": ("video", "audio")}
        return frozenset(f"input_{name}" for kind in kinds for name in rates.get(kind, (kind,)))


class GenerateContentRequest(_GeminiRequest):
    path = r"/(models|tunedModels|endpoints)/[^/]+(:|%3A)(generateContent|streamGenerateContent)$"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        model, config = self.model or "", _get(body, "generationConfig")
        self.streams = self._method == "streamGenerateContent"
        self.messages = as_list(body.get("contents"))
        extras = {key: _get(body, key) for key in ("systemInstruction", "tools", "toolConfig")}
        extras |= {key: _get(config, key) for key in _SCHEMA_KEYS}
        self.extras = pick(extras, *extras)
        self.continues = as_text(_get(body, "cachedContent") or _get(body, "continuationToken"))
        self.choices = as_count(_get(config, "candidateCount")) or 1
        self.tier = tier_name(_get(body, "serviceTier"))
        # By default a model may answer in any modality that it has.
        outputs = [str(name).lower() for name in as_list(_get(config, "responseModalities"))] or _MEDIA
        self.billed_as = self._input_modalities() | {f"output_{kind}" for kind in _MEDIA if kind in outputs}
        if self.continues:
            self.billed_as |= {"cache_audio_read", "cache_image_read"}
        self._fee_per_prompt = bool(_FEE_PER_PROMPT.match(model))
        tools = as_dicts(body.get("tools"))
        if any(_get(tool, key) is not None for tool in tools for key in _SEARCH_TOOLS):
            self.web_searches = 1 if self._fee_per_prompt else USUAL_SEARCHES
        configs = [key for key in _spellings("generationConfig") if body.get(key) is not None] or [
            "generationConfig"
        ]
        limits: list[KeyPath] = [*product(configs, _spellings("maxOutputTokens"))]
        thinking = product(configs, _spellings("thinkingConfig"), _spellings("thinkingBudget"))
        min_thinking = 512 if "flash-lite" in model else 1 if "flash" in model else 128
        self._use_limit(OutputLimit(body, limits, thinking=thinking, min_thinking=min_thinking))
        self._unfinished = self.choices
        self._queries: set[str] = set()
        self._counts: Json = {}
        self._usage_is_current = False

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        return cls(url, body) if isinstance(body.get("contents"), list | dict) else None

    def read(self, event: Json) -> None:
        counts = as_dict(event.get("usageMetadata"))
        traffic = (
            counts.get("trafficType") if str(counts.get("trafficType")).startswith("ON_DEMAND") else None
        )
        self._identify(
            event.get("responseId"), event.get("modelVersion"), counts.get("serviceTier") or traffic
        )
        for candidate in as_dicts(event.get("candidates")) or [event]:
            self._read_candidate(candidate)
        if error := event.get("error"):
            self.response.error = provider_error(event, error)
        if not self.streams or dig(event, "promptFeedback", "blockReason"):
            self._unfinished = 0
        if counts.get("promptTokenCount") or counts.get("candidatesTokenCount"):
            self._counts |= counts  # Each event has the totals so far.
            self._set_usage(extract_usage({"usageMetadata": self._counts}, "google"))
            self._usage_is_current = True
        if usage := self.response.usage:
            usage.web_searches = min(len(self._queries), 1) if self._fee_per_prompt else len(self._queries)
            self.response.usage_is_final = self._usage_is_current and self._unfinished <= 0

    def _read_candidate(self, candidate: Json) -> None:
        for part in as_dicts(dig(candidate, "content", "parts")):
            text, thought = (None, part.get("text")) if part.get("thought") else (part.get("text"), None)
            call = as_dict(part.get("functionCall"))
            self._add_tool_call(call.get("id"), call.get("name"))
            self._add_arguments(call.get("args"), whole=True)
            if self._add_output(
                text, thought, as_json(call.get("args")), dig(part, "executableCode", "code")
            ):
                self._usage_is_current = False
        self._queries.update(
            filter(as_text, as_list(dig(candidate, "groundingMetadata", "webSearchQueries")))
        )
        if reason := candidate.get("finishReason"):
            self._unfinished -= 1
            self.response.truncated |= reason == "MAX_TOKENS"


class EmbedContentRequest(_GeminiRequest):
    path = (
        r"/models/[^/]+(:|%3A)(embedContent|batchEmbedContents)$|/models/[^/]*embedding[^/]*(:|%3A)predict$"
    )
    embeds = True
    clampable = False

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        requests = as_dicts(body.get("requests") or body.get("instances") or body)
        self.messages = [each["content"] for each in requests if each.get("content")]
        self.extras = pick({"titles": [each["title"] for each in requests if each.get("title")]}, "titles")
        self.billed_as = self._input_modalities()

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        request = cls(url, body)
        return request if request.messages else None

    def read(self, event: Json) -> None:
        counts = as_dict(event.get("usageMetadata"))
        details = counts.get("promptTokensDetails") or counts.get("promptTokenDetails")
        usage = extract_usage({"usageMetadata": {**counts, "promptTokensDetails": details}}, "google")
        predictions = as_list(event.get("predictions"))
        tokens = sum(as_count(dig(each, "embeddings", "statistics", "token_count")) for each in predictions)
        self._set_usage(usage or Usage(tokens, 0))
