"""Span names and attributes: the GenAI semantic conventions, and the rest under `governor.`."""

from typing import Any

from pydantic_core import to_json

from governor.records import Deviation, Failure, Kind, RunSummary, Step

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


def provider_name(provider: str) -> str:
    return _PROVIDERS.get(provider, provider)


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
        "governor.step.parent": step.parent,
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
        "governor.baseline.runs": step.baseline_runs,
        "governor.origins": to_json(step.origins).decode() if step.origins else None,
        "governor.metered": to_json(step.metered).decode() if step.metered else None,
    }
    if step.kind != "node":
        found["gen_ai.tool.call.id"] = step.call_id
        found["governor.cost.usd"] = float(cost.usd)
    if step.kind == "model":
        found["gen_ai.provider.name"] = step.provider and provider_name(step.provider)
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


def of_deviation(deviation: Deviation, *, content: bool) -> dict[str, Any]:
    """A field is named by the keys of the data, so it is content."""
    fields = deviation.model_dump(exclude=None if content else {"field"}, exclude_none=True)
    return {f"governor.deviation.{key}": value for key, value in fields.items()}


def of_run(run: RunSummary) -> dict[str, Any]:
    stopped_by = run.stopped_by and run.stopped_by.model_copy(update={"message": ""}).model_dump_json()
    found = {
        "gen_ai.conversation.id": run.thread,
        "governor.run.id": run.id,
        "governor.run.status": run.status,
        "governor.run.state": run.state,
        "governor.run.states": run.states or None,
        "governor.run.steps": run.step_count,
        "governor.run.stopped_by": stopped_by,
        "governor.task": run.task,
        "governor.protocol.hash": run.protocol_hash,
        "governor.spent.usd": float(run.spent.usd),
        "governor.spent.tokens": run.spent.tokens,
        "governor.spent.credits": float(run.spent.credits),
        "governor.spent.pools": to_json(run.spent.pools).decode() if run.spent.pools else None,
        **{f"governor.label.{name}": value for name, value in run.labels.items()},
    }
    return {key: value for key, value in found.items() if value is not None}
