"""Invokes a graph or a Runnable again for a replay."""

import asyncio
import copy
from collections.abc import Mapping
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command

from governor_langchain.compat import private_api


def replay_turn(app: Any, turn: Mapping[str, Any], thread: str | None, answers: Any) -> Any:
    config: Any = {"configurable": turn["configurable"]}

    def invoke(given: Any, **options: Any) -> Any:
        if turn["async"]:
            return asyncio.run(app.ainvoke(given, config, **options))
        return app.invoke(given, config, **options)

    if not isinstance(app, Pregel):
        return invoke(turn.get("input"))
    # The thread is replayed on a checkpointer of its own, so that the real one is left as it is.
    app = copy.copy(app)
    app.checkpointer = None if thread is None else InMemorySaver()
    config["configurable"]["thread_id"] = thread
    if "state" in turn:
        node = next(name for name in app.nodes if name != START)
        private_api.without_routers(app, node).update_state(config, turn["state"], node)
    output = invoke(turn.get("input", {}), context=turn["context"])
    while thread is not None and (state := app.get_state(config)).next:
        if (resume := answers({each.id: each.value for each in state.interrupts})) is None:
            break
        output = invoke(Command(resume=resume) if resume else None, context=turn["context"])
    return output
