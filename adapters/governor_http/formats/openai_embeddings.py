"""OpenAI's embeddings API."""

from typing import Self
from urllib.parse import SplitResult

from governor.adapter import Usage, extract_usage
from governor_http.formats.base import Json
from governor_http.formats.errors import provider_error
from governor_http.formats.openai_base import OpenAIRequest, model_in
from governor_http.formats.values import as_count, dig


class EmbeddingsRequest(OpenAIRequest):
    path = r"/embeddings/?$"
    embeds = True
    clampable = False

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        self._use_prompts(body.get("input"))

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        return cls(url, body) if model_in(url, body) and isinstance(body.get("input"), str | list) else None

    def read(self, event: Json) -> None:
        self._identify(event.get("id"), event.get("model"))
        total = as_count(dig(event, "usage", "total_tokens"))  # all that Voyage reports
        self._set_usage(extract_usage(event, "openai", "embeddings") or Usage(total, 0))
        if error := event.get("error"):
            self.response.error = provider_error(event, error)
