"""What a model's reply says about its cost and how it ended."""

from collections.abc import Mapping
from typing import Any

from governor.adapter.calls import Reply
from governor.budget.prices import Usage
from governor.util.serialization import canonical_json, fix_surrogates
from governor_langchain.wrap.tool_call import foreign_contract

_CUT_SHORT = ("length", "max_tokens", "max_output_tokens")


def read(message: Any, response_format: Any) -> Reply:
    metadata, counts = message.response_metadata, getattr(message, "usage_metadata", None) or {}
    reason = next(
        (metadata[key] for key in ("finish_reason", "stop_reason", "done_reason") if metadata.get(key)), None
    )
    reason = reason or (metadata.get("incomplete_details") or {}).get("reason")
    model = metadata.get("model_name") or metadata.get("model")
    return Reply(
        usage=_usage(counts, metadata),
        model=fix_surrogates(model) if isinstance(model, str) else None,
        cut_short=str(reason).lower() in _CUT_SHORT,
        free=counts.get("total_cost") == 0,
        malformed=_malformed(message, response_format),
    )


def _malformed(message: Any, response_format: Any) -> str | None:
    if broken := getattr(message, "invalid_tool_calls", None):
        return f"the arguments of its call to {broken[0]['name']} are not valid JSON"
    match response_format:
        case {"json_schema": {"schema": dict(schema)}} if not getattr(message, "tool_calls", None):
            contract = foreign_contract(canonical_json(schema))
            return None if contract is None else contract.result_violation(str(message.text))
    return None


def read_error(error: BaseException) -> Reply | None:
    """The OpenAI SDK raises on a structured reply that was cut short, and attaches it with its bill."""
    completion: Any = getattr(error, "completion", None)
    if not hasattr(completion, "choices"):
        return None
    cut_short = any(choice.finish_reason in _CUT_SHORT for choice in completion.choices)
    return Reply(
        _usage({}, {"token_usage": completion.usage and completion.usage.model_dump()}), cut_short=cut_short
    )


def _usage(counts: Mapping[str, Any], metadata: Mapping[str, Any]) -> Usage | None:
    older = metadata.get("token_usage") or {}
    tokens_in = counts.get("input_tokens") or older.get("prompt_tokens") or 0
    tokens_out = counts.get("output_tokens") or older.get("completion_tokens") or 0
    if not (tokens_in or tokens_out):
        return None  # A server that reports zeros has not counted.
    read, written = counts.get("input_token_details") or {}, counts.get("output_token_details") or {}
    tier = metadata.get("service_tier")

    if not (read or written or tier):
        return Usage(tokens_in, tokens_out)

    def detail(details: Mapping[str, Any], name: str) -> int:
        return int(details.get(name) or details.get(f"{tier}_{name}") or 0)

    for_an_hour = detail(read, "ephemeral_1h_input_tokens")
    return Usage(
        input=tokens_in,
        output=tokens_out,
        cache_read=detail(read, "cache_read"),
        cache_write=detail(read, "cache_creation") or detail(read, "ephemeral_5m_input_tokens") + for_an_hour,
        cache_write_1h=for_an_hour,
        reasoning=detail(written, "reasoning"),
        input_audio=detail(read, "audio"),
        output_audio=detail(written, "audio"),
        tier=tier if isinstance(tier, str) and tier != "default" else None,
    )
