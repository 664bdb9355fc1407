"""Saved messages, in each of OpenAI's and LangChain's forms, as one."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from governor.budget.prices import Usage
from governor.tuning.history.model import text_in
from governor.util.serialization import fix_surrogates, maybe_parse_json

_ROLES = {
    **dict.fromkeys(("user", "human"), "human"),
    **dict.fromkeys(("assistant", "ai"), "ai"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "function_call_output", "custom_tool_call_output"), "tool"),
}
_CALLS = ("function_call", "custom_tool_call")
_SILENT = ("reasoning", "item_reference", "compaction", "remove", "mcp_list_tools")
"""Items that no rule applies to. Nor does any to a call that the provider ran itself."""


class BadMessage(Exception):
    """Its words follow the message's position."""


class Request(NamedTuple):
    id: Any
    name: str
    args: Any
    """Text, if they are not a JSON object."""


@dataclass(slots=True)
class Message:
    role: str
    """`human`, `ai`, `system` or `tool`."""
    content: Any = ""
    requests: list[Request] = field(default_factory=list)
    answers: Any = None
    """The id of the call that a tool's message answers."""
    name: str | None = None
    failed: bool = False
    unmarked: bool = False
    model: str | None = None
    provider: str | None = None
    usage: Usage | None = None
    continues: bool = False
    """An item of the Responses API, which is one part of a reply."""

    def as_data(self) -> dict[str, Any]:
        """In the form that a stored model call has."""
        data: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.name:
            data["name"] = self.name
        if self.requests:
            data["tool_calls"] = [{"name": each.name, "args": each.args} for each in self.requests]
        if self.failed:
            data["status"] = "error"
        return data


def is_message(item: Any) -> bool:
    if isinstance(item, list):
        return len(item) == 2 and isinstance(item[0], str) and item[0] in _ROLES
    if not isinstance(item, dict):
        return False
    kind, data = _unwrapped(item)
    if (
        kind in _ROLES and "role" not in item
    ):  # A tool's definition has such a `type` too, and so may a log's entry.
        return not data.keys().isdisjoint(("content", "output", "tool_calls"))
    return "role" in item or kind in _SILENT or kind.endswith(("_call", "_call_output"))


def message_of(item: Any) -> Message | None:
    """`None` for an item that says nothing."""
    if not is_message(item):
        raise BadMessage(
            "is not a message: it has no `role`, nor the `type` and `content` of a LangChain message"
        )
    kind, data = (item[0], {"content": item[1]}) if isinstance(item, list) else _unwrapped(item)
    if kind in _CALLS:
        return Message("ai", requests=[_request(data)], continues=True)
    if kind not in _ROLES:
        if "role" in data:
            raise BadMessage(f"has the role {data['role']!r:.40}. Use system, user, assistant or tool")
        return None
    message = Message(_ROLES[kind], _content(data.get("content", data.get("output"))))
    message.name = _text(data.get("name"))
    if message.role == "tool":
        message.answers = data.get("tool_call_id", data.get("call_id"))
        message.failed = data.get("status") == "error"
        message.unmarked = data.get("status") not in ("success", "error")
    elif message.role == "ai":
        metadata = _object(data.get("response_metadata"))
        message.requests = _requests(data)
        message.model = _text(metadata.get("model_name") or metadata.get("model"))
        message.provider = _text(metadata.get("model_provider"))
        message.usage = _usage(data.get("usage_metadata") or metadata.get("token_usage") or data.get("usage"))
        message.continues = data.get("type") == "message"
    return message


def _unwrapped(item: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A message's role or type, and its fields."""
    kind, data = item.get("type"), item
    if "lc" in item and isinstance(path := item.get("id"), list) and path:  # dumpd
        kind, data = path[-1], _object(item.get("kwargs"))
    elif isinstance(item.get("data"), dict) and "role" not in item:  # messages_to_dict
        data = item["data"]
    name = str(data.get("role") or kind).lower()
    return name.removesuffix("chunk").removesuffix("message"), data


def _content(content: Any) -> Any:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False)
    if any(isinstance(part, dict) and part.get("type") == "tool_result" for part in content):
        raise BadMessage("is in Anthropic's form. Save it as OpenAI or LangChain messages")
    texts = [text for part in content if (text := text_in(part)) is not None]
    return "\n".join(texts) if content and len(texts) == len(content) else content


def _requests(data: dict[str, Any]) -> list[Request]:
    extra = _object(data.get("additional_kwargs"))
    calls = [*_listed(data, "tool_calls"), *_listed(data, "invalid_tool_calls")] or _listed(
        extra, "tool_calls"
    )
    legacy = data.get("function_call") or extra.get("function_call")
    return [_request(call) for call in calls or ([legacy] if legacy else ())]


def _listed(data: dict[str, Any], key: str) -> list[Any]:
    calls = maybe_parse_json(data.get(key)) or []
    if not isinstance(calls, list):
        raise BadMessage(f"has `{key}` that are not a list")
    return calls


def _request(call: Any) -> Request:
    call = _object(call)
    function = _object(call.get("function") or call.get("custom")) or call
    if not (name := _text(function.get("name"))):
        raise BadMessage("has a tool call with no `name`")
    given = function.get("arguments", function.get("args"))
    if given is None and "input" in function:
        given = {"input": function["input"]}
    args = {} if given in (None, "") else maybe_parse_json(given)
    return Request(call.get("call_id", call.get("id")), name, args if isinstance(args, dict) else str(given))


def _usage(counts: Any) -> Usage | None:
    def number(where: Any, *keys: str) -> int:
        found = map(_object(where).get, keys)
        return next((int(each) for each in found if isinstance(each, int | float) and 0 < each < 2**53), 0)

    tokens = (
        number(counts, "input_tokens", "prompt_tokens"),
        number(counts, "output_tokens", "completion_tokens"),
    )
    if not any(tokens):
        return None
    details = counts.get("input_token_details") or counts.get("prompt_tokens_details")
    return Usage(*tokens, number(details, "cache_read", "cached_tokens"), number(details, "cache_creation"))


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str | None:
    return fix_surrogates(value) if isinstance(value, str) else None
