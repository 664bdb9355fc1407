"""Invokes a graph or a Runnable again for a replay."""

import copy
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command

from governor.adapter import ASYNC, Driver
from governor_langchain.compat import private_api


async def replay_turn(
    app: Any, turn: Mapping[str, Any], thread: str | None, answers: Any, driver: Driver
) -> Any:
    token = var_child_runnable_config.set(
        None
    )  # Started inside a node, it would become that node's subgraph.
    try:
        return await _replay_turn(app, turn, thread, answers, driver)
    finally:
        var_child_runnable_config.reset(token)


async def _replay_turn(
    app: Any, turn: Mapping[str, Any], thread: str | None, answers: Any, driver: Driver
) -> Any:
    config: Any = {"configurable": turn["configurable"]}

    async def invoke(given: Any, **options: Any) -> Any:
        if driver is ASYNC:
            return await app.ainvoke(given, config, **options)
        return app.invoke(given, config, **options)

    if not isinstance(app, Pregel):
        return await invoke(turn.get("input"))
    # The thread is replayed on a checkpointer of its own, so that the real one is left as it is.
    app = copy.copy(app)
    app.checkpointer = None if thread is None else InMemorySaver()
    config["configurable"]["thread_id"] = thread
    if "state" in turn:
        node = next(name for name in app.nodes if name != START)
        private_api.without_routers(app, node).update_state(config, turn["state"], node)
    output = await invoke(turn.get("input", {}), context=turn["context"])
    while thread is not None and (state := app.get_state(config)).next:
        if (resume := answers({each.id: each.value for each in state.interrupts})) is None:
            break
        output = await invoke(Command(resume=resume) if resume else None, context=turn["context"])
    return output
