"""What is particular to LlamaIndex's own agents: their parts, and how their conversation is kept valid."""

from collections.abc import Iterable, Iterator
from typing import Any

from llama_index.core.agent.react.types import ResponseReasoningStep
from llama_index.core.agent.workflow import AgentOutput, AgentWorkflow, BaseWorkflowAgent, ToolCallResult
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.tools import BaseTool
from workflows import Context, Workflow

from governor.adapter import RunHandle
from governor_llamaindex.compat import WorkItem
from governor_llamaindex.messages import answered_id, assistant_message, calls_in, failure_report

HANDOFF = "handoff"


def agents_of(workflow: Workflow) -> list[BaseWorkflowAgent]:
    if isinstance(workflow, AgentWorkflow):
        return list(workflow.agents.values())
    return [workflow] if isinstance(workflow, BaseWorkflowAgent) else []


def tools_of(workflow: Workflow) -> dict[str, BaseTool]:
    """Those of its agents or, for any other workflow, those in its attributes."""
    held = [agent.tools for agent in agents_of(workflow)] or vars(workflow).values()
    return {each.metadata.name or "": each for each in held_by(held) if isinstance(each, BaseTool)}


def held_by(attributes: Iterable[Any]) -> Iterator[Any]:
    """Each of them or, of a collection, its items."""
    for each in attributes:
        yield from (
            each.values() if isinstance(each, dict) else each if isinstance(each, list | tuple) else [each]
        )


async def only_collects(ctx: Context, item: WorkItem) -> bool:
    """Whether an agent's step only puts one of a reply's results aside, to wait for the others."""
    if not isinstance(item.event, ToolCallResult):
        return False
    return bool(len(item.buffered) + 1 < await ctx.store.get("num_tool_calls", default=0))


async def results_so_far(ctx: Context) -> int:
    """How many tool calls of earlier replies this turn has had. It tells one reply from the next."""
    return len(await ctx.store.get("current_tool_calls", default=[]))


async def close_conversation(
    workflow: Workflow, ctx: Context, run: RunHandle, code: str, reason: str, *, finish: bool = False
) -> AgentOutput:
    """Answer the open tool calls, and move the turn into the agent's memory. To `finish`, `reason` is its reply."""
    agents, store = {each.name: each for each in agents_of(workflow)}, ctx.store
    agent = agents.get(await store.get("current_agent_name", default=None)) or next(iter(agents.values()))
    output = AgentOutput(response=assistant_message(reason), current_agent_name=agent.name)
    if (memory := await store.get("memory", default=None)) is None:
        return output
    if (key := getattr(agent, "reasoning_key", None)) is not None:
        if (steps := await store.get(key, default=[])) or finish:
            await store.set(
                key, [*steps, ResponseReasoningStep(thought="The run has ended.", response=reason)]
            )
    elif (key := getattr(agent, "scratchpad_key", None)) is not None:
        turn = await store.get(key, default=[])
        await store.set(key, [*turn, *_missing_answers(turn, run, code, reason), *[output.response][:finish]])
    await agent.finalize(ctx, output, memory)
    output.tool_calls.extend(await store.get("current_tool_calls", default=[]))
    await store.set("current_tool_calls", [])
    return output


def _missing_answers(turn: list[ChatMessage], run: RunHandle, code: str, reason: str) -> list[ChatMessage]:
    unanswered: dict[Any, None] = {}
    for message in turn:
        unanswered.pop(answered_id(message), None)
        unanswered |= dict.fromkeys(each.id for each in calls_in(message))
    answers = []
    for call_id in filter(None, unanswered):
        prefix = "This call ran, but its result was lost. " if run.tool_call_ran(call_id) else ""
        report = failure_report({"status": "error", "code": code, "error_message": prefix + reason})
        answers.append(ChatMessage(report, role="tool", additional_kwargs={"tool_call_id": call_id}))
    return answers
