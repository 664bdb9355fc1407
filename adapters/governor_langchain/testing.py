"""A chat model that follows a script, for tests and the demo."""

import inspect
import json
import re
import threading
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolCall
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.utils import LC_AUTO_PREFIX
from pydantic import PrivateAttr

from governor.errors import GovernorError

__all__ = ["ScriptedModel", "call"]

_BYTES_PER_TOKEN = 4

_Function = Callable[[list[BaseMessage]], Any]
_Reply = str | AIMessage | ToolCall | list[ToolCall] | BaseException | _Function


def call(name: str, /, **args: Any) -> ToolCall:
    """A reply that calls the tool `name`."""
    return ToolCall(name=name, args=args, id=None, type="tool_call")


class ScriptedRequest(NamedTuple):
    """One call that a `ScriptedModel` received."""

    messages: list[BaseMessage]
    kwargs: dict[str, Any]


class _Script:
    """The replies and the place reached in them, which all copies of a model share."""

    def __init__(self, replies: list[_Reply], repeat: bool) -> None:
        self.requests: list[ScriptedRequest] = []
        self._replies = replies
        self._repeat = repeat
        self._calls = 0
        self._lock = threading.Lock()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def answer(self, request: ScriptedRequest) -> tuple[int, Any]:
        with self._lock:
            self.requests.append(request)
            self._calls = number = self._calls + 1
        if not self._replies or (number > len(self._replies) and not self._repeat):
            raise GovernorError(
                f"The scripted model was called {number} times, but its script has only "
                f"{len(self._replies)} replies. Add replies, or pass repeat=True."
            )
        reply = self._replies[(number - 1) % len(self._replies)]
        return number, reply(request.messages) if callable(reply) else reply


class ScriptedModel(BaseChatModel):
    """A chat model that returns `replies` in order, and from the start again if `repeat`.

    A reply is a string, an AIMessage, a `call(...)`, a list of calls, an exception to raise, or a function
    of the messages that returns one of these. One function in place of the list answers every request.
    It reports a token for every four bytes of text.
    """

    model: str = "scripted"
    max_tokens: int | None = None
    _script: _Script = PrivateAttr()

    def __init__(
        self,
        replies: Sequence[_Reply] | _Function,
        *,
        model: str = "scripted",
        max_tokens: int | None = None,
        repeat: bool = False,
        **fields: Any,
    ) -> None:
        fields.update(model=model, max_tokens=max_tokens)
        super().__init__(**fields)
        script: list[_Reply] = (
            [replies] if isinstance(replies, str) or not isinstance(replies, Sequence) else [*replies]
        )
        self._script = _Script(script, repeat or callable(replies))

    @property
    def requests(self) -> list[ScriptedRequest]:
        """The `messages` and `kwargs` of each call so far, to this model or a copy of it."""
        return self._script.requests

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: Any = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        if tool_choice is not None:
            kwargs["tool_choice"] = tool_choice
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model": self.model, "max_tokens": self.max_tokens}

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        request = _request(messages, stop, kwargs)
        return self._result(request, *self._script.answer(request))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        request = _request(messages, stop, kwargs)
        number, reply = self._script.answer(request)
        return self._result(request, number, await reply if inspect.isawaitable(reply) else reply)

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        yield from _chunks(self._generate(messages, stop, **kwargs))

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        for chunk in _chunks(await self._agenerate(messages, stop, **kwargs)):
            yield chunk

    def _result(self, request: ScriptedRequest, number: int, reply: Any) -> ChatResult:
        message = _message(reply)
        calls = "".join(each["name"] + _arguments(each) for each in message.tool_calls)
        output = _tokens(_size(message.text + calls))
        finish = "tool_calls" if message.tool_calls else "stop"
        limit = request.kwargs.get("max_tokens", self.max_tokens)
        if limit is not None and output > limit:
            kept = message.text.encode(errors="replace")[: limit * _BYTES_PER_TOKEN]
            message.content, message.tool_calls = kept.decode(errors="ignore"), []
            output, finish = limit, "length"

        # Equal runs get equal ids. Another script's differ, as LangGraph merges messages that share one.
        seed = f"{self.model} {len(request.messages)} {message.text} {calls}"
        stem = f"{zlib.crc32(seed.encode(errors='replace')):08x}_{number}"
        if not message.id or message.id.startswith(LC_AUTO_PREFIX):  # LangChain's own are random
            message.id = f"scripted_{stem}"
        for index, each in enumerate(message.tool_calls):
            each["id"] = each.get("id") or f"call_{stem}_{index}"

        read = _tokens(_history_size(request.messages))
        message.usage_metadata = message.usage_metadata or UsageMetadata(
            input_tokens=read, output_tokens=output, total_tokens=read + output
        )
        message.response_metadata = {
            "model_name": self.model,
            "finish_reason": finish,
        } | message.response_metadata
        return ChatResult(generations=[ChatGeneration(message=message)])


def _request(messages: list[BaseMessage], stop: Any, kwargs: dict[str, Any]) -> ScriptedRequest:
    return ScriptedRequest(list(messages), kwargs if stop is None else kwargs | {"stop": stop})


def _message(reply: Any) -> AIMessage:
    """A new message for a reply, so that the script's own objects are never changed."""
    if isinstance(reply, BaseException):
        raise reply
    if isinstance(reply, AIMessage):
        return reply.model_copy(deep=True)
    if isinstance(reply, str):
        return AIMessage(reply)
    calls = reply if isinstance(reply, list | tuple) else [reply]
    if all(isinstance(each, dict) and {"name", "args"} <= each.keys() for each in calls):
        return AIMessage("", tool_calls=[{"id": None} | each for each in calls])
    raise GovernorError(
        f"The scripted model cannot reply with {reply!r}. "
        "Give a string, an AIMessage, a call(...), a list of calls or an exception."
    )


def _chunks(result: ChatResult) -> Iterator[ChatGenerationChunk]:
    """Text word by word, each tool call in two parts, and last what is known only at the end."""
    message = result.generations[0].message
    assert isinstance(message, AIMessage)

    def chunk(content: Any = "", **fields: Any) -> ChatGenerationChunk:
        return ChatGenerationChunk(message=AIMessageChunk(content=content, id=message.id, **fields))

    text = message.content
    yield from map(chunk, re.findall(r"\S+\s*|\s+", text) if isinstance(text, str) else [text])
    calls = [(each["name"], each["id"], _arguments(each)) for each in message.tool_calls]
    broken = [(each["name"], each["id"], each["args"] or "") for each in message.invalid_tool_calls]
    for index, (name, call_id, args) in enumerate([*calls, *broken]):
        half = len(args) // 2
        yield chunk(tool_call_chunks=[tool_call_chunk(name=name, id=call_id, args=args[:half], index=index)])
        yield chunk(tool_call_chunks=[tool_call_chunk(args=args[half:], index=index)])
    yield chunk(
        additional_kwargs=message.additional_kwargs,
        response_metadata=message.response_metadata,
        usage_metadata=message.usage_metadata,
        chunk_position="last",
    )


def _arguments(tool_call: ToolCall) -> str:
    return json.dumps(tool_call["args"], ensure_ascii=False, default=str)


def _history_size(messages: list[BaseMessage]) -> int:
    """Bytes of text, and one for each message. ASCII, the usual case, is measured without being read."""
    return len(messages) + sum(
        [len(text) if type(text := m.content) is str and text.isascii() else _size(m.text) for m in messages]
    )


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))


def _tokens(size: int) -> int:
    return -(-size // _BYTES_PER_TOKEN)
