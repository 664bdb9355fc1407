"""Governed chat models."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, nullcontext
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config

from governor.engine.engine import Engine
from governor.engine.run_block import RunBlock
from governor.engine.scope import SCOPES, Scope
from governor_langchain.callbacks import root_tracker
from governor_langchain.callbacks.base import NOWHERE, scope_of, with_handler
from governor_langchain.callbacks.observer import GovernorMeter
from governor_langchain.compat import private_api
from governor_langchain.entry import agoverned, astreamed, governed, streamed
from governor_langchain.wrap.model_call import ChatCall
from governor_langchain.wrap.proxy import bare, binding_of, bound_by, recast

_CONFIG_KEYWORDS = ("callbacks", "tags", "metadata", "run_name", "run_id")
_WHOLE_CONFIG = {"callbacks", "configurable", "metadata", "recursion_limit", "tags"}
"""One with these keys has been through `ensure_config`, as that of a bound model has."""


class GovernedModel:
    def invoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return governed(*_call(self, input, config, kwargs))

    async def ainvoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await agoverned(*_call(self, input, config, kwargs))

    def stream(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        if private_api.streams(self, kwargs, is_async=False):
            yield from streamed(*_call(self, input, config, kwargs))
        else:
            yield self.invoke(input, config, **kwargs)

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        if not private_api.streams(self, kwargs, is_async=True):
            yield await self.ainvoke(input, config, **kwargs)
            return
        async with aclosing(astreamed(*_call(self, input, config, kwargs))) as chunks:
            async for chunk in chunks:
                yield chunk

    def generate(
        self: Any, messages: list[Any], stop: Any = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        calls = _generating(self, messages, {**kwargs, "stop": stop, "callbacks": callbacks})
        with _one_run(calls) or nullcontext():
            return _combined(calls, [governed(call.engine, call, call.config) for call in calls])

    async def agenerate(
        self: Any, messages: list[Any], stop: Any = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        calls = _generating(self, messages, {**kwargs, "stop": stop, "callbacks": callbacks})
        async with _one_run(calls) or nullcontext():
            replies = await asyncio.gather(*(agoverned(call.engine, call, call.config) for call in calls))
        return _combined(calls, replies)

    def stream_events(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _events(self, "stream_events", input, config, kwargs)

    def astream_events(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _events(self, "astream_events", input, config, kwargs)


def govern_model(engine: Engine, model: BaseChatModel) -> BaseChatModel:
    return model if bound_by(model, engine, GovernedModel) else recast(model, GovernedModel, engine)


def _call(
    model: Any, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]
) -> tuple[Engine, ChatCall, RunnableConfig]:
    engine = binding_of(model).engine
    if config is None or not config.keys() >= _WHOLE_CONFIG:
        config = private_api.ambient_config() if config is None else ensure_config(config)
    return engine, ChatCall(engine, bare(model), input, config, kwargs), config


def _events(
    model: Any, method: str, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]
) -> Any:
    binding = binding_of(model)
    if kwargs.get("version") != "v3":
        return getattr(binding.base, method)(model, input, config, **kwargs)
    # This version goes round `stream`, so the call can only be observed.
    meter = GovernorMeter({binding.engine: Scope(), **SCOPES.get()})
    return getattr(bare(model), method)(input, with_handler(ensure_config(config), meter), **kwargs)


class _Generating(ChatCall):
    """One prompt of `generate`, which gives all of a model's choices and not just the first."""

    whole: LLMResult | None = None

    def run(self) -> Any:
        model, config, kwargs = self.prepared()
        return self._first(model.generate([self.messages], **_keywords(config), **kwargs))

    async def arun(self) -> Any:
        model, config, kwargs = self.prepared()
        return self._first(await model.agenerate([self.messages], **_keywords(config), **kwargs))

    def _first(self, whole: Any) -> Any:
        self.whole = whole
        return whole.generations[0][0].message


def _keywords(config: Any) -> dict[str, Any]:
    return {key: config.get(key) for key in _CONFIG_KEYWORDS}


def _generating(model: Any, prompts: list[Any], kwargs: dict[str, Any]) -> list[_Generating]:
    given: Any = {key: kwargs.pop(key, None) for key in _CONFIG_KEYWORDS}
    config: Any = {"configurable": private_api.ambient_config().get("configurable", {}), **given}
    engine = binding_of(model).engine
    return [
        _Generating(engine, bare(model), prompt, config | {"run_id": None} if at else config, kwargs)
        for at, prompt in enumerate(prompts)
    ]


def _one_run(calls: list[_Generating]) -> RunBlock | None:
    """Several prompts that are no part of another run are one run together."""
    if len(calls) < 2:
        return None
    engine, config = calls[0].engine, calls[0].config
    alone = scope_of(engine, config) is NOWHERE and root_tracker.find(config, None) is None
    return RunBlock(engine, None, {}) if alone else None


def _combined(calls: list[_Generating], replies: list[Any]) -> LLMResult:
    parts = [
        call.whole
        if call.whole is not None and call.whole.generations[0][0].message is reply  # type: ignore[union-attr]
        else LLMResult(generations=[[ChatGeneration(message=reply)]])
        for call, reply in zip(calls, replies, strict=True)
    ]
    if len(parts) == 1:
        return parts[0]
    return LLMResult(
        generations=[part.generations[0] for part in parts],
        llm_output=private_api.combined_output(calls[0].chat, [part.llm_output for part in parts])
        if calls
        else None,
        run=[info for part in parts for info in part.run or ()],
    )
