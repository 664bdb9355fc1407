"""`gov.wrap`: deciding what an object is, and reporting the rules that cannot apply to it."""

import copy
import warnings
from typing import Any

from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.llms.structured_llm import StructuredLLM
from llama_index.core.tools import BaseTool, FunctionTool
from llama_index.core.tools.types import BaseToolAsyncAdapter
from workflows import Workflow

from governor.adapter import Runtime
from governor.errors import ProtocolError
from governor_llamaindex import hooks
from governor_llamaindex.model_call import model_name, wrapped_llms
from governor_llamaindex.proxy import governors_of, make_proxy, unwrap
from governor_llamaindex.tool_call import tool_name
from governor_llamaindex.unenforced import unenforced_rules
from governor_llamaindex.workflow import govern_workflow


def wrap(runtime: Runtime, target: Any) -> Any:
    hooks.install()
    is_list = isinstance(target, list | tuple)
    parts = [_as_tool(each) for each in target] if is_list else [target]
    governed = [_govern(runtime, each) for each in parts]
    for warning in dict.fromkeys(line for each in parts for line in unenforced_rules(runtime, each)):
        warnings.warn(warning, stacklevel=4)
    return type(target)(governed) if is_list else governed[0]


def _as_tool(tool: Any) -> BaseTool:
    if not (isinstance(tool, BaseTool) or callable(tool)):
        raise ProtocolError(f"A list is for tools and functions. Wrap the {type(tool).__name__} by itself.")
    return tool if isinstance(tool, BaseTool) else FunctionTool.from_defaults(tool)


def _govern(runtime: Runtime, target: Any) -> Any:
    if runtime in governors_of(target):
        return target
    if isinstance(target, Workflow):
        if governors_of(target):
            raise ProtocolError("Another Governor has wrapped this workflow. Wrap the original instead.")
        return govern_workflow(runtime, copy.copy(target), _PICKLING)
    if isinstance(target, StructuredLLM):
        return target.model_copy(update={"llm": _govern(runtime, target.llm)})
    if isinstance(target, BaseToolAsyncAdapter):
        return BaseToolAsyncAdapter(_govern(runtime, target.base_tool))
    if not isinstance(target, tuple(hooks.METHODS)):
        what = f"the class {target.__name__}" if isinstance(target, type) else type(target).__name__
        raise ProtocolError(
            f"Cannot wrap {what}. Give an agent, a workflow, a query engine, a retriever, an LLM, a tool or a list "
            "of tools. For an index, wrap its .as_query_engine(), and for a tool spec, its .to_tool_list(). "
            "For a chat engine, wrap its retriever and its LLM, and chat inside `with gov.run():`."
        )
    governed: Any = make_proxy(target, runtime, _PICKLING)
    if isinstance(target, BaseTool):
        runtime.add_tool(tool_name(target), governed)
    elif isinstance(target, BaseLLM):
        wrapped_llms(runtime)[model_name(target)] = target
    return governed


def _reduce(governed: Any, protocol: int) -> tuple[Any, ...]:
    """A proxy's class cannot be found by its name, so the object is wrapped again when it is loaded."""
    return _wrap_again, (governors_of(governed), copy.copy(unwrap(governed)))


def _wrap_again(runtimes: tuple[Runtime, ...], target: Any) -> Any:
    hooks.install()
    for runtime in runtimes:
        target = _govern(runtime, target)
    return target


_PICKLING = {"__reduce_ex__": _reduce}
