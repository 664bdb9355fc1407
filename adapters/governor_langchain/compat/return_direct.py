"""Sends an agent back to its model when a `return_direct` tool has only a failure of Governor's to return.

The prebuilt agents end after such a tool whatever it returned. Their routers cannot be reached from middleware or from
a wrapped tool, so the hook is on the class that applies a router's choice. It acts only on the tasks that are marked.
"""

import functools
from typing import Any
from weakref import WeakValueDictionary

from langchain_core.agents import AgentAction
from langgraph.graph._branch import BranchSpec

from governor_langchain.compat.private_api import PREBUILT_MODULES
from governor_langchain.compat.task import GraphTask
from governor_langchain.messages import is_failure_report

_ROUTERS = ("tools_to_model", "route_tool_responses")

_marked: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""The lists of writes of the marked tasks, which live as long as the tasks do."""


def return_to_model(task: GraphTask) -> None:
    if task.writes != ():
        _install_router_hook()
        _marked[id(task.writes)] = task.writes


@functools.cache
def _install_router_hook() -> None:
    finish = BranchSpec._finish

    @functools.wraps(finish)
    def finish_at_model(self: Any, writer: Any, input: Any, result: Any, config: Any) -> Any:
        if _marked and id(GraphTask(config).writes) in _marked and _is_prebuilt_router(self.path):
            result = next(iter(self.ends))  # Both routers list the start of the loop first.
        return finish(self, writer, input, result, config)

    BranchSpec._finish = finish_at_model  # type: ignore[method-assign]


def _is_prebuilt_router(path: Any) -> bool:
    function = getattr(path, "func", None)
    return (
        getattr(function, "__module__", "") in PREBUILT_MODULES
        and getattr(function, "__name__", "") in _ROUTERS
    )


def executor_hooks(kind: Any) -> dict[str, Any]:
    """The same for a subclass of the `AgentExecutor` class `kind`."""

    def get_tool_return(self: Any, step: tuple[AgentAction, Any]) -> Any:
        return None if is_failure_report(step[1]) else kind._get_tool_return(self, step)

    return {"_get_tool_return": get_tool_return}
