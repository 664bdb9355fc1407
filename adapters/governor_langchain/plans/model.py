"""The planner's chat model: governed, with a limit on its output, and constrained to a schema where it can be."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import convert_to_messages
from langchain_core.runnables import RunnableBinding

from governor.adapter import SYNC, Driver, Runtime, is_invalid_request
from governor.errors import ProtocolError
from governor.planning.host import PlannerReply
from governor_langchain.compat.private_api import STRUCTURED_FORMAT_KEY
from governor_langchain.llm import resolve_model
from governor_langchain.wrap.model import govern_model
from governor_langchain.wrap.model_call import LIMIT_KEYS, GovernedModelCall, is_truncated
from governor_langchain.wrap.proxy import ungoverned_class


class PlanningModel:
    def __init__(self, runtime: Runtime, model: Any, max_tokens: int) -> None:
        if not isinstance(model := resolve_model(model), BaseChatModel):
            raise ProtocolError(f"A planner needs a chat model or its name, not {type(model).__name__}.")
        call = GovernedModelCall(runtime, {}, model, [], {})
        governed: Any = govern_model(runtime, model)
        if not call.max_tokens:
            limit = min(call.model_max_output_tokens or max_tokens, max_tokens)
            if field := next((name for name in LIMIT_KEYS if name in type(model).model_fields), None):
                governed = governed.model_copy(update={field: limit})
            elif call.clampable:
                governed = governed.bind(max_tokens=limit)
        self._governed = governed
        self._structured = partial(ungoverned_class(model).with_structured_output, model)
        self._options = inspect.signature(self._structured).parameters
        has_method = "method" in self._options and "json_schema" in str(self._options["method"].annotation)
        self._takes_schemas = has_method and (model.profile or {}).get("structured_output", True)

    async def ask(
        self, messages: Sequence[tuple[str, str]], schema: dict[str, Any] | None, driver: Driver
    ) -> PlannerReply:
        if schema is not None and self._takes_schemas:
            try:
                return await self._invoke(messages, driver, self._keywords_for(schema))
            except Exception as error:
                if not (is_invalid_request(error) or isinstance(error, NotImplementedError)):
                    raise
                self._takes_schemas = False  # Only its server can tell. The prompt describes the reply too.
        return await self._invoke(messages, driver, {})

    def _keywords_for(self, schema: dict[str, Any]) -> dict[str, Any]:
        """What the integration binds for structured output. Its parser is left out, so that any reply can be read."""
        strict = {"strict": True} if "strict" in self._options else {}
        chain = self._structured(schema, method="json_schema", **strict)
        bound = getattr(chain, "first", None)
        keywords = bound.kwargs if isinstance(bound, RunnableBinding) and "tools" not in bound.kwargs else {}
        return {key: value for key, value in keywords.items() if key != STRUCTURED_FORMAT_KEY}

    async def _invoke(
        self, messages: Sequence[tuple[str, str]], driver: Driver, keywords: dict[str, Any]
    ) -> PlannerReply:
        prompt, model = convert_to_messages(messages), self._governed
        reply = (
            model.invoke(prompt, **keywords) if driver is SYNC else await model.ainvoke(prompt, **keywords)
        )
        return PlannerReply(str(reply.text), is_truncated(reply))
