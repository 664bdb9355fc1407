"""Reads from a checkpointer what had happened on a thread by a given time."""

from collections.abc import Collection
from datetime import datetime
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.base import CheckpointTuple

from governor.adapter import SYNC, Driver, ThreadPast
from governor.records import Kind
from governor_langchain.messages import REFUSAL_METADATA, as_message, history_of


async def read_past(
    saver: Any,
    thread_id: Any,
    before: float,
    driver: Driver,
    *,
    tools: Collection[str],
    governed: bool,
    mid_turn: bool,
) -> ThreadPast | None:
    """It reads every checkpoint, those of subgraphs too, since the last may have been trimmed or summarised."""
    config, seen = {"configurable": {"thread_id": thread_id}}, _SeenSteps(before)
    if driver is SYNC:
        for saved in saver.list(config):
            seen.add(saved)
    else:
        async for saved in saver.alist(config):
            seen.add(saved)
    if not seen.times:
        return None
    return ThreadPast(
        min(seen.times),
        max(seen.times),
        seen.succeeded,
        seen.failed,
        tools if seen.is_conversation else (),
        governed,
        maybe_this_turn=mid_turn and not governed and seen.turns <= 1,
    )


class _SeenSteps:
    def __init__(self, before: float) -> None:
        self._before, self.turns, self.is_conversation = before, 0, False
        self.times: list[float] = []
        self.succeeded: set[tuple[Kind, str]] = set()
        self.failed: set[tuple[Kind, str]] = set()

    def add(self, saved: CheckpointTuple) -> None:
        checkpoint, source = saved.checkpoint, saved.metadata.get("source")
        if (at := datetime.fromisoformat(checkpoint["ts"]).timestamp()) >= self._before:
            return
        is_top = not saved.config["configurable"].get("checkpoint_ns")
        self.turns += is_top and source == "input"
        if source != "loop":  # One from `update_state` shows no step.
            return
        self.times.append(at)
        self.succeeded.update(("node", name) for name in checkpoint["versions_seen"] if name[:2] != "__")
        history = history_of(checkpoint["channel_values"])
        self.is_conversation |= is_top and history is not None
        requested: dict[str, str] = {}
        for message in map(as_message, history or ()):
            requested.update((call["id"], call["name"]) for call in getattr(message, "tool_calls", ()))
            if isinstance(message, ToolMessage) and message.response_metadata != REFUSAL_METADATA:
                found = self.failed if message.status == "error" else self.succeeded
                found.add(("tool", message.name or requested.get(message.tool_call_id, "")))
