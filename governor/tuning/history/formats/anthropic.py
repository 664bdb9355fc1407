"""Anthropic's Messages API: a message of a request, or a whole response."""

from typing import Any

from governor.tuning.history.formats.blocks import blocks_of, join_blocks
from governor.tuning.history.messages import (
    Json,
    MessageError,
    SavedMessage,
    as_dict,
    as_list,
    as_text,
    fields_of,
    read_usage,
    role_of,
    tool_call,
    tool_result,
)


def matches(item: Json) -> bool:
    if item.get("type") == "message" and ("stop_reason" in item or "stopReason" in item):
        return "role" in item
    return any(as_dict(block).get("type") in ("tool_use", "tool_result") for block in blocks_of(item))


def read(item: Json) -> list[SavedMessage]:
    role, fields = role_of(item["role"]), fields_of(item)
    messages = join_blocks(role, map(_read_block, as_list(item.get("content"))))
    if role == "ai":
        reply, counts = messages[0], fields_of(fields.get("usage"))
        if fields.get("stopreason") == "tool_use" and not reply.tool_calls:
            raise MessageError("stopped to call a tool, but has no `tool_use` block")
        cache = counts.get("cachereadinputtokens"), counts.get("cachecreationinputtokens")
        reply.usage = read_usage([counts.get("inputtokens"), *cache], [counts.get("outputtokens")], *cache)
        reply.model = as_text(fields.get("model"))
    return messages


def _read_block(block: Any) -> Any:
    """The tools that Anthropic runs have types of their own, such as `server_tool_use`, and stay content."""
    fields = fields_of(block)
    if fields.get("type") == "tool_use":
        return tool_call(fields.get("id"), fields.get("name"), fields.get("input"))
    if fields.get("type") == "tool_result":
        return tool_result(fields.get("tooluseid"), fields.get("content"), fields.get("iserror"))
    return block
