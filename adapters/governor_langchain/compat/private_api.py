"""Every use of something private in LangChain, LangGraph or a provider's SDK, so that an upgrade is met here."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSequence
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _is_injected_arg_type, get_all_basemodel_annotations
from langchain_core.tracers.event_stream import _AstreamEventsCallbackHandler
from langgraph._internal import _constants
from langgraph._internal._config import ensure_config
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph.channels import EphemeralValue, LastValue, UntrackedValue
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.pregel import Pregel
from langgraph.pregel._algo import LazyAtomicCounter

from governor.errors import ProtocolError

F = TypeVar("F", bound=Callable[..., Any])

TOOL_HOOKS = ("_execute_tool_sync", "_execute_tool_async")
"""Where a ToolNode calls a tool, inside all its middleware."""
TOOL_BODIES = ("_run", "_arun")
PREBUILT_MODULES = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
MAKES_A_MODEL = ("_model", "with_config", "bind_tools", "with_structured_output")
"""The methods of a configurable model that give a model, or another like it."""
_CLIENTS = ("root_client", "root_async_client", "client", "async_client", "_client", "_async_client")

_quiet: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_injected: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()


def check() -> None:
    needed: list[tuple[type, str]] = [
        (ToolNode, name) for name in (*TOOL_HOOKS, "_inject_tool_args", "_func", "_afunc")
    ]
    needed += [(BaseTool, "_injected_args_keys"), (BaseChatModel, "_get_ls_params")]
    if missing := [f"{owner.__name__}.{name}" for owner, name in needed if not hasattr(owner, name)]:
        raise ProtocolError(
            f"These versions of LangChain and LangGraph lack {', '.join(missing)}, so calls could not be "
            "governed. Upgrade Governor, or install the versions that it was tested with."
        )


# Configs and tasks


def ambient_config() -> RunnableConfig:
    return var_child_runnable_config.get() or {}


def graph_config(graph: Pregel[Any], config: RunnableConfig | None) -> RunnableConfig:
    return ensure_config(graph.config, config)


class Task:
    """What a config says about the LangGraph task that it belongs to, if any."""

    __slots__ = ("conf", "is_task", "metadata", "place")

    def __init__(self, config: RunnableConfig) -> None:
        self.conf: Mapping[str, Any] = config.get("configurable") or {}
        self.metadata: Mapping[str, Any] = config.get("metadata") or {}
        self.is_task = _constants.CONFIG_KEY_TASK_ID in self.conf
        self.place: str = self.conf.get("checkpoint_ns") or ""

    def __bool__(self) -> bool:
        return self.is_task

    @property
    def place_in_thread(self) -> str:
        return f"{self.conf.get('checkpoint_map', {}).get('')} {self.place}" if self else ""

    @property
    def graph(self) -> str:
        """The place of the graph that the task is in; empty at the top."""
        return self.place.rpartition(_constants.NS_SEP)[0]

    @property
    def node(self) -> str:
        return str(self.metadata.get("langgraph_node", ""))

    @property
    def superstep(self) -> int:
        return int(self.metadata.get("langgraph_step", 0))

    @property
    def triggers(self) -> Collection[str]:
        triggers: Collection[str] = self.metadata.get("langgraph_triggers", ())
        return triggers

    @property
    def was_sent(self) -> bool:
        return _constants.PUSH in self.triggers

    @property
    def checkpointer(self) -> Any:
        return self.conf.get(_constants.CONFIG_KEY_CHECKPOINTER)

    @property
    def resuming(self) -> bool:
        return bool(self.conf.get(_constants.CONFIG_KEY_RESUMING))

    @property
    def context(self) -> Any:
        return getattr(self.conf.get(_constants.CONFIG_KEY_RUNTIME), "context", None)

    @property
    def writes(self) -> Collection[tuple[str, Any]]:
        """The task's own list of writes, which its routers add to after the node has returned."""
        return getattr(self.conf.get(_constants.CONFIG_KEY_SEND), "__self__", ())

    @property
    def channels(self) -> Mapping[str, Any]:
        read = self.conf.get(_constants.CONFIG_KEY_READ)
        return read.args[1] if read is not None else {}

    def state(self) -> dict[str, Any]:
        """The whole state of its graph, as the task found it."""
        own = {
            name: each
            for name, each in self.channels.items()
            if ":" not in name and not name.startswith("__")
        }
        return {name: each.get() for name, each in own.items() if each.is_available()}

    def own_settings(self) -> dict[str, Any]:
        """What the application put in `configurable`, but for the thread."""
        theirs = ("__", "checkpoint_", "thread_id")
        return {key: value for key, value in self.conf.items() if not key.startswith(theirs)}

    def caller(self) -> Any:
        """All in the config that may say whose call this is."""
        theirs = ("langgraph_", "checkpoint_", "ls_", "lc_", "thread_id", "run_id")
        metadata = {key: value for key, value in self.metadata.items() if not key.startswith(theirs)}
        return self.own_settings(), metadata, self.context

    def merged_keys(self, keys: Collection[str]) -> set[str]:
        """Those of `keys` that have a reducer."""
        channels, single = self.channels, (LastValue, EphemeralValue, UntrackedValue)
        return {key for key in keys if key in channels and not isinstance(channels[key], single)}

    def has_work_left(self) -> bool:
        """After its graph has returned: whether it stopped at a breakpoint, with nodes still to run."""
        waiting = (name for name in self.channels if name.startswith("branch:") or name == _constants.TASKS)
        return any(self.channels[name].is_available() for name in waiting)

    def consume_resume(self) -> None:
        """An answer that was for Governor must not also reach an `interrupt()` in the user's code."""
        if (pad := self.conf.get(_constants.CONFIG_KEY_SCRATCHPAD)) is not None:
            pad.get_null_resume(True)

    def rewind_interrupts(self) -> None:
        """So that a retried node gets the answers that it already had, and does not ask again."""
        if (pad := self.conf.get(_constants.CONFIG_KEY_SCRATCHPAD)) is not None:
            object.__setattr__(pad, "interrupt_counter", LazyAtomicCounter())


class EndedTask(Task):
    """What lineage reads of a task, without the config and all that hangs on it."""

    __slots__ = ("channels", "writes")
    channels: Mapping[str, Any]
    writes: Collection[tuple[str, Any]]

    def __init__(self, task: Task) -> None:
        self.conf, self.metadata, self.is_task, self.place = (
            NO_TASK.conf,
            task.metadata,
            task.is_task,
            task.place,
        )
        self.channels, self.writes = task.channels, task.writes


NO_TASK = Task({})


# Nodes


def functions_of(node: Runnable[Any, Any]) -> dict[str, Any]:
    """The functions behind a node that was made from some, by attribute."""
    if not isinstance(node, RunnableCallable):
        return {}
    return {name: function for name in ("func", "afunc") if (function := getattr(node, name)) is not None}


def would_be_flattened(runnable: Runnable[Any, Any]) -> bool:
    """Whether a sequence that holds it would take its steps and drop the object itself."""
    return isinstance(runnable, RunnableSequence | RunnableSeq)


def with_cells(function: F, changes: Mapping[str, Callable[[Any], Any]]) -> F | None:
    """A copy of `function` with changed closure variables; `None` if it has none of them."""
    names = function.__code__.co_freevars
    if changes.keys().isdisjoint(names):
        return None
    cells = tuple(
        types.CellType(changes[name](cell.cell_contents)) if name in changes else cell
        for name, cell in zip(names, function.__closure__ or (), strict=True)
    )
    copied: Any = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, cells
    )
    copied.__annotations__, copied.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
    result: F = copied
    return result


def tool_node_as(kind: type[ToolNode], node: ToolNode, govern: Callable[[BaseTool], BaseTool]) -> ToolNode:
    copied = copy.copy(node)
    copied.__class__ = kind
    copied._tools_by_name = {name: govern(tool) for name, tool in node.tools_by_name.items()}
    copied.func, copied.afunc = copied._func, copied._afunc
    return copied


def without_routers(graph: Pregel[Any], node: str) -> Pregel[Any]:
    """A copy of the graph in which an update made as `node` writes the state and triggers nothing."""
    copied = copy.copy(graph)
    copied.nodes = {**graph.nodes, node: graph.nodes[node].copy({"writers": graph.nodes[node].writers[:1]})}
    return copied


# Tools


def injected_keys(tool: BaseTool) -> frozenset[str]:
    schema = tool.args_schema
    if not isinstance(schema, type):
        return tool._injected_args_keys
    if schema not in _injected:
        annotations = get_all_basemodel_annotations(schema)
        _injected[schema] = frozenset(
            name for name, kind in annotations.items() if _is_injected_arg_type(kind)
        )
    return _injected[schema] | tool._injected_args_keys


def inject(tool: BaseTool, args: dict[str, Any], runtime: ToolRuntime[Any, Any]) -> dict[str, Any]:
    call = ToolCall(name=tool.name, args=args, id=runtime.tool_call_id)
    return ToolNode([tool])._inject_tool_args(call, runtime)["args"]


# Models


def is_configurable_model(thing: Any) -> bool:
    return type(thing).__name__ == "_ConfigurableModel"


def model_params(model: BaseChatModel, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    return model._get_ls_params(**kwargs)


@functools.lru_cache(maxsize=1024)
def fields_of(kind: type[BaseChatModel]) -> Collection[str]:
    return kind.model_fields


@functools.cache
def takes_keywords(kind: type[BaseChatModel]) -> bool:
    parameters = inspect.signature(kind._generate).parameters
    return "max_tokens" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def streams(model: BaseChatModel, kwargs: Mapping[str, Any], *, is_async: bool) -> bool:
    return model._should_stream(async_api=is_async, **{**kwargs, "stream": True})


def combined_output(model: BaseChatModel, outputs: list[dict[str, Any] | None]) -> dict[str, Any]:
    return model._combine_llm_outputs(outputs)


def renamed(model: BaseChatModel, name: str) -> BaseChatModel | None:
    """The same client, asking for another of its provider's models."""
    field = next((field for field in ("model_name", "model") if field in type(model).model_fields), None)
    if field is None:
        return None
    copied = model.model_copy(update={field: name})
    vars(copied).pop("_serialized", None)
    copied.profile = copied._resolve_model_profile()
    return copied


def without_sdk_retries(model: BaseChatModel) -> tuple[dict[str, Any], int]:
    """Clients that do not retry, to put in a copy of the model, and the retries that its own would make."""
    if "max_retries" not in fields_of(type(model)):
        return {}, 0
    clients, retries = {}, 0
    for name in _CLIENTS:
        held: Any = getattr(model, name, None)
        root: Any = held if hasattr(held, "with_options") else getattr(held, "_client", None)
        if hasattr(root, "with_options") and getattr(root, "max_retries", None):
            if held not in _quiet:
                quiet = root.with_options(max_retries=0)
                _quiet[held] = quiet if held is root else type(held)(quiet)
            clients[name], retries = _quiet[held], root.max_retries
    model._serialized  # noqa: B018  It is cached in the model, and each copy would work it out again.
    return clients, retries


def calling(kind: Any) -> Any:
    """The model or tool whose callback is running. Callbacks are told its name, but not its profile or schema."""
    callers = (
        frame.f_locals.get("self") for frame in _frames() if "langchain_core" in frame.f_code.co_filename
    )
    return next((each for each in callers if isinstance(each, kind)), None)


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


# Callbacks


def is_tapped(config: RunnableConfig) -> bool:
    """Whether `astream_events` reads this stream. It drops the chunks that come after the graph has ended."""
    callbacks: Any = config.get("callbacks") or ()
    return any(
        isinstance(each, _AstreamEventsCallbackHandler) for each in getattr(callbacks, "handlers", callbacks)
    )


def awaited_by_caller() -> bool:
    """Whether the callback that is being looked up will be awaited.

    A sync call ignores an async handler's veto, and a sync handler would block an async call's event loop.
    """
    return bool(sys._getframe(2).f_code.co_flags & inspect.CO_COROUTINE)
