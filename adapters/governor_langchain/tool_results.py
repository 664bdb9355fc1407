"""Reading a tool's result, and keeping one as JSON for the journal and the cache."""

import json
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, message_to_dict, messages_from_dict
from langgraph.types import Command

from governor.adapter.calls import NOTHING
from governor.util.serialization import is_json, maybe_parse_json, to_jsonable
from governor_langchain.messages import history_of, text_of


def message_in(result: Any) -> ToolMessage | None:
    """The tool message that a result is, or that its command adds."""
    if isinstance(result, ToolMessage):
        return result
    if isinstance(result, Command):
        update = result.update
        parts = (update if isinstance(update, list) else history_of(update)) or []
    elif isinstance(result, list) and result and isinstance(result[0], Command | ToolMessage):
        parts = result
    else:
        return None
    return next((found for part in reversed(parts) if (found := message_in(part)) is not None), None)


def data_in(result: Any) -> Any:
    if (message := message_in(result)) is not None:
        return text_of(message.content)
    return result.update if isinstance(result, Command) else text_of(result)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(to_jsonable(value), ensure_ascii=False)


def freeze(result: Any) -> Any:
    if isinstance(result, ToolMessage):
        artifact = to_jsonable(result.artifact) if is_json(result.artifact) else None
        return {"content": to_jsonable(result.content), "status": result.status, "artifact": artifact}
    if isinstance(result, Command):
        return _frozen_command(result)
    return {"value": to_jsonable(result)} if is_json(result) else NOTHING


def thaw(data: dict[str, Any], call_id: str | None, name: str) -> Any:
    if "command" in data:
        fields = data["command"]
        messages = [
            _answering(each, data["call_id"], call_id) for each in messages_from_dict(data["messages"])
        ]
        return Command(
            **{**fields, "update": {**fields["update"], **({"messages": messages} if messages else {})}}
        )
    if call_id is None:
        return to_jsonable(data["value"]) if "value" in data else maybe_parse_json(text_of(data["content"]))
    fields = {"content": as_text(data["value"])} if "value" in data else data
    return ToolMessage(**fields, tool_call_id=call_id, name=name)


def _frozen_command(command: Command[Any]) -> Any:
    update = dict(command.update) if isinstance(command.update, dict) else None
    if update is None or command.resume is not None:
        return NOTHING
    messages = update.pop("messages", [])
    goto = list(command.goto) if isinstance(command.goto, tuple) else command.goto
    fields = {"update": update, "goto": goto, "graph": command.graph}
    if not (
        is_json(fields) and isinstance(messages, list) and all(isinstance(m, BaseMessage) for m in messages)
    ):
        return NOTHING
    answer = message_in(command)
    kept = to_jsonable([message_to_dict(message) for message in messages])
    return {"command": to_jsonable(fields), "messages": kept, "call_id": answer and answer.tool_call_id}


def _answering(message: BaseMessage, old_id: str | None, new_id: str | None) -> BaseMessage:
    if isinstance(message, ToolMessage) and message.tool_call_id == old_id and new_id is not None:
        message.tool_call_id = new_id
    return message
