"""What the wire formats share."""

import json
from dataclasses import dataclass

from tests.support.providers.models import MODELS
from tests.support.providers.reply import Reply

CHARACTERS_PER_TOKEN = 4
_PIECES = 6


class Rejected(Exception):
    """The provider refuses the request, and bills nothing."""

    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Answer:
    """A `Reply` once the request's limit is applied. `input` includes cached tokens, and `output` reasoning."""

    reply: Reply
    id: str
    model: str
    text: str
    tool: str | None
    arguments: str  # JSON, unless it was cut off
    truncated: bool
    input: int
    output: int
    reasoning: int

    @property
    def uncached(self):
        return self.input - self.reply.cache_read - self.written

    @property
    def written(self):
        return self.reply.cache_write + self.reply.cache_write_1h

    @property
    def parsed_arguments(self):
        return {} if self.truncated else json.loads(self.arguments)

    def stop_reason(self, finished, truncated, tool):
        return truncated if self.truncated else tool if self.tool else finished

    def usage(self, key, counts):
        """The member of a response that reports `counts`, as the script changes it."""
        return {} if self.reply.usage is None else {key: counts | self.reply.usage}


class WireFormat:
    """One request to one API. A subclass has `response(answer)`, and `events(answer)` if it can stream."""

    path: str  # a regular expression for the whole path
    prompt_keys: tuple[str, ...]  # the members of the body that are billed as input
    stream_type = "text/event-stream"
    limit = None
    choices = 1

    def __init__(self, request, match):
        self.request, self.match, self.body = request, match, request.body

    @property
    def model(self):
        return self.body.get("model")

    @property
    def streams(self):
        return bool(self.body.get("stream"))

    def input_tokens(self):
        return count_tokens([self.body.get(key) for key in self.prompt_keys])

    def validate(self):
        if self.model not in MODELS:
            raise Rejected(f"The model {self.model} does not exist.", 404)
        maximum = MODELS[self.model].max_output
        if self.limit is None:
            return
        if type(self.limit) is not int or self.limit < 1:
            raise Rejected(f"Invalid 'max_tokens': expected an integer >= 1, but got {self.limit}.")
        if self.limit > maximum:
            raise Rejected(
                f"max_tokens is too large: {self.limit}. This model supports at most {maximum} tokens."
            )

    def headers(self, answer):
        return {}

    def frame(self, event):
        """One event as bytes. It is named if it has a type."""
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {json.dumps(event)}\n\n".encode()

    def error(self, status, message):
        raise NotImplementedError

    def error_headers(self, status):
        return {}

    def error_frame(self, status, message):
        return self.frame(self.error(status, message))


def count_tokens(value):
    """Of every string in a JSON value. An integer in a list is a token id."""
    if isinstance(value, str):
        return -(-len(value.encode()) // CHARACTERS_PER_TOKEN)
    if isinstance(value, dict):
        return sum(map(count_tokens, value.values()))
    if isinstance(value, list):
        return sum(1 if type(item) is int else count_tokens(item) for item in value)
    return 0


def pieces(text):
    """The parts in which a stream sends it."""
    size = max(CHARACTERS_PER_TOKEN, -(-len(text) // _PIECES))
    return [text[start : start + size] for start in range(0, len(text), size)]
