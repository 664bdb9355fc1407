"""Steps whose call is made outside the pipeline: streams, and calls that the user's own code makes."""

import asyncio
import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from contextlib import aclosing, closing
from typing import Any, cast

from governor.adapter.calls import StreamingCall
from governor.adapter.runtime import Continuation
from governor.engine.attempt import Attempt
from governor.engine.invocation import END_OF_STREAM
from governor.util.drivers import ASYNC, SYNC, Driver, Outcome, run_sync


class SuspendedStep(Continuation):
    """Runs the pipeline's coroutine up to each execute stage, and on from there with the outcome."""

    step: Attempt | None = None
    _started = False

    def __init__(self, pipeline: Coroutine[Any, Any, Outcome]) -> None:
        self._pipeline, self.outcome = pipeline, Outcome()

    async def resume(self, driver: Driver, executed: Outcome | None = None) -> None:
        step = self.step
        # An observed call may be ended from two sides at once: by its caller, and with the step around it.
        if self._started and (
            step is None or (step.call.observed and not step.run.observations.pop(self, False))
        ):
            return
        self.step, self._started = None, True
        if step is not None:
            step.use_driver(driver)
        await self._advance(executed)
        if self.step is not None and self.step.call.observed:
            self.step.run.observations[self] = True

    @types.coroutine
    def _advance(self, sent: Any) -> Generator[Any, Any, None]:
        """Like `await`, except that it stops where the pipeline yields an attempt."""
        resume: Callable[[Any], Any] = self._pipeline.send
        while True:
            try:
                awaited = resume(sent)
            except StopIteration as done:
                self.outcome = done.value
                return
            if isinstance(awaited, Attempt):
                self.step = awaited
                return
            try:
                resume, sent = self._pipeline.send, (yield awaited)
            except BaseException as error:
                resume, sent = self._pipeline.throw, error


def stream(call: StreamingCall, suspended: SuspendedStep) -> Iterator[Any]:
    """It stays on its caller's thread, so its timeout is only checked between chunks."""
    executed = None
    run_sync(suspended.resume(SYNC))
    while (attempt := suspended.step) is not None:
        current = cast(StreamingCall, attempt.call)  # It may be a fallback.
        seen, executed = [], None
        try:
            with attempt.invocation.activate(attempt):
                source = current.chunks()
            with closing(attempt.invocation.iterate(source, attempt)) as chunks:
                for chunk in chunks:
                    if (attempt.timer.remaining or 0) < 0:
                        break
                    call.repeatable = current.repeatable = False
                    seen.append(chunk)
                    yield chunk
                else:
                    executed = Outcome(current.join_chunks(seen))
        except BaseException as error:
            executed = Outcome(error=error)
            current.on_abandoned(seen)
        run_sync(suspended.resume(SYNC, executed))
    yield from _replacement(call, suspended.outcome, executed)


async def astream(call: StreamingCall, suspended: SuspendedStep) -> AsyncGenerator[Any, None]:
    executed = None
    await suspended.resume(ASYNC)
    while (attempt := suspended.step) is not None:
        current = cast(StreamingCall, attempt.call)
        seen, deadline = [], asyncio.timeout(None)
        try:
            with attempt.invocation.activate(attempt):
                source = current.achunks()
            async with aclosing(attempt.invocation.aiterate(source, attempt)) as chunks:
                while True:
                    async with (deadline := asyncio.timeout(attempt.timer.remaining)):
                        chunk = await anext(chunks, END_OF_STREAM)
                    if chunk is END_OF_STREAM:
                        break
                    call.repeatable = current.repeatable = False
                    seen.append(chunk)
                    yield chunk
            executed = Outcome(current.join_chunks(seen))
        except BaseException as error:
            executed = None if deadline.expired() else Outcome(error=error)
            current.on_abandoned(seen)
        await suspended.resume(ASYNC, executed)
    for chunk in _replacement(call, suspended.outcome, executed):
        yield chunk


def _replacement(call: StreamingCall, outcome: Outcome, executed: Outcome | None) -> list[Any]:
    """One last chunk, if the step's result is not what was streamed."""
    if executed is not None and isinstance(executed.error, GeneratorExit):
        raise executed.error
    result = outcome.unwrap()
    return [] if executed and executed.error is None and result is executed.value else [call.as_chunk(result)]
