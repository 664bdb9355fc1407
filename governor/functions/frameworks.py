"""Recognises what agent frameworks pass to a tool and take from it. It goes by names, so that none is imported."""

import re
from collections.abc import Collection, Iterator
from types import UnionType
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin

from pydantic import BaseModel

from governor.records import StepStatus

_CONTEXTS = {"RunContext", "RunContextWrapper", "ToolContext", "ToolRuntime", "RunnableConfig"}
_COMMON_NAMES = {"Context", "Runtime", "BaseRunManager", "BaseCallbackManager"}
"""An application's own class may have one of these, so they count only in a framework's package."""
_PACKAGES = {"fastmcp", "langchain_core", "langgraph", "llama_index", "mcp", "workflows"}
_INJECTED = "InjectedToolArg"
_CONTROL_FLOW: dict[tuple[str, str], StepStatus] = {
    ("agents", "ToolInputGuardrailTripwireTriggered"): "failed",
    ("agents", "ToolOutputGuardrailTripwireTriggered"): "failed",
    ("agents", "InputGuardrailTripwireTriggered"): "failed",
    ("agents", "OutputGuardrailTripwireTriggered"): "failed",
    ("langgraph", "GraphInterrupt"): "interrupted",
    ("langgraph", "ParentCommand"): "ok",
    ("pydantic_ai", "ApprovalRequired"): "interrupted",
    ("pydantic_ai", "CallDeferred"): "ok",
    ("pydantic_ai", "ModelRetry"): "failed",
    ("pydantic_ai", "RunCancelled"): "cancelled",
    ("pydantic_ai", "SkipToolExecution"): "ok",
    ("pydantic_ai", "ToolFailed"): "failed",
    ("workflows", "WaitingForEvent"): "interrupted",
    ("workflows", "WorkflowCancelledByUser"): "cancelled",
}
"""Only a call that is `interrupted` will be made again, so any other counts towards its limits."""


def context_name(annotation: Any) -> str | None:
    """The name of the class of a framework's context, if that is what a parameter of this type is given."""
    origin, args = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, str | ForwardRef):  # It could not be resolved.
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        return next((name for name in re.findall(r"\w+", text) if name in _CONTEXTS), None)
    if origin is Annotated:
        marks = (each if isinstance(each, type) else type(each) for each in args[1:])
        is_injected = any(name == _INJECTED for mark in marks for _, name in _names(mark))
        return _INJECTED if is_injected else context_name(args[0])
    if origin in (Union, UnionType):
        return next(filter(None, map(context_name, args)), None)
    if not isinstance(kind := origin or annotation, type):
        return context_name(kind.__value__) if type(kind).__name__ == "TypeAliasType" else None
    for package, name in _names(kind):
        if name in _COMMON_NAMES and package in _PACKAGES:
            return name
        if name in _CONTEXTS and not issubclass(kind, BaseModel):
            return name
    return None


def call_id_in(context: Any) -> str | None:
    """The id under which the model requested the call."""
    found = getattr(context, "tool_call_id", None)
    return found if isinstance(found, str) else None


def application_data(context: Any, used_names: Collection[str]) -> list[Any]:
    """What the application put in a context, and its other fields in `used_names`. With none, the context itself."""
    names = {name for _, name in _names(type(context))}
    for name, key in (("RunContext", "deps"), ("RunContextWrapper", "context")):
        if name in names and getattr(context, key, None) is not None:
            return [getattr(context, each, None) for each in sorted({key, "metadata", *used_names})]
    return [context]


def control_flow_status(error: BaseException) -> StepStatus | None:
    """The step's status, if a tool raises `error` to tell its framework what to do next."""
    return next(filter(None, map(_CONTROL_FLOW.get, _names(type(error)))), None)


def has_return_value(result: Any) -> bool:
    """Whether a result is pydantic-ai's wrapper around the value that the model gets."""
    return ("pydantic_ai", "ToolReturn") in _names(type(result))


def _names(kind: type) -> Iterator[tuple[str, str]]:
    """The package and the name of a class, and of each of its bases."""
    return ((str(each.__module__).partition(".")[0], each.__name__) for each in kind.__mro__)
