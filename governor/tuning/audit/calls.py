"""Recorded steps as calls. Reading what was not recorded raises `Unknown`, whichever guard does it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING, Call, ModelCall, Reply
from governor.budget.estimates import Prompt
from governor.budget.prices import Usage
from governor.tuning.audit.missing_data import MissingData, Undecidable
from governor.tuning.history.model import UNKNOWN, PastStep
from governor.util.drivers import Outcome
from governor.util.hashing import HashChain
from governor.util.serialization import Payload, to_payload

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.run import Run
    from governor.records import StepStatus
    from governor.tuning.audit.simulation import Play

_OWN_CODES = ("NETWORK_ERROR", "TIMEOUT", "RATE_LIMITED", "EXECUTION_ERROR", "LLM_RESPONSE_MALFORMED")
_STOOD_IN = {"replaced", "stale", "answered", "filtered"}
"""Marks of a step whose stored output is not the call's own."""
_RECORDED = object()
"""The result that the recording has, which is only looked up when a guard reads it."""
_USAGE = [field.name for field in fields(Usage)]


class Raised(Exception):
    """The call's own error, with the attributes that `failures.classify` goes by."""

    is_retryable = True

    def __init__(self, text: str = "", *, billed: bool = False) -> None:
        super().__init__(text)
        self.status_code = None if billed else 429


class Left(Raised):
    """The call gave no outcome: it paused, a stop passed through it, or it never ran."""


class RecordedCall(Call):
    doubt: MissingData | None = None
    """Why it is not known whether its result would have been accepted."""
    last: Attempt | None = None
    """Its latest attempt that has ended."""

    def __init__(self, play: Play, step: PastStep, only: tuple[str, ...] | None = None) -> None:
        """With `only`, it meets no guards but those."""
        self.play, self.step, self.only = play, step, only
        self.kind, self.name = step.kind, step.name
        self.metered: Mapping[str, Any] = step.stored.metered if step.stored else {}
        self._failures = [each for each in step.stored.failures if not each.shadow] if step.stored else []
        self._stood_in = step.stored is not None and not _STOOD_IN.isdisjoint(step.stored.marks)
        self._code = step.error if step.error in _OWN_CODES else None

    def begun(self, attempt: Attempt) -> None:
        self.attempt, self.began_in = attempt, attempt.run.state
        attempt.count = max(attempt.count, self.step.attempt)
        attempt.may_be_retried = False  # Nothing really runs, so nothing needs the journal.
        if self.only is not None:
            names = (guard.id for guard in attempt.policy.guards)
            attempt.waived = tuple(name for name in names if name not in self.only)

    # How it came out

    @property
    def has_outcome(self) -> bool:
        step = self.step
        if step.status not in ("ok", "failed") or (self._stood_in and self._code is None):
            return False
        if step.error is None or self._gave_a_result:
            return True
        # A limit of the time that cut the call short was no failure of its own.
        return self._code is not None and not any(
            "timeout_seconds" in each.message for each in self._failures
        )

    @property
    def _gave_a_result(self) -> bool:
        stored = self.step.stored
        return not self._stood_in and (
            stored.output_hash is not None if stored else self.step.result is not UNKNOWN
        )

    def outcome(self) -> Outcome:
        if not self.has_outcome:
            return Outcome(error=Left())
        if self.step.error is None or self._gave_a_result:
            return Outcome(_RECORDED)
        if self.step.stored is not None and not self._failures:  # The error came from a step inside it.
            return Outcome(error=self.attempt.passed_on or Left())
        return Outcome(error=Raised(self.step.text or "", billed=not self.metered.get("unbilled")))

    def run(self) -> Any:
        return self.outcome().unwrap()

    async def arun(self) -> Any:
        return self.run()

    def signal(self, error: BaseException) -> StepStatus | None:
        return "interrupted" if isinstance(error, Left) else None

    def code_for(self, error: BaseException) -> str:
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

    def own_violation(self) -> str | None:
        # The guards that count failures ask this too, once the call has run.
        if self.kind == "tool" and not self.attempt.executed:
            raise Undecidable(MissingData.SCHEMA)
        return None

    def input_payload(self, run: Run) -> Payload:
        return _hashed(self.step.input_hash)

    def output_payload(self, run: Run, result: Any) -> Payload:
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

    # Giving something else in a result's place

    def error_answer(self, content: Mapping[str, Any]) -> Any:
        return content if self.kind == "tool" else NOTHING

    def result_of(self, value: Any) -> Any:
        return value

    def skipped(self) -> Any:
        return None if self.kind == "node" else NOTHING

    def freeze(self, result: Any) -> Any:
        return True  # Only whether the cache has a result matters here.

    def thaw(self, data: Any, *, stale_seconds: float | None = None) -> Any:
        return data

    def stand_in(self, attempt: Attempt, target: str, args: Mapping[str, Any] | None) -> Call | None:
        raise Undecidable(MissingData.RECOVERY)

    def halt(self, attempt: Attempt) -> BaseException:
        return Left()

    def pause(self, question_id: str, request: Mapping[str, Any]) -> BaseException:
        return Left()


class RecordedModelCall(RecordedCall, ModelCall):
    def __init__(self, play: Play, step: PastStep, only: tuple[str, ...] | None = None) -> None:
        super().__init__(play, step, only)
        known = self.metered
        self.provider, self.usage = step.provider, step.usage
        self.exact = "bound" in known
        """The recording has all that its hold was worked out from."""
        self.own_retries = step.attempt if step.id in play.retried else 0
        if self.exact:
            self.model, self.tier = known.get("asked_model"), known.get("asked_tier")
            self.max_tokens, self.most_tokens = known.get("max_tokens"), known.get("most_tokens")
            self.clampable, self.choices = known.get("clampable", False), known.get("choices", 1)
            counts = {name: known[name] for name in _USAGE if name in known}
            self.usage = Usage(**{"input": 0, "output": 0, **counts}) if counts else None
        elif self.usage is not None:
            # Held at just what it used, it is refused only where any hold would have been.
            self.model = None if step.name == "model" else step.name
            self.max_tokens, self.clampable = max(self.usage.output, 1), True

    def prompt(self, run: Run) -> Prompt:
        used = self.usage.input if self.usage else 0
        bound, typical = self.metered.get("bound", used), self.metered.get("typical", used)
        return Prompt(self.input_payload(run), (), bound, typical, HashChain(), (), (0, 0, 0))

    def reply(self, result: Any) -> Reply:
        stored, usage = self.step.stored, self.usage
        reply = Reply(usage, stored.model if stored else None, free=self.metered.get("free", False))
        if usage is not None and self.clamp is not None:
            was_cut = any(each.code == "OUTPUT_CLAMPED" for each in self._failures)
            if usage.output + was_cut > self.clamp * self.choices:
                reply.usage, reply.cut_short = replace(usage, output=self.clamp * self.choices), True
        if self._code == "LLM_RESPONSE_MALFORMED" or self.step.place in self.play.garbled:
            reply.malformed = ""
        return reply

    def reply_in(self, error: BaseException) -> Reply | None:
        return Reply(self.usage) if self.usage and not isinstance(error, Left) else None

    def heard(self, run: Run) -> Iterable[tuple[str, str]]:
        self._content(self.step.args, "input")
        return self.step.heard or ()


def call_of(play: Play, step: PastStep, only: tuple[str, ...] | None = None) -> RecordedCall:
    return (RecordedModelCall if step.kind == "model" else RecordedCall)(play, step, only)


def _hashed(digest: str | None) -> Payload:
    return Payload(digest or "", 0, None, opaque=digest is None)


def _has_messages(state: Any) -> bool:
    values = state.values() if isinstance(state, dict) else [state]
    items = (item for value in values for item in (value[-1:] if isinstance(value, list) else [value]))
    return any(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in items)
