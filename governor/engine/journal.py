"""Keeps a tool call from running twice when its node runs again, after a resume or for a retry."""

import json
import math
from typing import Any, Self

from governor.adapter.calls import NOTHING, Call
from governor.engine.attempt import Attempt
from governor.engine.claims import allow_repeat
from governor.engine.invocation import Invocation
from governor.engine.state import JournalEntry
from governor.errors import ResumeConflict, StepFailed, StoreError
from governor.failures.fault import Fault
from governor.records import Failure
from governor.util import typed_json
from governor.util.drivers import Driver, Outcome, Poller
from governor.util.fingerprints import fingerprint
from governor.util.serialization import to_payload


class Journal:
    """One call's entry in its run's journal. It is entered for as long as the call is being made."""

    fault: Fault | None = None
    """How the call failed before its fallback paused the run. Recovery continues from there."""
    in_doubt: JournalEntry | None = None
    """The entry of an earlier run of the call that left no outcome to return."""

    def __init__(self, call: Call, invocation: Invocation, parent: Attempt | None, driver: Driver) -> None:
        self._call, self._parent, self._entries = call, parent, invocation.run.stored.journal
        self._invocation, self._claims, self._driver = invocation, invocation.claims, driver
        self._is_node_retried = call.node_attempt() > 1
        if self._is_node_retried:
            invocation.note_node_retry(call.namespace, call.node_attempt())
        self._claims.has_called_model |= call.kind == "model"
        # Providers reuse call ids, and a model that is asked again in the same node returns a new one.
        checkpointed_id = call.call_id if parent is None or parent.call.closes_history else None
        arguments = to_payload(call.args) if call.kind == "tool" else None
        identity = f"{call.kind} {call.name} {arguments.hash if arguments else ''} {checkpointed_id}"
        self.key = invocation.journal_key(call.namespace, identity)
        """Names the call across resumes."""
        # A run that the first release paused has its entries under keys with no fingerprint.
        if arguments and self.key not in self._entries and (more := fingerprint(call.args, arguments)):
            self.key = invocation.journal_key(call.namespace, f"{identity} {more}")
        executes = not call.observed and call.unknown_tool_result is None
        self.has_entry = call.kind == "tool" and call.journaled and executes
        positions = invocation.run.stored.positions
        if self.has_entry and invocation.info.resuming and positions and self.key not in self._entries:
            self.key = positions.get(self._position() or "", self.key)

    async def __aenter__(self) -> Self:
        """A framework may retry a node without waiting for its other calls, so this waits for the same one."""
        if self.has_entry:
            poller = Poller(self._driver, math.inf)
            while self._claims.running.setdefault(self.key, self) is not self:
                await poller.wait()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._claims.running.pop(self.key, None)

    def _position(self) -> str | None:
        """A second name for the call. A crash can lose the checkpoint that its namespace was derived from."""
        enclosing = (self._parent, *self._parent.ancestors) if self._parent else ()
        *inner, outermost = [self._call, *(each.call for each in enclosing)]
        if (top := outermost.position(outermost=True)) is None:
            return None
        _, *identity = json.loads(self.key)
        places = [top, [each.position(outermost=False) for each in inner]]
        return to_payload([self._invocation.info.thread, places, identity]).hash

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
            outcome = load_outcome(entry["raised"])
            if outcome.error is not None:
                self._claims.raised[self.key] = outcome.error
            return outcome
        if self.key in self._claims.results:
            return Outcome(self._claims.results[self.key])
        if "result" in entry:
            return Outcome(call.load_result(entry["result"]))
        self.in_doubt = entry
        return None

    def refuse_repeat(self, attempt: Attempt) -> Outcome:
        """Report, to the caller and in the run's record, that the call has already run."""
        call, entry = self._call, self.in_doubt or {}
        why = "but its result could not be kept" if entry["ended"] else "and its outcome is unknown"
        message = f"{call.name} has already run as {entry['step']}, {why}. It was not run again."
        if not entry["ended"]:
            message += " Check whether it took effect before calling it again."
        result = call.error_result({"status": "error", "code": "EXECUTION_ERROR", "error_message": message})
        if result is NOTHING and entry["ended"]:
            message += " Have it return JSON data, or declare it idempotent."
        action = "raise" if result is NOTHING else "retry_or_degrade"
        failure = Failure(
            code="EXECUTION_ERROR", level="ERROR", message=message, step=attempt.id, action=action
        )
        attempt.set_status("refused")
        attempt.failures.append(failure)
        return Outcome(error=StepFailed(failure)) if result is NOTHING else Outcome(result)

    def _find_entry(self) -> JournalEntry | None:
        if not self.has_entry:
            return None
        entry = self._entries.get(self.key)
        if entry is not None and self._is_node_retried:
            if entry.get("harmless"):
                return None
            if "raised" in entry and not entry.get("in_doubt"):
                allow_repeat(self._invocation.run.stored, self.key)  # That is what the retry is for.
                return None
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

    async def claim(self, attempt: Attempt) -> bool:
        """Record that a tool call starts, so that no resume or outer retry repeats it. Returns whether it may."""
        earlier, claimed = self._entries.get(self.key), False
        self._entries[self.key] = {"step": attempt.id, "ended": False}
        try:
            claimed = await self._save_claim(attempt)
        finally:
            if not claimed:
                self._restore(earlier)
        if claimed:
            self._claims.follows_model |= self._claims.has_called_model
            self._note_effect(attempt)
        return claimed

    async def _save_claim(self, attempt: Attempt) -> bool:
        invocation = self._invocation
        if not invocation.resumable:
            if invocation.persists:
                await invocation.save(attempt.driver)
            return True
        if (position := self._position()) is not None:
            attempt.run.stored.positions[position] = self.key
        try:
            await invocation.save_claim(attempt, position, attempt.driver)
        except ResumeConflict as conflict:
            attempt.set_error(self._call.conflict_error(conflict))
            return False
        except StoreError as error:
            if attempt.run.protocol.fails_closed:
                message = (
                    f"{self._call.name} was refused, because without the store a resume could run it twice"
                )
                return not attempt.fail(Fault("STORE_UNAVAILABLE", message, str(error)), "refused")
            attempt.marks.append("unchecked")
        return True

    def _restore(self, earlier: JournalEntry | None) -> None:
        """The call has not started. The store may have the claim all the same, until the next save."""
        if earlier is None:
            self._entries.remove(self.key)
        else:
            self._entries[self.key] = earlier

    def _note_effect(self, attempt: Attempt) -> None:
        for outer in attempt.ancestors:
            # A retry finds this entry only if it makes the call again in the same namespace.
            if (outer.call.kind, outer.call.namespace) == ("node", self._call.namespace):
                outer.retry.effects.setdefault(attempt.call.name, {})[self.key] = attempt.id
            else:
                outer.retry.forbidden = True

    def end(self, attempt: Attempt, outcome: Outcome) -> None:
        if not self.has_entry:
            return
        entries, key, idempotent = self._entries, self.key, attempt.policy.idempotent
        harmless = idempotent or not (attempt.took_effect or attempt.count > 1)
        had_effect = attempt.took_effect and not idempotent
        if outcome.error is None and not harmless and self._call.may_be_retried():
            self._claims.results[key] = outcome.value
        result = self._call.dump_result(outcome.value) if outcome.error is None else NOTHING
        if result is not NOTHING:
            entries[key] = {"step": attempt.id, "ended": True, "result": result, "harmless": harmless}
        elif outcome.error is None and not harmless:
            entries[key] = {"step": attempt.id, "ended": True}
        elif had_effect and (raised := dump_outcome(self._call, outcome)) is not NOTHING:
            entries[key] = {"step": attempt.id, "raised": raised, "in_doubt": _is_in_doubt(attempt)}
            assert outcome.error is not None
            self._claims.raised[key] = outcome.error
            attempt.forbid_enclosing_retries()
        elif (fault := attempt.fault) and fault.fallback_interrupted and (attempt.took_effect or self.fault):
            entries[key] = {"step": attempt.id, "fault": [fault.code, fault.message, fault.detail]}
        elif not (had_effect and attempt.status == "cancelled"):
            entries.remove(key)  # It paused or did not start. A call that was cancelled keeps its claim.


def _is_in_doubt(attempt: Attempt) -> bool:
    """Whether a call that failed may have had its effect: it timed out, or a rule rejected its result."""
    code = attempt.fault and attempt.fault.code
    return code in ("TIMEOUT", "RUN_TIMEOUT") or (attempt.output is not None and code != "EXECUTION_ERROR")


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
