"""`gov.wrap`, `@gov.node` and `@gov.tool`: deciding what an object is, and governing its parts."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import (
    Runnable,
    RunnableLambda,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.runnables.base import RunnableBindingBase
from langchain_core.runnables.configurable import (
    DynamicRunnable,
    RunnableConfigurableAlternatives,
    RunnableConfigurableFields,
)
from langchain_core.runnables.passthrough import RunnableAssign
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as as_tool
from langgraph.constants import START
from langgraph.graph import StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from governor.adapter.calls import Declared
from governor.engine.engine import Engine
from governor.engine.unmatched import unmatched
from governor.errors import ProtocolError
from governor_langchain.callbacks import root_tracker
from governor_langchain.compat import private_api
from governor_langchain.compat.prebuilt_agents import with_governed_model
from governor_langchain.inventory import inventory_of
from governor_langchain.operations import tool_if_operation
from governor_langchain.wrap.graph import GovernedGraph
from governor_langchain.wrap.model import GovernedModel, govern_model
from governor_langchain.wrap.node import GovernedNode, decorated_name, govern_function, govern_node, shielded
from governor_langchain.wrap.proxy import bare, binding_of, bound_by, recast
from governor_langchain.wrap.runnable import GovernedRunnable, is_executor
from governor_langchain.wrap.tool import govern_tool, govern_tool_node

_PARTS: dict[type, tuple[str, ...]] = {
    RunnableBindingBase: ("bound",),
    RunnableSequence: ("first", "middle", "last"),
    RunnableWithFallbacks: ("runnable", "fallbacks"),
    RunnableParallel: ("steps__",),
    RunnableAssign: ("mapper",),
    RunnableConfigurableFields: ("default",),
    RunnableConfigurableAlternatives: ("default", "alternatives"),
}
"""The fields in which LangChain's composites hold other Runnables."""


def _governing(method: str) -> Any:
    def governed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return governed_parts(binding_of(self).engine, getattr(bare(self), method)(*args, **kwargs))

    return governed


_ChosenLater = type("_ChosenLater", (), {name: _governing(name) for name in private_api.MAKES_A_MODEL})
"""For `init_chat_model(configurable_fields=...)`, which builds its model anew for each call."""


def wrap(engine: Engine, thing: Any) -> Any:
    private_api.check()
    if isinstance(thing, list | tuple):
        # A dict is a tool that the provider runs itself.
        return type(thing)(each if isinstance(each, dict) else tool(engine, each, None) for each in thing)
    if isinstance(thing, StateGraph):
        raise ProtocolError("This graph is not compiled yet. Wrap the result of its .compile().")
    if not isinstance(thing, Runnable):
        raise ProtocolError(
            f"Cannot wrap {type(thing).__name__}. Give a compiled graph, an AgentExecutor, a Runnable, a chat "
            "model, a tool or a list of tools; for a function, use @gov.node or @gov.tool. "
            "For an operation, wrap its .as_tool()."
        )
    core: Any = thing
    while isinstance(core, RunnableBindingBase | DynamicRunnable) and not bound_by(
        core, engine, GovernedRunnable
    ):
        core = core.bound if isinstance(core, RunnableBindingBase) else core.default
    if bound_by(core, engine, GovernedRunnable):
        return thing
    if isinstance(core, Pregel):
        _warn_of_unmatched(engine, core)
        if engine.rulebook.asks or engine.follower is not None:
            root_tracker.track()  # It may be run inside an unwrapped graph, which is then given the answers.
        return governed_parts(engine, thing)
    root_tracker.track()
    if isinstance(core, BaseTool):
        engine.known_tools[core.name] = govern_tool(engine, core)
    elif isinstance(core, BaseChatModel):
        model = bare(core) if bound_by(core, engine, GovernedModel) else core
        engine.known_models[private_api.model_params(model, {}).get("ls_model_name", "")] = model
    elif not (isinstance(core, ToolNode) or private_api.is_configurable_model(core)):
        return _as_step(engine, thing, None, Declared())
    return governed_parts(engine, thing)


def node(engine: Engine, function: Any, name: str | None, declared: Declared) -> Any:
    private_api.check()
    root_tracker.track()
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        function = RunnableLambda(function)
    if isinstance(function, Runnable):
        return govern_node(engine, governed_parts(engine, function), name or function.get_name(), declared)
    if not callable(function):
        raise ProtocolError(
            f"@gov.node takes a function, not {function!r}. For a name, write @gov.node(name=...)."
        )
    return govern_function(engine, function, name, declared)


def tool(engine: Engine, function: Any, declared: Declared | None) -> BaseTool:
    private_api.check()
    root_tracker.track()
    function = tool_if_operation(function)
    if not isinstance(function, BaseTool):
        if not callable(function):
            raise ProtocolError(f"A tool is a function or a BaseTool, not {type(function).__name__}.")
        undescribed = None if inspect.getdoc(function) else getattr(function, "__name__", "")
        function = as_tool(function, description=undescribed)
    governed = engine.known_tools[function.name] = govern_tool(engine, function, declared)
    return governed


def governed_parts(engine: Engine, thing: Any) -> Any:
    """`thing`, with every model, tool and graph that can be reached in it governed."""
    if isinstance(thing, BaseChatModel):
        return govern_model(engine, thing)
    if isinstance(thing, BaseTool):
        return govern_tool(engine, thing)
    if isinstance(thing, Pregel):
        return _graph(engine, thing)
    if isinstance(thing, ToolNode):
        return govern_tool_node(engine, thing)
    if isinstance(thing, list | tuple):
        return [governed_parts(engine, each) for each in thing]
    if isinstance(thing, dict):
        return {key: governed_parts(engine, each) for key, each in thing.items()}
    if private_api.is_configurable_model(thing):
        return thing if bound_by(thing, engine, _ChosenLater) else recast(thing, _ChosenLater, engine)
    if bound_by(thing, engine, GovernedRunnable) or bound_by(thing, engine, GovernedNode):
        return thing
    if is_executor(thing):
        return _executor(engine, thing)
    for kind, fields in _PARTS.items():
        if isinstance(thing, kind):
            composite: Any = thing
            return composite.model_copy(
                update={name: governed_parts(engine, vars(thing)[name]) for name in fields}
            )
    return thing


def _as_step(engine: Engine, runnable: Runnable[Any, Any], name: str | None, declared: Declared) -> Any:
    inner = shielded(governed_parts(engine, runnable))
    return recast(inner, GovernedRunnable, engine, name=name or runnable.get_name(), declared=declared)


def _graph(engine: Engine, graph: Pregel[Any]) -> Pregel[Any]:
    if bound_by(graph, engine, GovernedGraph):
        return graph
    copied = copy.copy(graph)
    copied.nodes = {
        name: each if name == START else each.copy({"bound": _node_of(engine, name, each.bound)})
        for name, each in graph.nodes.items()
    }
    return recast(copied, GovernedGraph, engine)


def _node_of(engine: Engine, name: str, bound: Runnable[Any, Any]) -> Runnable[Any, Any]:
    if decorated_name(engine, bound) is not None or bound_by(bound, engine, GovernedNode):
        return bound
    bound = with_governed_model(
        engine, governed_parts(engine, bound), functools.partial(governed_parts, engine)
    )
    return govern_node(engine, bound, name, Declared())


def _executor(engine: Engine, executor: Any) -> Any:
    agent = executor.agent
    if hasattr(agent, "runnable"):
        agent = agent.model_copy(update={"runnable": governed_parts(engine, agent.runnable)})
    tools = [govern_tool(engine, each, inline=True) for each in executor.tools]
    return executor.model_copy(update={"agent": agent, "tools": tools})


def _warn_of_unmatched(engine: Engine, graph: Pregel[Any]) -> None:
    parts = inventory_of(graph)
    tools = {*parts.tools, *engine.known_tools}
    for warning in unmatched(tools, parts.nodes, engine.rulebook, "this graph"):
        warnings.warn(warning, stacklevel=4)
    if engine.follower is not None:
        engine.follower.tools.update(tools)
        engine.follower.nodes.update(parts.nodes)
