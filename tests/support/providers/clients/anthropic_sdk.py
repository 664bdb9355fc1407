"""The Anthropic SDK."""

from functools import cached_property

from tests.support.providers.clients.base import (
    API_KEY,
    BEDROCK_MODEL,
    REQUIRED_LIMIT,
    StreamingSdkClient,
    anthropic_text,
    user,
)
from tests.support.providers.formats.aws import ACCESS_KEY, REGION, SECRET_KEY


class AnthropicMessages(StreamingSdkClient):
    name = "Anthropic SDK"
    model = "claude-sonnet-4-6"
    sdk_class = "Anthropic"
    text = staticmethod(anthropic_text)

    @cached_property
    def sync_sdk(self):
        return self._connect(self.sdk_class)

    @cached_property
    def async_sdk(self):
        return self._connect(f"Async{self.sdk_class}")

    async def aclose(self):
        await self.async_sdk.close()

    def credentials(self):
        return {"api_key": API_KEY}

    def send(self, sdk, prompt, stream):
        limit = self.max_tokens or REQUIRED_LIMIT
        return sdk.messages.create(model=self.model, messages=user(prompt), max_tokens=limit, stream=stream)

    def _connect(self, name):
        import anthropic

        options = {"base_url": self.url, "max_retries": self.retries, "timeout": self.timeout}
        return getattr(anthropic, name)(**options, **self.credentials())


class AnthropicOnBedrock(AnthropicMessages):
    name = "Anthropic SDK, Bedrock"
    model = BEDROCK_MODEL
    sdk_class = "AnthropicBedrock"

    def credentials(self):
        return {"aws_access_key": ACCESS_KEY, "aws_secret_key": SECRET_KEY, "aws_region": REGION}
