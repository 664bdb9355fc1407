"""Recorded steps as calls. Reading what was not recorded raises `Unknown`, whichever guard does it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any, cast

from governor.adapter import PromptEstimator, StateCall, StepHandle
from governor.adapter.calls import NOTHING, Call, ModelCall, Reply
from governor.budget.estimates import Prompt
from governor.budget.prices import Usage
from governor.engine.attempt import Attempt
from governor.records import StepStatus
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.audit.unknown_facts import SimulatedThread, UnknownFacts
from governor.tuning.history.model import UNKNOWN, PastRun, PastStep
from governor.util.drivers import Outcome
from governor.util.hashing import HashChain, StateHasher
from governor.util.serialization import Payload, to_payload

_OWN_CODES = ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED", "EXECUTION_ERROR", "LLM_RESPONSE_MALFORMED")
_REPLACED_MARKS = {"replaced", "stale", "answered", "filtered"}
"""Marks of a step whose stored output is not the call's own."""
_RECORDED = object()
"""The result that the recording has, which is only looked up when a guard reads it."""
_USAGE = [field.name for field in fields(Usage)]


class RecordedError(Exception):
    """The call's own error, with the attributes that `failures.classify` goes by."""

    is_retryable = True

    def __init__(self, text: str = "", *, billed: bool = False) -> None:
        super().__init__(text)
        self.status_code = None if billed else 429


class NoOutcome(RecordedError):
    """The call gave no outcome: it paused, a stop passed through it, or it never ran."""


class SimulationView:
    """What calls and guards can see of the run that is being simulated."""

    past_run: PastRun
    thread: SimulatedThread
    timed: bool
    """The recording has the times of its steps."""
    unknown_facts: UnknownFacts
    """Those that end with the run."""
    retried: set[str]
    """The steps whose next attempt is in the recording."""
    malformed_replies: set[str | None]
    """In a file, the replies that ask for a call with arguments that are not JSON."""

    @abstractmethod
    def attempt_ended(self, call: RecordedCall) -> None: ...

    @abstractmethod
    def undecided(self, rules: Iterable[str], missing: MissingData) -> None: ...

    @abstractmethod
    def parallel_calls(self, step: PastStep) -> list[PastStep]: ...

    @abstractmethod
    def unknown_facts_for(self, call: RecordedCall) -> UnknownFacts: ...


class RecordedCall(StateCall):
    result_unknown: MissingData | None = None
    """Why it is not known whether its result would have been accepted."""
    last: Attempt | None = None
    """Its latest attempt that has ended."""

    def __init__(
        self, simulation: SimulationView, step: PastStep, only: tuple[str, ...] | None = None
    ) -> None:
        """With `only`, only those guards apply to it."""
        self.simulation, self.step, self.only = simulation, step, only
        self.kind, self.name = step.kind, step.name
        self.metered: Mapping[str, Any] = step.stored.metered if step.stored else {}
        self._failures = [each for each in step.stored.failures if not each.shadow] if step.stored else []
        self._was_replaced = step.stored is not None and not _REPLACED_MARKS.isdisjoint(step.stored.marks)
        self._code = step.error if step.error in _OWN_CODES else None

    def on_start(self, step: StepHandle) -> None:
        attempt = self.attempt = cast(Attempt, step)
        self.began_in, attempt.count = attempt.run.state, max(attempt.count, self.step.attempt)
        attempt.retry.possible = False  # Nothing really runs, so nothing needs the journal.

    def on_end(self, step: StepHandle) -> None:
        self.last = self.attempt
        self.simulation.attempt_ended(self)

    # Its outcome

    @property
    def has_outcome(self) -> bool:
        step = self.step
        if step.status not in ("ok", "failed") or (self._was_replaced and self._code is None):
            return False
        if step.error is None or self._has_result:
            return True
        # A limit of the time that cut the call short was no failure of its own.
        return self._code is not None and not any(
            "timeout_seconds" in each.message for each in self._failures
        )

    @property
    def _has_result(self) -> bool:
        stored = self.step.stored
        return not self._was_replaced and (
            stored.output_hash is not None if stored else self.step.result is not UNKNOWN
        )

    def outcome(self) -> Outcome:
        if not self.has_outcome:
            return Outcome(error=NoOutcome())
        if self.step.error is None or self._has_result:
            return Outcome(_RECORDED)
        if self.step.stored is not None and not self._failures:  # The error came from a step inside it.
            return Outcome(error=self.attempt.child_error or NoOutcome())
        return Outcome(error=RecordedError(self.step.text or "", billed=not self.metered.get("unbilled")))

    def run(self) -> Any:
        return self.outcome().unwrap()

    async def arun(self) -> Any:
        return self.run()

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        return "interrupted" if isinstance(error, NoOutcome) else None

    def failure_code(self, error: BaseException) -> str:
        return self._code or "EXECUTION_ERROR"

    # Reading

    @property
    def args(self) -> Any:
        return self._content(self.step.args, "input")

    def value(self, result: Any) -> Any:
        return self._content(self.step.result, "output") if result is _RECORDED else result

    def text(self, result: Any) -> str:
        value = self.value(result)
        return self.step.text or "" if result is _RECORDED else str(value)

    def error_in(self, result: Any) -> str | None:
        reports = result is _RECORDED and self.kind == "tool" and self._code == "EXECUTION_ERROR"
        return self.step.text or "" if reports else None

    def schema_violation(self) -> str | None:
        # The guards that count failures ask this too, once the call has run.
        if self.kind == "tool" and not self.attempt.executed:
            raise Undecidable(MissingData.SCHEMA)
        return None

    def hash_input(self, hasher: StateHasher) -> Payload:
        return _hashed(self.step.input_hash)

    def hash_output(self, hasher: StateHasher, result: Any) -> Payload:
        return _hashed(self.step.output_hash) if result is _RECORDED else to_payload(result)

    def _content(self, content: Any, side: str) -> Any:
        if content is UNKNOWN:
            kept = getattr(self.step.stored, side, None) or ""
            raise Undecidable(
                MissingData.REDACTED if "[redacted]" in kept and not kept.endswith("…") else MissingData.CUT
            )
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
        return True  # Only whether the cache has a result matters here.

    def load_result(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return data

    def fallback_call(self, step: StepHandle, target: str, args: Mapping[str, Any] | None) -> Call | None:
        raise Undecidable(MissingData.RECOVERY)

    def stop_error(self, step: StepHandle) -> BaseException:
        return NoOutcome()

    def pause_error(self, questions: Mapping[str, Any]) -> BaseException:
        return NoOutcome()


class RecordedModelCall(RecordedCall, ModelCall):
    def __init__(
        self, simulation: SimulationView, step: PastStep, only: tuple[str, ...] | None = None
    ) -> None:
        super().__init__(simulation, step, only)
        known = self.metered
        self.provider, self.usage = step.provider, step.usage
        self.exact = "bound" in known
        """The recording has all that its hold was worked out from."""
        self.sdk_retries = step.attempt if step.id in simulation.retried else 0
        if self.exact:
            self.model, self.tier = known.get("asked_model"), known.get("asked_tier")
            self.max_tokens, self.model_max_output_tokens = known.get("max_tokens"), known.get("most_tokens")
            self.clampable, self.choices = known.get("clampable", False), known.get("choices", 1)
            counts = {name: known[name] for name in _USAGE if name in known}
            self.usage = Usage(**{"input": 0, "output": 0, **counts}) if counts else None
        elif self.usage is not None:
            # Held at just what it used, it is refused only where any hold would have been.
            self.model = None if step.name == "model" else step.name
            self.max_tokens, self.clampable = max(self.usage.output, 1), True

    def measure_prompt(self, estimator: PromptEstimator) -> Prompt:
        used = self.usage.input if self.usage else 0
        bound, typical = self.metered.get("bound", used), self.metered.get("typical", used)
        return Prompt(_hashed(self.step.input_hash), (), bound, typical, HashChain(), (), (0, 0, 0))

    def parse_reply(self, result: Any) -> Reply:
        stored, usage = self.step.stored, self.usage
        reply = Reply(usage, stored.model if stored else None, free=self.metered.get("free", False))
        if usage is not None and self.clamp is not None:
            was_cut = any(each.code == "OUTPUT_CLAMPED" for each in self._failures)
            if usage.output + was_cut > self.clamp * self.choices:
                reply.usage, reply.truncated = replace(usage, output=self.clamp * self.choices), True
        if self._code == "LLM_RESPONSE_MALFORMED" or self.step.place in self.simulation.malformed_replies:
            reply.malformed = ""
        return reply

    def reply_in(self, error: BaseException) -> Reply | None:
        return Reply(self.usage) if self.usage and not isinstance(error, NoOutcome) else None

    def grounding_texts(self, prompt: Prompt) -> Iterable[tuple[str, str]]:
        self._content(self.step.args, "input")
        return self.step.new_messages or ()


def make_call(
    simulation: SimulationView, step: PastStep, only: tuple[str, ...] | None = None
) -> RecordedCall:
    return (RecordedModelCall if step.kind == "model" else RecordedCall)(simulation, step, only)


def _hashed(digest: str | None) -> Payload:
    return Payload(digest or "", 0, None, opaque=digest is None)


def _has_messages(state: Any) -> bool:
    values = state.values() if isinstance(state, dict) else [state]
    items = (item for value in values for item in (value[-1:] if isinstance(value, list) else [value]))
    return any(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
