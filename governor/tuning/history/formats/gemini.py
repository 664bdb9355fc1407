"""Gemini's `Content`, a candidate or an event that holds one, or a whole response."""

import json
from typing import Any

from governor.tuning.history.formats.blocks import join_blocks
from governor.tuning.history.formats.unread import reject_unread_calls
from governor.tuning.history.messages import (
    Json,
    SavedMessage,
    as_dict,
    as_list,
    as_text,
    fields_of,
    read_usage,
    role_of,
    text_block,
    tool_call,
    tool_result,
)

_HOSTED_PARTS = {"toolcall", "toolresponse"}
"""Those of the tools that Google runs."""


def matches(item: Json) -> bool:
    if "parts" in item:
        return not (item.get("content") or item.get("tool_calls"))
    return "parts" in as_dict(item.get("content")) or ("role" not in item and _is_response(item))


def _is_response(item: Json) -> bool:
    return any("content" in as_dict(each) for each in as_list(item.get("candidates")))


def read(item: Json) -> list[SavedMessage]:
    fields = fields_of(item)
    holder = as_dict(as_list(fields["candidates"])[0]) if _is_response(item) else item
    content = holder if "parts" in holder else as_dict(holder.get("content"))
    role = role_of(content.get("role") or holder.get("role") or ("user" if holder is item else "model"))
    messages = join_blocks(
        role, [read for part in as_list(content.get("parts")) for read in _read_part(part)]
    )
    if role == "ai":
        reply, counts = messages[0], fields_of(fields.get("usagemetadata"))
        if not reply.tool_calls:
            reject_unread_calls({key: value for key, value in content.items() if key != "parts"})
        reply.usage = read_usage(
            [counts.get("prompttokencount"), counts.get("tooluseprompttokencount")],
            [counts.get("candidatestokencount"), counts.get("thoughtstokencount")],
            counts.get("cachedcontenttokencount"),
        )
        reply.model = as_text(fields.get("modelversion"))
        reply.is_reply_part = content is item  # A chat's history has each chunk of a stream.
    return messages


def _read_part(part: Any) -> list[Any]:
    fields = fields_of(part)
    if isinstance(part, str):
        reject_unread_calls([part])
        return [text_block(part)]
    if "functioncall" in fields:
        call = fields_of(fields["functioncall"])
        return [
            tool_call(call.get("id") or None, call.get("name"), call.get("args", call.get("partialargs", {})))
        ]
    if "functionresponse" in fields:
        return [_read_response(fields_of(fields["functionresponse"]))]
    if fields.get("thought") or fields.keys() & _HOSTED_PARTS:
        return []
    return [text_block(fields["text"]) if "text" in fields else part]


def _read_response(fields: Json) -> SavedMessage:
    """The API takes only an object, so a function's own result is put under one key."""
    failed: bool | None
    match response := fields.get("response"):
        case {"error": error, **rest} if error:
            content, failed = response if rest else error, True
        case {"output": value, **rest} | {"result": value, **rest} if not rest:
            content, failed = value, None
        case _:
            content, failed = response, None
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    return tool_result(fields.get("id") or None, text, failed, fields.get("name"))
