"""Parses saved messages in any of OpenAI's and LangChain's formats."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from governor.budget.prices import Usage
from governor.tuning.history.model import part_text
from governor.util.serialization import fix_surrogates, maybe_parse_json

_ROLES = {
    **dict.fromkeys(("user", "human"), "human"),
    **dict.fromkeys(("assistant", "ai"), "ai"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "function_call_output", "custom_tool_call_output"), "tool"),
}
_CALL_TYPES = ("function_call", "custom_tool_call")
_IGNORED_TYPES = ("reasoning", "item_reference", "compaction", "remove", "mcp_list_tools")
"""No rule applies to these items, or to calls that the provider ran itself."""


class MessageError(Exception):
    """The text completes a sentence that starts with the message's position."""


class SavedToolCall(NamedTuple):
    id: Any
    name: str
    args: Any
    """A dict, or the raw text if it is not a JSON object."""


@dataclass(slots=True)
class SavedMessage:
    role: str
    """`human`, `ai`, `system` or `tool`."""
    content: Any = ""
    tool_calls: list[SavedToolCall] = field(default_factory=list)
    tool_call_id: Any = None
    name: str | None = None
    failed: bool = False
    unmarked: bool = False
    model: str | None = None
    provider: str | None = None
    usage: Usage | None = None
    is_reply_part: bool = False
    """The Responses API saves one reply as several items."""

    def as_data(self) -> dict[str, Any]:
        """The message as a stored model call represents it."""
        data: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.name:
            data["name"] = self.name
        if self.tool_calls:
            data["tool_calls"] = [{"name": each.name, "args": each.args} for each in self.tool_calls]
        if self.failed:
            data["status"] = "error"
        return data


def is_message(item: Any) -> bool:
    if isinstance(item, list):
        return len(item) == 2 and isinstance(item[0], str) and item[0] in _ROLES
    if not isinstance(item, dict):
        return False
    kind, data = _unwrap(item)
    if kind in _ROLES and "role" not in item:  # A tool definition or a log entry may have such a `type`.
        return not data.keys().isdisjoint(("content", "output", "tool_calls"))
    return "role" in item or kind in _IGNORED_TYPES or kind.endswith(("_call", "_call_output"))


def parse_message(item: Any) -> SavedMessage | None:
    """Returns `None` for an item that is ignored. Raises `MessageError`."""
    if not is_message(item):
        raise MessageError("is not a message: it has no `role`, nor LangChain's `type` and `content`")
    kind, data = (item[0], {"content": item[1]}) if isinstance(item, list) else _unwrap(item)
    if kind in _CALL_TYPES:
        return SavedMessage("ai", tool_calls=[_parse_tool_call(data)], is_reply_part=True)
    if kind not in _ROLES:
        if "role" in data:
            raise MessageError(f"has the role {data['role']!r:.40}. Use system, user, assistant or tool")
        return None
    message = SavedMessage(_ROLES[kind], _parse_content(data.get("content", data.get("output"))))
    message.name = _as_text(data.get("name"))
    if message.role == "tool":
        message.tool_call_id = data.get("tool_call_id", data.get("call_id"))
        message.failed = data.get("status") == "error"
        message.unmarked = data.get("status") not in ("success", "error")
    elif message.role == "ai":
        metadata = _as_dict(data.get("response_metadata"))
        message.tool_calls = _parse_tool_calls(data)
        message.model = _as_text(metadata.get("model_name") or metadata.get("model"))
        message.provider = _as_text(metadata.get("model_provider"))
        counts = data.get("usage_metadata") or metadata.get("token_usage") or data.get("usage")
        message.usage = _parse_usage(counts)
        message.is_reply_part = data.get("type") == "message"
    return message


def _unwrap(item: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A message's role or type, and its fields."""
    kind, data = item.get("type"), item
    if "lc" in item and isinstance(path := item.get("id"), list) and path:  # dumpd
        kind, data = path[-1], _as_dict(item.get("kwargs"))
    elif isinstance(item.get("data"), dict) and "role" not in item:  # messages_to_dict
        data = item["data"]
    name = str(data.get("role") or kind).lower()
    return name.removesuffix("chunk").removesuffix("message"), data


def _parse_content(content: Any) -> Any:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False)
    if any(isinstance(part, dict) and part.get("type") == "tool_result" for part in content):
        raise MessageError("is in Anthropic's format. Save it as OpenAI or LangChain messages")
    texts = [text for part in content if (text := part_text(part)) is not None]
    return "\n".join(texts) if content and len(texts) == len(content) else content


def _parse_tool_calls(data: dict[str, Any]) -> list[SavedToolCall]:
    extra = _as_dict(data.get("additional_kwargs"))
    calls = [*_get_list(data, "tool_calls"), *_get_list(data, "invalid_tool_calls")]
    calls = calls or _get_list(extra, "tool_calls")
    legacy = data.get("function_call") or extra.get("function_call")
    return [_parse_tool_call(call) for call in calls or ([legacy] if legacy else ())]


def _get_list(data: dict[str, Any], key: str) -> list[Any]:
    calls = maybe_parse_json(data.get(key)) or []
    if not isinstance(calls, list):
        raise MessageError(f"has `{key}` that are not a list")
    return calls


def _parse_tool_call(call: Any) -> SavedToolCall:
    call = _as_dict(call)
    function = _as_dict(call.get("function") or call.get("custom")) or call
    if not (name := _as_text(function.get("name"))):
        raise MessageError("has a tool call with no `name`")
    raw_args = function.get("arguments", function.get("args"))
    if raw_args is None and "input" in function:
        raw_args = {"input": function["input"]}
    args = {} if raw_args in (None, "") else maybe_parse_json(raw_args)
    call_id = call.get("call_id", call.get("id"))
    return SavedToolCall(call_id, name, args if isinstance(args, dict) else str(raw_args))


def _parse_usage(counts: Any) -> Usage | None:
    def number(where: Any, *keys: str) -> int:
        found = map(_as_dict(where).get, keys)
        return next((int(each) for each in found if isinstance(each, int | float) and 0 < each < 2**53), 0)

    input_tokens = number(counts, "input_tokens", "prompt_tokens")
    output_tokens = number(counts, "output_tokens", "completion_tokens")
    if not (input_tokens or output_tokens):
        return None
    details = counts.get("input_token_details") or counts.get("prompt_tokens_details")
    cached = number(details, "cache_read", "cached_tokens")
    return Usage(input_tokens, output_tokens, cached, number(details, "cache_creation"))


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _as_text(value: Any) -> str | None:
    return fix_surrogates(value) if isinstance(value, str) else None
