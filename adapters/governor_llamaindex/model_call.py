"""A call to an LLM, translated for the pipeline."""

import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.base.llms.types import ChatMessage, ChatResponse, CompletionResponse, ToolCallBlock
from llama_index.core.llms import MockLLM

from governor.adapter import (
    MIN_CUT_CHARACTERS,
    NOTHING,
    Call,
    ModelCall,
    Passage,
    Prompt,
    PromptEstimator,
    Reply,
    RequestedCall,
    Runtime,
    StepHandle,
    StreamingCall,
    Usage,
)
from governor.util.serialization import fix_surrogates
from governor_llamaindex import last_call, messages
from governor_llamaindex.base import LlamaIndexCall
from governor_llamaindex.messages import with_user_message
from governor_llamaindex.step_call import WorkflowStepCall

PARAMETERS = {
    "chat": ("messages",),
    "complete": ("prompt", "formatted"),
    "chat_with_tools": (
        *("tools", "user_msg", "chat_history"),
        *("verbose", "allow_parallel_tool_calls", "tool_required"),
    ),
}
"""By method, its positional parameters. Each also exists with the prefixes `a`, `stream_` and `astream_`."""
_PACKAGE = "llama_index.llms."
_SEND_REQUESTS = ("openai", "anthropic", "bedrock_converse", "google_genai", "mistralai", "ollama")
"""The integrations whose requests can be held and clamped. Many others are subclasses of these."""
_LIMIT_FIELDS = ("max_tokens", "max_new_tokens", "max_output_tokens")
_TOKEN_KEYS = (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens"))
_TRUNCATED = ("length", "max_tokens")
_MAX_REPLIES_LINKED = 64


class LlmCall(LlamaIndexCall, ModelCall, StreamingCall):
    _seen: Any = None
    """What a stream had delivered when it was abandoned."""
    _uncut: list[ChatMessage] | None = None
    """For a last call, the conversation that it was written from."""
    _limit: int | None = None
    _reply: ChatMessage | None = None

    def __init__(
        self,
        runtime: Runtime,
        llm: Any,
        prefix: str,
        method: str,
        params: dict[str, Any],
        send: Callable[..., Any],
    ) -> None:
        """`send(llm, ...)` is the method `prefix + method`, and `params` are its arguments by name."""
        super().__init__(runtime, llm)
        self._prefix, self._method, self._params, self._send = prefix, method, params, send
        self.messages, self.args = _messages_in(method, params), {}
        self.provider, self.model = provider_of(llm), model_name(llm)
        self.name = fix_surrogates(self.model)
        self.streamed = self.streams = "stream" in prefix
        self.sends_request = runtime.sees_requests and not set(_integrations(llm)).isdisjoint(_SEND_REQUESTS)
        self._limit_field = next(filter(type(llm).model_fields.__contains__, _LIMIT_FIELDS), None)
        own = getattr(llm, self._limit_field or "", None) or params.get("max_tokens")
        self.max_tokens = own if isinstance(own, int) and own > 0 else None
        # A MockLLM with no limit repeats its prompt, and with one it writes that many words.
        self.clampable = self._limit_field is not None and not (isinstance(llm, MockLLM) and own is None)
        self._step = WorkflowStepCall.around(self.scope.step)
        self._is_agent_call = self._step is self.outer and self._step is not None and self._step.is_agent_step
        self._shown: list[bool] = []

    def covers(self, target: Any) -> bool:
        return isinstance(target, BaseLLM)  # a copy with the limit, or an LLM that this one delegates to

    # The request

    @property
    def extras(self) -> Mapping[str, Any]:
        tools = [_tool_data(each) for each in self._params.get("tools") or ()]
        return {"tools": tools} if tools else {}

    def measure_prompt(self, estimator: PromptEstimator) -> Prompt:
        return estimator.measure(
            self.messages,
            messages.as_data,
            messages.uncounted_parts,
            provider=self.provider or "",
            model=self.name,
            extras=self.extras,
            transient_bytes=0,
        )

    def new_passages(self, step: StepHandle, prompt: Prompt | None) -> Iterable[Passage]:
        if prompt is None or self.is_last:
            return ()
        start = len(self.messages) - len(prompt.new_messages)
        human: Any = "message" if step.parent else "inherited"  # Outside any step, they are the caller's own.
        return messages.passages_of(self.messages, start, human, results_are_known=step.parent is not None)

    def reply_ids_in(self, prompt: Prompt) -> Iterable[str]:
        recent = prompt.new_messages[-_MAX_REPLIES_LINKED:] if self._uncut is None else self._uncut
        ids = [messages.reply_id(each) for each in recent if messages.role_of(each) == "ai"]
        return ids if self._uncut is None else ids[-1:]

    def optional_tools(self) -> Sequence[str]:
        chosen = messages.as_text(self._params.get("tool_choice") or "")  # It must keep that one.
        return [name for name in self._tool_names() if name and name not in chosen]

    def _tool_names(self) -> list[str | None]:
        return [_tool_name(each) for each in self._params.get("tools") or ()]

    # Executing

    def run(self) -> Any:
        with self._clamped() as llm:
            return self._adapt(self._request(llm))

    async def arun(self) -> Any:
        with self._clamped() as llm:
            return self._adapt(await self._request(llm))

    def chunks(self) -> Iterator[Any]:
        with self._clamped() as llm:
            yield from map(self._show, self._request(llm))

    async def achunks(self) -> AsyncIterator[Any]:
        with self._clamped() as llm:
            source = await self._request(llm)
            try:
                async for chunk in source:
                    yield self._show(chunk)
            finally:
                if isinstance(source, AsyncGenerator):
                    await source.aclose()

    def _request(self, llm: Any) -> Any:
        params = dict(self._params)
        if self.hidden_tools:
            params["tools"] = [each for each in params["tools"] if _tool_name(each) not in self.hidden_tools]
        if params.get("user_msg"):  # Some LLMs append it to the history, which a retry would then repeat.
            params |= {"user_msg": None, "chat_history": list(self.messages)}
        first = PARAMETERS[self._method][0]
        return self._send(llm, *([params.pop(first)] if first in params else []), **params)

    @contextmanager
    def _clamped(self) -> Iterator[Any]:
        """The LLM, or a copy with the limit. What that changes in its fields, such as a count, is kept."""
        if self.clamp is None or self._limit_field is None:
            yield self.target
            return
        llm = self.target.model_copy(update={self._limit_field: self.clamp})
        llm.__pydantic_private__, before = self.target.__pydantic_private__, dict(vars(llm))
        try:
            yield llm
        finally:
            vars(self.target).update(
                {key: new for key, new in vars(llm).items() if new is not before.get(key)}
            )

    def _adapt(self, response: Any) -> Any:
        if not (self.is_last and isinstance(response, ChatResponse)):
            return response
        return response.model_copy(update={"message": last_call.without_tool_calls(response.message)})

    def _show(self, chunk: Any) -> Any:
        if chunk.delta or not self._is_agent_call:
            self._shown[:] = [True]
        return self._adapt(chunk)

    @property
    def repeatable(self) -> bool:
        """An agent acts only on a stream's last chunk, so until there is text the call can be made again."""
        return not self._shown

    @repeatable.setter
    def repeatable(self, value: bool) -> None:
        pass

    def join_chunks(self, chunks: list[Any]) -> Any:
        return chunks[-1] if chunks else self.result_of("")  # Each has all the text so far.

    def on_abandoned(self, chunks: list[Any]) -> None:
        self._seen = chunks[-1] if chunks else None

    # The reply

    def value(self, result: Any) -> Any:
        return messages.as_data(_message_of(result))

    def text(self, result: Any) -> str:
        return _message_of(result).content or ""

    def requests_in(self, result: Any) -> tuple[str, Iterable[str]] | None:
        if result is NOTHING:
            return None
        calls = messages.calls_in(reply := _message_of(result))
        keys = [key for call in calls for key in (call.id, call.name) if key]
        return messages.reply_id(reply), keys

    def requested_calls(self) -> Sequence[RequestedCall]:
        return (
            () if self._reply is None else messages.calls_in(self._reply) or messages.action_call(self._reply)
        )

    def on_end(self, step: StepHandle) -> None:
        if self._step is not None and not self._is_agent_call and self._reply is not None:
            self._step.workflow_run.requested = list(self.requested_calls())

    def parse_reply(self, result: Any) -> Reply:
        self._reply = reply = _message_of(result)
        calls, usage, raw = messages.calls_in(reply), _usage_in(result), result.raw
        broken = next((each.name for each in calls if not isinstance(each.args, dict)), None)
        ending = next(iter(_field(raw, "choices") or ()), raw)
        reasons = [_field(ending, key) for key in ("finish_reason", "stop_reason", "done_reason")]
        return Reply(
            usage,
            truncated=any(each in _TRUNCATED for each in reasons),
            malformed=broken and f"the arguments of its call to {broken} are not valid JSON",
            calls_tools=bool(calls),
            output=None if usage else _output_of(reply),
        )

    def reply_in(self, error: BaseException) -> Reply | None:
        if self._seen is None or isinstance(error, Exception):
            return None
        return replace(self.parse_reply(self._seen), output=_output_of(_message_of(self._seen)))

    # Replacing its result

    def result_of(self, value: Any) -> Any:
        text = messages.as_text(value)
        delta = text if self.streams else None
        if self._method == "complete":
            return CompletionResponse(text=text, delta=delta)
        return ChatResponse(message=messages.assistant_message(text), delta=delta)

    def tool_call_reply(self, tool: str, args: Mapping[str, Any]) -> Any:
        if not self._is_agent_call or tool not in self._tool_names():
            return NOTHING
        block = ToolCallBlock(
            tool_call_id=f"call_{uuid.uuid4().hex[:24]}", tool_name=tool, tool_kwargs=dict(args)
        )
        reply = ChatResponse(message=ChatMessage(role="assistant", blocks=[block]))
        try:
            is_understood = self.target.get_tool_calls_from_response(reply, error_on_no_tool_call=False)
        except Exception:  # An older integration reads only its provider's own form.
            return NOTHING
        return reply if is_understood else NOTHING

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        if (llm := find_llm(self.runtime, self.target, target)) is None:
            self.runtime.warn_once(unknown_llm_message(target))
            return None
        return self._replacement(llm, self._method, self._params)

    @property
    def last_call_has_extras(self) -> bool:
        return False

    def last_call(self, share: float) -> ModelCall | None:
        if self._method == "complete":  # Its prompt has no tools, and no results that could be cut.
            call = self._replacement(self.target, self._method, self._params)
            call.is_last = True
            return call if share >= 1 else None
        uncut, limit = self._uncut or self.messages, None
        if share < 1:
            wanted, limit = share * _size(self.messages), self._limit or _size(self.messages)
            while limit > MIN_CUT_CHARACTERS and _size(last_call.transcript(uncut, limit)) > wanted:
                limit = max(MIN_CUT_CHARACTERS, int(limit * 0.8))
        prompt = last_call.transcript(uncut, limit)
        if share < 1 and _size(prompt) >= _size(self.messages):
            return None
        kept = {key: value for key, value in self._params.items() if key == "response_format"}
        call = self._replacement(self.target, "chat", {"messages": prompt, **kept})
        call.is_last, call._uncut, call._limit = True, uncut, limit
        return call

    def _replacement(self, llm: Any, method: str, params: dict[str, Any]) -> "LlmCall":
        def send(llm: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(llm, self._prefix + method)(*args, **kwargs)

        call = LlmCall(self.runtime, llm, self._prefix, method, params, send)
        call.is_last, call._uncut, call._limit, call._shown = (
            self.is_last,
            self._uncut,
            self._limit,
            self._shown,
        )
        return call


def _messages_in(method: str, params: Mapping[str, Any]) -> list[ChatMessage]:
    if method == "complete":
        return [ChatMessage(str(params.get("prompt", "")))]
    return with_user_message(params.get("messages") or params.get("chat_history"), params.get("user_msg"))


def _size(prompt: Iterable[ChatMessage]) -> int:
    return sum(len(each.content or "") for each in prompt)


def _tool_name(tool: Any) -> str | None:
    """Of a tool, or of its description in a provider's format."""
    name: str | None = _field(_field(tool, "metadata") or _field(tool, "function") or tool, "name")
    return name


def _tool_data(tool: Any) -> Any:
    return tool.metadata.to_openai_tool(skip_length_check=True) if hasattr(tool, "metadata") else tool


def _message_of(response: Any) -> ChatMessage:
    return (
        response.message if isinstance(response, ChatResponse) else messages.assistant_message(response.text)
    )


def _output_of(reply: ChatMessage) -> bytes:
    parts = [reply.content or "", *(messages.as_text(each.args) for each in messages.calls_in(reply))]
    return "".join(parts).encode(errors="replace")


def _field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def _usage_in(response: Any) -> Usage | None:
    """For an LLM whose request is not seen. Each integration has its own place for the counts."""
    for counts in (_field(response.raw, "usage"), response.additional_kwargs):
        for keys in _TOKEN_KEYS:
            read, written = (each if isinstance(each := _field(counts, key), int) else 0 for key in keys)
            if read or written:
                return Usage(read, written)
    return None


# LLMs by name


def _integrations(llm: Any) -> list[str]:
    """The packages of its class and that one's bases, such as `openai`."""
    modules = (each.__module__ for each in type(llm).__mro__)
    return [each.removeprefix(_PACKAGE).partition(".")[0] for each in modules if each.startswith(_PACKAGE)]


def provider_of(llm: Any) -> str | None:
    return next(iter(_integrations(llm)), None)


def model_name(llm: Any) -> str:
    name = getattr(llm, "model", None)
    name = name if isinstance(name, str) else llm.metadata.model_name
    return type(llm).__name__ if name == "unknown" else str(name)


def wrapped_llms(runtime: Runtime) -> dict[str, Any]:
    """By name, for `use_model`."""
    llms: dict[str, Any] = runtime.adapter_cache.setdefault(LlmCall, {})
    return llms


def find_llm(runtime: Runtime, own: Any, target: str) -> Any:
    """A wrapped LLM of that name, or else `own` with that model of the same provider, or else `None`."""
    known, (provider, _, name) = wrapped_llms(runtime), target.partition(":")
    if (found := known.get(target) or known.get(name)) is not None:
        return found
    if "model" not in type(own).model_fields or (name and provider not in _integrations(own)):
        return None
    return own.model_copy(update={"model": name or target})


def unknown_llm_message(target: str) -> str:
    return f"use_model names {target!r}, which LlamaIndex cannot make from a name. Pass that LLM to gov.wrap first."
