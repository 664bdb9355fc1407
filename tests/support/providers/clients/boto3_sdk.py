"""boto3, which has no async client."""

import json
from functools import cached_property

from tests.support.providers.clients.base import (
    BEDROCK_MODEL,
    PROMPT,
    REQUIRED_LIMIT,
    Client,
    Result,
    anthropic_text,
    user,
)
from tests.support.providers.formats.aws import ACCESS_KEY, REGION, SECRET_KEY


def bedrock_client(client, service="bedrock-runtime"):
    """A boto3 client with the address, retries and timeout of a `Client`."""
    import boto3
    from botocore.config import Config

    retries = {"mode": "standard", "total_max_attempts": client.retries + 1}
    return boto3.client(
        service,
        endpoint_url=client.url,
        region_name=REGION,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
        config=Config(retries=retries, read_timeout=client.timeout),
    )


class _Boto3Client(Client):
    model = BEDROCK_MODEL
    sdk = cached_property(bedrock_client)


class Boto3Converse(_Boto3Client):
    name = "boto3, Converse"

    def invoke(self, prompt=PROMPT):
        response = self.sdk.converse(**self._request(prompt))
        return Result(anthropic_text(response["output"]["message"]), [response])

    def stream(self, prompt=PROMPT):
        events = list(self.sdk.converse_stream(**self._request(prompt))["stream"])
        return Result("".join(anthropic_text(event.get("contentBlockDelta", {})) for event in events), events)

    def _request(self, prompt):
        config = {"inferenceConfig": self.limit("maxTokens")} if self.max_tokens else {}
        return {"modelId": self.model, "messages": user([{"text": prompt}]), **config}


class Boto3InvokeModel(_Boto3Client):
    name = "boto3, InvokeModel"

    def invoke(self, prompt=PROMPT):
        message = json.load(self.sdk.invoke_model(**self._request(prompt))["body"])
        return Result(anthropic_text(message), [message])

    def stream(self, prompt=PROMPT):
        stream = self.sdk.invoke_model_with_response_stream(**self._request(prompt))["body"]
        events = [json.loads(event["chunk"]["bytes"]) for event in stream]
        return Result("".join(map(anthropic_text, events)), events)

    def _request(self, prompt):
        limit = self.max_tokens or REQUIRED_LIMIT
        body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": limit, "messages": user(prompt)}
        return {"modelId": self.model, "body": json.dumps(body)}
