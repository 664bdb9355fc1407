"""Keeps a tool call from running twice when its node runs again, after a resume or for a retry."""

from typing import Any

from governor.adapter.calls import NOTHING, Call
from governor.engine.attempt import Attempt
from governor.engine.invocation import Invocation
from governor.engine.state import JournalEntry
from governor.errors import StepFailed
from governor.failures.fault import Fault
from governor.records import Failure
from governor.util import typed_json
from governor.util.drivers import Outcome
from governor.util.serialization import to_payload


class Journal:
    """One call's entry in its run's journal."""

    fault: Fault | None = None
    """How the call failed before its fallback paused the run. Recovery continues from there."""

    def __init__(self, call: Call, invocation: Invocation, parent: Attempt | None) -> None:
        self._call, self._parent, self._entries = call, parent, invocation.run.stored.journal
        # Providers reuse call ids, and a model that is asked again in the same node returns a new one.
        checkpointed_id = call.call_id if parent is None or parent.call.closes_history else None
        arguments = to_payload(call.args).hash if call.kind == "tool" else ""
        self.key = invocation.journal_key(
            call.namespace, f"{call.kind} {call.name} {arguments} {checkpointed_id}"
        )
        """Names the call across resumes."""
        executes = not call.observed and call.unknown_tool_result is None
        self._has_entry = call.kind == "tool" and call.journaled and executes

    def earlier_outcome(self) -> Outcome | None:
        """What the call returned or raised when it ran before, if it did."""
        if (entry := self._find_entry()) is None:
            return None
        call = self._call
        if self._parent is not None:
            self._parent.children.append(entry["step"])
        if "fault" in entry:
            self.fault = Fault(*entry["fault"])
            return None
        if "raised" in entry:
            return load_outcome(entry["raised"])
        if "result" in entry:
            return Outcome(call.load_result(entry["result"]))
        why = "but its result could not be kept" if entry["ended"] else "and its outcome is unknown"
        message = f"{call.name} has already run as {entry['step']}, {why}. It was not run again."
        result = call.error_result({"status": "error", "code": "EXECUTION_ERROR", "error_message": message})
        if result is not NOTHING:
            return Outcome(result)
        message += " Have it return JSON data, or declare it idempotent."
        failure = Failure(
            code="EXECUTION_ERROR", level="ERROR", message=message, step=entry["step"], action="raise"
        )
        return Outcome(error=StepFailed(failure))

    def _find_entry(self) -> JournalEntry | None:
        if not self._has_entry:
            return None
        entry = self._entries.get(self.key)
        enclosing = (self._parent, *self._parent.ancestors) if self._parent else ()
        for retried in (each for each in enclosing if each.count > 1):
            if entry is not None and entry.get("harmless"):
                return None  # The retry may well be for a better result.
            # Different arguments, such as a new timestamp, do not make it another payment.
            earlier = retried.retry.earlier_effects.get(self._call.name, {})
            earlier.pop(self.key, None)
            if entry is None and earlier:
                return {"step": next(iter(earlier.values())), "ended": True}
        return entry

    def begin_non_idempotent(self, attempt: Attempt) -> None:
        """Record that a tool call has started, so that neither a resume nor an outer retry repeats it."""
        if self._has_entry:
            self._entries[self.key] = {"step": attempt.id, "ended": False}
        for outer in attempt.ancestors:
            # A retry finds this entry only if it makes the call again in the same namespace.
            if self._has_entry and (outer.call.kind, outer.call.namespace) == ("node", self._call.namespace):
                outer.retry.effects.setdefault(attempt.call.name, {})[self.key] = attempt.id
            else:
                outer.retry.forbidden = True

    def end(self, attempt: Attempt, outcome: Outcome) -> None:
        if not self._has_entry:
            return
        entries, key, idempotent = self._entries, self.key, attempt.policy.idempotent
        harmless = idempotent or not (attempt.took_effect or attempt.count > 1)
        had_effect = attempt.took_effect and not idempotent
        result = self._call.dump_result(outcome.value) if outcome.error is None else NOTHING
        if result is not NOTHING:
            entries[key] = {"step": attempt.id, "ended": True, "result": result, "harmless": harmless}
        elif outcome.error is None and not harmless:
            entries[key] = {"step": attempt.id, "ended": True}
        elif had_effect and (raised := dump_outcome(self._call, outcome)) is not NOTHING:
            entries[key] = {"step": attempt.id, "raised": raised}
            attempt.forbid_enclosing_retries()
        elif (fault := attempt.fault) and fault.fallback_interrupted and (attempt.took_effect or self.fault):
            entries[key] = {"step": attempt.id, "fault": [fault.code, fault.message, fault.detail]}
        else:
            entries.remove(key)  # It paused or was cancelled, and has yet to end.


def dump_outcome(call: Call, outcome: Outcome) -> Any:
    """An outcome as JSON data with its types, or `NOTHING` for control flow and for what cannot be serialised."""
    if (error := outcome.error) is not None:
        is_failure = call.control_flow_status(error) is None
        return typed_json.dump_error(error, call.failure_code(error)) if is_failure else NOTHING
    try:
        return {"value": typed_json.dump(outcome.value)}
    except (typed_json.Unserializable, RecursionError):
        return NOTHING


def load_outcome(data: Any) -> Outcome:
    if "value" in data:
        return Outcome(typed_json.load(data["value"]))
    return Outcome(error=typed_json.load_error(data))
