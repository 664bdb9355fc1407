"""The OpenAI SDK."""

from functools import cached_property

from tests.support.providers.clients.base import (
    API_KEY,
    AZURE_DEPLOYMENT,
    AZURE_VERSION,
    SdkClient,
    StreamingSdkClient,
    chat_text,
    user,
)


class OpenAIConnection:
    model = "gpt-4o"
    sdk_class = "OpenAI"

    @cached_property
    def sync_sdk(self):
        return self._connect(self.sdk_class)

    @cached_property
    def async_sdk(self):
        return self._connect(f"Async{self.sdk_class}")

    async def aclose(self):
        await self.async_sdk.close()

    def address(self):
        return {"base_url": f"{self.url}/v1"}

    def _connect(self, name):
        import openai

        return getattr(openai, name)(
            api_key=API_KEY, max_retries=self.retries, timeout=self.timeout, **self.address()
        )


class OpenAIChat(OpenAIConnection, StreamingSdkClient):
    name = "OpenAI SDK, chat completions"
    text = staticmethod(chat_text)
    deployment = None

    def send(self, sdk, prompt, stream):
        return sdk.chat.completions.create(
            model=self.deployment or self.model,
            messages=user(prompt),
            stream=stream,
            **self.limit("max_completion_tokens"),
        )


class OpenAIAzure(OpenAIChat):
    name = "OpenAI SDK, Azure"
    sdk_class = "AzureOpenAI"
    deployment = AZURE_DEPLOYMENT

    def address(self):
        return {"azure_endpoint": self.url, "api_version": AZURE_VERSION}


class OpenAIResponses(OpenAIConnection, StreamingSdkClient):
    name = "OpenAI SDK, Responses"

    def send(self, sdk, prompt, stream):
        return sdk.responses.create(
            model=self.model, input=prompt, stream=stream, **self.limit("max_output_tokens")
        )

    def text(self, item):
        if item.get("type") == "response.output_text.delta":
            return item["delta"]
        return "".join(
            part["text"] for output in item.get("output", []) for part in output.get("content", [])
        )


class OpenAIEmbed(OpenAIConnection, SdkClient):
    name = "OpenAI SDK, embeddings"
    model = "text-embedding-3-large"
    embeds = True

    def send(self, sdk, texts, stream):
        return sdk.embeddings.create(model=self.model, input=texts)
