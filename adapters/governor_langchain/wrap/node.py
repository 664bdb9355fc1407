"""Governed nodes: those of a wrapped graph, and functions under `@gov.node`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig, ensure_config
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from governor.adapter.calls import Declared
from governor.engine.engine import Engine
from governor.engine.scope import SCOPES
from governor_langchain.compat import private_api
from governor_langchain.entry import agoverned, governed
from governor_langchain.node_calls import NodeCall
from governor_langchain.wrap.proxy import bare, binding_of, recast

MARK = "__governed_by__"


class GovernedNode:
    def invoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        node = bare(self)
        return governed(*_call(self, input, config, lambda state: node.invoke(state, config, **kwargs)))

    async def ainvoke(self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        node = bare(self)
        return await agoverned(
            *_call(self, input, config, lambda state: node.ainvoke(state, config, **kwargs))
        )

    async def astream(
        self: Any, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        """LangGraph writes nothing until a node's stream has ended, so it can be checked and retried whole."""
        node = bare(self)

        async def whole(state: Any) -> Any:
            return gathered([chunk async for chunk in node.astream(state, config, **kwargs)])

        yield await agoverned(*_call(self, input, config, whole))


def govern_node(
    engine: Engine, node: Runnable[Any, Any], name: str, declared: Declared
) -> Runnable[Any, Any]:
    modules = {getattr(each, "__module__", "") for each in private_api.functions_of(node).values()}
    watch = not isinstance(node, ToolNode) and not modules <= set(private_api.PREBUILT_MODULES)
    takes_config = not isinstance(node, ToolNode | Pregel) and (watch or not modules)
    return recast(
        shielded(node),
        GovernedNode,
        engine,
        name=name,
        declared=declared,
        watch=watch,
        takes_config=takes_config,
    )


def shielded(runnable: Runnable[Any, Any]) -> Runnable[Any, Any]:
    return (
        RunnableBinding(bound=runnable, kwargs={}) if private_api.would_be_flattened(runnable) else runnable
    )


def gathered(chunks: list[Any]) -> Any:
    """Chunks as LangChain joins them: added up, or the last where they cannot be."""

    def add(left: Any, right: Any) -> Any:
        try:
            return left + right
        except TypeError:
            return right

    return functools.reduce(add, chunks) if chunks else None


def _call(
    node: Any, state: Any, config: RunnableConfig | None, body: Any
) -> tuple[Engine, NodeCall, RunnableConfig]:
    binding, config = binding_of(node), config or ensure_config()
    call = NodeCall(
        binding.name or "node", state, config, body, declared=binding.declared, watch=binding.watch
    )
    call.closes_history, call.hands_out_config = isinstance(node, ToolNode), binding.takes_config
    return binding.engine, call, config


def govern_function(
    engine: Engine, function: Callable[..., Any], name: str | None, declared: Declared
) -> Any:
    """`functools.wraps` keeps the signature, from which LangGraph learns what to pass."""
    is_routine = inspect.isroutine(function) or isinstance(function, functools.partial)
    inner = function if is_routine else function.__call__  # type: ignore[operator]
    own_name = getattr(function, "__name__", None) or type(function).__name__
    parameters = list(inspect.signature(inner).parameters)
    at = int(parameters[:1] in (["self"], ["cls"]))

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Engine, NodeCall, RunnableConfig]:
        config, key = private_api.ambient_config(), parameters[at] if len(parameters) > at else ""

        def body(state: Any) -> Any:
            if len(args) > at:
                return inner(*args[:at], state, *args[at + 1 :], **kwargs)
            return inner(*args, **({**kwargs, key: state} if key in kwargs else kwargs))

        state = args[at] if len(args) > at else kwargs.get(key)
        in_graph = None if name else _name_in_graph(engine, private_api.Task(config))
        unnamed = not own_name.isidentifier() or own_name == "partial"
        step_name = name or (unnamed and in_graph) or own_name
        made = NodeCall(step_name, state, config, body, declared=declared, watch=True)
        made.hands_out_config, made.name_in_graph = True, in_graph
        return engine, made, config

    def run(*args: Any, **kwargs: Any) -> Any:
        return governed(*call(args, kwargs))

    async def arun(*args: Any, **kwargs: Any) -> Any:
        return await agoverned(*call(args, kwargs))

    wrapper: Any = functools.wraps(inner)(arun if inspect.iscoroutinefunction(inner) else run)
    wrapper.__name__ = own_name
    setattr(wrapper, MARK, (engine, name or own_name))
    return wrapper


def _name_in_graph(engine: Engine, task: private_api.Task) -> str | None:
    """`None` for a function that is not a graph's node itself, but is called inside one."""
    scope = SCOPES.get().get(engine)
    nested = scope is not None and scope.attempt is not None and scope.attempt.call.place == task.place
    return task.node if task and not nested else None


def decorated_name(engine: Engine, node: Runnable[Any, Any]) -> str | None:
    """The name of the node's function, if `@gov.node` already governs it."""
    marks = (getattr(function, MARK, (None, None)) for function in private_api.functions_of(node).values())
    return next((name for owner, name in marks if owner is engine), None)
