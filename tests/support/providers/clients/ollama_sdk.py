"""Ollama's library."""

from functools import cached_property

from tests.support.providers.clients.base import StreamingSdkClient, user


class OllamaChat(StreamingSdkClient):
    name = "ollama"
    model = "llama3.2"
    retrying_modes = ()

    @cached_property
    def sync_sdk(self):
        import ollama

        return ollama.Client(self.url, timeout=self.timeout)

    @cached_property
    def async_sdk(self):
        import ollama

        return ollama.AsyncClient(self.url, timeout=self.timeout)

    async def aclose(self):
        await self.async_sdk.close()

    def send(self, sdk, prompt, stream):
        return sdk.chat(self.model, user(prompt), stream=stream, options=self.limit("num_predict") or None)

    def text(self, item):
        return item["message"]["content"]
