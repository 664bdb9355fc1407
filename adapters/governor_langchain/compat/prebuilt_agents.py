"""Reaches the model of a prebuilt agent, which sits in the closure of its node's functions."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from langchain_core.runnables import Runnable

from governor.adapter import Runtime
from governor_langchain.compat import private_api
from governor_langchain.wrap.model import with_governed_request

_MODEL_NODE_FUNCTIONS = ("model_node", "amodel_node", "call_model", "acall_model")


def with_governed_model(
    runtime: Runtime, node: Runnable[Any, Any], govern: Callable[[Any], Any]
) -> Runnable[Any, Any]:
    # This is inside all middleware, so it also sees the models that middleware swaps in.
    on_request = functools.partial(with_governed_request, runtime, govern)

    def on_resolved(resolve: Any) -> Any:
        return lambda *args: govern(resolve(*args))

    def on_awaited(resolve: Any) -> Any:
        async def resolved(*args: Any) -> Any:
            return govern(await resolve(*args))

        return resolved

    changes: dict[str, Callable[[Any], Any]] = {
        "_execute_model_sync": on_request,
        "_execute_model_async": on_request,
        "model": govern,
        "static_model": govern,
        "_resolve_model": on_resolved,
        "_aresolve_model": on_awaited,
    }
    for attribute, function in private_api.functions_of(node).items():
        is_prebuilt = getattr(function, "__module__", None) in private_api.PREBUILT_MODULES
        if not (is_prebuilt and hasattr(function, "__code__")):
            continue
        if (rebuilt := private_api.with_closure_values(function, changes)) is not None:
            node = copy.copy(node)
            setattr(node, attribute, rebuilt)
        elif function.__name__ in _MODEL_NODE_FUNCTIONS:
            runtime.warn_once(
                "Governor cannot reach this agent's model in this version of LangChain. Its calls are metered "
                "and can be refused, but are not clamped or retried. Build the agent with gov.wrap(model)."
            )
    return node
