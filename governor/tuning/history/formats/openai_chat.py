"""OpenAI's chat messages or a whole completion, with the fields that LangChain adds to them."""

from typing import Any

from governor.budget.prices import Usage
from governor.tuning.history.formats.unread import reject_unread_calls
from governor.tuning.history.messages import (
    Json,
    MessageError,
    SavedMessage,
    SavedToolCall,
    as_dict,
    as_list,
    as_text,
    read_content,
    read_usage,
    role_of,
)
from governor.util.serialization import maybe_parse_json


def matches(item: Json) -> bool:
    return "role" in item or item.get("type") == "remove" or "role" in _first_choice(item)


def _first_choice(item: Json) -> Json:
    return as_dict(as_dict(next(iter(as_list(item.get("choices"))), None)).get("message"))


def read(item: Json) -> list[SavedMessage]:
    if item.get("type") == "remove":
        return []
    if "role" not in item:
        item = {
            **_first_choice(item),
            "usage": item.get("usage"),
            "response_metadata": {"model": item.get("model")},
        }
    role = role_of(str(item["role"]).lower().removesuffix("chunk").removesuffix("message"))
    message = SavedMessage(role, read_content(item.get("content", item.get("output"))))
    message.name = as_text(item.get("name"))
    if role == "tool":
        message.tool_call_id = item.get("tool_call_id", item.get("call_id"))
        message.failed = item.get("status") == "error"
        message.unmarked = item.get("status") not in ("success", "error")
        message.needs_call = bool(message.tool_call_id or not message.name)
    elif role == "ai":
        metadata = as_dict(item.get("response_metadata"))
        message.tool_calls = _read_calls(item)
        message.model = as_text(metadata.get("model_name") or metadata.get("model"))
        message.provider = as_text(metadata.get("model_provider"))
        message.usage = read_counts(
            item.get("usage_metadata") or metadata.get("token_usage") or item.get("usage")
        )
        message.is_reply_part = item.get("type") == "message"
        if not message.tool_calls:
            reject_unread_calls(item)
    elif isinstance(message.content, list):
        reject_unread_calls(message.content)
    return [message]


def _read_calls(item: Json) -> list[SavedToolCall]:
    extra = as_dict(item.get("additional_kwargs"))
    calls = [*_get_list(item, "tool_calls"), *_get_list(item, "invalid_tool_calls")]
    calls = calls or _get_list(extra, "tool_calls")
    legacy = item.get("function_call") or extra.get("function_call")
    return [read_call(call) for call in calls or ([legacy] if legacy else ())]


def _get_list(item: Json, key: str) -> list[Any]:
    calls = maybe_parse_json(item.get(key)) or []
    if not isinstance(calls, list):
        raise MessageError(f"has `{key}` that are not a list")
    return calls


def read_call(call: Any) -> SavedToolCall:
    """The model writes the arguments as text, so they may be malformed in a good record."""
    call = as_dict(call)
    function = as_dict(call.get("function") or call.get("custom")) or call
    if not (name := as_text(function.get("name"))):
        raise MessageError("has a tool call with no `name`")
    raw_args = function.get("arguments", function.get("args"))
    if raw_args is None and "input" in function:
        raw_args = function["input"] if isinstance(function["input"], dict) else {"input": function["input"]}
    args = {} if raw_args in (None, "") else maybe_parse_json(raw_args)
    call_id = call.get("call_id") or call.get("callId") or call.get("id")
    return SavedToolCall(call_id, name, args if isinstance(args, dict) else str(raw_args))


def read_counts(counts: Any) -> Usage | None:
    if not (counts := as_dict(counts)):
        return None
    keys = ("input_token_details", "prompt_tokens_details", "input_tokens_details")
    details = as_dict(next(filter(None, map(counts.get, keys)), None))
    return read_usage(
        [counts.get("input_tokens") or counts.get("prompt_tokens")],
        [counts.get("output_tokens") or counts.get("completion_tokens")],
        details.get("cache_read") or details.get("cached_tokens"),
        details.get("cache_creation"),
    )
