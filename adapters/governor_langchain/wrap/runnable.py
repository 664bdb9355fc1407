"""A governed Runnable or AgentExecutor: one step, with the calls that it makes inside it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig, ensure_config

from governor.adapter.calls import NOTHING
from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor_langchain.callbacks.base import metered
from governor_langchain.entry import agoverned, astreamed, governed, streamed
from governor_langchain.node_calls import NodeCall
from governor_langchain.toolbox import TOOLS
from governor_langchain.wrap.node import gathered
from governor_langchain.wrap.proxy import bare, binding_of


class RunnableCall(NodeCall):
    def __init__(self, governed: Any, input: Any, config: RunnableConfig, kwargs: dict[str, Any]) -> None:
        self._runnable: Runnable[Any, Any] = bare(governed)
        self._config, self._kwargs = config, kwargs
        binding = binding_of(governed)
        super().__init__(
            binding.name or "runnable",
            input,
            config,
            lambda given: self._runnable.invoke(given, metered(config), **kwargs),
            declared=binding.declared,
        )
        if is_executor(governed):
            self.operation = "invoke_agent"

    async def arun(self) -> Any:
        return await self._runnable.ainvoke(self._state(), metered(self._config), **self._kwargs)

    def begun(self, attempt: Attempt) -> None:
        super().begun(attempt)
        if is_executor(self._runnable):
            attempt.invocation.opening.notes.setdefault(
                TOOLS, {tool.name: tool for tool in vars(self._runnable)["tools"]}
            )

    def chunks(self) -> Iterator[Any]:
        return iter(self._runnable.stream(self.args, metered(self._config), **self._kwargs))

    def achunks(self) -> AsyncIterator[Any]:
        return aiter(self._runnable.astream(self.args, metered(self._config), **self._kwargs))

    gathered = staticmethod(gathered)

    def as_chunk(self, result: Any) -> Any:
        return result

    def closing(self, attempt: Attempt, reason: str, *, finish: bool) -> Any:
        if not is_executor(self._runnable):
            return super().closing(attempt, reason, finish=finish)
        inputs = self.args if isinstance(self.args, dict) and not self.handed_over else {}
        return {**inputs, "output": reason} if finish else NOTHING


class GovernedRunnable:
    def invoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return governed(*_call(self, input, config, kwargs))

    async def ainvoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await agoverned(*_call(self, input, config, kwargs))

    def stream(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        yield from streamed(*_call(self, input, config, kwargs))

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        # LangChain's event stream drops a stream whose run has ended by its first chunk.
        if binding_of(self).base.astream is Runnable.astream:  # type: ignore[attr-defined]
            yield await self.ainvoke(input, config, **kwargs)
            return
        async with aclosing(astreamed(*_call(self, input, config, kwargs))) as chunks:
            async for chunk in chunks:
                yield chunk

    # A class's own versions of these may go round the four above. Runnable's never do.
    batch, abatch = Runnable.batch, Runnable.abatch
    batch_as_completed, abatch_as_completed = Runnable.batch_as_completed, Runnable.abatch_as_completed
    transform, atransform = Runnable.transform, Runnable.atransform
    stream_events, astream_events = Runnable.stream_events, Runnable.astream_events


def is_executor(thing: Any) -> bool:
    """By name, since `langchain-classic` need not be installed."""
    return any(kind.__name__ == "AgentExecutor" for kind in type(thing).__mro__)


def _call(
    runnable: Any, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]
) -> tuple[Engine, RunnableCall, RunnableConfig]:
    config = ensure_config(config)
    return binding_of(runnable).engine, RunnableCall(runnable, input, config, kwargs), config
