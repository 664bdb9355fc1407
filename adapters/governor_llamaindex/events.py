"""A workflow's events as the data that rules and records see, and back."""

from collections.abc import Iterable, Mapping
from typing import Any

from llama_index.core.agent.workflow.workflow_events import (
    AgentInput,
    AgentOutput,
    AgentSetup,
    AgentWorkflowStartEvent,
    ToolCall,
    ToolCallResult,
)
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from pydantic import ValidationError
from workflows.events import Event, StopEvent

from governor.adapter import NOTHING
from governor_llamaindex.messages import as_data, with_user_message


def events_in(values: Iterable[Any]) -> list[Event]:
    """Those among a step's arguments or results. A step that fans out or in has a list."""
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [each for each in flat if isinstance(each, Event)]


def input_data(arguments: Mapping[str, Any]) -> Any:
    """The fields of a step's event or, if it takes several, those of each by its parameter."""
    given = {name: value for name, value in arguments.items() if events_in([value])}
    if len(given) != 1:
        return {name: event_data(value) for name, value in given.items()}
    (event,) = given.values()
    # The model's own step has the conversation, and only its new part.
    return (
        {"messages": [*map(as_data, event.input[-1:])]}
        if isinstance(event, AgentSetup)
        else event_data(event)
    )


def event_data(event: Any) -> Any:
    if isinstance(event, list):
        return [event_data(each) for each in event]
    if isinstance(event, AgentWorkflowStartEvent):
        return {"messages": [*map(as_data, start_messages(event)[-1:])]}
    if isinstance(event, AgentInput | AgentSetup):
        return {"agent": event.current_agent_name}
    if isinstance(event, AgentOutput):
        return {"messages": [as_data(event.response)]}
    if isinstance(event, ToolCallResult):
        return {"messages": [{"role": "tool", "content": event.tool_output.content}]}
    if isinstance(event, ToolCall):
        return {"tool_name": event.tool_name, "tool_kwargs": event.tool_kwargs}
    if isinstance(event, StreamingResponse | AsyncStreamingResponse):
        return event.response_txt
    if not isinstance(event, Event):
        return event
    fields = {**{name: getattr(event, name) for name in type(event).model_fields}, **event.to_dict()}
    has_result = isinstance(event, StopEvent) and event.result is not None and event.result is not event
    return {**fields, "result": event_data(event.result)} if has_result else fields


def start_messages(event: AgentWorkflowStartEvent) -> list[ChatMessage]:
    return with_user_message(event.get("chat_history"), event.get("user_msg"))


def event_from(fields: Any, types: Iterable[Any]) -> Any:
    """An event of the first of a step's return types that takes these fields, or `NOTHING`."""
    known = [each for each in types if isinstance(each, type) and issubclass(each, Event)]
    if not isinstance(fields, dict):
        return NOTHING
    for kind in known:
        names = {*kind.model_fields, *(["result"] if issubclass(kind, StopEvent) else [])}
        try:
            if len(known) == 1 or fields.keys() <= names:  # Any event takes fields that it does not declare.
                return kind(**fields)
        except ValidationError:
            continue
    return NOTHING
