"""A governed graph. Every way of running one passes through `stream` or `astream`."""

import functools
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent, GraphResumeEvent
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.constants import END, START
from langgraph.pregel import Pregel
from langgraph.types import Command

from governor.adapter import ASYNC, SYNC, Driver, InvocationHandle, Outcome, run_sync
from governor.errors import ResumeConflict, StepFailed
from governor_langchain.callbacks.root_tracker import find_root
from governor_langchain.compat import private_api
from governor_langchain.compat.task import GraphTask
from governor_langchain.control_flow import GraphStop
from governor_langchain.invocation import RESPONSE_KEY, LangChainInvocation, scope_of
from governor_langchain.messages import LEFT_UNFINISHED, SUPERSEDED, closing_messages, history_of
from governor_langchain.wrap.base import with_handler
from governor_langchain.wrap.graph_stream import GraphStream
from governor_langchain.wrap.node import MARKER
from governor_langchain.wrap.proxy import binding_of, unwrap


class GovernedGraph:
    def stream(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        turn = GraphInvocation(self, input, config, kwargs)
        if (outer := turn.scope.invocation) is not None:
            yield from outer.iterate(unwrap(self).stream(input, config, **kwargs), turn.scope.step)
            return
        config, error = run_sync(turn.open(SYNC)), None
        try:
            with closing(turn.invocation.iterate(unwrap(self).stream(input, config, **kwargs))) as chunks:
                for chunk in chunks:
                    if turn.stream.accept(chunk):
                        yield chunk
        except BaseException as caught:
            error = caught
        ending = run_sync(turn.close(SYNC, error))
        yield from ending.value
        ending.unwrap()

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        turn = GraphInvocation(self, input, config, kwargs)
        if (outer := turn.scope.invocation) is not None:
            source = unwrap(self).astream(input, config, **kwargs)
            async with aclosing(outer.aiterate(source, turn.scope.step)) as chunks:
                async for chunk in chunks:
                    yield chunk
            return
        config, error = await turn.open(ASYNC), None
        try:
            source = unwrap(self).astream(input, config, **kwargs)
            async with aclosing(turn.invocation.aiterate(source)) as chunks:
                async for chunk in chunks:
                    if turn.stream.accept(chunk):
                        yield chunk
        except BaseException as caught:
            error = caught
        ending = await turn.close(ASYNC, error)
        for chunk in ending.value:
            yield chunk
        ending.unwrap()


def tools_and_nodes(graph: Pregel[Any]) -> tuple[dict[str, BaseTool], set[str]]:
    """Those that can be seen in a graph and its subgraphs."""
    tools: dict[str, BaseTool] = {}
    nodes = graph.nodes.keys() - {START}
    for node in graph.nodes.values():
        functions = private_api.functions_of(node.bound).values()
        nodes.update(getattr(each, MARKER)[1] for each in functions if hasattr(each, MARKER))
        tools = {**getattr(node.bound, "tools_by_name", {}), **tools}
        for subgraph in (each for each in node.subgraphs if isinstance(each, Pregel)):
            inner_tools, inner_nodes = tools_and_nodes(subgraph)
            tools, nodes = {**inner_tools, **tools}, nodes | inner_nodes
    return tools, nodes


class _InterruptListener(GraphCallbackHandler):
    """Learns that the graph has paused, which not every stream mode shows."""

    run_inline = ignore_chain = ignore_llm = ignore_chat_model = ignore_agent = True

    def __init__(self, invocation: InvocationHandle, run_id: uuid.UUID) -> None:
        self._invocation, self._run_id = invocation, run_id

    def on_resume(self, event: GraphResumeEvent) -> None:
        if event.run_id == self._run_id and not self._invocation.info.namespace:
            self._invocation.info.resume_points = [event.checkpoint_id]

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        if event.run_id == self._run_id:
            self._invocation.interrupts = {interrupt.id: interrupt.value for interrupt in event.interrupts}


class GraphInvocation:
    """One call to a governed graph: an invocation of its own, unless it is inside another's step."""

    def __init__(self, graph: Any, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]) -> None:
        self.runtime = binding_of(graph).runtime
        self.graph, self.input, self.given_config, self.kwargs = graph, input, config, kwargs
        self.config = private_api.graph_config(graph, config)
        self.scope = scope_of(self.runtime, self.config)
        if self.scope.invocation is not None and graph.checkpointer is False:
            self.runtime.forbid_pause(self.scope, *tools_and_nodes(graph))

    async def open(self, driver: Driver) -> RunnableConfig | None:
        """Start the invocation, and return the config to run the graph with."""
        graph, input, config = self.graph, self.input, self.config
        self.task = task = GraphTask(config)
        self.stream = GraphStream(
            graph, self.kwargs, nested=bool(task), buffers=not private_api.streams_events(config)
        )
        tools, nodes = tools_and_nodes(graph)
        saver = graph.checkpointer is not False and (task.checkpointer or graph.checkpointer)
        # Not from the task: a checkpoint keeps an old answer, and would give it to the next question.
        root = find_root(config) if task else None
        self.info = LangChainInvocation.of(
            config,
            "invoke_agent" if tools else "invoke_workflow",
            graph.get_name(),
            input=input,
            namespace=task.namespace_in_thread,
            checkpointed=isinstance(saver, BaseCheckpointSaver),
            resuming=input is None or isinstance(input, Command) or (bool(task) and task.resuming),
            answer=input.resume if isinstance(input, Command) else root.answer if root else None,
            checkpointer=saver,
            repairs_history=True,
            tools=tools,
            nodes=nodes,
        )
        # With no answer, an earlier checkpoint is time travel, and LangGraph forks the thread.
        if self.info.answer is not None and not task and (start := task.configurable.get("checkpoint_id")):
            self.info.resume_points = [start]
        self.invocation = invocation = self.runtime.invocation(self.info, self.scope)
        await invocation.open(driver)
        if invocation.superseded == "claim":
            await self._repair_history(driver, "EXECUTION_ERROR", LEFT_UNFINISHED, finish=False)
        elif invocation.superseded:
            await self._repair_history(driver, "APPROVAL_DENIED", SUPERSEDED, finish=False)
        if not invocation.resumable:
            return self.given_config
        run_id = config.get("run_id") or uuid.uuid4()
        return {**with_handler(self.given_config, _InterruptListener(invocation, run_id)), "run_id": run_id}

    async def close(self, driver: Driver, error: BaseException | None) -> Outcome:
        """End the invocation. The value is the stream's last chunks, which come before any error."""
        invocation = self.invocation
        first_superstep = self.info.first_superstep
        self.info.moved_on = first_superstep is not None and self.info.last_task.superstep > first_superstep
        cannot_resume = not (invocation.resumable or self.task)
        if self.stream.interrupted and invocation.interrupts is None and cannot_resume:
            invocation.interrupts = {}
        error = (await self.runtime.drain(invocation, Outcome(error=error), driver)).error
        stop = invocation.run.stop
        last = self.stream.buffered if stop is None else self.stream.without_interrupts()
        try:
            if isinstance(error, ResumeConflict):
                last = []
            elif stop is not None and isinstance(error, Exception | None):
                last += await self._repair_history(driver, stop.code, stop.reason, finish=stop.finish)
                if stop.finish and isinstance(error, GraphStop | StepFailed):
                    error = None
            elif isinstance(error, StepFailed):
                await self._repair_history(driver, error.failure.code, error.failure.message, finish=False)
        except BaseException as caught:
            error = caught
        error = (await self.runtime.finish(invocation, Outcome(error=error), driver)).error
        return Outcome(last if isinstance(error, Exception | None) else [], error)

    async def _repair_history(self, driver: Driver, code: str, reason: str, *, finish: bool) -> list[Any]:
        """Answer the open tool calls. Returns the chunks that a `finish` adds to the stream."""
        run, nodes, state = self.invocation.run, self.graph.nodes, self.stream.state
        node = self.info.last_task.node if self.info.last_task.node in nodes else list(nodes)[-1]
        close = functools.partial(closing_messages, run=run, code=code, reason=reason, finish=finish)
        added: list[Any] = []
        cleared = {RESPONSE_KEY: None} if run.stop is not None and self._has_stale_response() else {}
        if self.invocation.resumable and not self.task:
            # A state that is a class may not take `None`.
            saved, added = await self._repair_thread(
                driver, node, close, {} if nodes[node].mapper else cleared
            )
            if isinstance(state, dict):
                state = {key: saved.get(key, value) for key, value in state.items()}
        elif (history := history_of(state)) is not None or "messages" in self.graph.channels:
            added = close(history or [])
        return (
            self.stream.closing_chunks(node, state, added, cleared) if finish and (added or cleared) else []
        )

    def _has_stale_response(self) -> bool:
        """Whether the caller would get the structured response of an earlier turn."""
        current = self.info.last_task.last_value(RESPONSE_KEY)
        if current is None:  # A graph around this one keeps its own value, unless that is overwritten.
            return (
                bool(self.task)
                and self.task.last_value(RESPONSE_KEY) is not None
                and RESPONSE_KEY in self.graph.channels
            )
        return current is self.info.earlier_response

    async def _repair_thread(
        self, driver: Driver, node: str, close: Any, cleared: dict[str, None]
    ) -> tuple[Any, list[Any]]:
        """Add the messages `close(history)` to the checkpointed thread. Returns its state before them, and them.

        A thread that has only failed, and needs none, is left as it is so that it can be resumed.
        """
        graph, stopped = private_api.without_routers(unwrap(self.graph), node), self.invocation.run.stop
        latest = {key: value for key, value in self.config["configurable"].items() if key != "checkpoint_id"}
        config: RunnableConfig = {"configurable": latest}
        state = graph.get_state(config) if driver is SYNC else await graph.aget_state(config)
        added = [] if (history := history_of(state.values)) is None else close(history)
        update: dict[str, Any] = {**({"messages": added} if added else {}), **cleared}
        updates: list[tuple[Any, str]] = [(update, node)] if update else []
        if (stopped or added) and any(task.result is not None or task.interrupts for task in state.tasks):
            updates.insert(0, (None, END))  # keeps the work of the nodes that finished beside the stopped one
        for values, as_node in updates:
            if driver is SYNC:
                graph.update_state(config, values, as_node)
            else:
                await graph.aupdate_state(config, values, as_node)
        return state.values, added
