"""The providers' APIs. A new one is an `ApiRequest` and a line here."""

import re
from typing import Any
from urllib.parse import SplitResult

from governor_http.formats.anthropic import MessagesRequest
from governor_http.formats.base import ApiRequest
from governor_http.formats.bedrock_converse import ConverseRequest
from governor_http.formats.bedrock_invoke import (
    InvokeAnthropicRequest,
    InvokeChatRequest,
    InvokeModelRequest,
    InvokeNovaRequest,
)
from governor_http.formats.gemini import EmbedContentRequest, GenerateContentRequest
from governor_http.formats.ollama import OllamaRequest
from governor_http.formats.openai_chat import ChatCompletionsRequest, CompletionsRequest
from governor_http.formats.openai_embeddings import EmbeddingsRequest
from governor_http.formats.openai_responses import ResponsesRequest

FORMATS: tuple[type[ApiRequest], ...] = (
    ChatCompletionsRequest,
    ResponsesRequest,
    CompletionsRequest,
    EmbeddingsRequest,
    MessagesRequest,
    GenerateContentRequest,
    EmbedContentRequest,
    ConverseRequest,
    InvokeAnthropicRequest,
    InvokeNovaRequest,
    InvokeChatRequest,
    InvokeModelRequest,
    OllamaRequest,
)
"""Several may match one path. A request is in the first format that parses it."""

_ANY_PATH = re.compile("|".join(f"(?:{each.path})" for each in FORMATS))


def may_be_model_api(url: SplitResult) -> bool:
    return _ANY_PATH.search(url.path) is not None


def parse_request(url: SplitResult, body: Any) -> ApiRequest | None:
    matching = (each for each in FORMATS if isinstance(body, dict) and re.search(each.path, url.path))
    return next(filter(None, (each.parse(url, body) for each in matching)), None)
