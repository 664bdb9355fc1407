"""Anthropic's Messages API."""

from tests.support.providers.formats.base import Rejected, WireFormat, pieces

_ERRORS = {
    400: "invalid_request",
    401: "authentication",
    404: "not_found",
    429: "rate_limit",
    529: "overloaded",
}


class MessagesFormat(WireFormat):
    path = r"/v1/messages"
    prompt_keys = ("messages", "system", "tools", "output_config")

    @property
    def limit(self):
        return self.body.get("max_tokens")

    def validate(self):
        super().validate()
        if self.limit is None:
            raise Rejected("max_tokens: Field required")
        for key in ("stream_options", "max_completion_tokens"):
            if key in self.body:
                raise Rejected(f"{key}: Extra inputs are not permitted")
        validate_thinking(self.body.get("thinking"), self.limit)

    def response(self, answer):
        content = [{"type": "text", "text": answer.text}] if answer.text else []
        if answer.tool:
            call = {"id": f"toolu_{answer.id}", "name": answer.tool, "input": answer.parsed_arguments}
            content.append({"type": "tool_use", **call})
        counts = {
            "input_tokens": answer.uncached,
            "cache_read_input_tokens": answer.reply.cache_read,
            "cache_creation_input_tokens": answer.written,
            "cache_creation": {
                "ephemeral_5m_input_tokens": answer.reply.cache_write,
                "ephemeral_1h_input_tokens": answer.reply.cache_write_1h,
            },
            "output_tokens": answer.output,
        }
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": content,
            "stop_reason": answer.stop_reason("end_turn", "max_tokens", "tool_use"),
            "stop_sequence": None,
            **answer.usage("usage", counts),
            **answer.reply.extra,
        }

    def events(self, answer):
        final = self.response(answer)
        started = final | {"content": [], "stop_reason": None}
        ended = {
            "type": "message_delta",
            "delta": {"stop_reason": final["stop_reason"], "stop_sequence": None},
        }
        if usage := final.get("usage"):
            # The last event repeats the input's counts, but not their split by lifetime.
            started["usage"] = usage | {"output_tokens": 1}
            ended["usage"] = {key: value for key, value in usage.items() if key != "cache_creation"}
        yield {"type": "message_start", "message": started}
        for index, block in enumerate(final["content"]):
            if block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": p} for p in pieces(answer.text)]
            else:
                empty = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces(answer.arguments)]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield ended
        yield {"type": "message_stop"}

    def error(self, status, message):
        return {"type": "error", "error": {"type": f"{_ERRORS.get(status, 'api')}_error", "message": message}}


def validate_thinking(thinking, max_tokens):
    if not thinking or thinking.get("type") != "enabled":
        return
    if thinking.get("budget_tokens", 0) < 1024:
        raise Rejected("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
    if max_tokens is not None and thinking["budget_tokens"] >= max_tokens:
        raise Rejected("`max_tokens` must be greater than `thinking.budget_tokens`.")
