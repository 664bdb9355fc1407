"""Reading graph state: which keys a node reads, what it writes, and their hashes."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from langchain_core.messages import BaseMessage
from langgraph.types import Command
from pydantic import BaseModel

from governor.util.hashing import SHORT_HISTORY, StateHasher, join_payloads
from governor.util.serialization import Payload
from governor_langchain.messages import as_data, as_message, is_message

_SEQUENCES = (list, tuple)


def _reads_all(name: str) -> Any:
    def method(self: Any, *args: Any) -> Any:
        self.reads.update(dict.fromkeys(dict.keys(self)))
        return getattr(dict, name)(self, *args)

    return method


def _reads_one(name: str) -> Any:
    def method(self: Any, key: Any, *args: Any) -> Any:
        self.reads[key] = None
        return getattr(dict, name)(self, key, *args)

    return method


class TrackedState(dict[str, Any]):
    """A node's input that records the keys read. Whatever takes it whole has read them all."""

    __slots__ = ("reads",)
    reads: dict[str, None]

    __getitem__, get, __contains__, pop, setdefault = map(
        _reads_one, ("__getitem__", "get", "__contains__", "pop", "setdefault")
    )
    __iter__, items, values, copy, __or__, __ror__, __repr__ = map(
        _reads_all, ("__iter__", "items", "values", "copy", "__or__", "__ror__", "__repr__")
    )

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code that makes another of its type, as `dataclasses.asdict` does, gets a plain dict."""
        return dict(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


for _dumper in (yaml.SafeDumper, yaml.Dumper):  # PyYAML goes by exact type
    _dumper.add_representer(TrackedState, _dumper.represent_dict)


def track_reads(state: dict[str, Any], reads: dict[str, None]) -> TrackedState:
    made = dict.__new__(TrackedState)
    dict.update(made, state)
    made.reads = reads
    return made


def fields_of(state: Any) -> Mapping[str, Any] | None:
    if isinstance(state, dict):
        return state if set(map(type, state)) <= {str} else None
    if type(state) is list:
        return None
    if isinstance(state, BaseModel) and not isinstance(state, BaseMessage):
        return vars(state)
    if dataclasses.is_dataclass(state) and not isinstance(state, type):
        return {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return None


def update_of(result: Any) -> Any:
    """The update in whatever a node returned."""
    if result is None:
        return {}
    if isinstance(result, Command):
        update = result.update
        return dict(update) if isinstance(update, _SEQUENCES) and _are_pairs(update) else update_of(update)
    if isinstance(result, _SEQUENCES):
        if len(result) == 1 and isinstance(result[0], Command):
            return update_of(result[0])
        if any(isinstance(part, Command) for part in result):
            return _merge_updates(map(update_of, result))
    return result


def messages_added_by(command: Command[Any]) -> list[Any]:
    """As they were written. Like `add_messages`, it takes anything but a list for one message."""
    if isinstance(command.update, list) and not _is_keyed(command.update):
        return command.update  # The state is a list of messages.
    messages = (fields_of(update_of(command)) or {}).get("messages")
    return messages if isinstance(messages, list) else [] if messages is None else [messages]


def with_message_objects(result: Any) -> Any:
    """The update in a node's result, with the messages of its commands as a list of objects."""
    if type(result) is dict:
        return result
    update, parts = update_of(result), result if isinstance(result, _SEQUENCES) else [result]
    if not (
        isinstance(update, dict) and update.get("messages") and any(isinstance(p, Command) for p in parts)
    ):
        return update
    messages = update["messages"] if isinstance(update["messages"], list) else [update["messages"]]
    return {**update, "messages": [as_message(each) or each for each in messages]}


def _is_keyed(items: list[Any]) -> bool:
    return _are_pairs(items) and any(key == "messages" for key, _ in items)


def _are_pairs(items: Any) -> bool:
    return all(isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str) for item in items)


def _merge_updates(updates: Iterable[Any]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for update in updates:
        for key, value in (fields_of(update) or {}).items():
            if key == "messages" and key in seen:  # Each adds its own, whether or not they are in a list.
                seen[key], value = (each if isinstance(each, list) else [each] for each in (seen[key], value))
            both_lists = isinstance(value, list) and isinstance(seen.get(key), list)
            seen[key] = seen[key] + value if both_lists else value
    return seen


def hash_state(hasher: StateHasher, state: Any, *, written: bool) -> Payload:
    """Done on the caller's thread, since later nodes edit messages and values in place."""
    fields = fields_of(state)
    if fields is None:
        return _hash_value(hasher, "", state, written)
    return join_payloads({key: _hash_value(hasher, key, value, written) for key, value in fields.items()})


def _hash_value(hasher: StateHasher, key: str, value: Any, written: bool) -> Payload:
    if type(value) is list and value and is_message(value[-1]):
        if len(value) <= SHORT_HISTORY:
            return hasher.messages(list(map(as_data, value)))
        return hasher.histories.update(value, as_data).payload
    if key == "state" and isinstance(value, dict) and "messages" in value:
        return hash_state(hasher, value, written=written)  # as a prebuilt agent sends it to each tool call
    if is_message(value):
        return hasher.messages(as_data(value))
    return hasher.value(key, value, written=written)
