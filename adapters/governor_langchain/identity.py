"""Works out on whose behalf a call is made, for its cache key: all that its code can learn about the caller."""

from collections.abc import Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import ToolRuntime
from langgraph.store.base import BaseStore

from governor_langchain.compat.task import GraphTask
from governor_langchain.messages import history_of
from governor_langchain.reachable import reachable_from

_CONFIG_NAMES = {"get_config", "get_runtime", "ensure_config", "var_child_runnable_config", "configurable"}
_CONFIG_VARIABLE = "child_runnable_config"


class CallerIdentity:
    """`target` is the tool or node. What its code cannot read is left out, so that callers still share results."""

    def __init__(self, target: Any, config: RunnableConfig, *, across_threads: bool) -> None:
        self._code, self._task, self._across_threads = (
            reachable_from(target),
            GraphTask(config),
            across_threads,
        )
        self._tags = sorted(tag for tag in config.get("tags") or () if ":step:" not in tag)

    def ambient(self, labels: Mapping[str, str], *, takes_config: bool) -> dict[str, Any] | None:
        """What the code can learn from outside its arguments."""
        code, task = self._code, self._task
        variables = sorted(code.variables(), key=lambda each: (each.name, id(each)))
        found: dict[str, Any] = {
            "variables": [
                (each.name, each.get(None))
                for each in variables
                if each.name != _CONFIG_VARIABLE and not each.name.startswith("governor_")
            ],
            "labels": self._uses("labels") and labels,
        }
        reads_manager = code.parameters & {"run_manager", "callbacks"} and self._uses("metadata", "tags")
        if takes_config or code.has_runnable or reads_manager or self._uses(*_CONFIG_NAMES):
            found["config"] = task.caller_identity()
            found["tags"] = self._uses("tags") and self._tags
            found["thread"] = self._uses("thread_id") and task.configurable.get("thread_id")
        # A store cannot be hashed, and two threads may each have been given their own.
        reads_store = "get_store" in code.names or ("config" in found and "store" in code.names)
        if reads_store and self._across_threads and task.store is not None:
            found["store"] = [task.store]
        return {key: value for key, value in found.items() if value} or None

    def injected(self, value: Any) -> Any:
        """The part of an injected value that may say who is calling."""
        if isinstance(value, ToolRuntime):
            value = value.state
        elif history_of(value) is None:
            return value if self._across_threads or not isinstance(value, list | BaseStore) else None
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        found = {key: each for key, each in fields.items() if key not in ("messages", "remaining_steps")}
        if self._across_threads and self._uses("messages"):
            found["messages"] = [getattr(each, "content", each) for each in history_of(value) or ()]
        return found

    def _uses(self, *names: str) -> bool:
        return not (self._code.complete and self._code.names.isdisjoint(names))
