"""Hooks on LlamaIndex's classes, which pass a call to the pipeline if it is made on or inside a wrapped object.

A workflow's steps can reach a model, a tool or a retriever in any way, such as through `Settings`, so wrapping the
parts that can be seen would miss some. Any other call goes straight to the original method.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.llms.structured_llm import StructuredLLM
from llama_index.core.tools import BaseTool
from llama_index.core.tools.types import BaseToolAsyncAdapter
from workflows import Workflow

from governor.adapter import Runtime
from governor_llamaindex.agents import agents_of
from governor_llamaindex.base import LlamaIndexCall
from governor_llamaindex.model_call import PARAMETERS, LlmCall
from governor_llamaindex.proxy import governors_of, runtimes_for
from governor_llamaindex.queries import QueryCall, QueryEngineCall, RetrievalCall
from governor_llamaindex.tool_call import LlamaIndexToolCall
from governor_llamaindex.workflow import govern_workflow, run_workflow

MakeCall = Callable[[Runtime, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], LlamaIndexCall]
"""Takes the runtime, the object, the hook, and the method's arguments."""

_MARK = "__governor_hook__"
_DELEGATING = (StructuredLLM, BaseToolAsyncAdapter)
"""These only call another object, whose call is the step."""


def _llm_call(prefix: str, method: str) -> MakeCall:
    def make(runtime: Runtime, llm: Any, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LlmCall:
        return LlmCall(
            runtime, llm, prefix, method, dict(zip(PARAMETERS[method], args, strict=False), **kwargs), hook
        )

    return make


def _tool_call(runtime: Runtime, tool: Any, hook: Any, args: Any, kwargs: Any) -> LlamaIndexCall:
    return LlamaIndexToolCall(runtime, tool, args, kwargs, hook)


def _query_call(kind: type[QueryCall]) -> MakeCall:
    def make(
        runtime: Runtime, target: Any, hook: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> QueryCall:
        query = next(iter((*args, *kwargs.values())), None)
        return kind(runtime, target, query, functools.partial(hook, target, *args, **kwargs))

    return make


METHODS: dict[type, dict[str, MakeCall]] = {
    BaseLLM: {
        prefix + method: _llm_call(prefix, method)
        for prefix in ("", "a", "stream_", "astream_")
        for method in PARAMETERS
    },
    BaseTool: dict.fromkeys(("__call__", "call", "acall"), _tool_call),
    BaseRetriever: dict.fromkeys(("retrieve", "aretrieve"), _query_call(RetrievalCall)),
    BaseQueryEngine: dict.fromkeys(
        ("query", "aquery", "synthesize", "asynthesize"), _query_call(QueryEngineCall)
    ),
}


@functools.cache
def install() -> None:
    """They stay for the life of the process."""
    for base, methods in METHODS.items():
        for kind in _subclasses(base):
            _hook_class(kind, methods)
        _hook_later_subclasses(base, methods)
    Workflow.run = _run_hook(Workflow.run)  # type: ignore[method-assign]


def _subclasses(base: type) -> Iterator[type]:
    yield base
    kind: type
    for kind in base.__subclasses__():
        yield from _subclasses(kind)


def _hook_later_subclasses(base: Any, methods: dict[str, MakeCall]) -> None:
    def init_subclass(kind: type, /, **kwargs: Any) -> None:
        super(base, kind).__init_subclass__(**kwargs)
        _hook_class(kind, methods)

    base.__init_subclass__ = classmethod(init_subclass)


def _hook_class(kind: type, methods: dict[str, MakeCall]) -> None:
    for name, make_call in methods.items():
        original: Any = next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)
        is_concrete = callable(original) and not getattr(original, "__isabstractmethod__", False)
        if is_concrete and getattr(original, _MARK, None) is not original:
            setattr(kind, name, _hook(name, original, make_call))


def _hook(name: str, original: Any, make_call: MakeCall) -> Any:
    """A step calls the hook again, which then finds the next Governor, if there is one."""

    def find_call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for runtime, step in () if isinstance(target, _DELEGATING) else runtimes_for(target):
            # One method often calls another: `achat` calls `chat`, and that calls `complete`.
            if step is None or not (isinstance(step.call, LlamaIndexCall) and step.call.covers(target)):
                return make_call(runtime, target, hook, args, kwargs)
        return None

    def sync_hook(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (call := find_call(self, args, kwargs)) is None:
            return original.__get__(self, type(self))(*args, **kwargs)
        return call.runtime.stream(call) if call.streamed else call.govern()

    async def async_hook(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (call := find_call(self, args, kwargs)) is None:
            return await original.__get__(self, type(self))(*args, **kwargs)
        return call.runtime.astream(call) if call.streamed else await call.agovern()

    hook: Any = functools.wraps(original)(async_hook if name.startswith("a") else sync_hook)
    setattr(hook, _MARK, hook)
    return hook


def _run_hook(original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def run(self: Workflow, ctx: Any = None, start_event: Any = None, **kwargs: Any) -> Any:
        # An `AgentWorkflow` does the work of its agents itself, so one with a wrapped agent is governed whole.
        for runtime, _ in (each for part in (self, *agents_of(self)) for each in runtimes_for(part)):
            workflow = self if governors_of(self) else govern_workflow(runtime, self)
            return run_workflow(runtime, workflow, original, ctx, start_event, kwargs)
        return original(self, ctx, start_event, **kwargs)

    return run
