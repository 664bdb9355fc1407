"""Ollama's own API."""

from typing import Any, Self
from urllib.parse import SplitResult

from governor.adapter import Attachment, Usage
from governor_http.formats.base import ApiRequest, Json
from governor_http.formats.errors import provider_error
from governor_http.formats.limits import OutputLimit
from governor_http.formats.values import (
    as_count,
    as_dict,
    as_dicts,
    as_json,
    as_list,
    as_text,
    dig,
    has_roles,
    pick,
)


class OllamaRequest(ApiRequest):
    path = r"/api/(chat|generate|embed|embeddings)$"
    provider = "ollama"

    def __init__(self, url: SplitResult, body: Json) -> None:
        super().__init__(url, body)
        self.model = as_text(body.get("model"))
        self.embeds = url.path.endswith(("/embed", "/embeddings"))
        self.clampable = not self.embeds
        if self.embeds:
            self.messages = as_list(body.get("input") or body.get("prompt"))
            return
        self.streams = body.get("stream") is not False
        prompt = {"role": "user", "content": body.get("prompt"), **pick(body, "images")}
        self.messages = [_wrap_images(message) for message in as_list(body.get("messages") or prompt)]
        self.extras = pick(body, "system", "template", "suffix", "tools", "format")
        self.input_tokens = len(as_list(body.get("context")))
        self._use_limit(OutputLimit(body, [("options", "num_predict")]))

    @classmethod
    def parse(cls, url: SplitResult, body: Json) -> Self | None:
        # A request without input only loads or unloads a model.
        match url.path.rpartition("/")[2]:
            case "chat":
                # Web applications use this path too, with messages made of `parts`.
                has_input = has_roles(body.get("messages")) and dig(body, "messages", 0, "parts") is None
            case "embed":
                has_input = bool(body.get("input"))
            case "generate" if url.port != 11434 and body.keys().isdisjoint(("stream", "options")):
                has_input = False  # Many services take a model and a prompt at this path.
            case _:
                has_input = bool(as_text(body.get("prompt")) or body.get("images"))
        return cls(url, body) if has_input and as_text(body.get("model")) else None

    def attachment_in(self, block: Json) -> Attachment | None:
        data = as_text(block.get("data"))
        return Attachment("image", data) if data and block.get("type") == "image" else None

    def read(self, event: Json) -> None:
        self._identify(None, event.get("model"))
        message = as_dict(event.get("message")) or event
        self._add_output(message.get("content") or event.get("response"), message.get("thinking"))
        for call in as_dicts(message.get("tool_calls")):
            self._add_tool_call(call.get("id"), dig(call, "function", "name"))
            self._add_arguments(dig(call, "function", "arguments"), whole=True)
            self._add_output(None, as_json(dig(call, "function", "arguments")))
        self.response.truncated |= event.get("done_reason") == "length"
        if error := event.get("error"):
            self.response.error = provider_error(event, error)
        usage = Usage(as_count(event.get("prompt_eval_count")), as_count(event.get("eval_count")))
        self._set_usage(usage, final=event.get("done") is not False)


def _wrap_images(message: Any) -> Any:
    """Ollama sends an image as a bare string, and an attachment must be an object."""
    if not (images := dig(message, "images")):
        return message
    return {**message, "images": [{"type": "image", "data": data} for data in as_list(images)]}
