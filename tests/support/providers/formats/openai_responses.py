"""OpenAI's Responses API."""

from tests.support.providers.formats.base import Rejected, pieces
from tests.support.providers.formats.openai_chat import CREATED, OpenAIFormat


class ResponsesFormat(OpenAIFormat):
    path = r"/v1/responses"
    prompt_keys = ("input", "instructions", "tools", "text")

    @property
    def limit(self):
        return self.body.get("max_output_tokens")

    def validate(self):
        super().validate()
        if self.limit is not None and self.limit < 16:
            raise Rejected(f"Invalid 'max_output_tokens': expected a value >= 16, but got {self.limit}.")
        for key in ("max_tokens", "max_completion_tokens"):
            if key in self.body:
                raise Rejected(f"Unknown parameter: '{key}'.")
        if "include_usage" in (self.body.get("stream_options") or {}):
            raise Rejected("Unknown parameter: 'stream_options.include_usage'.")

    def response(self, answer):
        status = "incomplete" if answer.truncated else "completed"
        output = []
        if answer.text:
            part = {"type": "output_text", "text": answer.text, "annotations": []}
            output.append(
                {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part]}
            )
        if answer.tool:
            ids = {"id": f"fc_{answer.id}", "call_id": f"call_{answer.id}"}
            output.append(
                {"type": "function_call", **ids, "name": answer.tool, "arguments": answer.arguments}
            )
        counts = {
            "input_tokens": answer.input,
            "input_tokens_details": {"cached_tokens": answer.reply.cache_read, "cache_write_tokens": 0},
            "output_tokens": answer.output,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning},
            "total_tokens": answer.input + answer.output,
        }
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": CREATED,
            "model": answer.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if answer.truncated else None,
            "output": [item | {"status": status} for item in output],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            **answer.usage("usage", counts),
            **answer.reply.extra,
        }

    def events(self, answer):
        final = self.response(answer)
        started = final | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        events = [("created", {"response": started}), ("in_progress", {"response": started})]
        for index, item in enumerate(final["output"]):
            events += [(name, fields | {"output_index": index}) for name, fields in _item_events(item)]
        events.append((final["status"], {"response": final}))
        for number, (name, fields) in enumerate(events):
            yield {"type": f"response.{name}", "sequence_number": number, **fields}

    def error_frame(self, status, message):
        code = "rate_limit_exceeded" if status == 429 else "server_error"
        return self.frame(
            {"type": "error", "code": code, "message": message, "param": None, "sequence_number": 99}
        )


def _item_events(item):
    place = {"item_id": item["id"]}
    if item["type"] == "message":
        [part] = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        for piece in pieces(part["text"]):
            yield "output_text.delta", place | {"delta": piece, "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    else:
        yield "output_item.added", {"item": item | {"status": "in_progress", "arguments": ""}}
        for piece in pieces(item["arguments"]):
            yield "function_call_arguments.delta", place | {"delta": piece}
        yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
    yield "output_item.done", {"item": item}
