"""A node's turn, translated for the step path."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import RunnableConfig
from langgraph.types import Send

from governor.adapter.calls import NOTHING, Declared
from governor.engine.attempt import Attempt
from governor.engine.run import Run
from governor.records import Kind
from governor.util.serialization import Payload, fix_surrogates, is_json, to_jsonable
from governor_langchain.callbacks.base import meter_here
from governor_langchain.channel_log import SENT
from governor_langchain.compat import private_api
from governor_langchain.control_flow import FrameworkCall
from governor_langchain.messages import closing_messages, history_of
from governor_langchain.state import WatchedState, fields_of, state_payload, update_of, watched

HALTED = "halted"
"""In an invocation's notes: the task of the top-level node that was last begun or refused."""


class NodeCall(FrameworkCall):
    kind: Kind = "node"
    hands_out_config = False
    """A user's code gets its config, and may take it to a thread."""
    _runs = 0

    def __init__(
        self,
        name: str,
        state: Any,
        config: RunnableConfig,
        body: Callable[[Any], Any],
        *,
        declared: Declared,
        watch: bool = False,
    ) -> None:
        """`watch` is for a user's function, whose reads are worth telling apart."""
        self.name, self.args, self.declared = fix_surrogates(name), state, declared
        self._body = body
        self.task, self._callbacks = private_api.Task(config), config.get("callbacks")
        self.place = self.task.place
        self.reads_exactly = watch and type(state) is dict
        self.reads: dict[str, None] = {}

    # Executing

    def run(self) -> Any:
        return _plain(self._body(self._state()))

    async def arun(self) -> Any:
        return _plain(await self._body(self._state()))

    def _state(self) -> Any:
        if self._runs:
            self.task.rewind_interrupts()
        self._runs += 1
        if self.hands_out_config and self.task.is_task and isinstance(self._callbacks, BaseCallbackManager):
            self._callbacks.add_handler(
                meter_here()
            )  # The manager is the task's own, and `get_config` gives it too.
        return watched(self.args, self.reads) if self.reads_exactly else self.args

    # Reading

    def value(self, result: Any) -> Any:
        return update_of(result)

    def caller(self, *, wide: bool) -> Any:
        return self.task.caller()

    def input_payload(self, run: Run) -> Payload:
        return state_payload(run.digests, self.args, written=not self.task or self.task.was_sent)

    def output_payload(self, run: Run, result: Any) -> Payload:
        return state_payload(run.digests, update_of(result), written=True)

    # Lineage

    def begun(self, attempt: Attempt) -> None:
        parent = attempt.parent
        # A governed function that a node calls is a step inside that node, and no node of the graph.
        self.has_own_edges = self.task.is_task and (parent is None or parent.call.place != self.place)
        if parent is None:
            attempt.invocation.opening.notes[HALTED] = self.task

    def sources(self, attempt: Attempt, reads: int | None = None) -> tuple[Sequence[str], Sequence[str]]:
        if not self.has_own_edges:
            return (), ()
        task, node, superstep = self.task, self.task.node, self.task.superstep
        flow = attempt.invocation.flow(task.graph)
        flow.reach(superstep)
        if task.was_sent:
            return flow.sent(node, superstep, self.args), ()
        keys = list(self.reads)[:reads] if self.reads_exactly else list(fields_of(self.args) or ("__root__",))
        return flow.fed(node, superstep, keys, task.merged_keys(keys)), flow.led(
            node, superstep, task.triggers
        )

    def release(self) -> None:
        if not self.task.was_sent:  # What was sent is found by its identity.
            self.args = dict.fromkeys(fields_of(self.args) or ("__root__",))
        self.task = private_api.EndedTask(self.task)
        del self._body, self._callbacks

    def recorded(self, attempt: Attempt) -> None:
        if self.has_own_edges and attempt.concluded and attempt.status != "interrupted":
            task = self.task
            attempt.invocation.flow(task.graph).ended(
                task.superstep, task.node, attempt.id, _channels(task.writes)
            )

    # Giving something else in a result's place

    def result_of(self, value: Any) -> Any:
        return to_jsonable(value)

    def skipped(self) -> Any:
        return None

    def freeze(self, result: Any) -> Any:
        return {"value": to_jsonable(result)} if is_json(result) else NOTHING

    def thaw(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return to_jsonable(data["value"])

    def closing(self, attempt: Attempt, reason: str, *, finish: bool) -> Any:
        """In an unwrapped graph, the first node that meets a stop closes the conversation."""
        history, notes, stop = history_of(self.args), attempt.invocation.opening.notes, attempt.run.stop
        if history is None or not self.task or stop is None or notes.setdefault("closed", self) is not self:
            return NOTHING
        added = closing_messages(history, attempt.run, stop.code, reason, finish=finish)
        return {"messages": added} if added else NOTHING


def _plain(result: Any) -> Any:
    return result.copy() if isinstance(result, WatchedState) else result


def _channels(writes: Collection[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for channel, value in list(writes):
        yield (SENT + value.node, value.arg) if isinstance(value, Send) else (channel, value)
