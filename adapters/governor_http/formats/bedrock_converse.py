"""Amazon Bedrock's Converse API, and what all of Bedrock's APIs share."""

import re
from typing import Any, Literal, Self
from urllib.parse import SplitResult, unquote

from governor.adapter import Attachment, extract_usage
from governor_http.formats.anthropic import MIN_THINKING_TOKENS
from governor_http.formats.base import ApiRequest, Json, ProviderError, tier_name
from governor_http.formats.cache_markers import CacheMarkers
from governor_http.formats.errors import provider_error
from governor_http.formats.limits import KeyPath, OutputLimit
from governor_http.formats.values import as_dict, as_dicts, as_json, as_list, as_text, dig, has_roles, pick

_MODEL_FIELDS = "additionalModelRequestFields"
_LIMITS: list[KeyPath] = [
    ("inferenceConfig", "maxTokens"),
    ("inferenceConfig", "max_new_tokens"),  # Nova's own body
    (_MODEL_FIELDS, "max_tokens"),
]
_THINKING = [(_MODEL_FIELDS, key, "budget_tokens") for key in ("thinking", "reasoning_config")]
_KINDS: dict[str, Literal["image", "file", "audio", "video"]] = {
    "image": "image",
    "document": "file",
    "audio": "audio",
    "video": "video",
}
_DOCUMENT_TYPES = {
    "pdf": "application/pdf",
    "txt": "text/plain",
    "md": "text/markdown",
    "csv": "text/csv",
    "html": "text/html",
}


def model_id_in(url: SplitResult) -> str:
    """The model id or ARN in the path of a request to Bedrock."""
    return unquote(url.path.partition("/model/")[2].rpartition("/")[0])


def exception_in(event: Json) -> ProviderError | None:
    """The error that an event of a stream is, if it is one."""
    if event.keys() == {"error"}:
        return provider_error(event, event["error"])
    name = next((key for key in event if key.endswith("Exception")), None)
    return provider_error(event, event[name], name) if name else None


class ConverseRequest(ApiRequest):
    path = r"/model/.+/converse(-stream)?$"
    provider = "amazon_bedrock"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        self.model, self.streams = model_id_in(url), url.path.endswith("-stream")
        markers = CacheMarkers()
        self.messages = markers.strip(as_list(body.get("messages")))
        extras = pick(body, "system", "toolConfig", "outputConfig", "promptVariables")
        markers.strip(dig(body, "toolConfig", "tools"))
        extras |= pick(
            as_dict(body.get(_MODEL_FIELDS)), "tools", "output_config", "output_format", "response_format"
        )
        self.extras = {key: markers.strip(value) for key, value in extras.items()}
        self.billed_as = markers.billed_as
        self.tier = tier_name(dig(body, "serviceTier", "type"))
        # A stored prompt has its own settings, and refuses others.
        self.clampable = not re.match(r"arn:.*:prompt/", self.model)
        if self.clampable:
            self._use_limit(OutputLimit(body, _LIMITS, thinking=_THINKING, min_thinking=MIN_THINKING_TOKENS))

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        stored_prompt = ":prompt/" in model_id_in(url)
        return cls(url, body) if stored_prompt or has_roles(body.get("messages")) else None

    def attachment_in(self, block: Json) -> Attachment | None:
        for key, kind in _KINDS.items():
            source = as_dict(dig(block, key, "source"))
            if "bytes" in source or "s3Location" in source:
                data, encoding = source.get("bytes"), as_text(block[key].get("format"))
                mime_type = encoding and (
                    _DOCUMENT_TYPES.get(encoding) if kind == "file" else f"{kind}/{encoding}"
                )
                return Attachment(kind, data if isinstance(data, str | bytes) else None, mime_type)
        return None

    def read(self, event: Json) -> None:
        blocks = as_list(dig(event, "output", "message", "content"))
        for index, block in enumerate(as_dicts(blocks)):
            self._read_block(block, index)
        for kind, key in (("contentBlockStart", "start"), ("contentBlockDelta", "delta")):
            self._read_block(as_dict(dig(event, kind, key)), dig(event, kind, "contentBlockIndex"))
        reason = event.get("stopReason") or dig(event, "messageStop", "stopReason")
        self.response.truncated |= reason in ("max_tokens", "model_context_window_exceeded")
        self.response.error = exception_in(event) or self.response.error
        totals = as_dict(event.get("metadata")) or event
        routed_to = dig(totals, "trace", "promptRouter", "invokedModelId")
        self._identify(None, routed_to, dig(totals, "serviceTier", "type"))
        if counts := as_dict(totals.get("usage")):
            # Nova's own body ends the names of the cache's counts in TokenCount.
            counts = {key.replace("TokenCount", "Tokens"): value for key, value in counts.items()}
            self._set_usage(extract_usage({"usage": counts}, "aws"))

    def _read_block(self, block: dict[str, Any], index: object) -> None:
        call, reasoning = as_dict(block.get("toolUse")), block.get("reasoningContent")
        thought = dig(reasoning, "text") or dig(reasoning, "reasoningText", "text")
        self._add_output(block.get("text"), thought, as_json(call.get("input")))
        if call.get("type") != "server_tool_use":
            self._add_tool_call(call.get("toolUseId"), call.get("name"), index)
            self._add_arguments(call.get("input"), index)
