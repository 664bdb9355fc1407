"""Reads a tool's arguments, schema and result."""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage, message_to_dict, messages_from_dict
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from governor.adapter import NOTHING, McpResult, Runtime, StepSpec, describe_argument_errors
from governor.contracts import ArgumentParser, lenient_contract
from governor.records import Kind
from governor.util import typed_json
from governor.util.serialization import canonical_json, fix_surrogates, is_json, maybe_parse_json, to_jsonable
from governor_langchain.compat import private_api
from governor_langchain.compat.mcp_tools import mcp_result_of, mcp_tool_of
from governor_langchain.history import batch_of
from governor_langchain.messages import as_message, as_text, error_message, join_text_blocks
from governor_langchain.state import messages_added_by
from governor_langchain.wrap.base import LangChainCall
from governor_langchain.wrap.tool_parser import ToolInputParser

PARSED_CALL: ContextVar[tuple["BaseToolCall", Any] | None] = ContextVar("governor_parsed_call", default=None)
"""A call whose arguments the rules have read, and the input that its tool is being run with."""


class BaseToolCall(LangChainCall):
    """What governed and observed tool calls share."""

    kind: Kind = "tool"
    _with_artifact: tuple[Any, Any] = NOTHING, None
    """A result, and the content and artifact that it was made from. Without a call id, LangChain drops the artifact."""

    def __init__(
        self,
        runtime: Runtime,
        config: RunnableConfig,
        tool: BaseTool,
        tool_input: Any,
        declared: StepSpec,
        call_id: str | None,
    ) -> None:
        super().__init__(runtime, config)
        self.tool, self.name, self.call_id = tool, fix_surrogates(tool.name), call_id
        self._input = tool_input
        self.definition = functools.partial(definition_of, tool)
        own = getattr(vars(tool).get("spec"), "declared", None)
        self.remote = isinstance(tool.args_schema, dict) and not isinstance(own, StepSpec)
        # An operation's contracts are enforced by the one step that runs its body.
        if isinstance(own, StepSpec) and not (self.observed or hasattr(type(tool), "__governed__")):
            contracts = declared.input or own.input, declared.output or own.output
            declared = StepSpec(*contracts, declared.idempotent or own.idempotent, own.config, own.read_only)
        self.declared = declared
        self.mcp_tool = mcp_tool_of(tool) if self.remote or tool.metadata else None
        if isinstance(tool_input, dict):
            injected = private_api.injected_keys(tool)
            self.args = {key: value for key, value in tool_input.items() if key not in injected}
        else:
            self.args = {next(iter(tool.args), "input"): tool_input}
        self._requested_args = self.args

    def batch(self) -> str | None:
        return self.call_id and batch_of(self.task, self.call_id, self.name, self._requested_args)

    def argument_parser(self) -> ArgumentParser | None:
        self._parser = ToolInputParser(self.tool, self._input, self.call_id)
        return self._parser.describe(self.sent_args, functools.partial(definition_of, self.tool))

    def value(self, result: Any) -> Any:
        return result_data(result)

    def mcp_result(self, result: Any) -> McpResult | None:
        if result is self._with_artifact[0]:
            content, artifact = self._with_artifact[1]
        elif (message := tool_message_in(result)) is not None and message.status != "error":
            content, artifact = message.content, message.artifact
        else:
            return None
        if artifact is None:  # An interceptor's own message has text, where a server's has blocks.
            return mcp_result_of(content, None) if self.mcp_tool and isinstance(content, list) else None
        return mcp_result_of(content, artifact)

    def text(self, result: Any) -> str:
        return as_text(result_data(result))

    def message_text(self, result: Any) -> str | None:
        is_good = isinstance(result, ToolMessage) and result.status != "error"
        return text if is_good and type(text := join_text_blocks(result.content)) is str else None

    def error_in(self, result: Any) -> str | None:
        message = tool_message_in(result)
        return self.text(result) if message is not None and message.status == "error" else None

    def reuse_result(self, result: Any, call_id: str | None) -> Any:
        return _readdressed(result, call_id, self.call_id)

    def schema_violation(self) -> str | None:
        schema = self.tool.args_schema
        if self.declared.config is not None:
            return None  # An operation's schema is its input contract.
        if isinstance(schema, dict):
            contract = lenient_contract(canonical_json(schema))
            return None if contract is None else contract.violation(self.sent_args)
        parsed = self.arguments
        errors = model_errors(self.tool, self.args) if parsed is None else _errors_in(self.tool, parsed.error)
        return describe_argument_errors(errors) if errors else None


def parsed_input(tool: BaseTool, tool_input: Any) -> Any:
    """The arguments that the rules have read, if this is the run that they were parsed for."""
    call, expected = PARSED_CALL.get() or (None, None)
    if call is None or call.arguments is None or call.declared.config is not None:
        return None  # An operation takes its arguments from its step.
    # A subclass may have changed the input in its own `run`.
    if vars(call.tool) is vars(tool) and _is_same_input(tool_input, expected):
        return call._parser.call_arguments(call.arguments, tool_input)
    return None


def _is_same_input(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(one[key] is other[key] for key in one)
    return one is other


class UnknownToolCall(LangChainCall):
    """A call to a tool that does not exist. ToolNode has its own answer to that."""

    kind: Kind = "tool"
    value, text, error_in = BaseToolCall.value, BaseToolCall.text, BaseToolCall.error_in
    reuse_result = BaseToolCall.reuse_result

    def __init__(self, runtime: Runtime, request: ToolCallRequest, answer: ToolMessage) -> None:
        super().__init__(runtime, request.runtime.config)
        self.name, self.args = fix_surrogates(request.tool_call["name"])[:100], request.tool_call["args"]
        self.call_id, self.unknown_tool_result = answer.tool_call_id, answer

    def run(self) -> Any:
        return self.unknown_tool_result

    async def arun(self) -> Any:
        return self.unknown_tool_result

    def error_result(self, content: Mapping[str, Any]) -> Any:
        return error_message(content, self.call_id or "", self.name)


# Results


def tool_message_in(result: Any) -> ToolMessage | None:
    """The tool message that a result is, or that its command adds."""
    if isinstance(result, ToolMessage):
        return result
    messages = map(as_message, reversed(_messages_in(result)))
    return next((each for each in messages if isinstance(each, ToolMessage)), None)


def _messages_in(result: Any) -> list[Any]:
    """As they were written: objects, dicts or tuples."""
    if isinstance(result, ToolMessage):
        return [result]
    if isinstance(result, Command):
        return messages_added_by(result)
    return [each for part in result for each in _messages_in(part)] if has_commands(result) else []


def has_commands(result: Any) -> bool:
    """Whether it is a command, or a list of commands and tool messages."""
    if isinstance(result, list) and result:
        return isinstance(result[0], Command | ToolMessage)
    return isinstance(result, Command)


def _readdressed(result: Any, old_id: str | None, new_id: str | None) -> Any:
    """Changes the answer to one call into the answer to another."""
    for message in () if old_id is None or new_id in (None, old_id) else _messages_in(result):
        if isinstance(message, ToolMessage) and message.tool_call_id == old_id:
            message.tool_call_id, message.id = str(new_id), None
        elif isinstance(message, dict) and message.get("tool_call_id") == old_id:
            message["tool_call_id"] = new_id
            message.pop("id", None)
    return result


def result_data(result: Any) -> Any:
    if type(result) is str or type(result) is dict:
        return result
    if (message := tool_message_in(result)) is not None:
        return join_text_blocks(message.content)
    return result.update if isinstance(result, Command) else join_text_blocks(result)


def load_result(data: dict[str, Any], call_id: str | None, name: str) -> Any:
    if "typed" in data:
        return _readdressed(typed_json.load(data["typed"]), data["call_id"], call_id)
    if "command" in data:
        fields, messages = data["command"], messages_from_dict(data["messages"])
        for message in messages:
            if isinstance(message, ToolMessage) and message.tool_call_id == data["call_id"]:
                message.tool_call_id = message.tool_call_id if call_id is None else call_id
        update = fields["update"] | ({"messages": messages} if messages else {})
        return Command(**fields | {"update": update})
    if call_id is None and "value" in data:
        return to_jsonable(data["value"])
    if call_id is None:
        return maybe_parse_json(join_text_blocks(data["content"]))
    fields = {"content": as_text(data["value"])} if "value" in data else data
    return ToolMessage(**fields, tool_call_id=call_id, name=name)


def dump_commands(result: Any) -> Any:
    """Messages keep the form that they were written in, since a state's reducer may not convert them."""
    if isinstance(result, Command) and (plain := _dump_plain_command(result)) is not NOTHING:
        return plain
    try:
        answer = tool_message_in(result)
        return {"typed": typed_json.dump(result), "call_id": answer and answer.tool_call_id}
    except (typed_json.Unserializable, RecursionError):
        return NOTHING


def _dump_plain_command(command: Command[Any]) -> Any:
    """In the form that every version reads."""
    if not isinstance(command.update, dict) or command.resume is not None:
        return NOTHING
    messages = (update := dict(command.update)).pop("messages", [])
    goto = list(command.goto) if isinstance(command.goto, tuple) else command.goto
    fields = {"update": update, "goto": goto, "graph": command.graph}
    only_messages = isinstance(messages, list) and all(isinstance(each, BaseMessage) for each in messages)
    if not (only_messages and is_json(fields)):
        return NOTHING
    answer, dumped = tool_message_in(command), to_jsonable([message_to_dict(message) for message in messages])
    return {"command": to_jsonable(fields), "messages": dumped, "call_id": answer and answer.tool_call_id}


# Schemas


def definition_of(tool: BaseTool) -> dict[str, Any]:
    schema: Any = tool.args_schema if isinstance(tool.args_schema, dict) else tool.tool_call_schema
    return {
        "description": tool.description,
        "parameters": schema if isinstance(schema, dict) else _json_schema(schema),
    }


@functools.lru_cache(maxsize=1024)
def _json_schema(model: Any) -> Any:
    return model.model_json_schema() if issubclass(model, BaseModel) else model.schema()


def model_errors(tool: BaseTool, args: Mapping[str, Any]) -> list[Any]:
    """What the tool's own pydantic model, with its validators, finds wrong with the arguments that are not injected."""
    schema = tool.args_schema
    try:
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            schema.model_validate(dict(args))
    except Exception as error:
        return _errors_in(tool, error)
    return []


def _errors_in(tool: BaseTool, error: Exception | None) -> list[Any]:
    if not isinstance(error, ValidationError):
        return []  # The tool itself will raise it, unless the validator only lacked an injected value.
    injected = private_api.injected_keys(tool)
    return [each for each in error.errors(include_url=False) if injected.isdisjoint(each["loc"][:1])]
