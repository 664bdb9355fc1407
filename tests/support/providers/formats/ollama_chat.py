"""Ollama's chat API, which streams lines of JSON unless it is told not to."""

import json

from tests.support.providers.formats.base import WireFormat, pieces


class OllamaChatFormat(WireFormat):
    path = r"/api/chat"
    prompt_keys = ("messages", "tools", "format")
    stream_type = "application/x-ndjson"

    @property
    def streams(self):
        return self.body.get("stream", True)

    @property
    def limit(self):
        limit = (self.body.get("options") or {}).get("num_predict")
        return None if limit is None or limit < 0 else limit

    def response(self, answer):
        return _line(answer, _content(answer), **_tool_calls(answer)) | _ending(answer)

    def events(self, answer):
        yield from (_line(answer, piece) for piece in pieces(_content(answer)))
        if calls := _tool_calls(answer):
            yield _line(answer, "", **calls)
        yield _line(answer, "") | _ending(answer)

    def frame(self, event):
        return json.dumps(event).encode() + b"\n"

    def error(self, status, message):
        return {"error": message}


def _content(answer):
    """A tool call that was cut off cannot be parsed, so it comes as text."""
    return answer.text + (answer.arguments if answer.truncated else "")


def _tool_calls(answer):
    if not answer.tool or answer.truncated:
        return {}
    return {"tool_calls": [{"function": {"name": answer.tool, "arguments": answer.parsed_arguments}}]}


def _line(answer, content, **fields):
    message = {"role": "assistant", "content": content, **fields}
    return {"model": answer.model, "created_at": "2025-01-01T00:00:00Z", "message": message, "done": False}


def _ending(answer):
    counts = answer.usage("usage", {"prompt_eval_count": answer.input, "eval_count": answer.output})
    reason = answer.stop_reason("stop", "length", "stop")
    return {"done": True, "done_reason": reason, **counts.get("usage", {}), **answer.reply.extra}
