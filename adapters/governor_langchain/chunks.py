"""The last chunks of a stream that `finish` ends, in whatever shape the caller asked for."""

import copy
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from governor_langchain.messages import history_of


class Chunks:
    def __init__(self, graph: Any, options: Mapping[str, Any], *, nested: bool) -> None:
        modes = options.get("stream_mode") or ("values" if nested else graph.stream_mode)
        self._named = not isinstance(modes, str)
        self._modes: list[str] = list(modes) if self._named else [modes]
        self._subgraphs = bool(options.get("subgraphs"))
        self._parts = options.get("version") == "v2"
        self.state: Any = None
        """The last state that was streamed."""

    def seen(self, chunk: Any) -> Any:
        if "values" in self._modes:
            if self._parts:
                namespace, mode, data = chunk["ns"], chunk["type"], chunk["data"]
            else:
                *head, data = chunk if self._named or self._subgraphs else (chunk,)
                namespace, mode = head[0] if self._subgraphs else (), head[-1] if self._named else "values"
            if mode == "values" and not namespace:
                self.state = data
        return chunk

    def closing(self, node: str, state: Any, added: list[BaseMessage]) -> list[Any]:
        made = [("messages", (message, {"langgraph_node": node})) for message in added]
        chunks: list[tuple[str, Any]] = [*made, ("updates", {node: {"messages": added}})]
        if (history := history_of(state)) is not None:
            state = copy.copy(state)
            (state if isinstance(state, dict) else vars(state))["messages"] = [*history, *added]
            chunks.append(("values", state))
        return [self._shaped(mode, data) for mode, data in chunks if mode in self._modes]

    def _shaped(self, mode: str, data: Any) -> Any:
        if self._parts:
            return {"type": mode, "ns": (), "data": data, **({"interrupts": ()} if mode == "values" else {})}
        head = ((),) * self._subgraphs + (mode,) * self._named
        return (*head, data) if head else data
