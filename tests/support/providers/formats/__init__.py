"""The APIs that the mock serves. A new one is a `WireFormat` and a line here."""

from tests.support.providers.formats.anthropic_messages import MessagesFormat
from tests.support.providers.formats.azure import AzureChatFormat, AzureEmbeddingsFormat
from tests.support.providers.formats.bedrock_converse import ConverseFormat
from tests.support.providers.formats.bedrock_invoke import InvokeModelFormat
from tests.support.providers.formats.gemini import EmbedContentFormat, GenerateContentFormat
from tests.support.providers.formats.mistral import MistralFormat
from tests.support.providers.formats.ollama_chat import OllamaChatFormat
from tests.support.providers.formats.openai_chat import ChatFormat
from tests.support.providers.formats.openai_embeddings import EmbeddingsFormat
from tests.support.providers.formats.openai_responses import ResponsesFormat

FORMATS = (
    ChatFormat,
    ResponsesFormat,
    EmbeddingsFormat,
    AzureChatFormat,
    AzureEmbeddingsFormat,
    MistralFormat,
    MessagesFormat,
    GenerateContentFormat,
    EmbedContentFormat,
    ConverseFormat,
    InvokeModelFormat,
    OllamaChatFormat,
)
