"""A governed graph. Every way of running one passes through `stream` or `astream`."""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.types import Command

from governor.engine.invocation import Invocation
from governor.errors import StepFailed
from governor.util.drivers import ASYNC, SYNC, Driver, Outcome, run_sync
from governor_langchain.callbacks import root_tracker
from governor_langchain.callbacks.base import scope_of, with_handler
from governor_langchain.compat import private_api
from governor_langchain.config import answers_in, opening_for
from governor_langchain.control_flow import Halt
from governor_langchain.endings import close_history, conclude, settle_up
from governor_langchain.entry import apulled, pulled
from governor_langchain.inventory import check_that_nobody_is_asked, inventory_of
from governor_langchain.messages import OVERTAKEN, closing_messages, history_of
from governor_langchain.node_calls import HALTED
from governor_langchain.replay.turns import GIVEN
from governor_langchain.toolbox import TOOLS
from governor_langchain.wrap.graph_stream import Chunks
from governor_langchain.wrap.proxy import bare, binding_of


class GovernedGraph:
    def stream(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        turn = _Turn(self, input, config, kwargs)
        if turn.outer is not None:
            yield from pulled(bare(self).stream(input, config, **kwargs), turn.outer, turn.scope.attempt)
            return
        config, error = run_sync(turn.open(SYNC)), None
        try:
            with closing(pulled(bare(self).stream(input, config, **kwargs), turn.invocation, None)) as chunks:
                for chunk in chunks:
                    if turn.chunks.passes(chunk):
                        yield chunk
        except BaseException as caught:
            error = caught
        ending = run_sync(turn.close(SYNC, error))
        yield from ending.value
        ending.unwrap()

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        turn = _Turn(self, input, config, kwargs)
        if turn.outer is not None:
            inner = bare(self).astream(input, config, **kwargs)
            async with aclosing(apulled(inner, turn.outer, turn.scope.attempt)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        config, error = await turn.open(ASYNC), None
        try:
            async with aclosing(
                apulled(bare(self).astream(input, config, **kwargs), turn.invocation, None)
            ) as chunks:
                async for chunk in chunks:
                    if turn.chunks.passes(chunk):
                        yield chunk
        except BaseException as caught:
            error = caught
        ending = await turn.close(ASYNC, error)
        for chunk in ending.value:
            yield chunk
        ending.unwrap()


class _Pauses(GraphCallbackHandler):
    """Hears that the graph has paused, which not every stream mode shows."""

    run_inline = ignore_chain = ignore_llm = ignore_chat_model = ignore_agent = True

    def __init__(self, invocation: Invocation, run_id: uuid.UUID) -> None:
        self._invocation, self._run_id = invocation, run_id

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if event.run_id == self._run_id:
            self._invocation.interrupts = {interrupt.id: interrupt.value for interrupt in event.interrupts}


class _Turn:
    """One call to a governed graph: an invocation of its own, unless it is inside another's step."""

    def __init__(self, graph: Any, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]) -> None:
        self.engine = binding_of(graph).engine
        self.graph, self.input, self.given, self.kwargs = graph, input, config, kwargs
        self.config = private_api.graph_config(graph, config)
        self.scope = scope_of(self.engine, self.config)
        self.outer = self.scope.invocation
        if self.outer is not None and graph.checkpointer is False and not self.outer.rehearsal:
            check_that_nobody_is_asked(self.engine, self.outer.run.rulebook, graph)
            if self.scope.attempt is not None:
                self.outer.run.cannot_pause.add(self.scope.attempt.id)

    async def open(self, driver: Driver) -> RunnableConfig | None:
        """Begin the invocation, and return the config to run the graph with."""
        engine, graph, input = self.engine, self.graph, self.input
        self.task = task = private_api.Task(self.config)
        self.chunks = Chunks(
            graph, self.kwargs, nested=bool(task), holds=not private_api.is_tapped(self.config)
        )
        parts = inventory_of(graph)
        title = ("invoke_agent" if parts.tools else "invoke_workflow", graph.get_name())
        opening = opening_for(engine, self.config, title, tidies_up=True, place=task.place_in_thread)
        saver = graph.checkpointer is not False and (task.checkpointer or graph.checkpointer)
        opening.checkpointed = isinstance(saver, BaseCheckpointSaver)
        opening.resuming = input is None or isinstance(input, Command) or (bool(task) and task.resuming)
        # Not from the task: a checkpoint keeps an old answer, and would give it to the next question.
        root = root_tracker.find(self.config, None)
        resume = input.resume if isinstance(input, Command) else root.resume if task and root else None
        opening.answers = answers_in(resume, opening.notes)
        opening.notes.update({TOOLS: parts.tools, GIVEN: input})
        self.invocation = invocation = Invocation(engine, self.scope.block, opening)
        if not (invocation.resumable or invocation.rehearsal):
            check_that_nobody_is_asked(engine, engine.rulebook, graph)
        await invocation.open(driver)
        if invocation.left_unanswered:
            await self._tidy(driver, "APPROVAL_DENIED", OVERTAKEN, finish=False)
        if not invocation.resumable:
            return self.given
        run_id = self.config.get("run_id") or uuid.uuid4()
        return {**with_handler(self.given, _Pauses(invocation, run_id)), "run_id": run_id}

    async def close(self, driver: Driver, error: BaseException | None) -> Outcome:
        """End the invocation. The value is the stream's last chunks, which come before any error."""
        invocation = self.invocation
        if (
            self.chunks.interrupted
            and invocation.interrupts is None
            and not invocation.resumable
            and not self.task
        ):
            invocation.interrupts = {}
        error = (await settle_up(invocation, Outcome(error=error), driver)).error
        await invocation.land(driver)
        stop = invocation.run.stop
        last = self.chunks.held if stop is None else self.chunks.without_interrupts()
        try:
            if stop is not None and (error is None or isinstance(error, Exception)):
                last += await self._tidy(driver, stop.code, stop.reason, finish=stop.finish)
                if stop.finish and isinstance(error, Halt | StepFailed):
                    error = None
            elif isinstance(error, StepFailed):
                await self._tidy(driver, error.failure.code, error.failure.message, finish=False)
        except BaseException as caught:
            error = caught
        error = (await conclude(invocation, Outcome(error=error), driver)).error
        return Outcome(last if error is None or isinstance(error, Exception) else [], error)

    async def _tidy(self, driver: Driver, code: str, reason: str, *, finish: bool) -> list[Any]:
        invocation, nodes = self.invocation, self.graph.nodes
        node: str = getattr(invocation.opening.notes.get(HALTED), "node", "")
        node = node if node in nodes else list(nodes)[-1]

        def closing(history: Sequence[Any]) -> list[BaseMessage]:
            return closing_messages(history, invocation.run, code, reason, finish=finish)

        state = self.chunks.state
        if invocation.resumable and not self.task:
            saved, added = await close_history(
                bare(self.graph), self.config, node, closing, driver, stopped=invocation.run.stop is not None
            )
            state = (
                {key: saved.get(key, value) for key, value in state.items()}
                if isinstance(state, dict)
                else state
            )
        elif (history := history_of(state)) is not None or "messages" in self.graph.channels:
            added = closing(history or [])
        else:
            added = []
        return self.chunks.closing(node, state, added) if finish and added else []
