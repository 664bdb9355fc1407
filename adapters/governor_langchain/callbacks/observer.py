"""Sees the model, tool and retriever calls that a user's own code makes, to meter or refuse them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, cast
from uuid import UUID

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import LLMResult
from langchain_core.tools import BaseTool, Tool
from langchain_core.tracers.context import register_configure_hook
from langgraph.prebuilt.tool_node import ToolInvocationError

from governor.adapter.calls import Declared
from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor.engine.scope import SCOPES, Scope
from governor.errors import StepFailed
from governor.records import Kind
from governor.util.drivers import Driver, Handover, Outcome
from governor.util.serialization import fix_surrogates
from governor_langchain.callbacks.base import GovernorHandler, event
from governor_langchain.compat import private_api
from governor_langchain.control_flow import FrameworkCall
from governor_langchain.entry import step
from governor_langchain.wrap.model_call import ModelUse
from governor_langchain.wrap.tool_call import ToolUse

_under_way: dict[UUID, dict[Engine, Handover]] = {}


class Observed(FrameworkCall):
    observed = handed_over = True
    watched: tuple[UUID, Engine]

    def run(self) -> Any:
        raise NotImplementedError("an observed call is made by its caller")

    async def arun(self) -> Any:
        return self.run()

    def concluded(self, attempt: Attempt) -> None:
        super().concluded(attempt)
        run_id, engine = self.watched
        attempt.invocation.observed.pop(run_id, None)
        paths = _under_way.get(run_id, {})
        if paths.pop(engine, None) is not None and not paths:
            del _under_way[run_id]


class ObservedModel(Observed, ModelUse):
    pass


class ObservedTool(Observed, ToolUse):
    def __init__(self, tool: BaseTool, args: Any, call_id: str | None) -> None:
        self.meet(tool, args, Declared())
        self.call_id = call_id
        self.task = private_api.Task(private_api.ambient_config())
        self.place = self.task.place

    def halt(self, attempt: Attempt) -> BaseException:
        """With nothing around it to close the history, the call is answered. The next model call will stop."""
        stop = attempt.run.stop
        alone = (
            attempt.parent is None and not attempt.invocation.opening.tidies_up and self.call_id and self.task
        )
        return StepFailed(stop.failure) if alone and stop and stop.failure else super().halt(attempt)


class ObservedRetriever(Observed):
    kind: Kind = "retriever"

    def __init__(self, name: str, query: str) -> None:
        self.name, self.args = fix_surrogates(name), {"query": query}
        self.task = private_api.Task(private_api.ambient_config())

    def value(self, result: Any) -> Any:
        return [{"page_content": each.page_content, "metadata": each.metadata} for each in result]


class ToolCallFailed(StepFailed, ToolInvocationError):
    """A ToolNode that Governor could not reach hands this to its model, as it does a bad argument."""

    def __init__(self, failed: StepFailed) -> None:
        Exception.__init__(self, failure := failed.failure)
        self.failure, self.__cause__ = failure, failed.__cause__
        self.message = json.dumps({"status": "error", "code": failure.code, "error_message": failure.message})


class GovernorMeter(GovernorHandler):
    ignore_chain = ignore_retry = ignore_custom_event = True

    def __init__(self, scopes: Mapping[Engine, Scope]) -> None:
        self.scopes = scopes

    @event
    async def on_chat_model_start(
        self, driver: Driver, serialized: Any, messages: Any, **kwargs: Any
    ) -> None:
        params, named = kwargs.get("invocation_params") or {}, kwargs.get("metadata") or {}

        def call() -> Observed:
            model, config = private_api.calling(BaseChatModel), private_api.ambient_config()
            return ObservedModel(messages[0], params, named, model, config)

        await self._begin(driver, "model", call, kwargs)

    @event
    async def on_llm_start(self, driver: Driver, serialized: Any, prompts: list[str], **kwargs: Any) -> None:
        params, named = kwargs.get("invocation_params") or {}, kwargs.get("metadata") or {}
        await self._begin(
            driver,
            "model",
            lambda: ObservedModel(prompts, params, named, None, private_api.ambient_config()),
            kwargs,
        )

    @event
    async def on_tool_start(self, driver: Driver, serialized: Any, text: str, **kwargs: Any) -> None:
        def call() -> Observed:
            # A tool that announces itself without BaseTool.run is known only by its name.
            tool = private_api.calling(BaseTool) or Tool(serialized["name"], None, "")
            args = text if kwargs.get("inputs") is None else kwargs["inputs"]
            return ObservedTool(tool, args, kwargs.get("tool_call_id"))

        if serialized["name"] not in ("_Exception", "invalid_tool"):  # how AgentExecutor talks to its model
            await self._begin(driver, "tool", call, kwargs)

    @event
    async def on_retriever_start(self, driver: Driver, serialized: Any, query: str, **kwargs: Any) -> None:
        name = kwargs.get("name") or "retriever"
        await self._begin(driver, "retriever", lambda: ObservedRetriever(name, query), kwargs)

    @event
    async def on_llm_end(self, driver: Driver, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if run_id in _under_way:
            await _end(driver, run_id, Outcome(_message_of(response)))

    @event
    async def on_tool_end(self, driver: Driver, output: Any, *, run_id: UUID, **kwargs: Any) -> None:
        await _end(driver, run_id, Outcome(output))

    @event
    async def on_llm_error(
        self, driver: Driver, error: BaseException, *, run_id: UUID, **kwargs: Any
    ) -> None:
        await _end(driver, run_id, Outcome(error=error))

    on_retriever_end = on_tool_end
    on_tool_error = on_retriever_error = on_llm_error

    async def _begin(
        self, driver: Driver, kind: Kind, make: Callable[[], Observed], event: Mapping[str, Any]
    ) -> None:
        run_id = event["run_id"]
        for engine, scope in {**self.scopes, **SCOPES.get()}.items():
            if engine in _under_way.get(run_id, ()) or _is_governed(scope.attempt, kind, run_id):
                continue
            call = make()
            call.watched = run_id, engine
            config = {**private_api.ambient_config(), "callbacks": [self]}
            path = Handover(step(engine, call, cast(Any, config), driver, event.get("parent_run_id")))
            if (attempt := await path.advance(driver)) is None:
                refusal = _raised(path.outcome, call.call_id)
                await _end(driver, run_id, Outcome(error=refusal))
                raise refusal
            _under_way.setdefault(run_id, {})[engine] = attempt.invocation.observed[run_id] = path


def _is_governed(current: Attempt | None, kind: Kind, run_id: UUID) -> bool:
    """Whether the event is only that of the governed call which is being made."""
    if current is None or current.call.kind != kind:
        return False
    call = cast(FrameworkCall, current.call)
    if kind == "tool" and call.own_run is None:
        call.own_run = run_id
    return kind == "model" or call.own_run == run_id


async def _end(driver: Driver, run_id: UUID, executed: Outcome) -> None:
    raised = None
    for path in _under_way.pop(run_id, {}).values():
        if (attempt := path.attempt) is not None:
            await path.advance(driver, executed)
            if path.outcome.error not in (None, executed.error):
                raised = _raised(path.outcome, attempt.call.call_id)
    if raised is not None:
        raise raised


def _raised(outcome: Outcome, call_id: str | None) -> BaseException:
    error = outcome.error
    assert error is not None, "an observed call can be given no other result"
    return ToolCallFailed(error) if isinstance(error, StepFailed) and call_id is not None else error


def _message_of(response: LLMResult) -> Any:
    first: Any = next((each for choices in response.generations for each in choices), None)
    if hasattr(first, "message"):
        return first.message
    return AIMessage(first.text if first else "", response_metadata=response.llm_output or {})


class _WhileGoverned:
    """Stands in for the context variable of a LangChain hook, so that the meter is only where it is needed."""

    meter = GovernorMeter({})

    def get(self) -> GovernorMeter | None:
        for scope in SCOPES.get().values():
            if scope.attempt is None or scope.attempt.call.kind != "model":
                return self.meter
        return None


register_configure_hook(cast(Any, _WhileGoverned()), False, GovernorMeter)
