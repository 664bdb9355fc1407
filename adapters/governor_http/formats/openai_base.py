"""What OpenAI's APIs have in common, on OpenAI, Azure and compatible servers."""

import re
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote

from governor.adapter import Usage
from governor_http.formats.base import ApiRequest, Json, tier_name
from governor_http.formats.values import as_count, as_list, as_text, dig

_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)/")
_AZURE_HOSTS = (".azure.com", ".azure.us", ".azure.cn", ".azure-api.net")
_OPENAI_MODEL = re.compile(r"(ft:)?(gpt-(?!oss)|chatgpt-|o\d|davinci-|babbage-)")


class OpenAIRequest(ApiRequest):
    provider = "openai"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        self.model = model_in(url, body)
        self.streams = body.get("stream") is True
        self.tier = tier_name(body.get("service_tier"))
        self._host = url.hostname or ""
        if self._host.endswith(_AZURE_HOSTS) or _DEPLOYMENT.search(url.path):
            self.provider = "azure"

    def _is_openai(self) -> bool:
        """Whether OpenAI's own rules apply, and not those of a compatible server."""
        if self.provider == "azure":
            return not self.url.path.startswith("/models/")  # Azure's API for other makers' models
        return self._host.endswith("api.openai.com") or bool(_OPENAI_MODEL.match(self.model or ""))

    def _is_old_azure(self) -> bool:
        """Whether the API would refuse `max_completion_tokens` and `stream_options`."""
        if self.provider != "azure":
            return False
        version = parse_qs(self.url.query).get("api-version", ["v1"])[0]
        return version < "2024-09" or bool(self.body.get("data_sources"))

    def _use_prompts(self, value: Any) -> int:
        """Take the input from a text, a list of token ids, or a list of either. Returns how many there are."""
        prompts = [value] if isinstance(dig(value, 0), int) else as_list(value)
        self.messages = [prompt for prompt in prompts if not isinstance(dig(prompt, 0), int)]
        self.input_tokens = sum(len(prompt) for prompt in prompts if isinstance(dig(prompt, 0), int))
        return len(prompts)


def model_in(url: SplitResult, body: Json) -> str | None:
    """The model that the body names, or else the Azure deployment."""
    deployment = _DEPLOYMENT.search(url.path)
    return as_text(body.get("model")) or (unquote(deployment[1]) if deployment else None)


def add_uncounted(usage: Usage, total: Any) -> int:
    """Add the tokens that only the total includes, and return those that are output.

    They are reasoning on xAI and Gemini, and cached input on some gateways.
    """
    missing = max(as_count(total) - usage.input - usage.output, 0)
    if missing == usage.cache_read + usage.cache_write != usage.reasoning:
        usage.input += missing
        return 0
    usage.output += missing
    usage.reasoning = max(usage.reasoning, missing)
    return missing
