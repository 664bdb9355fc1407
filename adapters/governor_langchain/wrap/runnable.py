"""A governed Runnable or AgentExecutor: one step, with the calls that it makes inside it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from governor.adapter import NOTHING, StepHandle, StreamingCall, Upstream
from governor_langchain.callbacks.observer import with_observer
from governor_langchain.wrap.node import NodeCall, join_chunks
from governor_langchain.wrap.proxy import binding_of, unwrap


class RunnableCall(NodeCall, StreamingCall):
    join_chunks = staticmethod(join_chunks)

    def __init__(
        self, governed: Any, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]
    ) -> None:
        self._runnable: Runnable[Any, Any] = unwrap(governed)
        self._kwargs, binding = kwargs, binding_of(governed)
        super().__init__(binding.runtime, ensure_config(config), binding.name, input, self._invoke)
        if is_executor(governed):
            self.operation = "invoke_agent"

    def _invoke(self, input: Any) -> Any:
        return self._runnable.invoke(input, with_observer(self.config), **self._kwargs)

    async def arun(self) -> Any:
        return await self._runnable.ainvoke(self._prepare(), with_observer(self.config), **self._kwargs)

    def chunks(self) -> Iterator[Any]:
        return iter(self._runnable.stream(self.args, with_observer(self.config), **self._kwargs))

    def achunks(self) -> AsyncIterator[Any]:
        return aiter(self._runnable.astream(self.args, with_observer(self.config), **self._kwargs))

    def on_start(self, step: StepHandle) -> Upstream:
        if is_executor(self._runnable) and not (info := step.invocation.info).tools:
            info.tools = {tool.name: tool for tool in vars(self._runnable)["tools"]}
        return super().on_start(step)

    def final_result(self, step: StepHandle, reason: str, *, finish: bool) -> Any:
        if not is_executor(self._runnable):
            return super().final_result(step, reason, finish=finish)
        inputs = self.args if isinstance(self.args, dict) and not self.streamed else {}
        return {**inputs, "output": reason} if finish else NOTHING


class GovernedRunnable:
    def invoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return RunnableCall(self, input, config, kwargs).govern()

    async def ainvoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await RunnableCall(self, input, config, kwargs).agovern()

    def stream(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        yield from binding_of(self).runtime.stream(RunnableCall(self, input, config, kwargs))

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        # LangChain's event stream drops a stream whose run has ended by its first chunk.
        if binding_of(self).base.astream is Runnable.astream:  # type: ignore[attr-defined]
            yield await self.ainvoke(input, config, **kwargs)
            return
        call = RunnableCall(self, input, config, kwargs)
        async with aclosing(call.runtime.astream(call)) as chunks:
            async for chunk in chunks:
                yield chunk

    # A class's own versions of these may bypass the four above. Runnable's never do.
    batch, abatch = Runnable.batch, Runnable.abatch
    batch_as_completed, abatch_as_completed = Runnable.batch_as_completed, Runnable.abatch_as_completed
    transform, atransform = Runnable.transform, Runnable.atransform
    stream_events, astream_events = Runnable.stream_events, Runnable.astream_events


def is_executor(thing: Any) -> bool:
    """By name, since `langchain-classic` need not be installed."""
    return any(kind.__name__ == "AgentExecutor" for kind in type(thing).__mro__)
