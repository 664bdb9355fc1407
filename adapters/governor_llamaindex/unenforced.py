"""Says which of a protocol's rules cannot be enforced for an object that is being wrapped."""

from collections.abc import Iterator
from typing import Any

from llama_index.core.agent.workflow.codeact_agent import EXECUTE_TOOL_NAME, CodeActAgent
from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.tools import BaseTool, FunctionTool
from workflows import Workflow

from governor.adapter import Runtime
from governor.records import Kind
from governor_llamaindex import agents, compat
from governor_llamaindex.base import HOW_TO_PAUSE
from governor_llamaindex.model_call import find_llm, model_name, unknown_llm_message
from governor_llamaindex.tool_call import tool_name

_REPLACE_RESULTS = ("use_value", "use_cached_if_available")


def unenforced_rules(runtime: Runtime, target: Any) -> Iterator[str]:
    """A warning for each."""
    if runtime.reads_config:
        yield "LlamaIndex has no config for Governor(labels=...) to read. Give labels with gov.run(name=value)."
    if isinstance(target, Workflow):
        yield from _for_workflow(runtime, target)
        return
    for kind, name in _steps_of(target):
        if ("ask_human", None) in runtime.actions_for(kind, name):
            yield f"{name} may need a person, and cannot pause by itself. {HOW_TO_PAUSE}"


def _steps_of(target: Any) -> list[tuple[Kind, str]]:
    if isinstance(target, Workflow):
        return [("node", name) for name in compat.steps_of(target)]
    if isinstance(target, BaseTool):
        return [("tool", tool_name(target))]
    if isinstance(target, BaseLLM):
        return [("model", model_name(target))]
    if isinstance(target, BaseQueryEngine):
        return [("node", type(target).__name__), ("model", "A model call")]
    return [("retriever", type(target).__name__)]


def _parts_of(target: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """The workflows, tools, query engines and retrievers that can be reached through attributes."""
    if id(target) in seen or not isinstance(target, Workflow | BaseTool | BaseQueryEngine | BaseRetriever):
        return
    seen[id(target)] = target
    yield target
    for each in agents.held_by(vars(target).values()):
        yield from _parts_of(each, seen)


def _for_workflow(runtime: Runtime, workflow: Workflow) -> Iterator[str]:
    members, steps = agents.agents_of(workflow), compat.steps_of(workflow)
    handoff = [agents.HANDOFF] if len(members) > 1 else []
    named = [each for part in _parts_of(workflow, {}) for each in _steps_of(part)]
    tools = [name for kind, name in named if kind in ("tool", "retriever")]
    nodes = [name for kind, name in named if kind == "node"]
    yield from runtime.add_graph([*tools, *handoff], nodes)
    for agent in members:
        if isinstance(agent, CodeActAgent) and runtime.has_protocol:
            yield from _for_code_tools(runtime, agent)
        for action, target in runtime.actions_for("model", model_name(agent.llm)):
            if action == "use_model" and find_llm(runtime, agent.llm, target) is None:
                yield unknown_llm_message(target)
    for name in steps if members else ():
        for action, _ in runtime.actions_for("node", name):
            if action in _REPLACE_RESULTS:
                yield f"{action} cannot replace the result of an agent's own steps. Use it under `tools` or `llm`."


def _for_code_tools(runtime: Runtime, agent: CodeActAgent) -> Iterator[str]:
    for tool in agent.tools or ():
        if not isinstance(tool, FunctionTool) or (name := tool_name(tool)) == EXECUTE_TOOL_NAME:
            continue
        if not runtime.governs_function(tool.real_fn, name):
            yield (
                f"A CodeActAgent's code calls {name} directly, so no rule applies to it. "
                "Give the agent and its executor the function that gov.function returns."
            )
