"""Sees the model, tool and retriever calls that a user's own code makes, to meter or refuse them."""

import functools
import json
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, cast
from uuid import UUID

from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, Tool
from langchain_core.tracers.context import register_configure_hook
from langgraph.prebuilt.tool_node import ToolInvocationError

from governor.adapter import (
    NOTHING,
    SCOPES,
    Continuation,
    Driver,
    Outcome,
    Reply,
    Runtime,
    Scope,
    StepHandle,
    StepSpec,
)
from governor.contracts import ArgumentParser
from governor.errors import StepFailed
from governor.records import Kind
from governor.util import typed_json
from governor.util.serialization import fix_surrogates
from governor_langchain.callbacks.base import GovernorHandler
from governor_langchain.compat.private_api import (
    calling_object,
    calling_tool,
    is_in_run,
    parsing_hook,
    result_hook,
    sync_or_async,
    tool_function,
)
from governor_langchain.compat.return_direct import return_to_model
from governor_langchain.compat.task import ambient_config
from governor_langchain.wrap.base import LangChainCall, with_handler
from governor_langchain.wrap.model_call import ChatModelCall
from governor_langchain.wrap.tool_call import PARSED_CALL, BaseToolCall, parsed_input

_observations: dict[UUID, dict[Runtime, Continuation]] = {}
"""By LangChain's id for each observed call that is in progress."""
_MCP_CALL: ContextVar["ObservedToolCall | None"] = ContextVar("governor_mcp_call", default=None)
"""An observed call whose structured content LangChain will drop before any callback sees it."""


class ObservedCall(LangChainCall):
    observed = True

    def run(self) -> Any:
        raise NotImplementedError("an observed call is made by its caller")

    async def arun(self) -> Any:
        return self.run()

    def on_admitted(self) -> None:
        """Its caller is about to make it."""

    def on_end(self, step: StepHandle) -> None:
        by_runtime = _observations.get(cast(UUID, self.run_id), {})
        if step.concluded and by_runtime.pop(self.runtime, None) is not None and not by_runtime:
            del _observations[cast(UUID, self.run_id)]


class ObservedModelCall(ObservedCall, ChatModelCall):
    def __init__(self, runtime: Runtime, config: RunnableConfig, event: Any, prompt: Any, chat: bool) -> None:
        params, named = event.get("invocation_params") or {}, event.get("metadata") or {}
        super().__init__(
            runtime, config, prompt, params, named, calling_object(BaseChatModel if chat else BaseLLM)
        )
        self._chat = chat

    def is_on_stack(self) -> bool:
        return is_in_run(cast(UUID, self.run_id))

    def parse_reply(self, result: Any) -> Reply:
        reply = super().parse_reply(result)
        # A completion model sends a batch of prompts as one request, which is charged to the first.
        reply.free |= self.sends_request and not self._chat and reply.usage is None
        return reply


class ObservedToolCall(ObservedCall, BaseToolCall):
    def __init__(self, runtime: Runtime, config: RunnableConfig, event: Any, name: str, text: str) -> None:
        # A tool that reports itself without BaseTool.run is known only by its name.
        tool, tool_input = calling_tool()
        args = text if event.get("inputs") is None else event["inputs"]
        super().__init__(
            runtime, config, tool or Tool(name, None, ""), args, StepSpec(), event.get("tool_call_id")
        )
        self._input = tool_input

    def argument_parser(self) -> ArgumentParser | None:
        return None if self._input is None else super().argument_parser()

    def on_admitted(self) -> None:
        """The callback runs in the tool's own context, just before the tool parses its input."""
        if self.arguments is not None:
            _install_parsing_hook(type(self.tool))
            PARSED_CALL.set((self, self._input))
        if self.mcp_tool is not None and self.call_id is None:
            _install_result_hook(type(self.tool))
            _MCP_CALL.set(self)

    def note_returned(self, tool: BaseTool, value: Any) -> None:
        if tool is self.tool and isinstance(value, tuple) and len(value) == 2:
            self._with_artifact = value[0], value

    def on_end(self, step: StepHandle) -> None:
        super().on_end(step)
        self.arguments, self._with_artifact = None, (NOTHING, None)  # The context outlives the call.

    def stop_error(self, step: StepHandle) -> BaseException:
        """With nothing around it to repair the history, the call is answered. The next model call will stop."""
        stop = step.invocation.run.stop
        if stop and stop.failure and self.call_id and self._is_in_unwrapped_graph(step):
            return StepFailed(stop.failure)
        return super().stop_error(step)


@functools.cache
def _install_parsing_hook(kind: type[BaseTool]) -> None:
    """It has no effect on any other call."""
    for name, method in parsing_hook(kind, parsed_input).items():
        setattr(kind, name, method)


@functools.cache
def _install_result_hook(kind: type[BaseTool]) -> None:
    """It has no effect on any other call."""

    def note(tool: BaseTool, value: Any) -> None:
        if (call := _MCP_CALL.get()) is not None:
            call.note_returned(tool, value)

    for name, method in result_hook(kind, note).items():
        setattr(kind, name, method)


class RetrieverCall(LangChainCall):
    kind: Kind = "retriever"

    def __init__(self, runtime: Runtime, config: RunnableConfig, name: str, query: str) -> None:
        super().__init__(runtime, config)
        self.name, self.args, self.namespace = fix_surrogates(name), {"query": query}, ""

    def value(self, result: Any) -> Any:
        return [{"page_content": each.page_content, "metadata": each.metadata} for each in result]


class ObservedRetrieverCall(ObservedCall, RetrieverCall):
    pass


class ToolCallFailed(StepFailed, ToolInvocationError):
    """A ToolNode that Governor could not wrap reports this to its model, as it does a bad argument."""

    def __init__(self, failed: StepFailed) -> None:
        Exception.__init__(self, failure := failed.failure)
        self.failure, self.__cause__ = failure, failed.__cause__
        self.message = json.dumps({"status": "error", "code": failure.code, "error_message": failure.message})


typed_json.stored_as("governor_langchain.meter:ToolCallFailed", ToolCallFailed)


class CallObserver(GovernorHandler):
    ignore_chain = ignore_retry = ignore_custom_event = True

    def __init__(self, scopes: Mapping[Runtime, Scope]) -> None:
        self.scopes = scopes

    @sync_or_async
    async def on_chat_model_start(self, driver: Driver, serialized: Any, messages: Any, **event: Any) -> None:
        await self._start(driver, event, ObservedModelCall, event, messages[0], chat=True)

    @sync_or_async
    async def on_llm_start(self, driver: Driver, serialized: Any, prompts: list[str], **event: Any) -> None:
        await self._start(driver, event, ObservedModelCall, event, prompts, chat=False)

    @sync_or_async
    async def on_tool_start(self, driver: Driver, serialized: Any, text: str, **event: Any) -> None:
        if serialized["name"] not in ("_Exception", "invalid_tool"):  # AgentExecutor's messages to its model
            await self._start(driver, event, ObservedToolCall, event, serialized["name"], text)

    @sync_or_async
    async def on_retriever_start(self, driver: Driver, serialized: Any, query: str, **event: Any) -> None:
        await self._start(driver, event, ObservedRetrieverCall, event.get("name") or "retriever", query)

    @sync_or_async
    async def on_llm_end(self, driver: Driver, response: LLMResult, *, run_id: UUID, **event: Any) -> None:
        if run_id in _observations:
            await _end(driver, run_id, Outcome(_first_message(response)))

    @sync_or_async
    async def on_tool_end(self, driver: Driver, output: Any, *, run_id: UUID, **event: Any) -> None:
        await _end(driver, run_id, Outcome(output))

    @sync_or_async
    async def on_llm_error(self, driver: Driver, error: BaseException, *, run_id: UUID, **event: Any) -> None:
        await _end(driver, run_id, Outcome(error=error))

    on_retriever_end = on_tool_end
    on_tool_error = on_retriever_error = on_llm_error

    async def _start(self, driver: Driver, event: Any, call_class: Any, *args: Any, **kwargs: Any) -> None:
        """Have each Governor admit a `call_class` with these arguments. Raises if one refuses it."""
        run_id, kind = event["run_id"], call_class.kind
        for runtime, scope in {**self.scopes, **SCOPES.get()}.items():
            if runtime in _observations.get(run_id, ()) or _is_governed_call(scope.step, kind, run_id):
                continue
            call = call_class(runtime, {**ambient_config(), "callbacks": [self]}, *args, **kwargs)
            if kind == "tool" and runtime.governs_function(tool_function(call.tool), call.name):
                continue
            call.run_id, call.parent_run_id = run_id, event.get("parent_run_id")
            observation = await runtime.observe(call, driver)
            if observation.step is None:
                refusal = _error_to_raise(observation.outcome, call)
                await _end(driver, run_id, Outcome(error=refusal))
                raise refusal
            _observations.setdefault(run_id, {})[runtime] = observation
            call.on_admitted()


def with_observer(config: Any) -> Any:
    """The config with an observer that knows the current steps, since a user's code may take it to a thread."""
    return with_handler(config, CallObserver(SCOPES.get())) if config else config


def _is_governed_call(step: StepHandle | None, kind: Kind, run_id: UUID) -> bool:
    """Whether the event is only that of the governed call which is being made."""
    if step is None or step.call.kind != kind:
        return False
    if kind == "tool" and getattr(step.call, "run_id", "") is None:
        step.call.run_id = run_id
    return kind == "model" or getattr(step.call, "run_id", None) == run_id


async def _end(driver: Driver, run_id: UUID, executed: Outcome) -> None:
    error = None
    for observation in _observations.pop(run_id, {}).values():
        if (step := observation.step) is not None:
            await observation.resume(driver, executed)
            if observation.outcome.error not in (None, executed.error):
                error = _error_to_raise(observation.outcome, step.call)
    if error is not None:
        raise error


def _error_to_raise(outcome: Outcome, call: Any) -> BaseException:
    error = outcome.error
    assert error is not None, "an observed call can be given no other result"
    if not isinstance(error, StepFailed) or call.call_id is None:
        return error
    if call.tool.return_direct:
        return_to_model(call.task)
    return ToolCallFailed(error)


def _first_message(response: LLMResult) -> Any:
    first: Any = next((each for choices in response.generations for each in choices), None)
    if hasattr(first, "message"):
        return first.message
    return AIMessage(first.text if first else "", response_metadata=response.llm_output or {})


class _ObserverVariable:
    """Acts as the context variable of a LangChain hook, so that the observer is only added inside a run."""

    observer = CallObserver({})

    def get(self) -> CallObserver | None:
        for scope in SCOPES.get().values():
            if scope.step is None or scope.step.call.kind != "model":
                return self.observer
        return None


register_configure_hook(cast(Any, _ObserverVariable()), False, CallObserver)
