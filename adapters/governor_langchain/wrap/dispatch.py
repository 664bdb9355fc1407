"""`gov.wrap`, `@gov.node` and `@gov.tool`: deciding what an object is, and governing its parts."""

import copy
import functools
import inspect
import warnings
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.retrievers import BaseRetriever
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

from governor.adapter import Runtime, StepSpec
from governor.errors import ProtocolError
from governor.operations.tools import tool_if_operation
from governor_langchain.callbacks import root_tracker
from governor_langchain.compat import private_api
from governor_langchain.compat.prebuilt_agents import with_governed_model
from governor_langchain.compat.return_direct import executor_hooks
from governor_langchain.structured_output import with_answer_checks
from governor_langchain.versions import check_versions
from governor_langchain.wrap.graph import GovernedGraph, tools_and_nodes
from governor_langchain.wrap.model import GovernedModel, govern_model
from governor_langchain.wrap.node import (
    GovernedNode,
    govern_function,
    govern_node,
    is_decorated,
    prevent_flattening,
)
from governor_langchain.wrap.plain_models import govern_plain_models
from governor_langchain.wrap.proxy import (
    ClassRecipe,
    binding_of,
    find_binding,
    make_proxy,
    make_subclass,
    share_state,
    unwrap,
)
from governor_langchain.wrap.runnable import GovernedRunnable, is_executor
from governor_langchain.wrap.tool import govern_tool, govern_tool_node

_COMPOSITE_FIELDS: dict[type[Any], tuple[str, ...]] = {
    RunnableBindingBase: ("bound",),
    RunnableSequence: ("first", "middle", "last"),
    RunnableWithFallbacks: ("runnable", "fallbacks"),
    RunnableParallel: ("steps__",),
    RunnableAssign: ("mapper",),
    RunnableConfigurableFields: ("default",),
    RunnableConfigurableAlternatives: ("default", "alternatives"),
}
"""The fields in which LangChain's composites hold other Runnables."""


def _governed_factory(method: str) -> Any:
    def governed(self: Any, *args: Any, **kwargs: Any) -> Any:
        return govern_parts(binding_of(self).runtime, getattr(unwrap(self), method)(*args, **kwargs))

    return governed


_FACTORIES = {name: _governed_factory(name) for name in private_api.MODEL_FACTORY_METHODS}
_GovernedConfigurableModel = type("_GovernedConfigurableModel", (), _FACTORIES)
"""For `init_chat_model(configurable_fields=...)`, which builds its model anew for each call."""


def install_hooks(runtime: Runtime) -> None:
    """What a governed part needs in its process, which may be one that loads it from a pickle."""
    runtime.load_hooks.add(install_hooks)
    root_tracker.install()
    govern_plain_models(runtime)


def wrap(runtime: Runtime, target: Any) -> Any:
    check_versions()
    runtime.load_hooks.add(install_hooks)
    govern_plain_models(runtime)
    if isinstance(target, list | tuple):
        # A dict is a tool that the provider runs itself.
        return type(target)(each if isinstance(each, dict) else tool(runtime, each, None) for each in target)
    if isinstance(target, StateGraph):
        raise ProtocolError("This graph is not compiled yet. Wrap the result of its .compile().")
    if not isinstance(target, Runnable):
        raise ProtocolError(
            f"Cannot wrap {type(target).__name__}. Give a compiled graph, an AgentExecutor, a Runnable, a chat "
            "model, a tool or a list of tools; for a function, use @gov.function, @gov.tool or @gov.node. "
            "For an operation, wrap its .as_tool(). An agent of another framework needs no wrapping: make its "
            "tools with @gov.function, and run it inside `with gov.run():`."
        )
    inner: Any = target
    while isinstance(inner, RunnableBindingBase | DynamicRunnable) and not find_binding(
        inner, runtime, GovernedRunnable
    ):
        inner = inner.bound if isinstance(inner, RunnableBindingBase) else inner.default
    if find_binding(inner, runtime, GovernedRunnable):
        return target
    if isinstance(inner, Pregel):
        governed = govern_parts(runtime, target)
        _add_retriever_classes(runtime, BaseRetriever)
        for warning in runtime.add_graph(*tools_and_nodes(inner)):
            warnings.warn(warning, stacklevel=3)
        if runtime.may_get_answers:
            root_tracker.install()  # It may be run inside an unwrapped graph, which is then given the answers.
        return governed
    root_tracker.install()
    if isinstance(inner, BaseTool):
        runtime.add_tool(inner.name, govern_tool(runtime, inner))
    elif isinstance(inner, BaseChatModel):
        model = unwrap(inner) if find_binding(inner, runtime, GovernedModel) else inner
        runtime.models[private_api.ls_params(model, {}).get("ls_model_name", "")] = model
    elif not (isinstance(inner, ToolNode) or private_api.is_configurable_model(inner)):
        parts = prevent_flattening(govern_parts(runtime, target))
        return make_proxy(parts, GovernedRunnable, runtime, name=target.get_name())
    return govern_parts(runtime, target)


def node(runtime: Runtime, function: Any, name: str | None, declared: StepSpec) -> Any:
    install_hooks(runtime)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        function = RunnableLambda(function)
    if isinstance(function, Runnable):
        return govern_node(runtime, govern_parts(runtime, function), name or function.get_name(), declared)
    if not callable(function):
        raise ProtocolError(
            f"@gov.node takes a function, not {function!r}. For a name, write @gov.node(name=...)."
        )
    return govern_function(runtime, function, name, declared)


def tool(runtime: Runtime, function: Any, declared: StepSpec | None) -> BaseTool:
    install_hooks(runtime)
    function = tool_if_operation(function)
    if not isinstance(function, BaseTool):
        if not callable(function):
            raise ProtocolError(f"A tool is a function or a BaseTool, not {type(function).__name__}.")
        undescribed = None if inspect.getdoc(function) else getattr(function, "__name__", "")
        function = as_tool(function, description=undescribed)
    runtime.add_tool(function.name, governed := govern_tool(runtime, function, declared))
    return governed


def govern_parts(runtime: Runtime, target: Any) -> Any:
    """`target`, with every model, tool and graph that can be reached in it governed."""
    if isinstance(target, BaseChatModel):
        return govern_model(runtime, target)
    if isinstance(target, BaseTool):
        return govern_tool(runtime, target)
    if isinstance(target, Pregel):
        return _govern_graph(runtime, target)
    if isinstance(target, ToolNode):
        return govern_tool_node(runtime, target)
    if isinstance(target, list | tuple):
        return [govern_parts(runtime, each) for each in target]
    if isinstance(target, dict):
        return {key: govern_parts(runtime, each) for key, each in target.items()}
    if isinstance(target, BaseRetriever):
        runtime.add_retriever(target.get_name())
    proxies = (GovernedRunnable, GovernedNode, _GovernedConfigurableModel)
    if any(find_binding(target, runtime, methods) for methods in proxies):
        return target
    if private_api.is_configurable_model(target):
        return make_proxy(target, _GovernedConfigurableModel, runtime)
    if is_executor(target):
        return _govern_executor(runtime, target)
    for kind, fields in _COMPOSITE_FIELDS.items():
        if isinstance(target, kind):
            parts = {name: govern_parts(runtime, vars(target)[name]) for name in fields}
            governed = target.model_copy(update=parts)
            return (
                with_answer_checks(governed)
                if kind is RunnableSequence and runtime.has_protocol
                else governed
            )
    return target


def _add_retriever_classes(runtime: Runtime, base: Any) -> None:
    """A retriever that a node or a tool calls cannot be seen, but its class has been imported."""
    for kind in base.__subclasses__():
        runtime.add_retriever(kind.__name__)
        _add_retriever_classes(runtime, kind)


def _govern_graph(runtime: Runtime, graph: Pregel[Any]) -> Pregel[Any]:
    if find_binding(graph, runtime, GovernedGraph):
        return graph
    copied = copy.copy(graph)
    copied.nodes = {
        name: each if name == START else each.copy({"bound": _govern_graph_node(runtime, name, each.bound)})
        for name, each in graph.nodes.items()
    }
    return make_proxy(copied, GovernedGraph, runtime)


def _govern_graph_node(runtime: Runtime, name: str, bound: Runnable[Any, Any]) -> Runnable[Any, Any]:
    if is_decorated(runtime, bound) or find_binding(bound, runtime, GovernedNode):
        return bound
    govern = functools.partial(govern_parts, runtime)
    bound = with_governed_model(runtime, govern(bound), govern)
    return govern_node(runtime, bound, name, StepSpec())


def _govern_executor(runtime: Runtime, executor: Any) -> Any:
    agent = executor.agent
    if hasattr(agent, "runnable"):
        agent = agent.model_copy(update={"runnable": govern_parts(runtime, agent.runnable)})
    tools = [govern_tool(runtime, each, inline=True) for each in executor.tools]
    copied = executor.model_copy(update={"agent": agent, "tools": tools})
    return share_state(copied, _executor_class(executor.__class__))


@functools.cache
def _executor_class(base: Any) -> type:
    return make_subclass(base, executor_hooks(base), ClassRecipe(_executor_class, base))
