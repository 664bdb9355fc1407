"""Governed chat models."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, nullcontext
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config

from governor.adapter import SCOPES, Runtime, Scope
from governor_langchain.callbacks.observer import CallObserver
from governor_langchain.callbacks.root_tracker import find_root
from governor_langchain.compat import private_api
from governor_langchain.compat.task import ambient_config
from governor_langchain.invocation import NO_SCOPE, scope_of
from governor_langchain.structured_output import with_answer_checks
from governor_langchain.wrap.base import with_handler
from governor_langchain.wrap.model_call import GovernedModelCall
from governor_langchain.wrap.proxy import binding_of, find_binding, make_proxy, ungoverned_class, unwrap

_CONFIG_KEYWORDS = ("callbacks", "tags", "metadata", "run_name", "run_id")
_COMPLETE_CONFIG = {"callbacks", "configurable", "metadata", "recursion_limit", "tags"}
"""A config with these keys has been through `ensure_config`, as that of a bound model has."""


class GovernedModel:
    def invoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _call(self, input, config, kwargs).govern()

    async def ainvoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await _call(self, input, config, kwargs).agovern()

    def stream(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        if private_api.can_stream(self, kwargs, is_async=False):
            yield from binding_of(self).runtime.stream(_call(self, input, config, kwargs))
        else:
            yield self.invoke(input, config, **kwargs)

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        if not private_api.can_stream(self, kwargs, is_async=True):
            yield await self.ainvoke(input, config, **kwargs)
            return
        async with aclosing(binding_of(self).runtime.astream(_call(self, input, config, kwargs))) as chunks:
            async for chunk in chunks:
                yield chunk

    def generate(
        self: Any, messages: list[Any], stop: Any = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        calls = _generate_calls(self, messages, {**kwargs, "stop": stop, "callbacks": callbacks})
        with _shared_run(calls):
            return _combine(calls, [call.govern() for call in calls])

    async def agenerate(
        self: Any, messages: list[Any], stop: Any = None, callbacks: Any = None, **kwargs: Any
    ) -> LLMResult:
        calls = _generate_calls(self, messages, {**kwargs, "stop": stop, "callbacks": callbacks})
        async with _shared_run(calls):
            replies = await asyncio.gather(*(call.agovern() for call in calls))
        return _combine(calls, replies)

    def with_structured_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        chain = ungoverned_class(self).with_structured_output(self, *args, **kwargs)
        return with_answer_checks(chain) if binding_of(self).runtime.has_protocol else chain

    def stream_events(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _events(self, "stream_events", input, config, kwargs)

    def astream_events(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _events(self, "astream_events", input, config, kwargs)


def govern_model(runtime: Runtime, model: BaseChatModel) -> BaseChatModel:
    return model if find_binding(model, runtime, GovernedModel) else make_proxy(model, GovernedModel, runtime)


def with_governed_request(
    runtime: Runtime, govern: Callable[[Any], Any], execute: Callable[[Any], Any]
) -> Any:
    """Wraps the function that a prebuilt agent passes each `ModelRequest` to."""

    def governed(request: Any) -> Any:
        is_governed = find_binding(request.model, runtime, GovernedModel)
        return execute(request if is_governed else request.override(model=govern(request.model)))

    return governed


def _call(model: Any, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]) -> GovernedModelCall:
    if config is None or not config.keys() >= _COMPLETE_CONFIG:
        config = ambient_config() if config is None else ensure_config(config)
    return GovernedModelCall(binding_of(model).runtime, config, unwrap(model), input, kwargs)


def _events(
    model: Any, method: str, input: Any, config: RunnableConfig | None, kwargs: dict[str, Any]
) -> Any:
    binding = binding_of(model)
    if kwargs.get("version") != "v3":
        return getattr(binding.base, method)(model, input, config, **kwargs)
    # This version bypasses `stream`, so the call can only be observed.
    observer = CallObserver({binding.runtime: Scope(), **SCOPES.get()})
    return getattr(unwrap(model), method)(input, with_handler(ensure_config(config), observer), **kwargs)


class _GenerateCall(GovernedModelCall):
    """One prompt of `generate`, which returns all of a model's choices and not just the first."""

    whole: LLMResult | None = None

    def run(self) -> Any:
        model, config, kwargs = self.prepare()
        return self._first_choice(model.generate([self.messages], **_keywords(config), **kwargs))

    async def arun(self) -> Any:
        model, config, kwargs = self.prepare()
        return self._first_choice(await model.agenerate([self.messages], **_keywords(config), **kwargs))

    def _first_choice(self, whole: Any) -> Any:
        self.whole = whole
        return whole.generations[0][0].message


def _keywords(config: Any) -> dict[str, Any]:
    return {key: config.get(key) for key in _CONFIG_KEYWORDS}


def _generate_calls(model: Any, prompts: list[Any], kwargs: dict[str, Any]) -> list[_GenerateCall]:
    given: Any = {key: kwargs.pop(key, None) for key in _CONFIG_KEYWORDS}
    config: Any = {"configurable": ambient_config().get("configurable", {}), **given}
    runtime, without_id = binding_of(model).runtime, config | {"run_id": None}
    return [
        _GenerateCall(runtime, without_id if at else config, unwrap(model), prompt, kwargs)
        for at, prompt in enumerate(prompts)
    ]


def _shared_run(calls: list[_GenerateCall]) -> Any:
    """Several prompts that are not part of another run are one run together."""
    if len(calls) < 2 or find_root(calls[0].config):
        return nullcontext()
    runtime = calls[0].runtime
    return runtime.run_block() if scope_of(runtime, calls[0].config) is NO_SCOPE else nullcontext()


def _combine(calls: list[_GenerateCall], replies: list[Any]) -> LLMResult:
    parts = [
        call.whole
        if call.whole is not None and call.whole.generations[0][0].message is reply  # type: ignore[union-attr]
        else LLMResult(generations=[[ChatGeneration(message=reply)]])
        for call, reply in zip(calls, replies, strict=True)
    ]
    if len(parts) == 1:
        return parts[0]
    outputs = [part.llm_output for part in parts]
    return LLMResult(
        generations=[part.generations[0] for part in parts],
        llm_output=private_api.combine_outputs(calls[0].chat_model, outputs) if calls else None,
        run=[info for part in parts for info in part.run or ()],
    )
