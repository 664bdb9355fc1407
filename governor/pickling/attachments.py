"""The application's objects that a Governor holds. Each is pickled by itself, so that a failure can name it."""

import importlib
import pickle
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from governor.engine.runtime import EngineRuntime
from governor.protocol import Protocol
from governor.protocol.validation import on_failure_lists


class AttachmentKey(NamedTuple):
    kind: Literal["argument", "callback", "tool", "function", "model"]
    name: str

    def __str__(self) -> str:
        if self.kind == "argument":
            return f"the function in Governor({self.name}=...)"
        if self.kind == "callback":
            return f"the gov.on callback {self.name}"
        return f"the {self.kind} {self.name} that an action uses"


def dump_attachments(runtime: EngineRuntime) -> dict[AttachmentKey, bytes]:
    dumped = {}
    for key, value in _attachments(runtime):
        try:
            dumped[key] = _dumps(value)
        except Exception as error:
            _report(pickle.PicklingError, key, "pickled", error)
    return dumped


def load_attachments(runtime: EngineRuntime, dumped: dict[AttachmentKey, bytes]) -> None:
    """Adds those that it does not have."""
    present = {key for key, _ in _attachments(runtime)}
    for key in (each for each in dumped if each not in present):
        try:
            value = pickle.loads(dumped[key])
        except Exception as error:
            _report(pickle.UnpicklingError, key, "loaded", error)
        else:
            _attach(runtime, key, value)


def _attachments(runtime: EngineRuntime) -> Iterator[tuple[AttachmentKey, Any]]:
    if runtime.labels_of is not None:
        yield AttachmentKey("argument", "labels"), runtime.labels_of
    if runtime.engine.approver is not None:
        yield AttachmentKey("argument", "approver"), runtime.engine.approver
    for number, (callback, events) in enumerate(runtime.engine.events.subscriptions(), 1):
        name = getattr(callback, "__qualname__", type(callback).__name__)
        for event in sorted(events):
            yield AttachmentKey("callback", f"{number} ({name}) for {event}"), (event, callback)
    for target in _targets(runtime.engine.policies.current.config):
        if target in runtime.tools:
            yield AttachmentKey("tool", target), runtime.tools[target]
        if target in runtime.functions:
            yield AttachmentKey("function", target), runtime.functions[target]
        if target in runtime.models:
            yield AttachmentKey("model", target), runtime.models[target]


def _attach(runtime: EngineRuntime, key: AttachmentKey, value: Any) -> None:
    match key:
        case ("argument", "labels"):
            runtime.labels_of = value
        case ("argument", "approver"):
            runtime.engine.approver = value
        case ("function", _):
            runtime.add_function(value)
        case ("callback", _):
            runtime.engine.events.subscribe(*value)
        case ("tool", name):
            runtime.add_tool(name, value)
        case ("model", name):
            runtime.models[name] = value


def _targets(protocol: Protocol) -> set[str]:
    responses = [each for *_, items in on_failure_lists(protocol) for each in items]
    targets = [each.target for each in (*responses, *protocol.failure_states.definitions)]
    targets += [each.use_model for cap in protocol.budget.shared for each in cap.at]
    return {each for each in targets if isinstance(each, str)}


def _dumps(value: Any) -> bytes:
    """By value if possible, since the process that loads it may have another `__main__`."""
    with suppress(Exception):
        module = sys.modules.get("ray.cloudpickle") or importlib.import_module("cloudpickle")
        return bytes(module.dumps(value))
    return pickle.dumps(value)


def _report(kind: type[pickle.PickleError], key: AttachmentKey, verb: str, error: Exception) -> None:
    """Rules depend on a constructor's function, so no copy is made without it."""
    problem = f"A wrapped object's Governor has {key}, which cannot be {verb} ({error})."
    fix = "Define it at the top level of a module that both processes can import."
    if key.kind == "argument":
        raise kind(f"{problem} {fix}") from error
    warnings.warn(f"{problem} A copy in another process goes without it. {fix}", stacklevel=2)
