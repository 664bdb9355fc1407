"""Private parts of LangChain, LangGraph and the providers' SDKs. `versions.py` checks that they exist."""

import copy
import functools
import inspect
import sys
import traceback
import types
import weakref
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any
from urllib.parse import quote
from uuid import UUID

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import ToolCall
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSequence
from langchain_core.tools import BaseTool
from langchain_core.tools.base import _is_injected_arg_type, get_all_basemodel_annotations
from langchain_core.tracers.event_stream import _AstreamEventsCallbackHandler
from langgraph._internal._config import ensure_config
from langgraph._internal._runnable import RunnableCallable, RunnableSeq
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.pregel import Pregel

from governor.adapter import ASYNC, SYNC, run_sync

PREBUILT_MODULES = ("langchain.agents.factory", "langgraph.prebuilt.chat_agent_executor")
MODEL_FACTORY_METHODS = ("_model", "with_config", "bind_tools", "with_structured_output")
"""The methods of a configurable model that return a model, or another like it."""
STRUCTURED_FORMAT_KEY = "ls_structured_output_format"
"""The keyword that `with_structured_output` binds for tracing. A model removes it before it makes its request."""
_HOOKED_MODULES = (
    *(
        "langchain_anthropic.",
        "langchain_aws.chat_models.bedrock",
        "langchain_deepseek.",
        "langchain_google_genai.",
    ),
    *(
        "langchain_groq.",
        "langchain_mistralai.",
        "langchain_ollama.",
        "langchain_openai.",
        "langchain_openrouter.",
    ),
)
"""The integrations whose clients and APIs the request hooks cover."""
_CLIENTS = ("root_client", "root_async_client", "client", "async_client", "_client", "_async_client")

_clients_without_retries: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_injected: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()


# Graphs and nodes


def graph_config(graph: Pregel[Any], config: RunnableConfig | None) -> RunnableConfig:
    return ensure_config(graph.config, config)


def functions_of(node: Runnable[Any, Any]) -> dict[str, Any]:
    """The functions behind a node that was made from some, by attribute."""
    if not isinstance(node, RunnableCallable):
        return {}
    return {name: function for name in ("func", "afunc") if (function := getattr(node, name)) is not None}


def would_be_flattened(runnable: Runnable[Any, Any]) -> bool:
    """Whether a sequence that holds it would take its steps and drop the object itself."""
    return isinstance(runnable, RunnableSequence | RunnableSeq)


def with_closure_values(function: Any, changes: Mapping[str, Callable[[Any], Any]]) -> Any:
    """A copy of `function` with changed closure variables; `None` if it has none of them."""
    names = function.__code__.co_freevars
    if changes.keys().isdisjoint(names):
        return None
    cells = tuple(
        types.CellType(changes[name](cell.cell_contents)) if name in changes else cell
        for name, cell in zip(names, function.__closure__ or (), strict=True)
    )
    copied = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copied.__annotations__, copied.__kwdefaults__ = function.__annotations__, function.__kwdefaults__
    return copied


def tool_hooks(kind: type[ToolNode], handle: Any, ahandle: Any) -> dict[str, Any]:
    """Methods that pass each tool call of a ToolNode, inside all its middleware, to `handle(request, execute)`."""

    def hook(original: Any, handle: Any) -> Any:
        return lambda self, request, *args: handle(request, lambda changed: original(self, changed, *args))

    return {
        "_execute_tool_sync": hook(kind._execute_tool_sync, handle),
        "_execute_tool_async": hook(kind._execute_tool_async, ahandle),
    }


def copy_tool_node(kind: type[ToolNode], node: ToolNode, govern: Callable[[BaseTool], BaseTool]) -> ToolNode:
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


def tool_function(tool: BaseTool) -> Any:
    """The function that the tool was made from, or else its class's own body."""
    return vars(tool).get("func") or vars(tool).get("coroutine") or type(tool)._run


def overridden_bodies(kind: type[BaseTool]) -> dict[str, Any]:
    """The methods in which a tool's class does its work, by name."""
    bodies = {"_run": kind._run, "_arun": kind._arun}
    return {name: body for name, body in bodies.items() if body is not getattr(BaseTool, name)}


def is_sync_only(tool: BaseTool) -> bool:
    return vars(tool).get("coroutine", True) is None or type(tool)._arun is BaseTool._arun


def injected_keys(tool: BaseTool) -> frozenset[str]:
    schema = tool.args_schema
    if not isinstance(schema, type):
        return tool._injected_args_keys
    if schema not in _injected:
        hints = get_all_basemodel_annotations(schema)
        _injected[schema] = frozenset(name for name, kind in hints.items() if _is_injected_arg_type(kind))
    return _injected[schema] | tool._injected_args_keys


def parse_tool_input(
    tool: BaseTool, tool_input: Any, call_id: str | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tool._to_args_and_kwargs(tool_input, call_id)


def parsing_hook(kind: type[BaseTool], parsed: Callable[[BaseTool, Any], Any]) -> dict[str, Any]:
    """A method that skips a tool's parsing of its input where `parsed(tool, input)` has the result."""
    original = kind._to_args_and_kwargs

    @functools.wraps(original)
    def parse(self: BaseTool, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        return parsed(self, tool_input) or original(self, tool_input, *args, **kwargs)

    return {"_to_args_and_kwargs": parse}


def result_hook(kind: type[BaseTool], note: Callable[[BaseTool, Any], None]) -> dict[str, Any]:
    """A method that passes what an async tool's body returns to `note(tool, value)`."""
    original = kind._arun

    @functools.wraps(original)
    async def arun(self: BaseTool, /, *args: Any, **kwargs: Any) -> Any:
        note(self, value := await original(self, *args, **kwargs))
        return value

    return {"_arun": arun}


def inject_args(tool: BaseTool, args: dict[str, Any], runtime: ToolRuntime[Any, Any]) -> dict[str, Any]:
    call = ToolCall(name=tool.name, args=args, id=runtime.tool_call_id)
    return ToolNode([tool])._inject_tool_args(call, runtime)["args"]


# Models


def is_configurable_model(thing: Any) -> bool:
    return type(thing).__name__ == "_ConfigurableModel"


def ls_params(model: BaseChatModel, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    return model._get_ls_params(**kwargs)


@functools.lru_cache(maxsize=1024)
def model_fields(kind: type[BaseChatModel]) -> Collection[str]:
    return kind.model_fields


@functools.cache
def accepts_max_tokens(kind: type[BaseChatModel]) -> bool:
    parameters = inspect.signature(kind._generate).parameters
    return "max_tokens" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


@functools.lru_cache(maxsize=1024)
def sends_requests(kind: type[Any]) -> bool:
    """Whether each call of such a model makes a request that can be held and clamped."""
    methods = [getattr(kind, name) for name in ("_generate", "_agenerate", "_stream", "_astream")]
    own = [each for each in methods[1:] if not each.__module__.startswith("langchain_core.")]
    # Anthropic's client for Bedrock signs a request before it can be changed.
    is_signed = any("AnthropicBedrock" in base.__name__ for base in kind.__mro__)
    return not is_signed and all(each.__module__.startswith(_HOOKED_MODULES) for each in (methods[0], *own))


def is_in_run(run_id: UUID) -> bool:
    """Whether the running code was called by the model call that has this id."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        has_manager = "run_manager" in frame.f_code.co_varnames
        if has_manager and getattr(frame.f_locals.get("run_manager"), "run_id", None) == run_id:
            return True
    return False


def agent_strategy() -> Any:
    """The strategy for structured output of the `create_agent` node that is calling its model, if there is one."""
    frame: types.FrameType | None = sys._getframe(1)  # `walk_stack` would also work out each line number.
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == PREBUILT_MODULES[0]:
            return frame.f_locals.get("effective_response_format")
        if not module.startswith(("langchain_", "governor_langchain.", "governor.util.")):
            break
        frame = frame.f_back
    return None


def can_stream(model: BaseChatModel, kwargs: Mapping[str, Any], *, is_async: bool) -> bool:
    return model._should_stream(async_api=is_async, **{**kwargs, "stream": True})


def combine_outputs(model: BaseChatModel, outputs: list[dict[str, Any] | None]) -> dict[str, Any]:
    return model._combine_llm_outputs(outputs)


def with_model_name(model: BaseChatModel, name: str) -> BaseChatModel | None:
    """The same client, asking for another of its provider's models. On Azure, `name` is a deployment."""
    fields = type(model).model_fields
    field = next(filter(fields.__contains__, ("model_name", "model", "model_id")), None)
    if field is None:
        return None
    update: dict[str, Any] = {field: name}
    if "deployment_name" in fields:
        update |= {"deployment_name": name, "model_version": "", **_clients_for_deployment(model, name)}
    if "base_model_id" in fields and not name.startswith("arn:"):  # Bedrock, which serves several vendors
        from langchain_aws.utils import parse_model_provider

        update |= {"base_model_id": None, "provider": parse_model_provider(name)}
    copied = model.model_copy(update=update)
    vars(copied).pop("_serialized", None)
    copied.profile = copied._resolve_model_profile()
    # ChatAnthropic's default limit is its model's maximum, which another model may reject.
    most, limit = (copied.profile or {}).get("max_output_tokens"), vars(copied).get("max_tokens")
    if most and limit and limit > most:
        vars(copied)["max_tokens"] = most
    return copied


def _clients_for_deployment(model: Any, name: str) -> dict[str, Any]:
    """Azure ignores the model in a request's body: the deployment in the client's URL decides."""
    clients: dict[str, Any] = {}
    for root_field, field in (("root_client", "client"), ("root_async_client", "async_client")):
        if (root := getattr(model, root_field, None)) is None:
            continue
        start, found, _ = str(root.base_url).rpartition("/deployments/")
        if found:
            copied = root.with_options(base_url=start + found + quote(name, safe=""))
            # It sends the APIs that have no deployment in their path, such as Responses, to the endpoint.
            copied._azure_endpoint, copied._azure_deployment = root._azure_endpoint, name
            clients |= {root_field: copied, field: copied.chat.completions}
    return clients


def without_sdk_retries(model: BaseChatModel) -> tuple[dict[str, Any], int]:
    """Clients that do not retry, to put in a copy of the model, and the retries that its own would make."""
    if "max_retries" not in model_fields(type(model)):
        return {}, 0
    clients, retries = {}, 0
    for name in _CLIENTS:
        client: Any = getattr(model, name, None)
        root: Any = client if hasattr(client, "with_options") else getattr(client, "_client", None)
        if hasattr(root, "with_options") and getattr(root, "max_retries", None):
            if client not in _clients_without_retries:
                copied = root.with_options(max_retries=0)
                _clients_without_retries[client] = copied if client is root else type(client)(copied)
            clients[name], retries = _clients_without_retries[client], root.max_retries
    model._serialized  # noqa: B018  It is cached in the model, and each copy would work it out again.
    return clients, retries


def calling_object(kind: Any) -> Any:
    """The model or tool whose callback is running. Callbacks are told its name, but not its profile or schema."""
    return _calling_locals(kind).get("self")


def calling_tool() -> tuple[BaseTool | None, Any]:
    """The tool whose callback is running, and its input with the injected arguments."""
    found = _calling_locals(BaseTool)
    return found.get("self"), found.get("tool_input")


def _calling_locals(kind: Any) -> Mapping[str, Any]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "langchain_core" in frame.f_code.co_filename and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals
    return {}


# Callbacks


def streams_events(config: RunnableConfig) -> bool:
    """Whether `astream_events` reads this stream. It drops the chunks that come after the graph has ended."""
    callbacks: Any = config.get("callbacks") or ()
    return any(
        isinstance(each, _AstreamEventsCallbackHandler) for each in getattr(callbacks, "handlers", callbacks)
    )


class sync_or_async:
    """Decorates a callback that is written once, as a coroutine that takes a driver, and runs it as its caller needs.

    A sync call ignores an async handler's refusal, and a sync handler would block an async call's event loop.
    """

    def __init__(self, method: Callable[..., Awaitable[None]]) -> None:
        self._method: Any = method

    def __get__(self, handler: Any, kind: type | None = None) -> Callable[..., Any]:
        if sys._getframe(1).f_code.co_flags & inspect.CO_COROUTINE:  # The caller will await it.

            async def awaited(*args: Any, **kwargs: Any) -> None:
                await self._method(handler, ASYNC, *args, **kwargs)

            return awaited
        return lambda *args, **kwargs: run_sync(self._method(handler, SYNC, *args, **kwargs))
