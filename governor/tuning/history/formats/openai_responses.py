"""OpenAI's Responses API: an item of its input or output, or a whole response. Its messages are chat messages."""

from typing import Any

from governor.tuning.history.formats import openai_chat
from governor.tuning.history.messages import (
    Json,
    MessageError,
    SavedMessage,
    SavedToolCall,
    as_dict,
    as_text,
    fields_of,
    tool_result,
)

_NAMED_CALLS = ("function_call", "custom_tool_call")
_BUILT_IN_CALLS = (
    "computer",
    "local_shell",
    "shell",
    "apply_patch",
    "tool_search",
    "video_metadata",
    "video_read",
)
"""OpenAI defines these tools, but the application may be the one that runs them."""
_IGNORED = frozenset(
    {
        *(
            "web_search_call",
            "file_search_call",
            "code_interpreter_call",
            "image_generation_call",
            "clock_call",
        ),
        *(
            "clock_call_output",
            "program",
            "program_output",
            "mcp_call",
            "mcp_list_tools",
            "mcp_approval_request",
        ),
        *(
            "mcp_approval_response",
            "reasoning",
            "reasoning_deadline",
            "current_time_reminder",
            "item_reference",
        ),
        *("compaction", "compaction_trigger", "configuration_update", "additional_tools"),
    }
)
"""No rule applies to these items, or to the calls that OpenAI runs."""
_NOT_ARGUMENTS = {
    "type",
    "id",
    "call_id",
    "status",
    "execution",
    "caller",
    "created_by",
    "pending_safety_checks",
}


def matches(item: Json) -> bool:
    if not isinstance(kind := item.get("type"), str):
        return item.get("object") == "response" and isinstance(item.get("output"), list)
    if item.get("role"):
        return kind == "additional_tools"
    return kind in _IGNORED or kind == "tool_search_output" or kind.endswith(("_call", "_call_output"))


def read(item: Json) -> list[SavedMessage]:
    if not isinstance(kind := item.get("type"), str):
        reply = SavedMessage(
            "ai", model=as_text(item.get("model")), usage=openai_chat.read_counts(item.get("usage"))
        )
        return [reply, *(message for each in item["output"] for message in _read_output(each))]
    if kind in _IGNORED:
        return []
    if kind.endswith("_output"):
        fields = fields_of(item)
        if fields.get("execution") == "server":
            return []
        failed = True if fields.get("status") in ("failed", "error") else None
        content = fields.get("output", fields.get("tools"))
        return [tool_result(fields.get("callid", fields.get("id")), content, failed, fields.get("name"))]
    call = openai_chat.read_call(item) if kind in _NAMED_CALLS else _read_built_in_call(item)
    return [SavedMessage("ai", tool_calls=[call], is_reply_part=True)]


def _read_output(item: Any) -> list[SavedMessage]:
    if matches(item := as_dict(item)) and "type" in item:
        return read(item)
    if "role" not in item:
        raise MessageError(f"has an output of the unknown type {item.get('type')!r:.40}")
    return openai_chat.read({**item, "type": "message"})


def _read_built_in_call(item: Json) -> SavedToolCall:
    name = item["type"].removesuffix("_call")
    hosted = (
        item.get("execution") == "server"
        or as_dict(item.get("environment")).get("type") == "container_reference"
    )
    if not (hosted or name in _BUILT_IN_CALLS):
        raise MessageError(f"is a tool call of the unknown type {item['type']!r:.40}")
    given = item.get("action") or item.get("operation") or item.get("arguments")
    args = given if isinstance(given, dict) else {k: v for k, v in item.items() if k not in _NOT_ARGUMENTS}
    args = {key: value for key, value in args.items() if value is not None}
    return SavedToolCall(item.get("call_id", item.get("id")), name, args, hosted)
