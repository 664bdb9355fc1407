"""A node's edges, from which node wrote which channel of its graph, superstep by superstep."""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.types import Send

from governor.adapter import Upstream
from governor_langchain.compat.task import NO_TASK, GraphTask, has_reducer

MAX_STORED_WRITES = 256
SEND_PREFIX = "sent to "


class ChannelLog:
    def __init__(self, dumped: Mapping[str, Any] | None = None) -> None:
        self._lock = threading.Lock()
        self._log: dict[str, list[tuple[int, str]]] = dumped["log"] if dumped else {}
        """By channel, each write's superstep and step."""
        self._turns: dict[str, list[tuple[int, str]]] = dumped["turns"] if dumped else {}
        """By node, the supersteps in which it ran, with one step of each."""
        self._unread: list[tuple[int, str, Iterable[tuple[str, Any]]]] = []
        self._senders: dict[int, tuple[Any, str]] = {}
        self.superstep = -1

    def add_node_run(self, superstep: int, node: str, step: str, writes: Iterable[tuple[str, Any]]) -> None:
        """`writes` is read only once the superstep is over, since the node's routers have yet to add to it."""
        with self._lock:
            self._unread.append((superstep, step, writes))
            turns = self._turns.setdefault(node, [])
            if not turns or turns[-1][0] != superstep:
                turns[:] = [*turns[-1:], (superstep, step)]

    def advance_to(self, superstep: int) -> None:
        with self._lock:
            if superstep != self.superstep:
                self.superstep = superstep
                self._senders.clear()
                self._read_writes()

    def data_sources(
        self, node: str, superstep: int, keys: Iterable[str], reduced: Collection[str]
    ) -> list[str]:
        """The steps whose writes a node read. `reduced` are the keys that have a reducer.

        For those, a node is linked to its own last turn and to the writes since, not to all of them again.
        """
        since, before = self._last_turn(node, superstep)
        found: list[str] = []
        for key in keys:
            if key in reduced:
                found += self._writers(key, since, superstep)
                if before is not None and key in self._log and self._log[key][0][0] < since:
                    found.append(before)
            else:
                found += self._latest(key, superstep)
        return found

    def control_sources(self, node: str, superstep: int, triggers: Iterable[str]) -> list[str]:
        """The steps that made a node run."""
        since, _ = self._last_turn(node, superstep)
        found = [step for channel in triggers for step in self._writers(channel, since, superstep)]
        return found or self._latest("", superstep)

    def sender(self, node: str, superstep: int, argument: Any) -> list[str]:
        """The step whose `Send` gave a node its input."""
        if found := self._senders.get(id(argument)):
            return [found[1]]
        return self._latest(SEND_PREFIX + node, superstep) or self._latest("", superstep)

    def dump(self) -> dict[str, Any]:
        with self._lock:
            self._read_writes()
            return {
                "log": {key: log[-MAX_STORED_WRITES:] for key, log in self._log.items()},
                "turns": self._turns,
            }

    def _read_writes(self) -> None:
        for superstep, step, writes in self._unread:
            channels = {""}  # stands for the node having run at all
            for channel, value in list(writes):
                if isinstance(value, Send):
                    self._senders[id(value.arg)] = value.arg, step
                channels.add(SEND_PREFIX + value.node if isinstance(value, Send) else channel)
            for channel in channels:
                self._log.setdefault(channel, []).append((superstep, step))
        self._unread.clear()

    def _last_turn(self, node: str, superstep: int) -> tuple[int, str | None]:
        newest_first = reversed(self._turns.get(node, ()))
        return next(((at, step) for at, step in newest_first if at < superstep), (-1, None))

    def _writers(self, channel: str, since: int, before: int) -> list[str]:
        found = []
        for at, step in reversed(self._log.get(channel, ())):
            if at < since:
                break
            if at < before:
                found.append(step)
        return found[::-1]

    def _latest(self, channel: str, before: int) -> list[str]:
        last = next((at for at, _ in reversed(self._log.get(channel, ())) if at < before), None)
        return [] if last is None else self._writers(channel, last, before)


@dataclass(slots=True)
class NodeSources(Upstream):
    invocation: Any = None
    task: GraphTask = NO_TASK
    channels: Any = None
    writes: Collection[tuple[str, Any]] = ()
    input: Any = None
    """What was sent to the node, or else the keys of its state."""

    def find(self, read_count: int | None = None) -> tuple[Sequence[str], Sequence[str]]:
        task, log = self.task, self.invocation.graph_lineage(self.task.graph, ChannelLog)
        node, superstep = task.node, task.superstep
        log.advance_to(superstep)
        if task.was_sent:
            return log.sender(node, superstep, self.input), ()
        keys = self.input if self.reads is None else list(self.reads)[:read_count]
        reduced = {key for key in keys if has_reducer(self.channels.get(key))}
        data = log.data_sources(node, superstep, keys, reduced)
        return data, log.control_sources(node, superstep, task.triggers)

    def publish(self, step_id: str) -> None:
        log = self.invocation.graph_lineage(self.task.graph, ChannelLog)
        log.add_node_run(self.task.superstep, self.task.node, step_id, self.writes)
