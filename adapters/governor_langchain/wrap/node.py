"""Governed nodes: those of a wrapped graph, and functions under `@gov.node`."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from langchain_core.callbacks import BaseCallbackManager
from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, ensure_config
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from governor.adapter import NOTHING, SCOPES, Passage, Runtime, StateCall, StepHandle, StepSpec, Upstream
from governor.records import Kind
from governor.util.hashing import StateHasher
from governor.util.serialization import Payload, fix_surrogates, to_jsonable
from governor_langchain.callbacks.observer import CallObserver
from governor_langchain.compat import private_api
from governor_langchain.compat.task import GraphTask, ambient_config
from governor_langchain.history import histories_in, read_new
from governor_langchain.identity import CallerIdentity
from governor_langchain.invocation import LangChainInvocation
from governor_langchain.lineage import NodeSources
from governor_langchain.messages import closing_messages, history_of
from governor_langchain.state import (
    TrackedState,
    fields_of,
    hash_state,
    track_reads,
    update_of,
    with_message_objects,
)
from governor_langchain.wrap.base import LangChainCall
from governor_langchain.wrap.proxy import binding_of, make_proxy, unwrap

MARKER = "__governed_by__"
"""The attribute of a decorated function that holds its runtime and name."""


class NodeCall(LangChainCall, StateCall):
    kind: Kind = "node"
    exposes_config = False
    """A user's code gets its config, and may take it to a thread."""
    target: Any = None
    """The runnable or function that it runs."""
    _has_run = False

    def __init__(
        self, runtime: Runtime, config: RunnableConfig, name: str, state: Any, body: Any, tracks: bool = False
    ) -> None:
        """`body` is called with the state. With `tracks`, the keys that it reads are recorded."""
        super().__init__(runtime, config)
        self.name, self.args, self._body = fix_surrogates(name), state, body
        self._reads: dict[str, None] | None = {} if tracks and type(state) is dict else None

    def run(self) -> Any:
        return _untracked(self._body(self._prepare()))

    async def arun(self) -> Any:
        return _untracked(await self._body(self._prepare()))

    def _prepare(self) -> Any:
        """Returns the state for one attempt."""
        if self._has_run:
            self.task.rewind_interrupts()
        self._has_run, callbacks = True, self.config.get("callbacks")
        if self.exposes_config and self.task.is_task and isinstance(callbacks, BaseCallbackManager):
            # The manager is the task's own, and `get_config` returns it too.
            callbacks.add_handler(CallObserver(SCOPES.get()))
        return self.args if self._reads is None else track_reads(self.args, self._reads)

    def on_start(self, step: StepHandle) -> Upstream:
        task, info = self.task, step.invocation.info
        if step.parent is None and isinstance(info, LangChainInvocation):
            info.last_task = task
        # A governed function that a node calls is a step inside that node, and no node of the graph.
        if not task.is_task or (step.parent is not None and step.parent.call.namespace == self.namespace):
            return Upstream()
        # What was sent is found by its identity. Of any other input, only the keys are needed.
        given = self.args if task.was_sent else tuple(fields_of(self.args) or ("__root__",))
        sources = NodeSources(complete=True, reads=self._reads, invocation=step.invocation, input=given)
        sources.task, sources.channels, sources.writes = task.without_config(), task.channels, task.writes
        return sources

    def value(self, result: Any) -> Any:
        return update_of(result)

    def passages_in(self, result: Any) -> Iterator[Passage]:
        for history in histories_in(update_of(result)):
            yield from (each for each in read_new(history, {}, "message") if each.role == "message")

    def caller_identity(self, labels: Mapping[str, str], *, across_threads: bool) -> Any:
        identity = CallerIdentity(self.target, self.config, across_threads=across_threads)
        return identity.ambient(labels, takes_config=True)

    def hash_input(self, hasher: StateHasher) -> Payload:
        return hash_state(hasher, self.args, written=not self.task or self.task.was_sent)

    def hash_output(self, hasher: StateHasher, result: Any) -> Payload:
        return hash_state(hasher, with_message_objects(result), written=True)

    def result_of(self, value: Any) -> Any:
        return to_jsonable(value)

    def skipped_result(self) -> Any:
        return None

    def final_result(self, step: StepHandle, reason: str, *, finish: bool) -> Any:
        """In an unwrapped graph, the first node that meets a stop closes the conversation."""
        history, run, info = history_of(self.args), step.invocation.run, step.invocation.info
        if history is None or not self.task or run.stop is None or not isinstance(info, LangChainInvocation):
            return NOTHING
        info.closers.append(self)
        if info.closers[0] is not self:
            return NOTHING
        added = closing_messages(history, run, run.stop.code, reason, finish=finish)
        return {"messages": added} if added else NOTHING


def _untracked(result: Any) -> Any:
    return result.copy() if isinstance(result, TrackedState) else result


class GovernedNode:
    def invoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _call(self, input, config, lambda state: unwrap(self).invoke(state, config, **kwargs)).govern()

    async def ainvoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        call = _call(self, input, config, lambda state: unwrap(self).ainvoke(state, config, **kwargs))
        return await call.agovern()

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """LangGraph writes nothing until a node's stream has ended, so it can be checked and retried whole."""

        async def whole(state: Any) -> Any:
            return join_chunks([chunk async for chunk in unwrap(self).astream(state, config, **kwargs)])

        yield await _call(self, input, config, whole).agovern()


def _call(node: Any, state: Any, config: RunnableConfig | None, body: Any) -> NodeCall:
    binding, config = binding_of(node), config or ensure_config()
    call = NodeCall(binding.runtime, config, binding.name, state, body, binding.tracks_reads)
    call.declared, call.target = binding.declared, node
    call.closes_history, call.exposes_config = isinstance(node, ToolNode), binding.exposes_config
    return call


def govern_node(
    runtime: Runtime, node: Runnable[Any, Any], name: str, declared: StepSpec
) -> Runnable[Any, Any]:
    modules = {getattr(each, "__module__", "") for each in private_api.functions_of(node).values()}
    is_user_code = not isinstance(node, ToolNode) and not modules <= set(private_api.PREBUILT_MODULES)
    exposes_config = not isinstance(node, ToolNode | Pregel) and (is_user_code or not modules)
    options: Any = {"declared": declared, "tracks_reads": is_user_code, "exposes_config": exposes_config}
    return make_proxy(prevent_flattening(node), GovernedNode, runtime, name=name or "node", **options)


def prevent_flattening(runnable: Runnable[Any, Any]) -> Runnable[Any, Any]:
    flattened = private_api.would_be_flattened(runnable)
    return RunnableBinding(bound=runnable, kwargs={}) if flattened else runnable


def join_chunks(chunks: list[Any]) -> Any:
    """As LangChain joins them: added up, or the last where they cannot be."""

    def add(left: Any, right: Any) -> Any:
        try:
            return left + right
        except TypeError:
            return right

    return functools.reduce(add, chunks) if chunks else None


def govern_function(
    runtime: Runtime, function: Callable[..., Any], name: str | None, declared: StepSpec
) -> Any:
    """`functools.wraps` keeps the signature, from which LangGraph learns what to pass."""
    is_routine = inspect.isroutine(function) or isinstance(function, functools.partial)
    inner = function if is_routine else function.__call__  # type: ignore[operator]
    own_name = getattr(function, "__name__", None) or type(function).__name__
    unnamed = not own_name.isidentifier() or own_name == "partial"
    parameters = list(inspect.signature(inner).parameters)
    at = int(parameters[:1] in (["self"], ["cls"]))
    key = parameters[at] if len(parameters) > at else ""

    def make_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> NodeCall:
        def body(state: Any) -> Any:
            if len(args) > at:
                return inner(*args[:at], state, *args[at + 1 :], **kwargs)
            return inner(*args, **({**kwargs, key: state} if key in kwargs else kwargs))

        config, state = ambient_config(), args[at] if len(args) > at else kwargs.get(key)
        in_graph = None if name else _name_in_graph(runtime, GraphTask(config))
        step_name = name or (unnamed and in_graph) or own_name
        call = NodeCall(runtime, config, step_name, state, body, tracks=True)
        call.declared, call.exposes_config, call.alias, call.target = declared, True, in_graph, inner
        return call

    def run(*args: Any, **kwargs: Any) -> Any:
        return make_call(args, kwargs).govern()

    async def arun(*args: Any, **kwargs: Any) -> Any:
        return await make_call(args, kwargs).agovern()

    wrapper: Any = functools.wraps(inner)(arun if inspect.iscoroutinefunction(inner) else run)
    wrapper.__name__ = own_name
    setattr(wrapper, MARKER, (runtime, name or own_name))
    return wrapper


def _name_in_graph(runtime: Runtime, task: GraphTask) -> str | None:
    """`None` for a function that is not a graph's node itself, but is called inside one."""
    scope = SCOPES.get().get(runtime)
    nested = scope is not None and scope.step is not None and scope.step.call.namespace == task.namespace
    return task.node if task and not nested else None


def is_decorated(runtime: Runtime, node: Runnable[Any, Any]) -> bool:
    """Whether `@gov.node` already governs the node's function."""
    functions = private_api.functions_of(node).values()
    return any(getattr(each, MARKER, (None,))[0] is runtime for each in functions)
