"""Reads from a checkpointer what had happened on a thread by a given time."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import Checkpoint

from governor.adapter import SYNC, Driver
from governor.records import Kind
from governor_langchain.messages import history_of

_PAGE = 10


async def last_checkpoint(saver: Any, thread_id: Any, before: float, driver: Driver) -> Checkpoint | None:
    """The last that the graph wrote itself. One from `update_state` shows no step."""
    config: RunnableConfig = {"configurable": {"thread_id": thread_id, "checkpoint_ns": ""}}
    options: dict[str, Any] = {"filter": {"source": "loop"}, "limit": _PAGE}
    while True:
        if driver is SYNC:
            page = list(saver.list(config, **options))
        else:
            page = [each async for each in saver.alist(config, **options)]
        found = next((each.checkpoint for each in page if written_at(each.checkpoint) < before), None)
        if found is not None or len(page) < _PAGE:
            return found
        options["before"] = page[-1].config


def written_at(checkpoint: Checkpoint) -> float:
    return datetime.fromisoformat(checkpoint["ts"]).timestamp()


def succeeded_steps(checkpoint: Checkpoint) -> Collection[tuple[Kind, str]]:
    """The nodes that have finished, and the tools that have a good result in the conversation."""
    found: set[tuple[Kind, str]] = {
        ("node", name) for name in checkpoint["versions_seen"] if name[:2] != "__"
    }
    requested: dict[str, str] = {}
    for message in history_of(checkpoint["channel_values"]) or ():
        requested |= {call["id"]: call["name"] for call in getattr(message, "tool_calls", ())}
        if isinstance(message, ToolMessage) and message.status != "error":
            found.add(("tool", message.name or requested.get(message.tool_call_id, "")))
    return found
