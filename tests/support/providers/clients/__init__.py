"""The catalogue of real clients, by name. Each imports its library only when it is first used.

    def test_something(provider):
        client = CLIENTS["Anthropic SDK"](provider, retries=2)
        client.invoke().text                     # or stream(), await ainvoke(), await astream()
        call(client, "astream")                  # any mode, from sync code
        CLIENTS["ChatAnthropic"](provider).build(thinking=...)   # the bare LangChain model

`Client` describes the options and `Client.modes()` lists a client's modes. `sync_sdk` and `async_sdk` (boto3: `sdk`)
are the libraries' own clients, for other requests.
"""

import asyncio

from tests.support.providers.clients import (
    anthropic_sdk,
    boto3_sdk,
    frameworks,
    gemini_sdk,
    langchain_models,
    ollama_sdk,
    openai_sdk,
    plain_http,
)

CLIENTS = {
    client.name: client
    for client in (
        langchain_models.LangChainOpenAI,
        langchain_models.LangChainResponses,
        langchain_models.LangChainAzure,
        langchain_models.LangChainAnthropic,
        langchain_models.LangChainGemini,
        langchain_models.LangChainConverse,
        langchain_models.LangChainBedrock,
        langchain_models.LangChainOllama,
        langchain_models.LangChainMistral,
        langchain_models.LangChainEmbeddings,
        openai_sdk.OpenAIChat,
        openai_sdk.OpenAIResponses,
        openai_sdk.OpenAIEmbed,
        openai_sdk.OpenAIAzure,
        anthropic_sdk.AnthropicMessages,
        anthropic_sdk.AnthropicOnBedrock,
        gemini_sdk.GeminiGenerate,
        gemini_sdk.GeminiEmbed,
        boto3_sdk.Boto3Converse,
        boto3_sdk.Boto3InvokeModel,
        ollama_sdk.OllamaChat,
        frameworks.LlamaIndexLlm,
        frameworks.PydanticAgent,
        frameworks.OpenAIAgent,
        plain_http.HttpxPost,
        plain_http.RequestsPost,
        plain_http.AiohttpPost,
    )
}


def is_async(mode):
    return mode in ("ainvoke", "astream")


def call(client, mode, *args):
    """Makes one call from sync code. An async mode gets a new event loop, and closes the client."""
    method = getattr(client, mode)
    return run_and_close(client, method(*args)) if is_async(mode) else method(*args)


def run_and_close(client, coroutine):
    """Runs it on a new event loop, which sees the caller's context variables, and closes the client there."""

    async def main():
        try:
            return await coroutine
        finally:
            await client.aclose()

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(main())
