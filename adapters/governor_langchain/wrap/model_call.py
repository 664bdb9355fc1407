"""A chat model's request and reply, translated for the pipeline."""

import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from json import JSONDecodeError
from typing import Any

from langchain_core.globals import get_llm_cache
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import RunnableConfig
from pydantic import ValidationError

from governor.adapter import (
    LAST_CALL_NOTE,
    SCOPES,
    Call,
    ModelCall,
    Passage,
    Prompt,
    PromptEstimator,
    Reply,
    Runtime,
    StepHandle,
    StreamingCall,
    Usage,
)
from governor.contracts import lenient_contract
from governor.util.serialization import canonical_json, fix_surrogates, to_payload
from governor_langchain.compat import private_api
from governor_langchain.history import read_from
from governor_langchain.invocation import LangChainInvocation
from governor_langchain.last_call import ToolTranscript, without_tool_calls, without_tools
from governor_langchain.llm import resolve_model, split_model_name
from governor_langchain.messages import (
    answer_superseded_calls,
    as_data,
    as_text,
    name_of_tool,
    uncounted_parts,
)
from governor_langchain.structured_output import AnswerFormat, StrategyFormat
from governor_langchain.wrap.base import LangChainCall

NOTICE_ID = "governor-note"
"""The id of a last message that is written afresh for each call, and is no part of the conversation."""
FINAL_REPLY_ID = "governor-final-"
"""The start of the id of a reply that only says why the run has ended."""
LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_PROMPT_KEYS = (
    *("tools", "functions", "tool_choice", "instructions", "system", "system_instruction"),
    *(
        "response_format",
        "output_config",
        "output_format",
        "response_schema",
        "response_json_schema",
        "format",
    ),
)
_TRUNCATED = ("length", "max_tokens", "max_output_tokens")
_MAX_REPLIES_LINKED = 64


class ChatModelCall(LangChainCall, ModelCall):
    """What governed and observed model calls share."""

    has_reply_ids = True
    _seen: Any = None
    """What a stream had delivered when it was abandoned."""
    answer_format: AnswerFormat | None = None

    def __init__(
        self,
        runtime: Runtime,
        config: RunnableConfig,
        messages: list[Any],
        params: Mapping[str, Any],
        ls_params: Mapping[str, Any],
        model: BaseChatModel | None,
    ) -> None:
        """`params` are the call's keywords."""
        super().__init__(runtime, config)
        self.messages, self.args, self.params = messages, {}, params
        self.provider, self.model = ls_params.get("ls_provider"), ls_params.get("ls_model_name")
        self.name = fix_surrogates(self.model or self.provider or "model")
        fields = vars(model) if model is not None else {}
        self._sent = {**(fields.get("model_kwargs") or {}), **params}
        self._extra_body = params.get("extra_body") or fields.get("extra_body") or {}
        settings = {**fields, **self._sent, **self._extra_body}  # The later win, as they do in the request.
        limits = [value for value in map(settings.get, LIMIT_KEYS) if type(value) is int and value > 0]
        self.max_tokens = max(limits) if limits else ls_params.get("ls_max_tokens")
        self.sends_request = (
            runtime.sees_requests and model is not None and private_api.sends_requests(type(model))
        )
        if isinstance(given := params.get(private_api.STRUCTURED_FORMAT_KEY), AnswerFormat):
            self.answer_format = given
        elif runtime.has_protocol and self.task and (strategy := private_api.agent_strategy()) is not None:
            self.answer_format = StrategyFormat(strategy)
        self._has_cache = (
            fields.get("cache") is not False and (fields.get("cache") or get_llm_cache()) is not None
        )
        self.choices, self.tier = settings.get("n") or 1, settings.get("service_tier")
        if self.model in (fields.get("model_name"), fields.get("model")) or "model" not in params:
            self.model_max_output_tokens = (fields.get("profile") or {}).get("max_output_tokens")

    # The request

    @property
    def input(self) -> Any:
        return self.messages

    @property
    def extras(self) -> Mapping[str, Any]:
        return {key: _as_schema(value) for key, value in self._sent.items() if key in _PROMPT_KEYS and value}

    def measure_prompt(self, estimator: PromptEstimator) -> Prompt:
        messages, notice = self.messages, 0
        if self._ends_with_notice():
            messages, notice = messages[:-1], to_payload(as_data(messages[-1])).size
        return estimator.measure(
            messages,
            as_data,
            uncounted_parts,
            provider=self.provider or "",
            model=self.name,
            extras=self.extras,
            transient_bytes=notice,
        )

    def new_passages(self, step: StepHandle, prompt: Prompt | None) -> Iterator[Passage]:
        yield from super().new_passages(step, prompt)
        info, new = step.invocation.info, prompt.new_messages if prompt else ()
        seen = info.seen_messages if isinstance(info, LangChainInvocation) else {}
        messages = self.messages[:-1] if self._ends_with_notice() else self.messages
        # The messages of a lone call are the caller's own.
        start, is_lone = max(0, len(messages) - len(new) - 1), info.input is self.messages
        yield from read_from(messages, start, seen, "inherited" if is_lone else "message")

    def _ends_with_notice(self) -> bool:
        return bool(self.messages) and getattr(self.messages[-1], "id", None) == NOTICE_ID

    def reply_ids_in(self, prompt: Prompt) -> Iterable[str]:
        recent = prompt.new_messages[-_MAX_REPLIES_LINKED:]
        return [str(each.id) for each in recent if isinstance(each, AIMessage)]

    # The reply

    def value(self, result: Any) -> Any:
        return as_data(result)

    def text(self, result: Any) -> str:
        return str(result.text)

    def requests_in(self, result: Any) -> tuple[str, Iterable[str]] | None:
        if not isinstance(result, AIMessage):
            return None
        keys = [key for call in result.tool_calls for key in (call["id"], call["name"]) if key]
        return str(result.id), keys

    def parse_reply(self, result: Any) -> Reply:
        metadata, counts = result.response_metadata, getattr(result, "usage_metadata", None) or {}
        model = metadata.get("model_name") or metadata.get("model")
        usage, expected = _parse_usage(counts, metadata), self.answer_format
        return Reply(
            usage=usage,
            output=None if usage else _output_of(result),
            calls_tools=bool(getattr(result, "tool_calls", None)),
            model=fix_surrogates(model) if isinstance(model, str) else None,
            truncated=is_truncated(result),
            malformed=_why_malformed(result, self._sent.get("response_format"))
            or (expected.why_invalid(result) if expected is not None else None),
            answer=expected.answer_in(result) if expected is not None else None,
            # A cache hit is marked only in its usage, if it has any.
            free=counts.get("total_cost") == 0 or (usage is None and self.sends_request and self._has_cache),
        )

    def reply_in(self, error: BaseException) -> Reply | None:
        """The OpenAI SDK raises on a structured reply that was truncated, and attaches it with its usage."""
        completion: Any = getattr(error, "completion", None)
        if not hasattr(completion, "choices"):
            seen = self._seen if not isinstance(error, Exception) else None
            return seen and replace(self.parse_reply(seen), output=_output_of(seen))
        usage = _parse_usage({}, {"token_usage": completion.usage and completion.usage.model_dump()})
        return Reply(usage, truncated=any(each.finish_reason in _TRUNCATED for each in completion.choices))

    def failure_code(self, error: BaseException) -> str:
        unparsed = isinstance(error, ValidationError | JSONDecodeError) and self._sent.get("response_format")
        return "LLM_RESPONSE_MALFORMED" if unparsed else super().failure_code(error)


class GovernedModelCall(ChatModelCall, StreamingCall):
    _clients: Mapping[str, Any] = {}
    _is_fallback = False
    _transcript: ToolTranscript | None = None
    _result_limit: int | None = None
    """For a last call: the conversation, and the length that its tool results are cut to."""
    _copy: tuple[BaseChatModel, dict[str, Any]] | None = None

    def __init__(
        self,
        runtime: Runtime,
        config: RunnableConfig,
        model: BaseChatModel,
        given: Any,
        kwargs: dict[str, Any],
    ) -> None:
        """`model` is not governed itself."""
        if isinstance(given, PromptValue):
            messages: list[Any] = given.to_messages()
        elif isinstance(given, str):
            messages = [given]
        else:
            messages = given if isinstance(given, list) else list(given)
        if runtime.may_pause and not _history_is_repaired(runtime):
            messages = answer_superseded_calls(messages)
        super().__init__(runtime, config, messages, kwargs, private_api.ls_params(model, kwargs), model)
        self.chat_model, self._input = model, given if isinstance(given, str | PromptValue) else messages
        self.clampable = private_api.accepts_max_tokens(type(model))
        if runtime.has_protocol:
            self._clients, self.sdk_retries = private_api.without_sdk_retries(model)

    # Executing

    def run(self) -> Any:
        model, config, kwargs = self.prepare()
        return self._adapt(model.invoke(self._input, config, **kwargs))

    async def arun(self) -> Any:
        model, config, kwargs = self.prepare()
        return self._adapt(await model.ainvoke(self._input, config, **kwargs))

    def _adapt(self, reply: AIMessage) -> AIMessage:
        if self.is_last:
            reply = without_tool_calls(reply, self.answer_format)
        return (
            self.answer_format.adapt(reply) if self._is_fallback and self.answer_format is not None else reply
        )

    def chunks(self) -> Iterator[Any]:
        model, config, kwargs = self.prepare()
        return model.stream(self._input, config, **kwargs)

    def achunks(self) -> AsyncIterator[Any]:
        model, config, kwargs = self.prepare()
        return model.astream(self._input, config, **kwargs)

    def join_chunks(self, chunks: list[Any]) -> Any:
        return add_ai_message_chunks(*chunks) if len(chunks) > 1 else chunks[0]

    def on_abandoned(self, chunks: list[Any]) -> None:
        self._seen = self.join_chunks(chunks) if chunks else None

    def as_chunk(self, result: AIMessage) -> AIMessageChunk:
        return AIMessageChunk(**{**dict(result), "type": "AIMessageChunk", "chunk_position": "last"})

    def prepare(self) -> tuple[BaseChatModel, RunnableConfig, dict[str, Any]]:
        """The model, config and keywords for one attempt, with the changes that the guards have asked for."""
        kwargs, update = dict(self.params), dict(self._clients)
        fields = private_api.model_fields(type(self.chat_model))
        if self.clamp is not None:
            field = next(filter(fields.__contains__, LIMIT_KEYS), "max_tokens")
            if field == "max_tokens":
                kwargs = {key: value for key, value in kwargs.items() if key not in LIMIT_KEYS}
                kwargs[field] = self.clamp
            if field != "max_tokens" or "use_responses_api" in fields:  # There a field overrides the keyword.
                update[field] = self.clamp
            if limits := self._extra_body.keys() & LIMIT_KEYS:
                kwargs["extra_body"] = self._extra_body | dict.fromkeys(limits, self.clamp)
        if self.needs_usage and "stream_usage" in fields and vars(self.chat_model)["stream_usage"] is None:
            update["stream_usage"] = True
        if self.hidden_tools:
            kwargs["tools"] = [
                tool for tool in kwargs["tools"] if name_of_tool(tool) not in self.hidden_tools
            ]
            for key in () if kwargs["tools"] else ("tools", "tool_choice", "parallel_tool_calls"):
                kwargs.pop(key, None)
        if not update:
            return self.chat_model, self.config.copy(), kwargs
        model = self.chat_model.model_copy(update=update)
        model.__pydantic_private__ = self.chat_model.__pydantic_private__
        self._copy = model, dict(vars(model))
        return model, self.config.copy(), kwargs

    def on_end(self, step: StepHandle) -> None:
        """A model that keeps a count in a field did so in the copy that was called."""
        super().on_end(step)
        if self._copy is not None:
            (model, before), self._copy = self._copy, None
            for key, value in vars(model).items():
                if before.get(key, value) is not value:
                    vars(self.chat_model)[key] = value

    def optional_tools(self) -> Sequence[str]:
        # A call that is told which tool to use must keep it.
        chosen = as_text(self.params.get("tool_choice") or "")
        names = map(name_of_tool, self.params.get("tools") or ())
        return [name for name in names if name and name not in chosen]

    # Replacing its result

    def result_of(self, value: Any) -> Any:
        reply = _reply(as_text(value))
        return self.answer_format.with_answer(reply, value) if self.answer_format is not None else reply

    def final_result(self, step: StepHandle, reason: str, *, finish: bool) -> Any:
        info = step.invocation.info
        if isinstance(self.answer_format, StrategyFormat) and isinstance(info, LangChainInvocation):
            # An agent with no tools asks again until it has a structured answer.
            finish = finish and self.task.graph not in info.closed_agents
            info.closed_agents.add(self.task.graph)
        if not finish:
            return super().final_result(step, reason, finish=finish)
        return AIMessage(reason, id=f"{FINAL_REPLY_ID}{uuid.uuid4().hex}")

    def tool_call_reply(self, tool: str, args: Mapping[str, Any]) -> Any:
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        return _reply("", tool_calls=[{"name": tool, "args": dict(args), "id": call_id}])

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        provider, name = split_model_name(target, self.provider)
        kwargs, known = dict(self.params), self.runtime.models
        kwargs.pop("model", None)
        other = known.get(target) or known.get(name)
        if name == self.model and provider != self.provider and type(other) is type(self.chat_model):
            other = None  # The target is another provider's model of the same name.
        if other is None and provider == self.provider:
            other = private_api.with_model_name(self.chat_model, name)
        other = other or _named_model(self.runtime, target)
        if type(other).__name__ != type(self.chat_model).__name__:
            # Another provider has its own format for tools, and would reject this one's other keywords.
            tools = kwargs.get("tools")
            if self.answer_format is not None:
                kwargs = self.answer_format.keywords_for(other, tools)
            else:
                kwargs = dict(getattr(other.bind_tools(tools), "kwargs", {})) if tools else {}
        call = self._replacement(other, self.messages, kwargs)
        call._is_fallback = True
        return call

    @property
    def last_call_has_extras(self) -> bool:
        return self.answer_format is not None or bool(without_tools(self.extras, None))

    def last_call(self, share: float) -> ModelCall | None:
        transcript, limit = self._transcript, None
        if transcript is None:
            transcript = ToolTranscript(self.messages[:-1] if self._ends_with_notice() else self.messages)
        if share < 1:
            size = transcript.size(self._result_limit)
            if transcript.size(limit := transcript.limit_for(share * size)) >= size:
                return None
        kwargs = without_tools(self.params, self.answer_format)
        note = LAST_CALL_NOTE if transcript.has_results or kwargs != self.params else None
        call = self._replacement(self.chat_model, transcript.messages(limit, note), kwargs)
        call.is_last, call._transcript, call._result_limit = True, transcript, limit
        return call

    def _replacement(
        self, model: BaseChatModel, messages: list[Any], kwargs: dict[str, Any]
    ) -> "GovernedModelCall":
        call = GovernedModelCall(self.runtime, {**self.config, "run_id": None}, model, messages, kwargs)
        call.answer_format, call._is_fallback = self.answer_format, self._is_fallback
        call.is_last, call._transcript, call._result_limit = (
            self.is_last,
            self._transcript,
            self._result_limit,
        )
        call.streamed = self.streamed and self.answer_format is None  # A structured answer is adapted whole.
        return call

    # The last call's own messages are only a rewriting of those that rules and lineage know.

    def new_passages(self, step: StepHandle, prompt: Prompt | None) -> Iterator[Passage]:
        return iter(()) if self.is_last else super().new_passages(step, prompt)

    def reply_ids_in(self, prompt: Prompt) -> Iterable[str]:
        return super().reply_ids_in(prompt) if self._transcript is None else self._transcript.reply_ids()[-1:]


def _named_model(runtime: Runtime, target: str) -> BaseChatModel:
    """It is kept, since a new client for each call would lose its connections."""
    models: dict[str, BaseChatModel] = runtime.adapter_cache.setdefault(resolve_model, {})
    return models.get(target) or models.setdefault(target, resolve_model(target))


def _history_is_repaired(runtime: Runtime) -> bool:
    scope = SCOPES.get().get(runtime)
    return scope is not None and scope.invocation is not None and scope.invocation.info.repairs_history


def _reply(content: str, **fields: Any) -> AIMessage:
    return AIMessage(content, id=f"governor-{uuid.uuid4().hex}", **fields)


def _output_of(message: Any) -> bytes:
    """All that a model has written in a message."""
    parts = [message.content, message.additional_kwargs.get("reasoning_content")]
    parts += [
        call["args"] for key in ("tool_calls", "invalid_tool_calls") for call in getattr(message, key, ())
    ]
    return "".join(map(as_text, filter(None, parts))).encode(errors="replace")


def _as_schema(value: Any) -> Any:
    is_model = isinstance(value, type) and hasattr(value, "model_json_schema")
    return value.model_json_schema() if is_model else value


def _why_malformed(message: Any, response_format: Any) -> str | None:
    if invalid := getattr(message, "invalid_tool_calls", None):
        return f"the arguments of its call to {invalid[0]['name']} are not valid JSON"
    match response_format:
        case {"json_schema": {"schema": dict(schema)}} if not getattr(message, "tool_calls", None):
            contract = lenient_contract(canonical_json(schema))
            return None if contract is None else contract.result_violation(str(message.text))
    return None


def is_truncated(message: Any) -> bool:
    metadata = message.response_metadata
    reason = next(filter(None, map(metadata.get, ("finish_reason", "stop_reason", "done_reason"))), None)
    return str(reason or (metadata.get("incomplete_details") or {}).get("reason")).lower() in _TRUNCATED


def _parse_usage(counts: Mapping[str, Any], metadata: Mapping[str, Any]) -> Usage | None:
    legacy = metadata.get("token_usage") or {}
    input_tokens = counts.get("input_tokens") or legacy.get("prompt_tokens") or 0
    output_tokens = counts.get("output_tokens") or legacy.get("completion_tokens") or 0
    if not (input_tokens or output_tokens):
        return None  # A server that reports zeros has not counted.
    inputs, outputs = counts.get("input_token_details") or {}, counts.get("output_token_details") or {}
    tier = metadata.get("service_tier")
    if not (inputs or outputs or tier):
        return Usage(input_tokens, output_tokens)

    def detail(details: Mapping[str, Any], name: str) -> int:
        return int(details.get(name) or details.get(f"{tier}_{name}") or 0)

    for_an_hour = detail(inputs, "ephemeral_1h_input_tokens")
    return Usage(
        input=input_tokens,
        output=output_tokens,
        cache_read=detail(inputs, "cache_read"),
        cache_write=detail(inputs, "cache_creation")
        or detail(inputs, "ephemeral_5m_input_tokens") + for_an_hour,
        cache_write_1h=for_an_hour,
        reasoning=detail(outputs, "reasoning"),
        input_audio=detail(inputs, "audio"),
        output_audio=detail(outputs, "audio"),
        tier=tier if isinstance(tier, str) and tier != "default" else None,
    )
