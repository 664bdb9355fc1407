"""Finds the parts of a conversation in a record, which is often a logged request and its response."""

from typing import Any, NamedTuple

from governor.tuning.history.formats import is_message
from governor.tuning.history.messages import Json, as_dict, as_list, fields_of
from governor.util.serialization import maybe_parse_json

DEFAULT_KEY = "messages"
_REQUEST_KEYS = ("contents", "input")
"""Gemini's and the Responses API's names for the messages."""


class Transcript(NamedTuple):
    messages: Any
    """A list, unless the record is a bad one."""
    system: str = ""
    """The system prompt that was sent beside them."""
    response: tuple[Any, ...] = ()
    """The items of the reply that was saved beside them."""


def find_transcript(record: Any, key: str) -> Transcript | None:
    """`key` names the field that holds the messages, or is a dotted path to it."""
    if not isinstance(record, dict):
        return None
    *path, name = [key] if key in record else key.split(".")
    request = record
    for part in path:
        request = as_dict(request.get(part))
    if key == DEFAULT_KEY and request.get(name) is None:
        name = next((each for each in _REQUEST_KEYS if _is_request(request, each)), name)
    if (messages := request.get(name)) is None:
        return None
    if not isinstance(parsed := maybe_parse_json(messages), list):
        parsed = [messages] if name in _REQUEST_KEYS else parsed
    if name in _REQUEST_KEYS:  # These APIs take a user's message as plain text too.
        parsed = [{"role": "user", "parts": [each]} if isinstance(each, str) else each for each in parsed]
    return Transcript(parsed, _system_prompt(request), _response(request) or _response(record))


def _is_request(record: Json, key: str) -> bool:
    if (value := record.get(key)) is None or "role" in record:
        return False
    return any(map(is_message, as_list(maybe_parse_json(value))[:2])) or bool(_response(record))


def _system_prompt(request: Json) -> str:
    fields = fields_of(request.get("config")) | fields_of(request)
    prompt = fields.get("system") or fields.get("systeminstruction") or fields.get("instructions")
    blocks = (part for each in as_list(prompt) for part in as_list(as_dict(each).get("parts") or each))
    texts = (each if isinstance(each, str) else as_dict(each).get("text") for each in blocks)
    return "\n".join(text for text in texts if isinstance(text, str))


def _response(record: Json) -> tuple[Any, ...]:
    """The record may have a field for it, or have the response's own fields."""
    for value in (record.get("response"), None if "role" in record else record, record.get("output")):
        if is_message(value):
            return (value,)
        if isinstance(value, list) and value and is_message(value[0]):
            return tuple(value)
    return ()
