"""Keeps a tool call from running twice when its node runs again, after a resume or for a retry."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from governor.adapter.calls import NOTHING, Call
from governor.errors import StepFailed
from governor.failures.fault import Fault
from governor.records import Failure
from governor.util.drivers import Outcome
from governor.util.serialization import to_payload

if TYPE_CHECKING:
    from governor.engine.attempt import Attempt
    from governor.engine.invocation import Invocation
    from governor.engine.state import Memory


class Journal:
    """One call's entry."""

    key: str | None = None
    fault: Fault | None = None
    """How the call failed before its stand-in paused the run. It goes on from there."""
    _kept = False

    def __init__(self, call: Call, invocation: Invocation, parent: Attempt | None) -> None:
        self._call, self._parent, self._memory = call, parent, invocation.run.memory
        if not invocation.run.rulebook.enforces:
            return
        if invocation.resumable or (parent is not None and parent.may_be_retried):
            # Providers reuse call ids, and a model that is asked again in the same node gives a new one.
            checkpointed_id = call.call_id if parent is None or parent.call.closes_history else None
            arguments = to_payload(call.args).hash if call.kind == "tool" else ""
            self.key = invocation.key_for(
                call.place, f"{call.kind} {call.name} {arguments} {checkpointed_id}"
            )
            self._kept = call.kind == "tool" and call.journaled and not call.observed and call.missing is None

    def replay(self) -> Outcome | None:
        """What the call gave when it ran before, if it did."""
        if (entry := self._entry()) is None:
            return None
        call = self._call
        if self._parent is not None:
            self._parent.children.append(entry["step"])
        if "fault" in entry:
            self.fault = Fault(*entry["fault"])
            return None
        if "raised" in entry:
            return call.untaped(entry["raised"])
        if "result" in entry:
            return Outcome(call.thaw(entry["result"]))
        fate = "but its result could not be kept" if entry["ended"] else "and its outcome is unknown"
        message = f"{call.name} has already run as {entry['step']}, {fate}. It was not run again."
        answer = call.error_answer({"status": "error", "code": "EXECUTION_ERROR", "error_message": message})
        if answer is not NOTHING:
            return Outcome(answer)
        message += " Have it return JSON data, or declare it idempotent."
        failure = Failure(
            code="EXECUTION_ERROR", level="ERROR", message=message, step=entry["step"], action="raise"
        )
        return Outcome(error=StepFailed(failure))

    def _entry(self) -> dict[str, Any] | None:
        if not (self._kept and self.key):
            return None
        entry: dict[str, Any] | None = self._memory.get("journal", self.key)
        around = (self._parent, *self._parent.ancestors) if self._parent else ()
        for node in (above for above in around if above.count > 1):
            if entry is not None and entry.get("harmless"):
                return None  # The retry may well be for a better result.
            # Other arguments, such as a new timestamp, do not make it another payment.
            earlier = node.effects_before.get(self._call.name, {})
            earlier.pop(self.key, None)
            if entry is None and earlier:
                return {"step": next(iter(earlier.values())), "ended": True}
        return entry

    def begin(self, attempt: Attempt) -> None:
        if attempt.call.kind != "tool" or attempt.idempotent:
            return
        if self._kept and self.key:
            self._memory.set("journal", self.key, {"step": attempt.id, "ended": False})
        for above in attempt.ancestors:
            # A retry finds this entry only if the call is made again in the very same place.
            if not self._kept or above.call.place != attempt.call.place or above.call.kind != "node":
                above.unrepeatable = True
            elif self.key:
                above.effects.setdefault(attempt.call.name, {})[self.key] = attempt.id

    def end(self, attempt: Attempt, outcome: Outcome) -> None:
        if not (self._kept and self.key):
            return
        ran = attempt.took_effect or attempt.count > 1
        frozen = self._call.freeze(outcome.value) if outcome.error is None else NOTHING
        if frozen is not NOTHING:
            entry = {
                "step": attempt.id,
                "ended": True,
                "result": frozen,
                "harmless": attempt.idempotent or not ran,
            }
            self._memory.set("journal", self.key, entry)
        elif outcome.error is None and ran and not attempt.idempotent:
            self._memory.set("journal", self.key, {"step": attempt.id, "ended": True})
        elif (
            attempt.took_effect
            and not attempt.idempotent
            and (raised := self._call.taped(outcome)) is not NOTHING
        ):
            self._memory.set("journal", self.key, {"step": attempt.id, "raised": raised})
            for above in attempt.ancestors:
                above.unrepeatable = True
        elif (fault := attempt.fault) and (attempt.took_effect or self.fault) and attempt.stood_in:
            entry = {"step": attempt.id, "fault": [fault.code, fault.message, fault.detail]}
            self._memory.set("journal", self.key, entry)
        else:
            self._memory.remove("journal", self.key)  # It paused or was cancelled, and has yet to end.


def forget_errors(memory: Memory) -> None:
    """Whoever resumes a run that failed asks for what raised to be run again, as they would unwrapped."""
    for key, entry in memory.all("journal"):
        if "raised" in entry:
            memory.remove("journal", key)
