"""Presents recorded steps to the pipeline as calls. Reading unrecorded content raises `Undecidable`."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, cast

from governor.adapter import PromptEstimator, StateCall, StepHandle
from governor.adapter.calls import NOTHING, Call, ModelCall, Passage, Reply
from governor.adapter.mcp import WRAPPER_KEY, McpResult
from governor.budget.estimates import Prompt
from governor.budget.prices import Usage
from governor.engine.attempt import Attempt
from governor.engine.guards.base import Guard
from governor.records import StepStatus
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.passages import passages_in
from governor.tuning.audit.unknown_facts import AuditContext
from governor.tuning.history.model import UNKNOWN, PastStep
from governor.util.drivers import Outcome
from governor.util.hashing import StateHasher
from governor.util.serialization import Payload, maybe_parse_json, to_payload

_NATIVE_CODES = ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED", "EXECUTION_ERROR", "LLM_RESPONSE_MALFORMED")
_REPLACED_MARKS = {"replaced", "stale", "answered", "filtered"}
"""Marks of a step whose stored output is not the call's own."""
_RECORDED = object()
"""A placeholder for the recorded result, which is looked up only when a guard reads it."""


class RecordedError(Exception):
    """The call's own error, with the attributes that `failures.classify` reads."""

    is_retryable = True

    def __init__(self, text: str = "", *, billed: bool = False) -> None:
        super().__init__(text)
        self.status_code = None if billed else 429


class NoOutcome(RecordedError):
    """The call has no recorded outcome: it paused, was cancelled by a stop, or never ran."""


class RecordedMcpResult(McpResult):
    """Its forms are looked up only when a rule reads them."""

    is_error = False

    def __init__(self, step: PastStep, recorded: Callable[[], Any]) -> None:
        self._text, self._recorded = step.text, recorded
        self.differs, self.is_wrapped = "structured" in step.metered, "wrapped" in step.metered

    @property
    def structured(self) -> Any:
        value = self._recorded() if self.differs else maybe_parse_json(self._recorded())
        return {WRAPPER_KEY: value} if self.is_wrapped else value

    @property
    def content(self) -> Any:
        if self.differs and self._text is None:
            raise Undecidable(MissingData.MCP_TEXT)
        return self._text if self.differs else self._recorded()


class RecordedCall(StateCall):
    state_only = False
    """Only the guards that update the thread's state apply to it."""
    was_executed = False
    """Whether its latest finished attempt was executed."""
    result_unknown: MissingData | None = None
    """Why it is unknown whether its result would have been accepted."""

    def __init__(self, context: AuditContext, step: PastStep, on_attempt_end: Callable[[Any], None]) -> None:
        self.context, self.step, self._on_attempt_end = context, step, on_attempt_end
        self.kind, self.name, stored = step.kind, step.name, step.stored
        self.entry = "llm" if step.kind == "model" else f"{step.kind}s.{step.name}"
        """The path of its entry in the protocol."""
        self._failures = [each for each in stored.failures if not each.shadow] if stored else []
        self._was_replaced = stored is not None and not _REPLACED_MARKS.isdisjoint(stored.marks)
        has_output = stored.output_hash is not None if stored else step.result is not UNKNOWN
        self._has_result = has_output and not self._was_replaced
        self._code = step.error if step.error in _NATIVE_CODES else None

    def on_start(self, step: StepHandle) -> None:
        attempt = self.attempt = cast(Attempt, step)
        self.state_at_start, attempt.count = attempt.run.state, max(attempt.count, self.step.attempt)
        attempt.id = self.step.id  # A message that names a step must name the recorded one.
        attempt.retry.possible = False  # Nothing really runs, so nothing needs the journal.

    def on_end(self, step: StepHandle) -> None:
        self.was_executed = self.attempt.executed
        self._on_attempt_end(self)

    def setting_of(self, guard: Guard | type[Guard]) -> str:
        """The protocol key of the rule that `guard` enforces on this call. By default its id in snake case."""
        default = "{entry}." + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", guard.id).lower()
        return (guard.setting or default).format(entry=self.entry)

    # Its outcome

    @property
    def has_outcome(self) -> bool:
        step = self.step
        if step.status not in ("ok", "failed") or (self._was_replaced and self._code is None):
            return False
        if step.error is None or self._has_result:
            return True
        # A timeout of the protocol at the time is not the call's own outcome.
        timed_out = any("timeout_seconds" in each.message for each in self._failures)
        return self._code is not None and not timed_out

    def outcome(self) -> Outcome:
        if not self.has_outcome:
            return Outcome(error=NoOutcome())
        if self.step.error is None or self._has_result:
            return Outcome(_RECORDED)
        if self.step.stored is not None and not self._failures:  # The error came from a child step.
            return Outcome(error=self.attempt.child_error or NoOutcome())
        return Outcome(
            error=RecordedError(self.step.text or "", billed=not self.step.metered.get("unbilled"))
        )

    def run(self) -> Any:
        return self.outcome().unwrap()

    async def arun(self) -> Any:
        return self.run()

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        return "interrupted" if isinstance(error, NoOutcome) else None

    def failure_code(self, error: BaseException) -> str:
        return self._code or "EXECUTION_ERROR"

    # Reading

    def batch(self) -> str | None:
        step, stored, run = self.step, self.step.stored, self.context.past_run
        if stored is None:
            reply = step.place
        else:
            requested = stored.call_id is not None and stored.upstream
            reply = stored.upstream[0] if requested and stored.upstream[0] in self.context.replies else None
        return f"{run.id} {reply}" if self.kind == "tool" and reply else None

    @property
    def args(self) -> Any:
        return self._content(self.step.args, "input")

    def value(self, result: Any) -> Any:
        return self._content(self.step.result, "output") if result is _RECORDED else result

    def mcp_result(self, result: Any) -> McpResult | None:
        if result is not _RECORDED or self.step.metered.keys().isdisjoint(("structured", "wrapped")):
            return None
        return RecordedMcpResult(self.step, lambda: self.value(result))

    def text(self, result: Any) -> str:
        value = self.value(result)
        return self.step.text or "" if result is _RECORDED else str(value)

    def error_in(self, result: Any) -> str | None:
        is_error = result is _RECORDED and self.kind == "tool" and self._code == "EXECUTION_ERROR"
        return self.step.text or "" if is_error else None

    def schema_violation(self) -> str | None:
        # The guards that count failures also call this, after the call has run.
        if self.kind == "tool" and not self.attempt.executed:
            raise Undecidable(MissingData.SCHEMA)
        return None

    def hash_input(self, hasher: StateHasher) -> Payload:
        return _payload_of(self.step.input_hash)

    def hash_output(self, hasher: StateHasher, result: Any) -> Payload:
        return _payload_of(self.step.output_hash) if result is _RECORDED else to_payload(result)

    def _content(self, content: Any, side: str) -> Any:
        if content is UNKNOWN:
            preview = getattr(self.step.stored, side, None) or ""
            is_redacted = "[redacted]" in preview and not preview.endswith("…")
            raise Undecidable(MissingData.REDACTED if is_redacted else MissingData.TRUNCATED)
        if self.kind == "node" and _has_messages(content):
            raise Undecidable(MissingData.MESSAGES)
        return content

    # Replacing its result

    def error_result(self, content: Mapping[str, Any]) -> Any:
        return content if self.kind == "tool" else NOTHING

    def result_of(self, value: Any) -> Any:
        return value

    def skipped_result(self) -> Any:
        return None if self.kind == "node" else NOTHING

    def dump_result(self, result: Any) -> Any:
        return {"value": True}  # Only whether the cache has a result matters here.

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        raise Undecidable(MissingData.RECOVERY)

    def stop_error(self, step: StepHandle) -> BaseException:
        return NoOutcome()


class RecordedModelCall(RecordedCall, ModelCall):
    def __init__(self, context: AuditContext, step: PastStep, on_attempt_end: Callable[[Any], None]) -> None:
        super().__init__(context, step, on_attempt_end)
        known = step.metered
        self.provider, self.usage = step.provider, step.usage
        self.exact = "bound" in known
        """Whether all the inputs of its hold were recorded."""
        self.is_request = "request" in known
        self.sdk_retries = step.attempt if step.id in context.retried else 0
        if self.exact:
            self.model, self.tier = known.get("asked_model"), known.get("asked_tier")
            self.max_tokens, self.model_max_output_tokens = known.get("max_tokens"), known.get("most_tokens")
            self.clampable, self.choices = known.get("clampable", False), known.get("choices", 1)
            if self.is_request:
                self.needs_price, self.billed_by = known["request"] == "joined", known.get("billed_by")
                self.billed_as = frozenset(known.get("billed_as", "").split())
                self.min_tokens, self.web_searches = known.get("min_tokens", 1), known.get("held_searches", 0)
                self.embeds, self.streams = bool(known.get("embedding")), bool(known.get("streams"))
            self.sends_request = bool(known.get("unsent"))
            counts = {each.name: known[each.name] for each in fields(Usage) if each.name in known}
            self.usage = Usage(**{"input": 0, "output": 0, **counts}) if counts else None
        elif self.usage is not None:
            # With a hold of exactly its usage, it is refused only if every possible hold would be.
            self.model = None if step.name == "model" else step.name
            self.max_tokens, self.clampable = max(self.usage.output, 1), True

    def measure_prompt(self, estimator: PromptEstimator) -> Prompt:
        used = self.usage.input if self.usage else 0
        bound, typical = self.step.metered.get("bound", used), self.step.metered.get("typical", used)
        conservative = self.step.metered.get("conservative", bound)
        return Prompt(_payload_of(self.step.input_hash), (), bound, conservative, typical)

    def parse_reply(self, result: Any) -> Reply:
        stored, usage = self.step.stored, self.usage
        reply = Reply(usage, stored.model if stored else None, free=self.step.metered.get("free", False))
        if usage is not None and self.clamp is not None:
            was_clamped = any(each.code == "OUTPUT_CLAMPED" for each in self._failures)
            if usage.output + was_clamped > self.clamp * self.choices:
                reply.usage, reply.truncated = replace(usage, output=self.clamp * self.choices), True
        if self._code == "LLM_RESPONSE_MALFORMED" or self.step.place in self.context.malformed_replies:
            reply.malformed = ""
        return reply

    def last_call(self, share: float) -> ModelCall | None:
        raise Undecidable(MissingData.RECOVERY)

    def reply_in(self, error: BaseException) -> Reply | None:
        return Reply(self.usage) if self.usage and not isinstance(error, NoOutcome) else None

    def new_passages(self, step: StepHandle, prompt: Prompt | None) -> Iterable[Passage]:
        messages = self._content(self.step.args, "input")
        return passages_in(messages) if isinstance(messages, list) else ()


def _payload_of(digest: str | None) -> Payload:
    return Payload(None, 0, opaque=digest is None, known_hash=digest or "")


def _has_messages(state: Any) -> bool:
    values = state.values() if isinstance(state, dict) else [state]
    items = (item for value in values for item in (value[-1:] if isinstance(value, list) else [value]))
    return any(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
