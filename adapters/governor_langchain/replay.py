"""Invokes a graph or a Runnable again for a replay."""

import asyncio
import copy
from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import Runnable
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.pregel import Pregel
from langgraph.types import Command

from governor.replay.host import Answers, ReplayHost
from governor_langchain.compat import private_api
from governor_langchain.compat.replay_patches import intercept_all_calls


class LangChainReplayHost(ReplayHost):
    intercept_all_calls = staticmethod(intercept_all_calls)

    def is_application(self, app: Any) -> bool:
        return isinstance(app, Runnable)

    def invoke(self, app: Any, turn: Mapping[str, Any], thread: str | None, answers: Answers) -> Any:
        config: Any = {"configurable": turn["configurable"]}

        def invoke(given: Any, **options: Any) -> Any:
            return (
                asyncio.run(app.ainvoke(given, config, **options))
                if turn["async"]
                else app.invoke(given, config, **options)
            )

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
