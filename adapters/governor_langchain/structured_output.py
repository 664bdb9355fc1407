"""Checks a model's structured answer inside its step, so that a bad one can be retried or replaced."""

import contextvars
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import BaseLLMOutputParser
from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableLambda,
    RunnableParallel,
    RunnableSequence,
)
from langchain_core.utils.function_calling import convert_to_openai_function

from governor.adapter import cached_property
from governor.contracts import lenient_contract
from governor.util.serialization import canonical_json, maybe_parse_json, to_jsonable, to_payload
from governor_langchain.compat.private_api import STRUCTURED_FORMAT_KEY

_NO_ANSWER = "it has no structured answer"


class AnswerFormat(ABC):
    """The structured answer that one model call is asked for."""

    @abstractmethod
    def why_invalid(self, message: AIMessage) -> str | None: ...

    @abstractmethod
    def keywords_for(self, model: BaseChatModel, tools: Any) -> dict[str, Any]:
        """The keywords that ask a model of another provider for the same."""

    @property
    @abstractmethod
    def tool_name(self) -> str | None:
        """The tool whose arguments are the answer, or `None` if the answer is the reply's text."""

    @property
    def tool_names(self) -> Collection[str]:
        """All the tools that can stand for the answer."""
        return () if self.tool_name is None else (self.tool_name,)

    def answer_in(self, message: AIMessage) -> tuple[str, str] | None:
        """The schema's name and the answer's hash, where an agent may ask again after an invalid one."""
        return None

    def adapt(self, message: AIMessage) -> AIMessage:
        """Add what the parser needs to a reply that does not come from its own provider."""
        return message

    def with_answer(self, message: AIMessage, value: Any) -> AIMessage:
        """`message`, whose text is `value`, in the form that is parsed."""
        args = to_jsonable(maybe_parse_json(value))
        if self.tool_name is None or not isinstance(args, dict):
            return self.adapt(message)
        call = {"name": self.tool_name, "args": args, "id": f"call_{uuid.uuid4().hex[:24]}"}
        return AIMessage("", id=message.id, tool_calls=[call])


class StrategyFormat(AnswerFormat):
    """The `response_format` of `create_agent`."""

    def __init__(self, strategy: Any) -> None:
        """`strategy` is a `ToolStrategy` or a `ProviderStrategy`."""
        self._strategy, self._uses_tools = strategy, hasattr(strategy, "schema_specs")
        specs = strategy.schema_specs if self._uses_tools else [strategy.schema_spec]
        self._specs = {spec.name: spec for spec in specs}

    @property
    def tool_name(self) -> str | None:
        return next(iter(self._specs)) if self._uses_tools else None

    @property
    def tool_names(self) -> Collection[str]:
        return self._specs.keys() if self._uses_tools else ()

    def why_invalid(self, message: AIMessage) -> str | None:
        # Slow to import, and only needed where the application has done so.
        from langchain.agents.structured_output import OutputToolBinding, ProviderStrategyBinding

        calls = self._answers(message)
        if message.tool_calls and not calls:
            return None
        if self.tool_name is not None and len(calls) != 1:
            return "it has several structured answers" if calls else _NO_ANSWER
        spec = self._specs[calls[0]["name"] if calls else next(iter(self._specs))]
        try:
            if calls:
                parsed = OutputToolBinding.from_schema_spec(spec).parse(calls[0]["args"])
            else:
                parsed = ProviderStrategyBinding.from_schema_spec(spec).parse(message)
        except Exception as error:
            return str(error)
        return _schema_violation(spec.schema, parsed) if isinstance(spec.schema, dict) else None

    def answer_in(self, message: AIMessage) -> tuple[str, str] | None:
        if calls := self._answers(message):
            return calls[0]["name"], to_payload([each["args"] for each in calls]).hash
        written = [message.text, *(each["args"] for each in message.invalid_tool_calls)]
        return None if message.tool_calls else (next(iter(self._specs)), to_payload(written).hash)

    def keywords_for(self, model: BaseChatModel, tools: Any) -> dict[str, Any]:
        options = {"tool_choice": "any"} if self._uses_tools else self._strategy.to_model_kwargs()
        return dict(getattr(model.bind_tools(tools or [], **options), "kwargs", {}))

    def _answers(self, message: AIMessage) -> list[Any]:
        return [call for call in message.tool_calls if self.tool_name and call["name"] in self._specs]


class ParserFormat(AnswerFormat, dict[str, Any]):
    """That of `with_structured_output`. It takes the place of the keyword in which LangChain describes the format."""

    def __init__(self, keywords: Any, steps: list[Runnable[Any, Any]], *, includes_raw: bool) -> None:
        """`steps` parse the reply, if known. With `includes_raw`, the last takes it under `raw` and does not raise."""
        dict.__init__(self, keywords[STRUCTURED_FORMAT_KEY])
        self._steps, self._includes_raw = steps, includes_raw
        self._method = self.get("kwargs", {}).get("method", "function_calling")
        self._needs_parsed = isinstance(keywords.get("response_format"), type)

    @cached_property
    def _schema(self) -> dict[str, Any] | None:
        """A JSON Schema, with the format's name as its title. Each integration describes it in its own way."""
        given: Any = self.get("schema")
        if not isinstance(given, dict):
            try:
                given = convert_to_openai_function(given)
            except Exception:  # JSON mode needs no schema, and takes a class that has none.
                return None
        given = given.get("function") or given.get("json_schema") or given
        schema = next(filter(None, map(given.get, ("parameters", "input_schema", "schema"))), given)
        return {**schema, "title": given.get("name") or schema.get("title") or "answer"}

    @property
    def tool_name(self) -> str | None:
        return self._schema["title"] if self._schema and self._method == "function_calling" else None

    def why_invalid(self, message: AIMessage) -> str | None:
        if not self._steps or (message.tool_calls and self._method != "function_calling"):
            return None  # Its parser is unknown, or the model was also given tools.
        try:
            # In an empty context, so that the caller's handlers see the parser run only once.
            parsed = contextvars.Context().run(self._parse, message.model_copy(deep=True))
        except Exception as error:
            return str(error) or type(error).__name__
        if parsed is None:
            return _NO_ANSWER
        return _schema_violation(self._schema, parsed) if self._schema and isinstance(parsed, dict) else None

    def keywords_for(self, model: BaseChatModel, tools: Any) -> dict[str, Any]:
        method = "function_calling" if self.tool_name else "json_schema" if self._schema else "json_mode"
        schema: Any = self._schema
        chain = model.with_structured_output(schema, method=method)
        return next((dict(each.kwargs) for each in getattr(chain, "steps", ()) if _asks_for_format(each)), {})

    def adapt(self, message: AIMessage) -> AIMessage:
        if self._needs_parsed and isinstance(data := maybe_parse_json(str(message.text)), dict):
            message.additional_kwargs.setdefault("parsed", data)
        return message

    def _parse(self, value: Any) -> Any:
        for step in self._steps[:-1]:
            value = step.invoke(value)
        if not self._includes_raw:
            return self._steps[-1].invoke(value)
        result = self._steps[-1].invoke({"raw": value})
        if result["parsing_error"] is not None:
            raise result["parsing_error"]
        return result["parsed"]


def with_answer_checks(chain: Any) -> Any:
    """A sequence in which each model that `with_structured_output` has set up knows its parser."""
    if not isinstance(chain, RunnableSequence):
        return chain
    steps = chain.steps
    changed = [_with_parser(step, steps[at + 1 :]) for at, step in enumerate(steps[:-1])]
    return chain.model_copy(update={"first": changed[0], "middle": changed[1:]})


def _with_parser(step: Any, following: list[Any]) -> Any:
    if _asks_for_format(step):
        return _bind_parser(step, _parser_steps(following), includes_raw=False)
    if not isinstance(step, RunnableParallel) or list(step.steps__) != ["raw"]:
        return step
    raw: Any = step.steps__["raw"]
    parts = raw.steps if isinstance(raw, RunnableSequence) else [raw]
    at = next((at for at, each in enumerate(parts) if _asks_for_format(each)), None)
    if at is None or getattr(following[0], "exception_key", None) != "parsing_error":
        return step
    parts[at] = _bind_parser(parts[at], [*parts[at + 1 :], following[0]], includes_raw=True)
    return step.model_copy(
        update={"steps__": {"raw": RunnableSequence(*parts) if len(parts) > 1 else parts[0]}}
    )


def _asks_for_format(step: Any) -> bool:
    return isinstance(step, RunnableBinding) and isinstance(step.kwargs.get(STRUCTURED_FORMAT_KEY), dict)


def _bind_parser(binding: Any, steps: list[Any], *, includes_raw: bool) -> Any:
    if not steps:
        return binding
    answer_format = ParserFormat(binding.kwargs, steps, includes_raw=includes_raw)
    return binding.model_copy(update={"kwargs": {**binding.kwargs, STRUCTURED_FORMAT_KEY: answer_format}})


def _parser_steps(following: list[Any]) -> list[Any]:
    """The integration's own steps up to its parser. A longer chain continues with those of the application."""
    for at, step in enumerate(following):
        if isinstance(step, BaseLLMOutputParser) or type(step).__name__.endswith("Parser"):
            return following[: at + 1]
        function = getattr(step, "func", None) if isinstance(step, RunnableLambda) else None
        if not getattr(function, "__module__", "").startswith("langchain"):
            break
    return []


def _schema_violation(schema: dict[str, Any], value: Any) -> str | None:
    """LangChain does not validate an answer whose schema is a dict."""
    contract = lenient_contract(canonical_json(schema))
    return None if contract is None else contract.violation(value)
