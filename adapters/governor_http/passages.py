"""Reads who wrote each message of a request, for the run's edges and the rules on where data came from.

The APIs differ here only in the names of a few keys, so one reader serves them all.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from governor.adapter import Passage, PassageRole, RequestedCall
from governor.util.serialization import maybe_parse_json
from governor_http.formats.base import ApiRequest, Json
from governor_http.formats.values import as_dict, as_dicts, as_text

_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "preamble")
_ID_KEYS = ("tool_call_id", "call_id", "tool_use_id", "toolUseId", "id")
_CALL_TYPES = ("function_call", "custom_tool_call", "tool_use")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_result")


def system_prompt(api: ApiRequest) -> str:
    """The text of the one that is sent beside the messages."""
    return "\n".join(_text_of(api.extras[key]) for key in _SYSTEM_KEYS if key in api.extras)


def passages_in(api: ApiRequest, start: int, human: PassageRole) -> Iterator[Passage]:
    """Those of the system prompt, and of the messages from `start` on. `human` is the role of the user's."""
    if text := system_prompt(api):
        yield Passage("prompt", text)
    for index in range(start, len(api.messages)):
        message = api.messages[index]
        message = message if isinstance(message, dict) else {"content": message}
        role = message.get("role", None if "type" in message else "user")
        if role in ("system", "developer", "user") and (text := _text_of(message)):
            yield Passage(human if role == "user" else "prompt", text)
        for result in _results_in(message):
            yield from _result_passages(api, index, result)


def answered_calls(api: ApiRequest, start: int) -> Iterator[RequestedCall]:
    """The tool calls whose results are in the messages from `start` on."""
    for index in range(start, len(api.messages)):
        for result in _results_in(as_dict(api.messages[index])):
            call_id, name = as_text(_first(result, *_ID_KEYS)), as_text(_first(result, "name", "tool_name"))
            # Where the provider keeps the conversation, the call is not sent again.
            for call in _calls_answered(api.messages, index, call_id, name) or [{"name": name}]:
                known_id = call_id or as_text(_first(call, *_ID_KEYS))
                yield RequestedCall(known_id, as_text(call.get("name")) or "", _arguments_of(call) or {})


def _results_in(message: Json) -> list[Json]:
    results = _parts(message, _RESULT_TYPES, ("toolResult", "functionResponse", "function_response"))
    return results or ([message] if message.get("role") in ("tool", "function") else [])


def _arguments_of(call: Json) -> Any:
    return maybe_parse_json(_first(call, "arguments", "input", "args"))


def _result_passages(api: ApiRequest, index: int, result: Json) -> Iterator[Passage]:
    name, content = _first(result, "name", "tool_name"), _first(result, "content", "output")
    data = result["response"] if "response" in result else _text_of(content) or content
    failed = result.get("is_error") is True or result.get("status") == "error"
    call_id = as_text(_first(result, *_ID_KEYS))
    calls = _calls_answered(api.messages, index, call_id, name)
    for call in calls:
        yield Passage("result", data, as_text(call.get("name")), _arguments_of(call), failed, call_id)
    # Where the provider keeps the conversation, the call is not sent again.
    if not calls and (name or api.continues is None):
        yield Passage("result", data, as_text(name), None, failed)


def _calls_answered(messages: Sequence[Any], index: int, call_id: Any, name: Any) -> list[Json]:
    """The nearest calls that a result may answer. With neither an id nor a name, that is all of a reply's."""
    for before in range(index - 1, -1, -1):
        if not isinstance(message := messages[before], dict):
            continue
        calls = _parts(message, _CALL_TYPES, ("toolUse", "functionCall", "function_call"))
        for each in as_dicts(message.get("tool_calls")):
            calls += [{**each, **inner} for inner in as_dicts([each.get("function") or each.get("custom")])]
        with_id = (each for each in calls if call_id is None or call_id == _first(each, *_ID_KEYS))
        if found := [each for each in with_id if name in (None, each.get("name"))]:
            return found
    return []


def _parts(message: Json, types: Sequence[str], keys: Sequence[str]) -> list[Json]:
    """The message or its blocks, where they have one of these types or wrap an object in one of these keys."""
    blocks = [message, *as_dicts(_first(message, "content", "parts"))]
    wrapped = as_dicts([block.get(key) for block in blocks for key in keys])
    return [*(block for block in blocks if block.get("type") in types), *wrapped]


def _text_of(content: Any) -> str:
    """The text of a message or of its content, without that of the tool results in it."""
    if isinstance(content, dict):
        content = _first(content, "content", "parts")
    if isinstance(content, str):
        return content
    return "\n".join(filter(None, (as_text(block.get("text")) for block in as_dicts(content))))


def _first(data: Json, *keys: str) -> Any:
    return next((data[key] for key in keys if data.get(key) is not None), None)
