"""Span names and attributes: the GenAI semantic conventions, and the rest under `governor.`."""

from typing import Any

from governor.records import Failure, Kind, RunSummary, Step

OPERATIONS: dict[Kind, str] = {
    "node": "invoke_workflow",
    "tool": "execute_tool",
    "model": "chat",
    "retriever": "retrieval",
}
_NAME_KEYS = {
    "invoke_agent": "gen_ai.agent.name",
    "invoke_workflow": "gen_ai.workflow.name",
    "execute_tool": "gen_ai.tool.name",
    "chat": "gen_ai.request.model",
    "retrieval": "gen_ai.data_source.id",
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "amazon_bedrock": "aws.bedrock",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


def at_start(operation: str, name: str) -> dict[str, Any]:
    """What a sampler can decide on."""
    return {"gen_ai.operation.name": operation, _NAME_KEYS[operation]: name}


def of_step(run_id: str, step: Step, *, content: bool) -> dict[str, Any]:
    cost = step.cost
    found = {
        "governor.run.id": run_id,
        "governor.step.id": step.id,
        "governor.step.kind": step.kind,
        "governor.step.status": step.status,
        "governor.step.number": step.number,
        "governor.step.attempt": step.attempt if step.attempt > 1 else None,
        "governor.step.marks": step.marks or None,
        "governor.upstream": step.upstream,
        "governor.control": step.control or None,
        "governor.input.hash": step.input_hash,
        "governor.input.size": step.input_size,
        "governor.output.hash": step.output_hash,
        "governor.output.size": step.output_size,
        "governor.cpu.ms": step.cpu_ms,
        "governor.cpu.percent": step.cpu_percent,
        "governor.memory.bytes": step.memory_bytes,
    }
    if step.kind != "node":
        found["gen_ai.tool.call.id"] = step.call_id
        found["governor.cost.usd"] = float(cost.usd)
    if step.kind == "model":
        found["gen_ai.provider.name"] = _PROVIDERS.get(step.provider or "", step.provider)
        found["gen_ai.response.model"] = step.model
        found["gen_ai.usage.input_tokens"] = cost.input_tokens
        found["gen_ai.usage.output_tokens"] = cost.output_tokens
        found["governor.cost.credits"] = float(cost.credits) or None
        found["governor.cost.estimated"] = cost.estimated or None
        found["governor.cost.over_hold"] = cost.over_hold or None
    if content:
        found["governor.input"], found["governor.output"] = step.input, step.output
    return {key: value for key, value in found.items() if value is not None}


def of_failure(failure: Failure, *, content: bool) -> dict[str, Any]:
    """A message can quote a tool's error, so it is content."""
    fields = failure.model_dump(exclude={"step"} if content else {"step", "message"}, exclude_defaults=True)
    return {f"governor.failure.{key}": value for key, value in fields.items()}


def of_run(run: RunSummary) -> dict[str, Any]:
    found = {
        "gen_ai.conversation.id": run.thread,
        "governor.run.id": run.id,
        "governor.run.status": run.status,
        "governor.run.state": run.state,
        "governor.task": run.task,
        "governor.protocol.hash": run.protocol_hash,
        "governor.spent.usd": float(run.spent.usd),
        "governor.spent.tokens": run.spent.tokens,
        "governor.spent.credits": float(run.spent.credits),
        **{f"governor.label.{name}": value for name, value in run.labels.items()},
    }
    return {key: value for key, value in found.items() if value is not None}
