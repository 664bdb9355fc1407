"""OpenAI's chat completions."""

from tests.support.providers.formats.base import Rejected, WireFormat, pieces
from tests.support.providers.models import MODELS

CREATED = 1_700_000_000


class OpenAIFormat(WireFormat):
    def error(self, status, message):
        kind = "server_error" if status >= 500 else "invalid_request_error"
        code = "rate_limit_exceeded" if status == 429 else None
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class ChatFormat(OpenAIFormat):
    path = r"/v1/chat/completions"
    prompt_keys = ("messages", "tools", "response_format")

    @property
    def limit(self):
        limits = [self.body.get(key) for key in ("max_completion_tokens", "max_tokens")]
        return next((limit for limit in limits if limit is not None), None)

    @property
    def choices(self):
        return self.body.get("n") or 1

    def validate(self):
        super().validate()
        if MODELS[self.model].reasons and self.body.get("max_tokens") is not None:
            raise Rejected(
                "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
            )
        if self.body.get("stream_options") and not self.streams:
            raise Rejected("The 'stream_options' parameter is only allowed when 'stream' is enabled.")

    def response(self, answer):
        message = {"role": "assistant", "content": answer.text or (None if answer.tool else "")}
        if answer.tool:
            message["tool_calls"] = [_tool_call(answer, answer.arguments)]
        choices = self._choices(message=message, finish_reason=_finish_reason(answer))
        return _envelope(answer, "chat.completion", choices) | self.usage(answer)

    def events(self, answer):
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield from (chunk | {"usage": None} for chunk in self.chunks(answer))
            yield _envelope(answer, "chat.completion.chunk", []) | self.usage(answer)
        else:
            yield from self.chunks(answer)
        yield "[DONE]"

    def chunks(self, answer):
        deltas = [
            {"role": "assistant", "content": ""},
            *({"content": piece} for piece in pieces(answer.text)),
        ]
        if answer.tool:
            calls = [
                _tool_call(answer, ""),
                *({"function": {"arguments": p}} for p in pieces(answer.arguments)),
            ]
            deltas += [{"tool_calls": [{"index": 0} | call]} for call in calls]
        for delta, reason in [
            *((delta, None) for delta in deltas),
            ({"content": ""}, _finish_reason(answer)),
        ]:
            for choice in self._choices(delta=delta, finish_reason=reason):
                yield _envelope(answer, "chat.completion.chunk", [choice])

    def frame(self, event):
        return b"data: [DONE]\n\n" if event == "[DONE]" else super().frame(event)

    def usage(self, answer):
        counts = {
            "prompt_tokens": answer.input,
            "completion_tokens": answer.output,
            "total_tokens": answer.input + answer.output,
            "prompt_tokens_details": {"cached_tokens": answer.reply.cache_read},
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning},
        }
        return answer.usage("usage", counts)

    def _choices(self, **fields):
        return [{"index": index, **fields} for index in range(self.choices)]


def _envelope(answer, kind, choices):
    head = {"id": f"chatcmpl-{answer.id}", "object": kind, "created": CREATED, "model": answer.model}
    return head | {"choices": choices} | answer.reply.extra


def _tool_call(answer, arguments):
    function = {"name": answer.tool, "arguments": arguments}
    return {"id": f"call_{answer.id}", "type": "function", "function": function}


def _finish_reason(answer):
    return answer.stop_reason("stop", "length", "tool_calls")
