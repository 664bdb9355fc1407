"""A model call, translated for the step path."""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from json import JSONDecodeError
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import RunnableConfig
from pydantic import ValidationError

from governor.adapter.calls import Call, ModelCall, Reply
from governor.budget.estimates import Prompt
from governor.engine.attempt import Attempt
from governor.engine.engine import Engine
from governor.engine.run import Run
from governor.engine.scope import SCOPES
from governor.util.serialization import Payload, fix_surrogates, to_payload
from governor_langchain import replies
from governor_langchain.compat import private_api
from governor_langchain.control_flow import FrameworkCall
from governor_langchain.messages import all_answered, as_data, asked, said, unseen
from governor_langchain.tool_results import as_text

NOTE_ID = "governor-note"
"""The id of a last message that is written afresh for each call, and is no part of the conversation."""
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_SENT_ALONG = ("tools", "functions", "response_format", "tool_choice", "instructions", "system")
_LOOK_BACK = 64


class ModelUse(FrameworkCall, ModelCall):
    """What governed and observed model calls share."""

    _prompt: Prompt | None = None
    _read: list[str] | None = None
    _input: Any

    def __init__(
        self,
        messages: list[Any],
        params: Mapping[str, Any],
        named: Mapping[str, Any],
        model: BaseChatModel | None,
        config: RunnableConfig,
    ) -> None:
        """`params` are the call's keywords, and `named` its `ls_` parameters."""
        self.messages, self.args, self.params = messages, {}, params
        self.provider, self.model = named.get("ls_provider"), named.get("ls_model_name")
        self.name = fix_surrogates(self.model or self.provider or "model")
        fields = vars(model) if model is not None else {}
        self._sent = {**(fields.get("model_kwargs") or {}), **params}
        self._extra_body = params.get("extra_body") or fields.get("extra_body") or {}
        settings = {**fields, **self._sent, **self._extra_body}  # The later win, as they do on the wire.
        limits = [value for value in map(settings.get, _LIMITS) if type(value) is int and value > 0]
        self.max_tokens = max(limits) if limits else named.get("ls_max_tokens")
        self.choices, self.tier = settings.get("n") or 1, settings.get("service_tier")
        if self.model in (fields.get("model_name"), fields.get("model")) or "model" not in params:
            self.most_tokens = (fields.get("profile") or {}).get("max_output_tokens")
        self.task = private_api.Task(config)
        self.place = self.task.place

    def prompt(self, run: Run) -> Prompt:
        if self._prompt is None:
            messages, note = self.messages, 0
            if messages and getattr(messages[-1], "id", None) == NOTE_ID:
                messages, note = messages[:-1], to_payload(as_data(messages[-1])).size
            extras = {
                key: _schema(value) for key, value in self._sent.items() if key in _SENT_ALONG and value
            }
            self._prompt = run.prompts.measure(
                messages,
                as_data,
                unseen,
                provider=self.provider or "",
                model=self.name,
                extras=extras,
                note=note,
            )
        return self._prompt

    @property
    def given(self) -> Any:
        return self.messages

    def heard(self, run: Run) -> Iterable[tuple[str, str]]:
        return said(self.prompt(run).fresh)

    def input_payload(self, run: Run) -> Payload:
        return self.prompt(run).payload

    def value(self, result: Any) -> Any:
        return as_data(result)

    def text(self, result: Any) -> str:
        return str(result.text)

    def reply(self, result: Any) -> Reply:
        return replies.read(result, self._sent.get("response_format"))

    def code_for(self, error: BaseException) -> str:
        unparsed = isinstance(error, ValidationError | JSONDecodeError) and self._sent.get("response_format")
        return "LLM_RESPONSE_MALFORMED" if unparsed else super().code_for(error)

    def reply_in(self, error: BaseException) -> Reply | None:
        return replies.read_error(error)

    def sources(self, attempt: Attempt, reads: int | None = None) -> tuple[Sequence[str], Sequence[str]]:
        """The replies that are new in the prompt, and the tool calls that answered them."""
        if self._read is None:
            lineage = attempt.run.lineage
            recent = self.prompt(attempt.run).fresh[-_LOOK_BACK:]
            writers = (lineage.writer(f"reply {each.id}") for each in recent if isinstance(each, AIMessage))
            self._read = [step for writer in writers if writer for step in (writer, *lineage.answers(writer))]
        return self._read, ()

    def release(self) -> None:
        self.messages = self._input = []
        self.task = private_api.NO_TASK
        del self.params, self._sent

    def concluded(self, attempt: Attempt) -> None:
        if isinstance(message := attempt.result, AIMessage):
            calls = [asked(key) for call in message.tool_calls for key in (call["id"], call["name"]) if key]
            attempt.run.lineage.wrote(attempt.id, [f"reply {message.id}", *calls])


class ChatCall(ModelUse):
    _copy: tuple[BaseChatModel, dict[str, Any]] | None = None

    def __init__(
        self, engine: Engine, model: BaseChatModel, given: Any, config: RunnableConfig, kwargs: dict[str, Any]
    ) -> None:
        """`model` is not governed itself."""
        if isinstance(given, PromptValue):
            messages: list[Any] = given.to_messages()
        else:
            messages = (
                given if isinstance(given, list) else [given] if isinstance(given, str) else list(given)
            )
        if engine.has_asked and not _in_a_wrapped_graph(engine):
            messages = all_answered(messages)
        super().__init__(messages, kwargs, private_api.model_params(model, kwargs), model, config)
        self.engine, self.chat, self.config = engine, model, config
        self._input = given if isinstance(given, str | PromptValue) else messages
        self.clampable = private_api.takes_keywords(type(model))
        self._clients: dict[str, Any] = {}
        if engine.rulebook.limits:
            self._clients, self.own_retries = private_api.without_sdk_retries(model)

    # Executing

    def run(self) -> Any:
        model, config, kwargs = self.prepared()
        return model.invoke(self._input, config, **kwargs)

    async def arun(self) -> Any:
        model, config, kwargs = self.prepared()
        return await model.ainvoke(self._input, config, **kwargs)

    def chunks(self) -> Iterator[Any]:
        model, config, kwargs = self.prepared()
        return model.stream(self._input, config, **kwargs)

    def achunks(self) -> AsyncIterator[Any]:
        model, config, kwargs = self.prepared()
        return model.astream(self._input, config, **kwargs)

    def gathered(self, chunks: list[Any]) -> Any:
        return add_ai_message_chunks(*chunks) if len(chunks) > 1 else chunks[0]

    def as_chunk(self, result: AIMessage) -> AIMessageChunk:
        return AIMessageChunk(**{**dict(result), "type": "AIMessageChunk", "chunk_position": "last"})

    def prepared(self) -> tuple[BaseChatModel, RunnableConfig, dict[str, Any]]:
        """The model and keywords for one attempt, changed as the step path has asked."""
        kwargs, update, fields = (
            dict(self.params),
            dict(self._clients),
            private_api.fields_of(type(self.chat)),
        )
        if self.clamp is not None:
            field = next(filter(fields.__contains__, _LIMITS), "max_tokens")
            if field == "max_tokens":
                kwargs = {key: value for key, value in kwargs.items() if key not in _LIMITS} | {
                    field: self.clamp
                }
            if field != "max_tokens" or "use_responses_api" in fields:  # There a field outranks the keyword.
                update[field] = self.clamp
            if limits := self._extra_body.keys() & _LIMITS:
                kwargs["extra_body"] = self._extra_body | dict.fromkeys(limits, self.clamp)
        if self.wants_usage and "stream_usage" in fields and vars(self.chat)["stream_usage"] is None:
            update["stream_usage"] = True
        if self.withheld:
            kwargs["tools"] = [tool for tool in kwargs["tools"] if _name_of(tool) not in self.withheld]
            for key in () if kwargs["tools"] else ("tools", "tool_choice", "parallel_tool_calls"):
                kwargs.pop(key, None)
        config, self.config = self.config.copy(), {**self.config, "run_id": None}
        self._write_back()
        if not update:
            return self.chat, config, kwargs
        model = self.chat.model_copy(update=update)
        model.__pydantic_private__ = self.chat.__pydantic_private__
        self._copy = model, dict(vars(model))
        return model, config, kwargs

    def _write_back(self) -> None:
        """A model that keeps count in a field did so in the copy that was called."""
        if self._copy is not None:
            (model, before), self._copy = self._copy, None
            changed = {
                key: value for key, value in vars(model).items() if before.get(key, value) is not value
            }
            vars(self.chat).update(changed)

    def concluded(self, attempt: Attempt) -> None:
        self._write_back()
        super().concluded(attempt)

    def release(self) -> None:
        super().release()
        del self.config

    def offered(self) -> Sequence[str]:
        # A call that is told which tool to use must keep it.
        chosen = as_text(self.params.get("tool_choice") or "")
        return [
            name for tool in self.params.get("tools") or () if (name := _name_of(tool)) and name not in chosen
        ]

    # Giving something else in a result's place

    def result_of(self, value: Any) -> Any:
        return _reply(as_text(value))

    def closing(self, attempt: Attempt, reason: str, *, finish: bool) -> Any:
        return _reply(reason) if finish else super().closing(attempt, reason, finish=finish)

    def calling(self, tool: str, args: Mapping[str, Any]) -> Any:
        return _reply(
            "", tool_calls=[{"name": tool, "args": dict(args), "id": f"call_{uuid.uuid4().hex[:24]}"}]
        )

    def stand_in(self, attempt: Attempt, target: str, args: Mapping[str, Any] | None) -> Call | None:
        provider, _, name = target.partition(":") if target.split(":")[0].isidentifier() else ("", "", target)
        provider, name = (provider, name) if name else ("", target)
        kwargs, known = dict(self.params), self.engine.known_models
        kwargs.pop("model", None)
        other = known.get(target) or known.get(name)
        if other is None and provider in ("", self.provider):
            other = private_api.renamed(self.chat, name)
        if other is None:
            from langchain.chat_models import init_chat_model

            other = init_chat_model(target)
        if type(other).__name__ != type(self.chat).__name__:
            # Another provider has its own format for tools, and would reject this one's other keywords.
            kwargs = (
                dict(getattr(other.bind_tools(kwargs["tools"]), "kwargs", {})) if kwargs.get("tools") else {}
            )
        return ChatCall(self.engine, other, self.messages, {**self.config, "run_id": None}, kwargs)


def _in_a_wrapped_graph(engine: Engine) -> bool:
    scope = SCOPES.get().get(engine)
    return scope is not None and scope.invocation is not None and scope.invocation.opening.tidies_up


def _reply(content: str, **fields: Any) -> BaseMessage:
    return AIMessage(content, id=f"governor-{uuid.uuid4().hex}", **fields)


def _schema(value: Any) -> Any:
    return (
        value.model_json_schema()
        if isinstance(value, type) and hasattr(value, "model_json_schema")
        else value
    )


def _name_of(tool: Any) -> str | None:
    name: str | None = tool.get("function", tool).get("name") if isinstance(tool, dict) else None
    return name
