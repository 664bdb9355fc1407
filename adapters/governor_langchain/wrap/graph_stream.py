"""A graph's stream, in whatever shape the caller asked for: reading it, and adding the chunks of a `finish`."""

import copy
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from governor_langchain.messages import history_of

INTERRUPT = "__interrupt__"


class Chunks:
    def __init__(self, graph: Any, options: Mapping[str, Any], *, nested: bool, holds: bool) -> None:
        modes = options.get("stream_mode") or ("values" if nested else graph.stream_mode)
        self._named = not isinstance(modes, str)
        self._modes: list[str] = list(modes) if self._named else [modes]
        self._subgraphs = bool(options.get("subgraphs"))
        self._parts = options.get("version") == "v2"
        self.state: Any = None
        """The last state that was streamed."""
        self.interrupted, self._holds = False, holds
        self.held: list[Any] = []
        """From the first interrupt on. Callers stop reading there, and by then the pause must be stored."""

    def passes(self, chunk: Any) -> bool:
        """Take note of a chunk, and say whether it can be handed out now."""
        namespace, mode, data = self._opened(chunk)
        if mode == "values" and not namespace:
            self.state = data
        self.interrupted = self.interrupted or self._interrupts(chunk, mode, data)
        if self.interrupted and self._holds:
            self.held.append(chunk)
        return not self.held

    def without_interrupts(self) -> list[Any]:
        """The held chunks of a run that was stopped, so that nobody is asked anything."""
        self.state = _without_interrupt(self.state)
        return [chunk for chunk in self.held if not self._interrupts(chunk, *self._opened(chunk)[1:])]

    def closing(self, node: str, state: Any, added: list[BaseMessage]) -> list[Any]:
        made = [("messages", (message, {"langgraph_node": node})) for message in added]
        chunks: list[tuple[str, Any]] = [*made, ("updates", {node: {"messages": added}})]
        if (history := history_of(state)) is not None:
            state = copy.copy(state)
            (state if isinstance(state, dict) else vars(state))["messages"] = [*history, *added]
            chunks.append(("values", state))
        return [self._shaped(mode, data) for mode, data in chunks if mode in self._modes]

    def _opened(self, chunk: Any) -> tuple[Any, str, Any]:
        if self._parts:
            return chunk["ns"], chunk["type"], chunk["data"]
        if self._subgraphs:
            return chunk[0], chunk[1] if self._named else self._modes[0], chunk[-1]
        return ((), chunk[0], chunk[1]) if self._named else ((), self._modes[0], chunk)

    def _interrupts(self, chunk: Any, mode: str, data: Any) -> bool:
        if mode not in ("values", "updates"):
            return False
        return (isinstance(data, dict) and INTERRUPT in data) or (
            self._parts and bool(chunk.get("interrupts"))
        )

    def _shaped(self, mode: str, data: Any) -> Any:
        if self._parts:
            return {"type": mode, "ns": (), "data": data, **({"interrupts": ()} if mode == "values" else {})}
        head = ((),) * self._subgraphs + (mode,) * self._named
        return (*head, data) if head else data


def _without_interrupt(state: Any) -> Any:
    return (
        {key: value for key, value in state.items() if key != INTERRUPT} if isinstance(state, dict) else state
    )
