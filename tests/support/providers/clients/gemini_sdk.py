"""The Gemini SDK. Its async client uses aiohttp."""

from functools import cached_property

from tests.support.providers.clients.base import API_KEY, SdkClient, StreamingSdkClient


class _GeminiConnection:
    @cached_property
    def sync_sdk(self):
        from google import genai

        options = {"base_url": self.url, "timeout": int(self.timeout * 1000)}
        retries = {"retry_options": {"attempts": self.retries + 1}}
        return genai.Client(api_key=API_KEY, vertexai=False, http_options=options | retries)

    @property
    def async_sdk(self):
        return self.sync_sdk.aio

    async def aclose(self):
        await self.async_sdk.aclose()

    def dump(self, item):
        return item.model_dump(exclude_none=True, exclude={"sdk_http_response"})


class GeminiGenerate(_GeminiConnection, StreamingSdkClient):
    name = "Gemini SDK"
    model = "gemini-3.5-flash"

    def send(self, sdk, prompt, stream):
        generate = sdk.models.generate_content_stream if stream else sdk.models.generate_content
        return generate(model=self.model, contents=prompt, config=self.limit("max_output_tokens") or None)

    def text(self, item):
        return "".join(part.get("text", "") for part in item["candidates"][0]["content"]["parts"])


class GeminiEmbed(_GeminiConnection, SdkClient):
    name = "Gemini SDK, embeddings"
    model = "gemini-embedding-001"
    embeds = True

    def send(self, sdk, texts, stream):
        return sdk.models.embed_content(model=self.model, contents=texts)
