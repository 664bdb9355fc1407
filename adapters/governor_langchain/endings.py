"""Ending an invocation and, after a stop, leaving its conversation fit for a next turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END
from langgraph.pregel import Pregel

from governor.engine.invocation import Invocation
from governor.engine.pipeline import take_step
from governor.engine.recovery.actions import pay_debt
from governor.util.drivers import SYNC, Driver, Outcome
from governor_langchain.compat import private_api
from governor_langchain.control_flow import Halt, interrupts_in
from governor_langchain.messages import history_of


async def conclude(invocation: Invocation, outcome: Outcome, driver: Driver) -> Outcome:
    """Close the invocation, and turn a stop into what its caller should get."""
    outcome = await settle_up(invocation, outcome, driver)
    run, error = invocation.run, outcome.error
    if (ids := interrupts_in(error)) is not None:
        invocation.interrupts = ids
    await invocation.close(driver, None if ids is not None else error)
    halted = isinstance(error, Halt) and error.run is run
    if run.stop is not None and (
        halted or (not run.stop.finish and (error is None or isinstance(error, Exception)))
    ):
        stopped = Halt(run).plain()
        stopped.__cause__ = None if halted else error
        return Outcome(error=stopped)
    return outcome


async def settle_up(invocation: Invocation, outcome: Outcome, driver: Driver) -> Outcome:
    """Make the tool call that is still owed, if the agent ended before it could."""
    if outcome.error is None and invocation.interrupts is None:
        try:
            await pay_debt(invocation, None, driver, take_step)
        except BaseException as error:
            return Outcome(error=error)
    return outcome


async def close_history(
    graph: Pregel[Any],
    config: RunnableConfig,
    node: str,
    closing: Callable[[Sequence[Any]], list[BaseMessage]],
    driver: Driver,
    *,
    stopped: bool,
) -> tuple[Any, list[BaseMessage]]:
    """Add the closing messages to the checkpointed thread. Returns its state before them, and them.

    A thread that has only failed, and needs none, is left as it is so that it can be resumed.
    """
    graph = private_api.without_routers(graph, node)
    conf = {key: value for key, value in config["configurable"].items() if key != "checkpoint_id"}
    config = {"configurable": conf}
    state = graph.get_state(config) if driver is SYNC else await graph.aget_state(config)
    history = history_of(state.values)
    added = [] if history is None else closing(history)
    updates: list[tuple[Any, str]] = []
    if (stopped or added) and any(task.result is not None or task.interrupts for task in state.tasks):
        updates.append((None, END))  # keeps the work of the nodes that finished beside the halted one
    if added:
        updates.append(({"messages": added}, node))
    for values, as_node in updates:
        if driver is SYNC:
            graph.update_state(config, values, as_node)
        else:
            await graph.aupdate_state(config, values, as_node)
    return state.values, added
