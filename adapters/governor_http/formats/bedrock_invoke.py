"""Amazon Bedrock's InvokeModel API, whose bodies are in the format of each model's maker."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any, Self
from urllib.parse import SplitResult

from governor.adapter import Attachment, Usage
from governor_http.formats.anthropic import MessagesRequest
from governor_http.formats.base import ApiRequest, Json
from governor_http.formats.bedrock_converse import ConverseRequest, exception_in, model_id_in
from governor_http.formats.limits import KeyPath, OutputLimit
from governor_http.formats.openai_chat import ChatCompletionsRequest
from governor_http.formats.values import as_count, as_dict, as_dicts, as_list, as_text, dig, has_roles, pick

_PATH = r"/model/.+/invoke(-with-response-stream)?$"
_MODEL_ID = re.compile(r"arn:[^:]*:bedrock:|[a-z][a-z0-9-]*\.[a-z]")
_COUNT_HEADERS = ("input", "output", "cache-read-input", "cache-write-input")
_COUNT_METRICS = ("input", "output", "cacheReadInput", "cacheWriteInput")
_LIMITS: dict[str, tuple[KeyPath, int | None]] = {
    "meta.": (("max_gen_len",), 512),
    "amazon.titan-t": (("textGenerationConfig", "maxTokenCount"), 512),
    "anthropic.": (("max_tokens_to_sample",), None),
    "mistral.": (("max_tokens",), None),
    "cohere.command": (("max_tokens",), None),
    "deepseek.": (("max_tokens",), None),
    "ai21.j2": (("maxTokens",), None),
}
"""By a part of the model's id: where its limit is, and the limit that applies without one."""
_INPUT_KEYS = ("prompt", "inputText", "texts", "inputs", "chat_history", "message")
_CHOICE_KEYS = ("outputs", "results", "generations", "choices")
_TEXT_KEYS = ("generation", "outputText", "completion", "text")
_STOP_KEYS = ("stop_reason", "completionReason", "finish_reason")


class _InvokeRequest(ApiRequest):
    """Bedrock's part of an invocation. It comes before the body's format in a list of base classes."""

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        self.provider, self.model = "amazon_bedrock", model_id_in(url)
        self.streams = url.path.endswith("-stream")
        self._metered: Usage | None = None

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        model = model_id_in(url)
        return cls(url, body) if _MODEL_ID.match(model) and cls._accepts(model, body) else None

    @staticmethod
    def _accepts(model: str, body: Json) -> bool:
        return True

    def request_usage(self) -> bool:
        return False

    def read_headers(self, headers: Mapping[str, str]) -> None:
        self._meter([headers.get(f"x-amzn-bedrock-{name}-token-count") for name in _COUNT_HEADERS])

    def read(self, event: Json) -> None:
        if error := exception_in(event):
            self.response.error = error
            return
        payload = _decode(event["chunk"]) if "chunk" in event else event
        self._read_payload(payload)
        # A reply names the maker's model, which says less about the price than Bedrock's id does.
        if not re.search(r":(application-inference-profile|provisioned-model)/", self.model or ""):
            self.response.model = None
        metrics = as_dict(payload.get("amazon-bedrock-invocationMetrics"))
        self._meter([metrics.get(f"{name}TokenCount") for name in _COUNT_METRICS])

    def _read_payload(self, event: Json) -> None:
        raise NotImplementedError

    def _meter(self, counts: list[Any]) -> None:
        """Use Bedrock's own counts, unless the body has final ones, which have more detail."""
        tokens_in, tokens_out, read, written = map(as_count, counts)
        if tokens_in or tokens_out:
            self._metered = Usage(
                tokens_in + read + written, tokens_out, cache_read=read, cache_write=written
            )
        if not self.response.usage_is_final:
            self._set_usage(self._metered)


def _decode(chunk: Any) -> Json:
    try:
        return as_dict(json.loads(base64.b64decode(as_text(dig(chunk, "bytes")) or "")))
    except ValueError:
        return {}


class InvokeAnthropicRequest(_InvokeRequest, MessagesRequest):
    path = _PATH
    _read_payload = MessagesRequest.read

    @staticmethod
    def _accepts(model: str, body: Json) -> bool:
        return "anthropic_version" in body and has_roles(body.get("messages"))


class InvokeNovaRequest(_InvokeRequest, ConverseRequest):
    path = _PATH
    _read_payload = ConverseRequest.read

    @staticmethod
    def _accepts(model: str, body: Json) -> bool:
        is_nova = "amazon." in model or "inferenceConfig" in body or "schemaVersion" in body
        return is_nova and has_roles(body.get("messages"))


class InvokeChatRequest(_InvokeRequest, ChatCompletionsRequest):
    path = _PATH
    _read_payload = ChatCompletionsRequest.read

    @staticmethod
    def _accepts(model: str, body: Json) -> bool:
        return has_roles(body.get("messages"))


class InvokeModelRequest(_InvokeRequest):
    """Any other body: a prompt, or texts to embed."""

    path = _PATH

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        model = self.model or ""
        self.embeds = "embed" in model
        self.messages = [item for key in _INPUT_KEYS for item in as_list(body.get(key))] or [body]
        if images := as_list(body.get("inputImage") or body.get("images")):
            self.messages = [
                *(each for each in self.messages if each is not body),
                *({"image": each} for each in images),
            ]
        self.extras = pick(body, "preamble", "documents", "tools", "tool_results")
        self.choices = as_count(body.get("num_generations") or body.get("numResults")) or 1
        known = [limit for part, limit in _LIMITS.items() if part in model]
        known += [limit for limit in _LIMITS.values() if dig(body, *limit[0]) is not None]
        self.clampable = bool(known) and not self.embeds
        if self.clampable:
            self._use_limit(OutputLimit(body, [path for path, _ in known], default=known[0][1]))

    @staticmethod
    def _accepts(model: str, body: Json) -> bool:
        return "embed" in model or any(key in body for key in _INPUT_KEYS)

    def attachment_in(self, block: Json) -> Attachment | None:
        data = as_text(block.get("image") or dig(block, "image_url", "url"))
        return Attachment("image", data) if data else None

    def _read_payload(self, event: Json) -> None:
        if self.embeds:
            self._set_usage(Usage(as_count(event.get("inputTextTokenCount")), 0))
            return
        for choice in [each for key in _CHOICE_KEYS for each in as_dicts(event.get(key))] or [event]:
            self._add_output(next(filter(None, map(choice.get, _TEXT_KEYS)), None))
            reasons = {str(choice.get(key)).lower() for key in _STOP_KEYS}
            self.response.truncated |= not reasons.isdisjoint(("length", "max_tokens"))
