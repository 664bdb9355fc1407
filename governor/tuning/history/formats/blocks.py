"""What the formats share whose tool calls and results are blocks in a message's content."""

from collections.abc import Iterable
from typing import Any

from governor.tuning.history.formats.unread import reject_unread_calls
from governor.tuning.history.messages import Json, MessageError, SavedMessage, SavedToolCall, read_content


def blocks_of(item: Json) -> list[Any]:
    """None for OpenAI's and LangChain's tool messages, nor for their replies, which repeat calls as blocks."""
    content = item.get("content")
    if not isinstance(content, list | dict) or "role" not in item or item["role"] in ("tool", "function"):
        return []
    if item.get("tool_calls") or item.get("invalid_tool_calls"):
        return []
    return content if isinstance(content, list) else [content]


def join_blocks(role: str, blocks: Iterable[Any]) -> list[SavedMessage]:
    """Each block is a `SavedToolCall`, a tool's `SavedMessage`, or content. A reply is the first that is returned."""
    message, results, content = SavedMessage(role), [], []
    for block in blocks:
        if isinstance(block, SavedToolCall):
            message.tool_calls.append(block)
        elif isinstance(block, SavedMessage):
            results.append(block)
        else:
            content.append(block)
    reject_unread_calls(content)
    message.content = read_content(content)
    if role == "ai":
        return [message, *results]
    if message.tool_calls:
        raise MessageError("has a tool call, but not the role of the model")
    return [*results, message] if content and role != "tool" else results
