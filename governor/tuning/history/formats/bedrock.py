"""Amazon Bedrock's Converse API: a message of a request, or a whole response."""

import json
from typing import Any

from governor.tuning.history.formats.blocks import blocks_of, join_blocks
from governor.tuning.history.messages import (
    Json,
    MessageError,
    SavedMessage,
    as_dict,
    as_list,
    fields_of,
    read_usage,
    role_of,
    text_block,
    tool_call,
    tool_result,
)


def matches(item: Json) -> bool:
    if "role" not in item:
        return "role" in as_dict(as_dict(item.get("output")).get("message"))
    blocks = blocks_of(item)
    if any(fields_of(block).keys() & {"tooluse", "toolresult"} for block in blocks):
        return True
    has_no_types = all(isinstance(block, dict) and "type" not in block for block in blocks)
    return has_no_types and isinstance(item.get("content"), list) and any("text" in block for block in blocks)


def read(item: Json) -> list[SavedMessage]:
    message, fields = item if "role" in item else item["output"]["message"], fields_of(item)
    role = role_of(message["role"])
    messages = join_blocks(role, map(_read_block, as_list(message.get("content"))))
    if role == "ai":
        reply, counts = messages[0], fields_of(fields.get("usage"))
        if fields.get("stopreason") == "tool_use" and not reply.tool_calls:
            raise MessageError("stopped to call a tool, but has no `toolUse` block")
        cache = counts.get("cachereadinputtokens"), counts.get("cachewriteinputtokens")
        reply.usage = read_usage([counts.get("inputtokens"), *cache], [counts.get("outputtokens")], *cache)
    return messages


def _read_block(block: Any) -> Any:
    fields = fields_of(block)
    if "tooluse" in fields:
        use = fields_of(fields["tooluse"])
        hosted = use.get("type") == "server_tool_use"
        return tool_call(use.get("tooluseid"), use.get("name"), use.get("input"), hosted=hosted)
    if "toolresult" in fields:
        result = fields_of(fields["toolresult"])
        failed = result["status"] == "error" if "status" in result else None
        return tool_result(
            result.get("tooluseid"), list(map(_as_content, as_list(result.get("content")))), failed
        )
    return _as_content(block)


def _as_content(block: Any) -> Any:
    fields = fields_of(block)
    if "json" in fields:
        return text_block(json.dumps(fields["json"], ensure_ascii=False))
    return text_block(fields["text"]) if "text" in fields else block
