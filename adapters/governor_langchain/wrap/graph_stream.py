"""A graph's stream, in whatever shape the caller asked for: reading it, and adding the chunks of a `finish`."""

import copy
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from governor_langchain.messages import history_of

INTERRUPT = "__interrupt__"


class GraphStream:
    def __init__(self, graph: Any, options: Mapping[str, Any], *, nested: bool, buffers: bool) -> None:
        modes = options.get("stream_mode") or ("values" if nested else graph.stream_mode)
        self._has_mode = not isinstance(modes, str)
        self._modes: list[str] = list(modes) if self._has_mode else [modes]
        self._subgraphs = bool(options.get("subgraphs"))
        self._is_v2 = options.get("version") == "v2"
        self.state: Any = None
        """The last state that was streamed."""
        self.interrupted, self._buffers = False, buffers
        self.buffered: list[Any] = []
        """From the first interrupt on. Callers stop reading there, and by then the pause must be stored."""

    def accept(self, chunk: Any) -> bool:
        """Read a chunk, and return whether it can be yielded now."""
        namespace, mode, data = self._unpack(chunk)
        if mode == "values" and not namespace:
            self.state = data
        self.interrupted = self.interrupted or self._is_interrupt(chunk, mode, data)
        if self.interrupted and self._buffers:
            self.buffered.append(chunk)
        return not self.buffered

    def without_interrupts(self) -> list[Any]:
        """The buffered chunks of a run that was stopped, so that nobody is asked anything."""
        if isinstance(self.state, dict):
            self.state = {key: value for key, value in self.state.items() if key != INTERRUPT}
        return [chunk for chunk in self.buffered if not self._is_interrupt(chunk, *self._unpack(chunk)[1:])]

    def closing_chunks(
        self, node: str, state: Any, added: list[BaseMessage], cleared: Mapping[str, None]
    ) -> list[Any]:
        messages = [("messages", (message, {"langgraph_node": node})) for message in added]
        update = {**({"messages": added} if added else {}), **cleared}
        chunks: list[tuple[str, Any]] = [*messages, ("updates", {node: update})]
        changes = dict[str, Any](cleared)
        if (history := history_of(state)) is not None:
            changes["messages"] = [*history, *added]
        if changes and (isinstance(state, dict) or hasattr(state, "__dict__")):
            state = copy.copy(state)
            (state if isinstance(state, dict) else vars(state)).update(changes)
            chunks.append(("values", state))
        return [self._pack(mode, data) for mode, data in chunks if mode in self._modes]

    def _unpack(self, chunk: Any) -> tuple[Any, str, Any]:
        if self._is_v2:
            return chunk["ns"], chunk["type"], chunk["data"]
        if self._subgraphs:
            return chunk[0], chunk[1] if self._has_mode else self._modes[0], chunk[-1]
        return ((), chunk[0], chunk[1]) if self._has_mode else ((), self._modes[0], chunk)

    def _is_interrupt(self, chunk: Any, mode: str, data: Any) -> bool:
        if mode not in ("values", "updates"):
            return False
        in_data = isinstance(data, dict) and INTERRUPT in data
        return in_data or (self._is_v2 and bool(chunk.get("interrupts")))

    def _pack(self, mode: str, data: Any) -> Any:
        if self._is_v2:
            return {"type": mode, "ns": (), "data": data, **({"interrupts": ()} if mode == "values" else {})}
        head = ((),) * self._subgraphs + (mode,) * self._has_mode
        return (*head, data) if head else data
