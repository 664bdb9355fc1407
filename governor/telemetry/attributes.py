"""Span names and attributes: the GenAI semantic conventions, and the rest under `governor.`."""

from operator import attrgetter
from typing import Any

from pydantic_core import to_json

from governor.records import ALL_ARGUMENTS, Deviation, Failure, Kind, RunSummary, Step

OPERATIONS: dict[Kind, str] = {
    "node": "invoke_workflow",
    "tool": "execute_tool",
    "model": "chat",
    "retriever": "retrieval",
}
CLIENT_OPERATIONS = ("chat", "embeddings", "retrieval")
"""Their spans are of the kind CLIENT, and all others INTERNAL."""
_USAGE_DETAILS = {
    "cache_read": "gen_ai.usage.cache_read.input_tokens",
    "cache_write": "gen_ai.usage.cache_creation.input_tokens",
    "reasoning": "gen_ai.usage.reasoning.output_tokens",
}
_NAME_KEYS = {
    "invoke_agent": "gen_ai.agent.name",
    "invoke_workflow": "gen_ai.workflow.name",
    "execute_tool": "gen_ai.tool.name",
    "chat": "gen_ai.request.model",
    "embeddings": "gen_ai.request.model",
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
STEP_ATTRIBUTES = {
    "id": "governor.step.id",
    "kind": "governor.step.kind",
    "status": "governor.step.status",
    "number": "governor.step.number",
    "attempt": "governor.step.attempt",
    "parent": "governor.step.parent",
    "marks": "governor.step.marks",
    "read_only": "governor.step.read_only",
    "upstream": "governor.upstream",
    "control": "governor.control",
    "input_hash": "governor.input.hash",
    "input_size": "governor.input.size",
    "output_hash": "governor.output.hash",
    "output_size": "governor.output.size",
    "cpu_ms": "governor.cpu.ms",
    "cpu_percent": "governor.cpu.percent",
    "memory_bytes": "governor.memory.bytes",
    "baseline_runs": "governor.baseline.runs",
}
"""The span attribute for each `Step` field that is copied as it is. The OTLP reader uses it in reverse."""
_OPTIONAL = ("attempt", "parent", "marks", "read_only", "control", "output_hash", "baseline_runs")
"""These are left out where they have their default."""
_REQUIRED = [field for field in STEP_ATTRIBUTES if field not in _OPTIONAL]
_REQUIRED_KEYS, _required_values = [STEP_ATTRIBUTES[field] for field in _REQUIRED], attrgetter(*_REQUIRED)
_DEFAULTS = [(field, STEP_ATTRIBUTES[field], Step.model_fields[field].default) for field in _OPTIONAL]
RUN_ATTRIBUTES = {
    "thread": "gen_ai.conversation.id",
    "id": "governor.run.id",
    "status": "governor.run.status",
    "state": "governor.run.state",
    "states": "governor.run.states",
    "step_count": "governor.run.steps",
    "stopped_by": "governor.run.stopped_by",
    "task": "governor.task",
    "protocol_hash": "governor.protocol.hash",
}


def provider_name(provider: str) -> str:
    """The semantic conventions' name for a provider."""
    return _PROVIDERS.get(provider, provider)


def operation_of(step: Step) -> str:
    """The semantic conventions' name for what a step does."""
    return "embeddings" if step.metered.get("embedding") else OPERATIONS[step.kind]


def start_attributes(operation: str, name: str) -> dict[str, Any]:
    """The attributes that are set when a span starts, so that a sampler can use them."""
    return {"gen_ai.operation.name": operation, _NAME_KEYS[operation]: name}


def step_attributes(run_id: str, step: Step, *, content: bool) -> dict[str, Any]:
    values, fields = dict(zip(_REQUIRED_KEYS, _required_values(step), strict=True)), vars(step)
    values["governor.run.id"] = run_id
    for field, key, default in _DEFAULTS:
        if fields[field] != default:
            values[key] = fields[field]
    if step.origins:
        values["governor.origins"] = to_json(step.origins).decode()
    if step.metered:
        values["governor.metered"] = to_json(step.metered).decode()
    if step.kind != "node":
        values |= _call_attributes(step)
    if content:
        values |= _without_none({"governor.input": step.input, "governor.output": step.output})
    if step.argument_hashes and (hashes := step.argument_hashes if content else hashes_without_content(step)):
        values["governor.input.argument_hashes"] = to_json(hashes).decode()
    return values


def _call_attributes(step: Step) -> dict[str, Any]:
    cost = step.cost
    values: dict[str, Any] = {"gen_ai.tool.call.id": step.call_id, "governor.cost.usd": float(cost.usd)}
    if step.kind == "model":
        values["gen_ai.provider.name"] = step.provider and provider_name(step.provider)
        values["gen_ai.response.model"] = step.model
        values |= _usage_attributes(step)
        values["governor.cost.credits"] = float(cost.credits) or None
        values["governor.cost.estimated"] = cost.estimated or None
        values["governor.cost.over_hold"] = cost.over_hold or None
    return _without_none(values)


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def hashes_without_content(step: Step) -> dict[str, str]:
    """Only the hash of all arguments, since a short value can be guessed from its own."""
    return {name: each for name, each in step.argument_hashes.items() if name == ALL_ARGUMENTS}


def _usage_attributes(step: Step) -> dict[str, Any]:
    """`gen_ai.usage.*` holds only what a provider reported, since backends bill and alert on it."""
    cost = step.cost
    prefix = "governor.cost" if cost.estimated else "gen_ai.usage"
    values = {f"{prefix}.input_tokens": cost.input_tokens, f"{prefix}.output_tokens": cost.output_tokens}
    if cost.estimated:
        return values
    if step.metered.get("embedding") and not cost.output_tokens:
        del values["gen_ai.usage.output_tokens"]
    return values | {
        key: count for field, key in _USAGE_DETAILS.items() if (count := step.metered.get(field))
    }


def failure_attributes(failure: Failure, *, content: bool) -> dict[str, Any]:
    """The message is included only with `content`, since it can quote a tool's error."""
    fields = failure.model_dump(exclude={"step"} if content else {"step", "message"}, exclude_defaults=True)
    return {f"governor.failure.{key}": value for key, value in fields.items()}


def deviation_attributes(deviation: Deviation, *, content: bool) -> dict[str, Any]:
    """The field name is included only with `content`, since it comes from the data's keys."""
    fields = deviation.model_dump(exclude=None if content else {"field"}, exclude_none=True)
    return {f"governor.deviation.{key}": value for key, value in fields.items()}


def run_attributes(run: RunSummary) -> dict[str, Any]:
    stopped_by = run.stopped_by and run.stopped_by.model_copy(update={"message": ""}).model_dump_json()
    values = {
        **{key: getattr(run, field) for field, key in RUN_ATTRIBUTES.items()},
        "governor.run.states": run.states or None,
        "governor.run.stopped_by": stopped_by,
        "governor.spent.usd": float(run.spent.usd),
        "governor.spent.tokens": run.spent.tokens,
        "governor.spent.credits": float(run.spent.credits),
        "governor.spent.pools": to_json(run.spent.pools).decode() if run.spent.pools else None,
        **{f"governor.label.{name}": value for name, value in run.labels.items()},
    }
    return _without_none(values)
