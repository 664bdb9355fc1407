"""Bedrock's Converse and ConverseStream. Their responses name no model."""

from tests.support.providers.formats.anthropic_messages import validate_thinking
from tests.support.providers.formats.aws import BedrockFormat
from tests.support.providers.formats.base import pieces


class ConverseFormat(BedrockFormat):
    path = r"/model/(?P<model>[^/]+)/converse(?P<stream>-stream)?"
    prompt_keys = ("messages", "system", "toolConfig", "outputConfig")

    @property
    def limit(self):
        return self.body.get("inferenceConfig", {}).get("maxTokens")

    def validate(self):
        super().validate()
        validate_thinking(self.body.get("additionalModelRequestFields", {}).get("thinking"), self.limit)

    def response(self, answer):
        content = [{"text": answer.text}] if answer.text else []
        if answer.tool:
            content.append({"toolUse": _tool_use(answer) | {"input": answer.parsed_arguments}})
        return (
            {"output": {"message": {"role": "assistant", "content": content}}}
            | _stop(answer)
            | _metadata(answer)
        )

    def events(self, answer):
        yield {"messageStart": {"role": "assistant"}}
        if answer.text:
            yield from _block(0, [{"text": piece} for piece in pieces(answer.text)])
        if answer.tool:
            index = 1 if answer.text else 0
            yield {"contentBlockStart": {"contentBlockIndex": index, "start": {"toolUse": _tool_use(answer)}}}
            yield from _block(index, [{"toolUse": {"input": piece}} for piece in pieces(answer.arguments)])
        yield {"messageStop": _stop(answer)}
        yield {"metadata": _metadata(answer)}


def _block(index, deltas):
    yield from ({"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}} for delta in deltas)
    yield {"contentBlockStop": {"contentBlockIndex": index}}


def _tool_use(answer):
    return {"toolUseId": f"tooluse_{answer.id}", "name": answer.tool}


def _stop(answer):
    return {"stopReason": answer.stop_reason("end_turn", "max_tokens", "tool_use")}


def _metadata(answer):
    counts = {
        "inputTokens": answer.uncached,
        "outputTokens": answer.output,
        "totalTokens": answer.input + answer.output,
        "cacheReadInputTokens": answer.reply.cache_read,
        "cacheWriteInputTokens": answer.written,
    }
    if answer.written:
        writes = {"1h": answer.reply.cache_write_1h, "5m": answer.reply.cache_write}
        counts["cacheDetails"] = [
            {"ttl": ttl, "inputTokens": count} for ttl, count in writes.items() if count
        ]
    return answer.usage("usage", counts) | {"metrics": {"latencyMs": 1}} | answer.reply.extra
