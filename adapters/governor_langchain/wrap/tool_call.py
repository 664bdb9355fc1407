"""A tool call, translated for the step path."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import CodeType
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolRuntime
from langgraph.store.base import BaseStore
from pydantic import BaseModel, ValidationError

from governor.adapter.calls import NOTHING, Call, Declared
from governor.contracts import Contract
from governor.engine.attempt import Attempt
from governor.errors import ProtocolError
from governor.records import Kind
from governor.util.serialization import canonical_json, fix_surrogates, maybe_parse_json
from governor_langchain import tool_results
from governor_langchain.callbacks.base import metered
from governor_langchain.compat import private_api
from governor_langchain.control_flow import FrameworkCall
from governor_langchain.messages import asked, error_message, history_of, text_of

RETURNED: ContextVar[list[Any] | None] = ContextVar("governor_tool_returned", default=None)
"""Collects what a tool's function returned, before LangChain turns it into text."""


_given_config: dict[CodeType, bool] = {}


class ToolUse(FrameworkCall):
    """What governed and observed tool calls share."""

    kind: Kind = "tool"
    _asker: str | None = None
    tool: BaseTool

    def meet(self, tool: BaseTool, tool_input: Any, declared: Declared) -> None:
        self.tool, self.name = tool, fix_surrogates(tool.name)
        own = vars(tool).get("declared")
        self.served = isinstance(tool.args_schema, dict) and not isinstance(own, Declared)
        # An operation's contracts are kept by the one step that runs its body.
        if isinstance(own, Declared) and not (self.observed or hasattr(type(tool), "__governed__")):
            contracts = declared.input or own.input, declared.output or own.output
            declared = Declared(*contracts, declared.idempotent or own.idempotent, own.entry)
        hinted = (tool.metadata or {}).get("idempotentHint") is True
        self.declared = replace(declared, idempotent=True) if hinted else declared
        if isinstance(tool_input, dict):
            hidden = private_api.injected_keys(tool)
            self.args = {key: value for key, value in tool_input.items() if key not in hidden}
        else:
            self.args = {next(iter(tool.args), "input"): tool_input}

    def value(self, result: Any) -> Any:
        return tool_results.data_in(result)

    def text(self, result: Any) -> str:
        return tool_results.as_text(tool_results.data_in(result))

    def error_in(self, result: Any) -> str | None:
        message = tool_results.message_in(result)
        return self.text(result) if message is not None and message.status == "error" else None

    def own_violation(self) -> str | None:
        schema = self.tool.args_schema
        if self.declared.entry is not None:
            return None  # An operation's schema is its input contract.
        if isinstance(schema, dict):
            contract = foreign_contract(canonical_json(schema))
            return None if contract is None else contract.violation(self.args)
        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            return None
        try:
            # The tool's own model, with its validators, so that nothing is refused that it would take.
            schema.model_validate(dict(self.args))
        except ValidationError as error:
            hidden = private_api.injected_keys(self.tool)
            found = [each for each in error.errors() if not (each["loc"] and each["loc"][0] in hidden)]
            faults = [
                f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in found[:5]
            ]
            return "; ".join(faults) or None
        except Exception:
            return None  # A validator that needs an injected value; the tool itself will run it.
        return None

    def definition(self) -> Mapping[str, Any] | None:
        return definition_of(self.tool)

    def sources(self, attempt: Attempt, reads: int | None = None) -> tuple[Sequence[str], Sequence[str]]:
        if attempt.call.stands_for is not None:
            return attempt.call.stands_for.call.sources(attempt.call.stands_for)
        if self._asker is None:
            self._asker = attempt.run.lineage.writer(asked(self.call_id or self.name))
        return ((self._asker,) if self._asker else ()), ()

    def concluded(self, attempt: Attempt) -> None:
        askers, _ = self.sources(attempt)
        if askers and attempt.status != "interrupted":
            attempt.run.lineage.answered(askers[0], attempt.id)
            if attempt.executed:
                attempt.run.lineage.wrote(attempt.id, [f"ran {self.call_id} {askers[0]}"])


class ToolCall(ToolUse):
    def __init__(
        self, tool: BaseTool, tool_input: Any, options: dict[str, Any], declared: Declared, *, inline: bool
    ) -> None:
        """`tool` is not governed itself, and `options` are the keywords of its `run`."""
        self.meet(tool, tool_input, declared)
        self.options, self.inline = options, inline
        self.answers_as = self.name
        self.call_id = options.get("tool_call_id")
        config: Any = options.get("config") or {
            **private_api.ambient_config(),
            "callbacks": options.get("callbacks"),
        }
        self.config: RunnableConfig = config
        self.task = private_api.Task(config)
        self.place = self.task.place
        self._input, self._returned = tool_input, (NOTHING, NOTHING)
        given = tool_input if isinstance(tool_input, dict) else {}
        self.injected = {key: value for key, value in given.items() if key not in self.args}

    # Executing

    def run(self) -> Any:
        box: list[Any] = []
        token = RETURNED.set(box)
        try:
            return self._noted(self.tool.run(self._fresh_input(), **self._fresh_options()), box)
        finally:
            RETURNED.reset(token)

    async def arun(self) -> Any:
        box: list[Any] = []
        token = RETURNED.set(box)
        try:
            return self._noted(await self.tool.arun(self._fresh_input(), **self._fresh_options()), box)
        finally:
            RETURNED.reset(token)

    def _fresh_input(self) -> Any:
        if not isinstance(self._input, dict):
            return self._input
        if not self.injected:
            return dict(self._input)
        runtimes = {key: each for key, each in self.injected.items() if isinstance(each, ToolRuntime)}
        return self._input | {
            key: replace(each, config=metered(each.config)) for key, each in runtimes.items()
        }

    def _fresh_options(self) -> dict[str, Any]:
        self.own_run = None
        options, self.options = self.options, {**self.options, "run_id": None}
        return (
            {**options, "config": metered(options["config"])}
            if _takes_config(self.tool) and "config" in options
            else options
        )

    def _noted(self, result: Any, box: list[Any]) -> Any:
        if box:
            paired = self.tool.response_format == "content_and_artifact"
            self._returned = result, box[-1][0] if paired else box[-1]
        return result

    def release(self) -> None:
        self.task = private_api.NO_TASK
        del self.options, self.config, self.injected, self._input

    # Reading

    def value(self, result: Any) -> Any:
        if result is not self._returned[0]:
            return tool_results.data_in(result)
        # An operation gives data, even where its rows look like blocks of content.
        return self._returned[1] if self.declared.entry else tool_results.data_in(self._returned[1])

    def caller(self, *, wide: bool) -> Any:
        found = {key: _identity(value, wide) for key, value in self.injected.items()}
        return found, self.task.caller() if _takes_config(self.tool) else self.task.context

    # Giving something else in a result's place

    def error_answer(self, content: Mapping[str, Any]) -> Any:
        if self.call_id is not None:
            return error_message(content, self.call_id, self.answers_as)
        return json.dumps(content, ensure_ascii=False) if self.inline else NOTHING

    def result_of(self, value: Any) -> Any:
        self._returned = tool_results.thaw({"value": value}, self.call_id, self.answers_as), value
        return self._returned[0]

    def with_value(self, result: Any, value: Any) -> Any:
        if isinstance(result, ToolMessage):
            # An artifact is the unfiltered original, so it cannot stay.
            return result.model_copy(update={"content": tool_results.as_text(value), "artifact": None})
        if tool_results.message_in(result) is not None:
            return NOTHING
        return tool_results.as_text(value) if isinstance(result, str) else value

    def freeze(self, result: Any) -> Any:
        return tool_results.freeze(result)

    def thaw(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        result = tool_results.thaw(data, self.call_id, self.answers_as)
        if stale_seconds is None or not (self.inline or isinstance(result, ToolMessage)):
            return result
        value = maybe_parse_json(text_of(tool_results.data_in(result)))
        stale = tool_results.as_text({"stale": True, "age_seconds": round(stale_seconds), "data": value})
        return result.model_copy(update={"content": stale}) if isinstance(result, ToolMessage) else stale

    def edit(self, args: Mapping[str, Any]) -> None:
        hidden = private_api.injected_keys(self.tool)
        self.args = {key: value for key, value in args.items() if key not in hidden}
        self._input = {**self.args, **self.injected}

    def with_note(self, result: Any, note: str) -> Any:
        if not isinstance(result, ToolMessage):
            return result
        old = result.content
        new = f"{note}\n{old}" if isinstance(old, str) else [{"type": "text", "text": note}, *old]
        return result.model_copy(update={"content": new})

    def stand_in(self, attempt: Attempt, target: str, args: Mapping[str, Any] | None) -> Call | None:
        from governor_langchain.toolbox import SERVING, find_tool
        from governor_langchain.wrap.tool import call_to

        tool = find_tool(attempt.engine, attempt.invocation.opening.notes, target)
        if tool is None:
            attempt.engine.warn_once(f"use_tool names {target!r}, which is not one of the governed tools.")
            return None
        given, runtime = dict(self.args if args is None else args), SERVING.get()
        given = given if runtime is None else private_api.inject(tool, given, runtime)
        call = call_to(attempt.engine, tool, given, {**self.options, "run_id": None, "run_name": None})
        call.inline, call.answers_as = self.inline, self.answers_as
        return call


class MissingTool(ToolUse):
    """A call to a tool that does not exist. ToolNode has its own answer to that."""

    def __init__(
        self, name: str, args: Any, call_id: str, config: RunnableConfig, answer: ToolMessage
    ) -> None:
        self.name, self.args, self.call_id, self.missing = fix_surrogates(name)[:100], args, call_id, answer
        self.task = private_api.Task(config)
        self.place = self.task.place

    def run(self) -> Any:
        return self.missing

    async def arun(self) -> Any:
        return self.missing

    def own_violation(self) -> None:
        return None

    def definition(self) -> None:
        return None

    def error_answer(self, content: Mapping[str, Any]) -> Any:
        return error_message(content, self.call_id or "", self.name)


def definition_of(tool: BaseTool) -> dict[str, Any]:
    schema: Any = tool.args_schema if isinstance(tool.args_schema, dict) else tool.tool_call_schema
    return {
        "description": tool.description,
        "parameters": schema if isinstance(schema, dict) else _json_schema(schema),
    }


@functools.lru_cache(maxsize=1024)
def _json_schema(model: Any) -> Any:
    return model.model_json_schema() if issubclass(model, BaseModel) else model.schema()


@functools.lru_cache(maxsize=1024)
def foreign_contract(schema: bytes | None) -> Contract | None:
    """`None` for a schema that is not valid: the tool worked with it unwrapped, and goes on working."""
    with contextlib.suppress(ProtocolError):
        return Contract(json.loads(schema or b"true"))
    return None


def _identity(injected: Any, wide: bool) -> Any:
    """The part of an injected value that may say who is calling."""
    if isinstance(injected, ToolRuntime):
        injected = injected.state
    elif history_of(injected) is None:
        return injected if wide or not isinstance(injected, list | BaseStore) else None
    fields = injected if isinstance(injected, Mapping) else getattr(injected, "__dict__", {})
    return {key: value for key, value in fields.items() if key not in ("messages", "remaining_steps")}


def _takes_config(tool: BaseTool) -> bool:
    fields = vars(tool)
    function = (
        fields.get("func") or fields.get("coroutine") or getattr(type(tool), private_api.TOOL_BODIES[0])
    )
    function = inspect.unwrap(function) if hasattr(function, "__wrapped__") else function
    if (code := getattr(function, "__code__", None)) is None:
        return True
    if code not in _given_config:
        annotations = " ".join(map(str, inspect.get_annotations(function).values()))
        _given_config[code] = "RunnableConfig" in annotations or "Runtime" in annotations
    return _given_config[code]
