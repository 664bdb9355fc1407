"""After a stop, leaves a checkpointed conversation valid for its next turn."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END
from langgraph.pregel import Pregel

from governor.adapter import SYNC, Driver
from governor_langchain.compat import private_api
from governor_langchain.messages import history_of


async def repair_thread(
    graph: Pregel[Any],
    config: RunnableConfig,
    node: str,
    closing_messages: Callable[[Sequence[Any]], list[BaseMessage]],
    driver: Driver,
    *,
    stopped: bool,
) -> tuple[Any, list[BaseMessage]]:
    """Add the closing messages to the thread. Returns its state before them, and them.

    A thread that has only failed, and needs none, is left as it is so that it can be resumed.
    """
    graph = private_api.without_routers(graph, node)
    config = {
        "configurable": {
            key: value for key, value in config["configurable"].items() if key != "checkpoint_id"
        }
    }
    state = graph.get_state(config) if driver is SYNC else await graph.aget_state(config)
    history = history_of(state.values)
    added = [] if history is None else closing_messages(history)
    updates: list[tuple[Any, str]] = []
    if (stopped or added) and any(task.result is not None or task.interrupts for task in state.tasks):
        updates.append((None, END))  # keeps the work of the nodes that finished beside the stopped one
    if added:
        updates.append(({"messages": added}, node))
    for values, as_node in updates:
        if driver is SYNC:
            graph.update_state(config, values, as_node)
        else:
            await graph.aupdate_state(config, values, as_node)
    return state.values, added
