"""LangChain's models."""

from functools import cached_property

from tests.support.providers.clients.base import (
    API_KEY,
    AZURE_DEPLOYMENT,
    AZURE_VERSION,
    BEDROCK_MODEL,
    DOCUMENTS,
    PROMPT,
    REQUIRED_LIMIT,
    Client,
    Result,
)
from tests.support.providers.clients.boto3_sdk import bedrock_client


class _ChatClient(Client):
    """A subclass has `build(**fields)`, which returns the bare model with any further fields."""

    wrappable = True

    @cached_property
    def chat(self):
        return self.wrap(self.build())

    def invoke(self, prompt=PROMPT):
        return _result([self.chat.invoke(prompt)])

    def stream(self, prompt=PROMPT):
        return _result(list(self.chat.stream(prompt)))

    async def ainvoke(self, prompt=PROMPT):
        return _result([await self.chat.ainvoke(prompt)])

    async def astream(self, prompt=PROMPT):
        return _result([chunk async for chunk in self.chat.astream(prompt)])

    def options(self):
        return {
            "api_key": API_KEY,
            "max_retries": self.retries,
            "timeout": self.timeout,
            **self.limit("max_tokens"),
        }


class LangChainOpenAI(_ChatClient):
    name = "ChatOpenAI"
    model = "gpt-4o"

    def build(self, **fields):
        from langchain_openai import ChatOpenAI

        return ChatOpenAI(**{"model": self.model, "base_url": f"{self.url}/v1"} | self.options() | fields)


class LangChainResponses(LangChainOpenAI):
    name = "ChatOpenAI, Responses"

    def build(self, **fields):
        return super().build(use_responses_api=True, **fields)


class LangChainAzure(_ChatClient):
    name = "AzureChatOpenAI"
    model = "gpt-4o"

    def build(self, **fields):
        from langchain_openai import AzureChatOpenAI

        address = {
            "azure_endpoint": self.url,
            "azure_deployment": AZURE_DEPLOYMENT,
            "api_version": AZURE_VERSION,
        }
        return AzureChatOpenAI(**{"model": self.model} | address | self.options() | fields)


class LangChainAnthropic(_ChatClient):
    name = "ChatAnthropic"
    model = "claude-sonnet-4-6"

    def build(self, **fields):
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(**{"model": self.model, "base_url": self.url} | self.options() | fields)


class LangChainGemini(_ChatClient):
    name = "ChatGoogleGenerativeAI"
    model = "gemini-3.5-flash"

    def build(self, **fields):
        from langchain_google_genai import ChatGoogleGenerativeAI

        options = self.options() | {"max_retries": self.retries + 1}  # It counts attempts.
        return ChatGoogleGenerativeAI(**{"model": self.model, "base_url": self.url} | options | fields)

    async def aclose(self):
        await self.chat.client.aio.aclose()


class LangChainConverse(_ChatClient):
    name = "ChatBedrockConverse"
    model = BEDROCK_MODEL

    def build(self, **fields):
        from langchain_aws import ChatBedrockConverse

        return ChatBedrockConverse(**self.options() | fields)

    def options(self):
        clients = {"client": bedrock_client(self), "bedrock_client": bedrock_client(self, "bedrock")}
        return {"model": self.model, "region_name": "us-east-1", **clients, **self.limit("max_tokens")}


class LangChainBedrock(LangChainConverse):
    name = "ChatBedrock"

    def build(self, **fields):
        from langchain_aws import ChatBedrock

        return ChatBedrock(**{"max_tokens": REQUIRED_LIMIT} | self.options() | fields)


class LangChainOllama(_ChatClient):
    name = "ChatOllama"
    model = "llama3.2"
    retrying_modes = ()

    def build(self, **fields):
        from langchain_ollama import ChatOllama

        options = {"client_kwargs": {"timeout": self.timeout}, **self.limit("num_predict")}
        return ChatOllama(**{"model": self.model, "base_url": self.url} | options | fields)


class LangChainMistral(_ChatClient):
    name = "ChatMistralAI"
    model = "mistral-large-2411"
    retrying_modes = ("invoke", "ainvoke")

    def build(self, **fields):
        from langchain_mistralai import ChatMistralAI

        options = self.options() | {"max_retries": self.retries + 1}  # It counts attempts.
        return ChatMistralAI(**{"model": self.model, "base_url": f"{self.url}/mistral/v1"} | options | fields)


class LangChainEmbeddings(Client):
    name = "OpenAIEmbeddings"
    model = "text-embedding-3-large"
    embeds = True

    @cached_property
    def embeddings(self):
        from langchain_openai import OpenAIEmbeddings

        options = {"api_key": API_KEY, "max_retries": self.retries, "timeout": self.timeout}
        return OpenAIEmbeddings(model=self.model, base_url=f"{self.url}/v1", **options)

    def invoke(self, texts=DOCUMENTS):
        return Result("", self.embeddings.embed_documents(texts))

    async def ainvoke(self, texts=DOCUMENTS):
        return Result("", await self.embeddings.aembed_documents(texts))


def _result(messages):
    data = [message.model_dump(exclude={"id"}) for message in messages]  # LangChain makes up random ids.
    return Result("".join(message.text for message in messages), data)
