"""Bedrock's InvokeModel and InvokeModelWithResponseStream, with Anthropic's body."""

import json
from base64 import b64encode

from tests.support.providers.formats.anthropic_messages import MessagesFormat
from tests.support.providers.formats.aws import BedrockFormat
from tests.support.providers.formats.base import Rejected


class InvokeModelFormat(BedrockFormat, MessagesFormat):
    path = r"/model/(?P<model>[^/]+)/invoke(?P<stream>-with-response-stream)?"

    def validate(self):
        super().validate()
        if "anthropic_version" not in self.body:
            raise Rejected("anthropic_version: Field required")
        for key in ("model", "stream"):
            if key in self.body:
                raise Rejected(f"{key}: Extra inputs are not permitted")

    def headers(self, answer):
        if self.streams:
            return {"X-Amzn-Bedrock-Content-Type": "application/json"}
        return {
            "X-Amzn-Bedrock-Input-Token-Count": answer.uncached,
            "X-Amzn-Bedrock-Output-Token-Count": answer.output,
            "X-Amzn-Bedrock-Cache-Read-Input-Token-Count": answer.reply.cache_read,
            "X-Amzn-Bedrock-Cache-Write-Input-Token-Count": answer.written,
        }

    def events(self, answer):
        *events, last = super().events(answer)
        last["amazon-bedrock-invocationMetrics"] = {
            "inputTokenCount": answer.uncached,
            "outputTokenCount": answer.output,
            "cacheReadInputTokenCount": answer.reply.cache_read,
            "cacheWriteInputTokenCount": answer.written,
            "invocationLatency": 1,
            "firstByteLatency": 1,
        }
        return [
            {"chunk": {"bytes": b64encode(json.dumps(event).encode()).decode()}} for event in [*events, last]
        ]
