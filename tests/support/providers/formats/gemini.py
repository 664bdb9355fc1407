"""Gemini's generateContent, streamGenerateContent, embedContent and batchEmbedContents."""

import json

from tests.support.providers.formats.base import Rejected, WireFormat, count_tokens, pieces
from tests.support.providers.formats.openai_embeddings import VECTOR

_STATUSES = {
    400: "INVALID_ARGUMENT",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


class _GeminiFormat(WireFormat):
    @property
    def model(self):
        return self.match["model"]

    def error(self, status, message):
        return {"error": {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}}


class GenerateContentFormat(_GeminiFormat):
    path = r"/v1(beta)?/models/(?P<model>[^:]+):(generateContent|(?P<stream>streamGenerateContent))"
    prompt_keys = ("contents", "systemInstruction", "tools", "generationConfig")

    @property
    def streams(self):
        return bool(self.match["stream"])

    @property
    def limit(self):
        return self.body.get("generationConfig", {}).get("maxOutputTokens")

    @property
    def choices(self):
        return self.body.get("generationConfig", {}).get("candidateCount") or 1

    def validate(self):
        super().validate()
        known = {*self.prompt_keys, "toolConfig", "safetySettings", "cachedContent", "serviceTier"}
        if unknown := self.body.keys() - known:
            raise Rejected(f"Invalid JSON payload received. Unknown names {sorted(unknown)}.")

    def response(self, answer):
        return self._chunk(answer, _parts(answer, [answer.text] if answer.text else []), last=True)

    def events(self, answer):
        parts = _parts(answer, pieces(answer.text)) or [{"text": ""}]
        for number, part in enumerate(parts, 1):
            yield self._chunk(answer, [part], last=number == len(parts), share=number / len(parts))

    def frame(self, event):
        return f"data: {json.dumps(event)}\r\n\r\n".encode()

    def _chunk(self, answer, parts, *, last, share=1):
        """Each has the running totals. Reasoning is reported outside the candidates' count."""
        candidate = {"content": {"role": "model", "parts": parts}}
        if last:
            candidate["finishReason"] = answer.stop_reason("STOP", "MAX_TOKENS", "STOP")
        visible = round((answer.output - answer.reasoning) * share)
        counts = {
            "promptTokenCount": answer.input,
            "cachedContentTokenCount": answer.reply.cache_read,
            "candidatesTokenCount": visible,
            "thoughtsTokenCount": answer.reasoning,
            "totalTokenCount": answer.input + visible + answer.reasoning,
        }
        return {
            "candidates": [candidate | {"index": index} for index in range(self.choices)],
            **answer.usage("usageMetadata", {key: count for key, count in counts.items() if count}),
            "modelVersion": answer.model,
            "responseId": answer.id,
            **answer.reply.extra,
        }


class EmbedContentFormat(_GeminiFormat):
    path = r"/v1(beta)?/models/(?P<model>[^:]+):(embedContent|batchEmbedContents)"
    choices = 0

    def input_tokens(self):
        return count_tokens(
            [request["content"]["parts"] for request in self.body.get("requests", [self.body])]
        )

    def response(self, answer):
        usage = answer.usage("usageMetadata", {"promptTokenCount": answer.input})
        if "requests" in self.body:
            return {"embeddings": [{"values": VECTOR} for _ in self.body["requests"]]} | usage
        return {"embedding": {"values": VECTOR}} | usage


def _parts(answer, texts):
    """A function call is sent whole or not at all."""
    parts = [{"text": text} for text in texts]
    if answer.tool and not answer.truncated:
        parts.append({"functionCall": {"name": answer.tool, "args": answer.parsed_arguments}})
    return parts
