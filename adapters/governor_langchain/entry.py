"""How a call finds its invocation, or begins one, and is sent down the step path."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, closing
from typing import Any, Protocol
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphInterrupt

from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor.engine.invocation import Invocation
from governor.engine.pipeline import take_step
from governor.engine.scope import Inside
from governor.util.drivers import ASYNC, SYNC, Driver, Handover, Outcome, run_sync
from governor_langchain.callbacks import root_tracker
from governor_langchain.callbacks.base import scope_of
from governor_langchain.config import ALONE, first_step, opening_for
from governor_langchain.control_flow import FrameworkCall
from governor_langchain.endings import conclude
from governor_langchain.replay.turns import GIVEN

_END: Any = object()


class Streaming(Protocol):
    def chunks(self) -> Iterator[Any]: ...
    def achunks(self) -> AsyncIterator[Any]: ...
    def gathered(self, chunks: list[Any]) -> Any: ...
    def as_chunk(self, result: Any) -> Any: ...


async def step(
    engine: Engine,
    call: FrameworkCall,
    config: RunnableConfig,
    driver: Driver,
    parent_run: UUID | None = None,
) -> Outcome:
    scope = scope_of(engine, config)
    invocation = scope.invocation
    if invocation is None and (root := root_tracker.find(config, parent_run)) is not None:
        invocation = root.invocation(engine, scope.block, config)
        await invocation.open(driver)
    if invocation.is_late(scope.attempt) if invocation else root_tracker.has_paused(config, parent_run):
        # An async ToolNode does not wait for its calls once one has paused. This one will be made on the resume.
        return Outcome(error=GraphInterrupt(()))
    if invocation is not None:
        if call.name_in_graph is not None:
            _choose_name(call, invocation)
        if not invocation.stepped:
            first_step(invocation, call.task, is_async=driver is ASYNC)
        return await take_step(call, invocation, scope.attempt, driver)
    title = (call.operation, call.name)
    invocation = Invocation(engine, scope.block, opening_for(engine, config, title))
    invocation.opening.notes.update({GIVEN: call.given, ALONE: call.kind != "node"})
    await invocation.open(driver)
    try:
        _choose_name(call, invocation)
        first_step(invocation, call.task, is_async=driver is ASYNC)
        outcome = await take_step(call, invocation, None, driver)
    except BaseException as error:
        outcome = Outcome(error=error)
    return await conclude(invocation, outcome, driver)


def _choose_name(call: FrameworkCall, invocation: Invocation) -> None:
    nodes = invocation.run.rulebook.protocol.nodes
    if call.name_in_graph in nodes and call.name not in nodes:
        call.name = call.name_in_graph


def governed(engine: Engine, call: FrameworkCall, config: RunnableConfig) -> Any:
    return run_sync(step(engine, call, config, SYNC)).unwrap()


async def agoverned(engine: Engine, call: FrameworkCall, config: RunnableConfig) -> Any:
    return (await step(engine, call, config, ASYNC)).unwrap()


def pulled(
    chunks: Iterator[Any], invocation: Invocation, attempt: Attempt | None
) -> Generator[Any, None, None]:
    """Each chunk is made inside the step, and handed out from outside it, so that no context leaks."""
    with Inside(invocation, attempt):
        context = contextvars.copy_context()
    try:
        while (chunk := context.run(next, chunks, _END)) is not _END:
            yield chunk
    finally:
        if isinstance(chunks, Generator):
            context.run(chunks.close)


async def apulled(
    chunks: AsyncIterator[Any], invocation: Invocation, attempt: Attempt | None
) -> AsyncGenerator[Any, None]:
    try:
        while True:
            with Inside(invocation, attempt):
                chunk = await anext(chunks, _END)
            if chunk is _END:
                return
            yield chunk
    finally:
        if isinstance(chunks, AsyncGenerator):
            await chunks.aclose()


def streamed(engine: Engine, call: Any, config: RunnableConfig) -> Iterator[Any]:
    """It stays on its caller's thread, so its deadline is only seen between chunks."""
    call.handed_over = True
    path, executed = Handover(step(engine, call, config, SYNC)), None
    while (attempt := run_sync(path.advance(SYNC, executed))) is not None:
        seen, executed = [], None
        try:
            with Inside(attempt.invocation, attempt):
                source = call.chunks()
            with closing(pulled(source, attempt.invocation, attempt)) as chunks:
                for chunk in chunks:
                    if (attempt.seconds_allowed or 0) < 0:
                        break
                    call.repeatable = False
                    seen.append(chunk)
                    yield chunk
                else:
                    executed = Outcome(call.gathered(seen))
        except BaseException as error:
            executed = Outcome(error=error)
    yield from _replacement(call, path.outcome, executed)


async def astreamed(engine: Engine, call: Any, config: RunnableConfig) -> AsyncGenerator[Any, None]:
    call.handed_over = True
    path, executed = Handover(step(engine, call, config, ASYNC)), None
    while (attempt := await path.advance(ASYNC, executed)) is not None:
        seen, deadline = [], asyncio.timeout(None)
        try:
            with Inside(attempt.invocation, attempt):
                source = call.achunks()
            async with aclosing(apulled(source, attempt.invocation, attempt)) as chunks:
                while True:
                    async with (deadline := asyncio.timeout(attempt.seconds_allowed)):
                        chunk = await anext(chunks, _END)
                    if chunk is _END:
                        break
                    call.repeatable = False
                    seen.append(chunk)
                    yield chunk
            executed = Outcome(call.gathered(seen))
        except BaseException as error:
            executed = None if deadline.expired() else Outcome(error=error)
    for chunk in _replacement(call, path.outcome, executed):
        yield chunk


def _replacement(call: Streaming, outcome: Outcome, executed: Outcome | None) -> list[Any]:
    """One last chunk, if the step's result is not what was streamed."""
    if executed is not None and isinstance(executed.error, GeneratorExit):
        raise executed.error
    result = outcome.unwrap()
    return [] if executed and executed.error is None and result is executed.value else [call.as_chunk(result)]
