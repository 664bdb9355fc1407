"""Where a plan's values are kept: as text with their types in a checkpoint, or in the caller's store."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from langgraph.store.base import BaseStore, GetOp

from governor.adapter.calls import NOTHING
from governor.errors import GovernorError, ProtocolError
from governor.planning.execution.checkpoint import CheckpointEntry
from governor.util import typed_json
from governor.util.drivers import SYNC, Driver
from governor.util.serialization import MAX_BYTES


def freeze(value: Any) -> str | None:
    try:
        text = json.dumps(typed_json.write(value), separators=(",", ":"))
    except (typed_json.Unwritable, RecursionError, ValueError):
        return None
    return text if len(text) <= MAX_BYTES else None


def thaw(text: str | None) -> Any:
    """`NOTHING` if it was not kept, or this process does not have its class."""
    try:
        return NOTHING if text is None else typed_json.read(json.loads(text))
    except (GovernorError, KeyError):
        return NOTHING


def outputs_of(finished: Iterable[CheckpointEntry]) -> dict[str, Any]:
    values = {entry.output: thaw(entry.value) for entry in finished if entry.output}
    return {name: value for name, value in values.items() if value is not NOTHING}


async def recall(
    memory: BaseStore | None, namespace: tuple[str, ...], keys: Collection[str], driver: Driver
) -> dict[str, Any]:
    if memory is None or not keys:
        return {}
    reads = [GetOp(namespace, key) for key in keys]
    items: list[Any] = memory.batch(reads) if driver is SYNC else await memory.abatch(reads)
    return {key: item.value for key, item in zip(keys, items, strict=True) if item is not None}


def namespace_in(memory: Any, namespace: Any) -> tuple[str, ...]:
    if not isinstance(memory, BaseStore | None):
        raise ProtocolError(f"memory must be a LangGraph store, not a {type(memory).__name__}.")
    return names_in(namespace, 'namespace must be a tuple of names, such as ("users", "42").')


def names_in(given: Any, refusal: str) -> tuple[str, ...]:
    """One name stands for a tuple of it."""
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ProtocolError(refusal)
    return names
