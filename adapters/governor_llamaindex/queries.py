"""Retrievals, and the queries of a query engine."""

import copy
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.response.schema import AsyncStreamingResponse, Response, StreamingResponse
from llama_index.core.schema import NodeWithScore, TextNode

from governor.adapter import (
    ASYNC,
    NOTHING,
    SYNC,
    Driver,
    InvocationHandle,
    InvocationInfo,
    Outcome,
    Runtime,
    StepHandle,
    StopSignal,
    run_sync,
    start_daemon,
)
from governor.records import Kind
from governor.util.serialization import fix_surrogates
from governor_llamaindex.base import LlamaIndexCall
from governor_llamaindex.messages import as_text


@dataclass
class QueryInvocation(InvocationInfo):
    def user_input(self) -> Iterable[Any]:
        return [self.input]


class QueryCall(LlamaIndexCall):
    """A method that takes a query. The step has the name of the object's class."""

    def __init__(self, runtime: Runtime, target: Any, query: Any, send: Callable[[], Any]) -> None:
        super().__init__(runtime, target)
        self.name, self._send = fix_surrogates(type(target).__name__), send
        self.args = {"query": getattr(query, "query_str", query)}

    def run(self) -> Any:
        return self._send()

    async def arun(self) -> Any:
        return await self._send()

    def invocation_info(self) -> InvocationInfo:
        return QueryInvocation("invoke_workflow", self.name, self.args)

    def dump_result(self, result: Any) -> Any:
        return NOTHING


class RetrievalCall(QueryCall):
    kind: Kind = "retriever"

    def value(self, result: list[NodeWithScore]) -> Any:
        return [{"page_content": each.node.get_content(), "metadata": each.node.metadata} for each in result]

    def result_of(self, value: Any) -> Any:
        if not isinstance(value, list):
            return NOTHING
        records = (each if isinstance(each, dict) else {"page_content": each} for each in value)
        fields = ((as_text(each.get("page_content")), each.get("metadata", {})) for each in records)
        return [NodeWithScore(node=TextNode(text=text, metadata=metadata)) for text, metadata in fields]


class QueryEngineCall(QueryCall):
    kind: Kind = "node"
    _last_attempt: StepHandle | None = None

    def value(self, result: Any) -> Any:
        if isinstance(result, StreamingResponse | AsyncStreamingResponse):
            return {"response": result.response_txt}  # Reading the stream is left to the caller.
        return {"response": getattr(result, "response", result)}

    def result_of(self, value: Any) -> Any:
        return Response(as_text(value.get("response", value) if isinstance(value, dict) else value))

    def dump_result(self, result: Any) -> Any:
        return {"value": self.value(result)} if isinstance(result, Response) else NOTHING

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return self.result_of(data["value"])

    def final_result(self, step: StepHandle, reason: str, *, finish: bool) -> Any:
        return Response(reason) if finish else NOTHING

    def on_end(self, step: StepHandle) -> None:
        self._last_attempt = step

    def govern(self) -> Any:
        return run_sync(self._govern(SYNC)).unwrap()

    async def agovern(self) -> Any:
        return (await self._govern(ASYNC)).unwrap()

    async def _govern(self, driver: Driver) -> Outcome:
        """A streamed answer is written after the query has returned, so an invocation of its own lasts as long."""
        if self.scope.invocation is not None:
            return await self.runtime.step(self, driver)
        invocation = self.runtime.invocation(self.invocation_info(), self.scope)
        await invocation.open(driver)
        self.scope = self.scope._replace(invocation=invocation)
        try:
            outcome = await self.runtime.step(self, driver)
        except BaseException as error:
            outcome = Outcome(error=error)
        response = outcome.value
        if not isinstance(response, StreamingResponse | AsyncStreamingResponse) or not response.response_gen:
            return await self.runtime.finish(invocation, outcome, driver)
        return Outcome(AnswerStream(self.runtime, invocation, self._last_attempt).around(response))


class AnswerStream:
    """Ends a query's invocation when its answer has been read, or has been dropped unread."""

    def __init__(self, runtime: Runtime, invocation: InvocationHandle, step: StepHandle | None) -> None:
        self._runtime, self._invocation, self._step = runtime, invocation, step
        self._unfinished = threading.Lock()

    def around(self, response: Any) -> Any:
        """A copy, since the step keeps its own result, which would never be collected."""
        response = copy.copy(response)
        read = self._aread if isinstance(response, AsyncStreamingResponse) else self._read
        response.response_gen = read(response.response_gen)
        # The collector may run while the store's lock is held, so it leaves the work to a thread.
        weakref.finalize(response.response_gen, self._on_dropped).atexit = False
        return response

    def _on_dropped(self) -> None:
        if not self._unfinished.locked():
            start_daemon("query", lambda: run_sync(self._finish(GeneratorExit(), SYNC)))

    def _read(self, source: Iterator[str]) -> Iterator[str]:
        error = None
        try:
            with closing(self._invocation.iterate(source, self._step)) as tokens:
                yield from tokens
        except BaseException as caught:
            error = caught
        yield from run_sync(self._finish(error, SYNC)).unwrap()

    async def _aread(self, source: AsyncIterator[str]) -> AsyncIterator[str]:
        error = None
        try:
            async with aclosing(self._invocation.aiterate(source, self._step)) as tokens:
                async for token in tokens:
                    yield token
        except BaseException as caught:
            error = caught
        for token in (await self._finish(error, ASYNC)).unwrap():
            yield token

    async def _finish(self, error: BaseException | None, driver: Driver) -> Outcome:
        """The value is the stream's last tokens."""
        outcome, stop = Outcome([], error), self._invocation.run.stop
        if isinstance(error, StopSignal) and stop is not None and stop.finish:
            outcome = Outcome([stop.reason])
        if not self._unfinished.acquire(blocking=False):
            return outcome
        return await self._runtime.finish(self._invocation, outcome, driver)
