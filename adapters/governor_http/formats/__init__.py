"""The providers' APIs. A new one is an `ApiRequest` and a line here."""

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
