"""An atomic operation as a LangChain tool."""

from typing import Any, Self

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from pydantic import Field

from governor.operations.tools import StandaloneFailure, arun_tool, run_tool, runtime_to_wrap_with
from governor.util import typed_json
from governor_langchain.messages import as_text, error_message
from governor_langchain.wrap.tool import govern_tool

typed_json.stored_as("governor_langchain.operations:_Failed", StandaloneFailure)


class OperationTool(BaseTool):
    spec: Any = Field(exclude=True, repr=False)

    def run(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        if (runtime := runtime_to_wrap_with(self)) is not None:
            return govern_tool(runtime, self).run(tool_input, *args, **kwargs)
        try:
            return _with_text_content(super().run(self._as_dict(tool_input), *args, **kwargs))
        except StandaloneFailure as failure:
            return self._error_result(failure, kwargs.get("tool_call_id"))

    async def arun(self, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        if (runtime := runtime_to_wrap_with(self)) is not None:
            return await govern_tool(runtime, self).arun(tool_input, *args, **kwargs)
        try:
            return _with_text_content(await super().arun(self._as_dict(tool_input), *args, **kwargs))
        except StandaloneFailure as failure:
            return self._error_result(failure, kwargs.get("tool_call_id"))

    def _run(self, /, **args: Any) -> Any:
        return run_tool(self, self.spec, args)

    async def _arun(self, /, **args: Any) -> Any:
        return await arun_tool(self, self.spec, args)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """A copy is of the same operation, whose connections and validators cannot be copied."""
        return super().__deepcopy__({**(memo or {}), id(self.spec): self.spec})

    def _as_dict(self, tool_input: Any) -> Any:
        return tool_input if isinstance(tool_input, dict) else {next(iter(self.args), "input"): tool_input}

    def _error_result(self, failure: StandaloneFailure, call_id: str | None) -> Any:
        if call_id is None:
            raise failure
        return error_message(failure.envelope, call_id, self.name)


def operation_tool(spec: Any) -> BaseTool:
    return OperationTool(
        name=spec.name, description=spec.description, args_schema=spec.input_schema, spec=spec
    )


def _with_text_content(result: Any) -> Any:
    """LangChain mistakes an empty list, or rows with a `type`, for content blocks, which a provider would refuse."""
    if isinstance(result, ToolMessage) and isinstance(result.content, list):
        result.content = as_text(result.content)
    return result
