"""What LangGraph's private config keys say about the task that is running."""

from collections.abc import Collection, Mapping
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants
from langgraph.channels import EphemeralValue, LastValue, UntrackedValue
from langgraph.pregel._algo import LazyAtomicCounter


def ambient_config() -> RunnableConfig:
    return var_child_runnable_config.get() or {}


def top_level_task(metadata: Mapping[str, Any]) -> tuple[str, int] | None:
    """The namespace and superstep of the top-level task that a callback with this metadata comes from."""
    namespace = metadata.get("langgraph_checkpoint_ns")
    return (
        (namespace, metadata.get("langgraph_step", 0))
        if namespace and _constants.NS_SEP not in namespace
        else None
    )


class GraphTask:
    """It is false for a config that belongs to no task."""

    __slots__ = ("configurable", "is_task", "metadata", "namespace")

    def __init__(self, config: RunnableConfig) -> None:
        self.configurable: Mapping[str, Any] = config.get("configurable") or {}
        self.metadata: Mapping[str, Any] = config.get("metadata") or {}
        self.is_task = _constants.CONFIG_KEY_TASK_ID in self.configurable
        self.namespace: str = self.configurable.get("checkpoint_ns") or ""

    def __bool__(self) -> bool:
        return self.is_task

    @property
    def namespace_in_thread(self) -> str:
        return f"{self.configurable.get('checkpoint_map', {}).get('')} {self.namespace}" if self else ""

    @property
    def graph(self) -> str:
        """The namespace of the graph that the task is in; empty at the top level."""
        return self.namespace.rpartition(_constants.NS_SEP)[0]

    @property
    def node(self) -> str:
        return str(self.metadata.get("langgraph_node", ""))

    @property
    def superstep(self) -> int:
        return int(self.metadata.get("langgraph_step", 0))

    @property
    def position(self) -> str:
        """Its place in its graph's run, without the ids that are derived from checkpoints."""
        names = [part.partition(_constants.NS_END)[0] for part in self.namespace.split(_constants.NS_SEP)]
        return f"{names} {self.superstep} {self.metadata.get('langgraph_path')}"

    @property
    def triggers(self) -> Collection[str]:
        triggers: Collection[str] = self.metadata.get("langgraph_triggers", ())
        return triggers

    @property
    def was_sent(self) -> bool:
        """Whether a `Send` started it."""
        return _constants.PUSH in self.triggers

    @property
    def checkpointer(self) -> Any:
        return self.configurable.get(_constants.CONFIG_KEY_CHECKPOINTER)

    @property
    def resuming(self) -> bool:
        return bool(self.configurable.get(_constants.CONFIG_KEY_RESUMING))

    @property
    def context(self) -> Any:
        return getattr(self._runtime, "context", None)

    @property
    def store(self) -> Any:
        return getattr(self._runtime, "store", None)

    @property
    def _runtime(self) -> Any:
        return self.configurable.get(_constants.CONFIG_KEY_RUNTIME)

    @property
    def attempt(self) -> int:
        info = getattr(self._runtime, "execution_info", None)
        return 1 if info is None else int(info.node_attempt)

    @property
    def has_retry_policy(self) -> bool:
        """Its own, or its graph's."""
        if (call := self.configurable.get(_constants.CONFIG_KEY_CALL)) is None:
            return False
        return bool(call.keywords.get("retry_policy") or getattr(call.args[0](), "retry_policy", None))

    @property
    def writes(self) -> Collection[tuple[str, Any]]:
        """The task's own list of writes, which its routers add to after the node has returned."""
        return getattr(self.configurable.get(_constants.CONFIG_KEY_SEND), "__self__", ())

    @property
    def channels(self) -> Mapping[str, Any]:
        read = self.configurable.get(_constants.CONFIG_KEY_READ)
        return read.args[1] if read is not None else {}

    def without_config(self) -> "GraphTask":
        """A copy that has only the metadata and the namespace, and so keeps nothing large alive."""
        return GraphTask({"metadata": self.metadata, "configurable": {"checkpoint_ns": self.namespace}})  # type: ignore[typeddict-item]

    def state(self) -> dict[str, Any]:
        """The whole state of its graph, as the task found it."""
        channels = ((name, each) for name, each in self.channels.items() if ":" not in name)
        return {
            name: each.get() for name, each in channels if not name.startswith("__") and each.is_available()
        }

    def last_value(self, key: str) -> Any:
        """The current value of a state key that has no reducer, or `None`."""
        channel = self.channels.get(key)
        return channel.get() if isinstance(channel, LastValue) and channel.is_available() else None

    def user_settings(self) -> dict[str, Any]:
        """What the application put in `configurable`, except the thread."""
        reserved = ("__", "checkpoint_", "thread_id")
        return {key: value for key, value in self.configurable.items() if not key.startswith(reserved)}

    def caller_identity(self) -> Any:
        """All in the config that may say on whose behalf a call is made."""
        reserved = ("langgraph_", "checkpoint_", "ls_", "lc_", "thread_id", "run_id")
        metadata = {key: value for key, value in self.metadata.items() if not key.startswith(reserved)}
        # An application marks a setting as private with two underscores, as LangGraph does its own.
        private = {
            key: value
            for key, value in self.configurable.items()
            if key.startswith("__") and not key.startswith(("__pregel_", "__governor_"))
        }
        user = getattr(getattr(self._runtime, "server_info", None), "user", None)
        return self.user_settings() | private, metadata, self.context, getattr(user, "identity", None)

    def has_work_left(self) -> bool:
        """After its graph has returned: whether it stopped at a breakpoint, with nodes still to run."""
        waiting = (name for name in self.channels if name.startswith("branch:") or name == _constants.TASKS)
        return any(self.channels[name].is_available() for name in waiting)

    def is_at_breakpoint(self) -> bool:
        """The same, while the graph's stream is still being read."""
        if (call := self.configurable.get(_constants.CONFIG_KEY_CALL)) is None:
            return False
        return call.keywords["schedule_task"].__self__.status in ("interrupt_before", "interrupt_after")

    def consume_resume(self) -> None:
        """An answer that was for Governor must not also reach an `interrupt()` in the user's code."""
        if (scratchpad := self.configurable.get(_constants.CONFIG_KEY_SCRATCHPAD)) is not None:
            scratchpad.get_null_resume(True)

    def rewind_interrupts(self) -> None:
        """So that a retried node gets the answers that it already had, and does not ask again."""
        if (scratchpad := self.configurable.get(_constants.CONFIG_KEY_SCRATCHPAD)) is not None:
            object.__setattr__(scratchpad, "interrupt_counter", LazyAtomicCounter())


NO_TASK = GraphTask({})


def has_reducer(channel: Any) -> bool:
    return channel is not None and not isinstance(channel, LastValue | EphemeralValue | UntrackedValue)
