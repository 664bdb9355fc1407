"""A plan's step, translated for the step path. Its result is the value that the tool's function returned."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolRuntime
from langgraph.runtime import get_runtime
from langgraph.types import Command

from governor.adapter.calls import NOTHING, Call
from governor.contracts import Contract
from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor.errors import PlanError, StoreError
from governor.operations.execution import on_own_thread
from governor.records import StepStatus
from governor.util.drivers import ASYNC, _caught
from governor.util.serialization import maybe_parse_json
from governor_langchain import tool_results
from governor_langchain.compat import private_api
from governor_langchain.operations import parts_of
from governor_langchain.toolbox import find_tool
from governor_langchain.wrap.proxy import bare, binding_of
from governor_langchain.wrap.tool import govern_tool
from governor_langchain.wrap.tool_call import ToolCall


@dataclass(slots=True)
class Part:
    """What the plan says about a step. A stand-in plays the same part."""

    args: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    """Why the arguments could not be filled in."""
    data: Sequence[str] = ()
    control: Sequence[str] = ()
    origins: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    role: str = ""


@dataclass(frozen=True, slots=True)
class Stage:
    """What the calls of one step share."""

    engine: Engine
    tools: Mapping[str, BaseTool]
    inputs: Mapping[str, Any]
    config: RunnableConfig
    call_id: str
    begin: Callable[[PlanCall], None]
    """Blocks until the store knows that a call with an effect has begun."""


class PlanCall(ToolCall):
    journaled = False
    has_own_edges = True
    attempt: Attempt
    """The latest."""
    other: PlanCall | None = None
    """Its latest stand-in."""
    unsaved: StoreError | None = None
    _doubted = False
    """An earlier attempt may have had its effect."""

    def __init__(self, stage: Stage, tool: BaseTool, part: Part) -> None:
        governed, config = govern_tool(stage.engine, tool), stage.config
        options = {key: config.get(key) for key in ("callbacks", "tags", "metadata")}
        # Only with a call's id does LangChain mark an error that the tool has handled itself.
        options |= {"config": config, "tool_call_id": stage.call_id}
        given, self._problem = part.args, part.problem
        try:
            given = _injected(tool, given, stage)
        except (KeyError, ValueError) as error:
            self._problem = f"it takes an injected argument that neither inputs nor memory gives: {error}"
        super().__init__(bare(governed), given, options, binding_of(governed).declared, inline=False)
        self.stage, self._part, self.origins, self.role = stage, part, part.origins, part.role
        self.undoable = (parts := parts_of(tool)) is not None and parts.undo is not None
        if self._problem is not None:
            self.declared = replace(self.declared, input=_Unfilled(self._problem))

    @property
    def giver(self) -> PlanCall:
        """The call whose result the step got."""
        other = self.other and self.other.giver
        return other if other and other.attempt.output and other.attempt.status == "ok" else self

    @property
    def has_effect(self) -> bool:
        return self.undoable or not self.attempt.idempotent

    @property
    def succeeded(self) -> bool:
        return self.attempt.executed and self.attempt.fault is None

    @property
    def in_doubt(self) -> bool:
        """It may have had its effect, even if the plan got no result from it."""
        attempt, code = self.attempt, self.attempt.fault and self.attempt.fault.code
        rejected = attempt.output is not None and code != "EXECUTION_ERROR"
        unknown = attempt.status == "cancelled" or code in ("TIMEOUT", "RUN_TIMEOUT") or rejected
        return self._doubted or (attempt.executed and unknown)

    # Executing

    def run(self) -> Any:
        self._begin()
        return asyncio.run(super().arun()) if is_async_only(self.tool) else super().run()

    async def arun(self) -> Any:
        if _is_sync_only(self.tool):
            # An error comes back as data: a future that is given a `StopIteration` never ends.
            return (await on_own_thread(lambda: _caught(self.run))).unwrap()
        if self._problem is not None or self.has_effect:
            await ASYNC.blocking(self._begin)
        return await super().arun()

    def _begin(self) -> None:
        if self._problem is not None:
            raise PlanError(self._problem)  # In shadow mode nothing has refused it.
        try:
            if self.has_effect:
                self.stage.begin(self)
        except StoreError as error:
            self.unsaved = error
            raise

    def signal(self, error: BaseException) -> StepStatus | None:
        return "cancelled" if error is self.unsaved else super().signal(error)

    def _noted(self, result: Any, box: list[Any]) -> Any:
        if self.error_in(result) is not None:
            return result
        returned = content = box[-1] if box else maybe_parse_json(tool_results.data_in(result))
        if box and self.tool.response_format == "content_and_artifact":
            content, artifact = returned
            if self.served and (artifact is None or _structured(artifact) is not None):
                returned = _served_value(
                    maybe_parse_json(tool_results.data_in(content)), _structured(artifact)
                )
        elif isinstance(returned, Command) or tool_results.message_in(returned) is not None:
            returned = content = tool_results.data_in(returned)
        self._returned = returned, content
        return returned

    # Lineage

    def begun(self, attempt: Attempt) -> None:
        self._doubted = hasattr(self, "attempt") and self.in_doubt
        self.attempt = attempt

    def sources(self, attempt: Attempt, reads: int | None = None) -> tuple[Sequence[str], Sequence[str]]:
        return self._part.data, self._part.control

    def concluded(self, attempt: Attempt) -> None:
        """No conversation waits for it."""

    # Giving something else in a result's place

    def error_answer(self, content: Mapping[str, Any]) -> Any:
        return NOTHING

    def result_of(self, value: Any) -> Any:
        return value

    def thaw(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return tool_results.thaw(data, None, self.name)

    def edit(self, args: Mapping[str, Any]) -> None:
        super().edit(args)
        self.origins = self._origins_of(self.args, "user")

    def stand_in(self, attempt: Attempt, target: str, args: Mapping[str, Any] | None) -> Call | None:
        engine, notes = attempt.engine, attempt.invocation.opening.notes
        if (tool := self.stage.tools.get(target) or find_tool(engine, notes, target)) is None:
            engine.warn_once(f"use_tool names {target!r}, which is not one of the plan's operations.")
            return None
        given = dict(self.args if args is None else args)
        part = replace(self._part, args=given, origins=self._origins_of(given, None))
        self.other = PlanCall(self.stage, tool, part)
        return self.other

    def _origins_of(self, args: Mapping[str, Any], changed_by: str | None) -> dict[str, tuple[str, ...]]:
        planned = self._part.args
        same = {name for name in args if name in planned and _equal(args[name], planned[name])}
        changed = {name: (changed_by,) for name in args if changed_by}
        return changed | {name: found for name, found in self._part.origins.items() if name in same}


class _Unfilled(Contract):
    """Has the step refused, and so recorded, like any other whose arguments are wrong."""

    def __init__(self, problem: str) -> None:
        super().__init__({})
        self._problem = problem

    def violation(self, value: Any) -> str:
        return self._problem


def is_async_only(tool: BaseTool) -> bool:
    return vars(tool).get("func", NOTHING) is None


def _is_sync_only(tool: BaseTool) -> bool:
    body = private_api.TOOL_BODIES[1]
    return vars(tool).get("coroutine", NOTHING) is None or getattr(type(tool), body) is getattr(
        BaseTool, body
    )


def _injected(tool: BaseTool, args: dict[str, Any], stage: Stage) -> dict[str, Any]:
    if not private_api.injected_keys(tool):
        return args
    around = get_runtime()
    runtime: ToolRuntime[Any, Any] = ToolRuntime(
        dict(stage.inputs), around.context, stage.config, around.stream_writer, stage.call_id, around.store
    )
    return private_api.inject(tool, args, runtime)


def _structured(artifact: Any) -> Any:
    return artifact.get("structured_content") if isinstance(artifact, dict) else None


def _served_value(content: Any, structured: Any) -> Any:
    """Of an MCP tool. The server puts what is not an object under `result`, but not in the text."""
    if structured is None:
        return content
    return structured["result"] if list(structured) == ["result"] and content != structured else structured


def _equal(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, str | int | float) and type(one) is type(other) and one == other)
