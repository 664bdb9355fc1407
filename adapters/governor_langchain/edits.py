"""Finds a person's edits of tool calls in the value of a resume, and the calls that they were made to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolCall

from governor_langchain.history import histories_in
from governor_langchain.messages import as_message


class CallEdit(NamedTuple):
    tool: str | None
    args: dict[str, Any]


def without_edits(answer: Any, edits: list[CallEdit]) -> Any:
    """What a person wrote in an answer, other than the edits, which are added to `edits`."""
    match answer:
        case {"type": "edit", "edited_action": {"name": str(tool), "args": dict(args)}}:
            edits.append(CallEdit(tool, args))
        case {"type": "edit", "args": {"action": str(tool), "args": dict(args)}}:
            edits.append(CallEdit(tool, args))
        case {"type": "edit", "args": dict(args)} | {"type": "edit", "edited_action": {"args": dict(args)}}:
            edits.append(CallEdit(None, args))
        case dict():
            return {key: without_edits(value, edits) for key, value in answer.items()}
        case list():
            return [without_edits(item, edits) for item in answer]
        case _:
            return answer
    return None


def latest_calls(states: Iterable[Any]) -> list[ToolCall]:
    """Those of the last reply in each history."""
    calls = []
    for history in (history for state in states for history in histories_in(state)):
        replies = (each for each in map(as_message, reversed(history)) if isinstance(each, AIMessage))
        calls += next((reply.tool_calls for reply in replies), [])
    return calls
