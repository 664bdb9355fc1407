"""Finds the recorded call that answers a replayed one, and says why if there is none."""

import threading
from collections import defaultdict
from collections.abc import Iterator

from governor.adapter.calls import Call
from governor.detectors.regions import REDACTED
from governor.records import Step
from governor.replay.prompts import call_parts, changed_parts, first_difference
from governor.replay.recording import call_key
from governor.replay.saved_run import SavedRun
from governor.telemetry.redaction import Redactor
from governor.util.error_text import shorten
from governor.util.serialization import Payload
from governor.util.threads import cached_property

_MAX_ARGUMENTS_SHOWN = 200
_FALLBACKS = ("use_tool", "use_model")


class CallQuery:
    """A call of the replay, in the forms in which it is compared with recorded ones."""

    def __init__(self, call: Call, input: Payload, redactor: Redactor) -> None:
        self.call, self.key, self.parts = call, call_key(call, input.hash), call_parts(call, input)
        self._input, self._redactor = input, redactor

    @cached_property
    def text(self) -> str:
        """As `Step.input`."""
        return self._redactor.redact_json(self._input.data or b"null", None)


class RecordedCalls:
    """Each recorded call answers once, and equal ones answer in their order."""

    def __init__(self, saved: SavedRun) -> None:
        self.entries = saved.calls
        self.steps = {step.id: step for step in saved.report.steps}
        self.resumed = False
        self.redacted = any(REDACTED in str(turn) for turn in saved.turns)
        """The application has been given a value with a secret taken out."""
        self._had_resume = any("resume" in turn for turn in saved.turns)
        self._had_forced_call = any(failure.action == "call_tool" for failure in saved.report.failures)
        self._lock = threading.Lock()
        self._last_served: dict[str, Step] = {}
        self._queues: dict[str, list[Step]] = defaultdict(list)
        for step in saved.report.steps:
            if step.id in self.entries:
                self._queues[self.entries[step.id]["cue"]].append(step)

    def take(self, query: CallQuery) -> Step | None:
        with self._lock:
            step = next((each for each in self._same_input(query) if not self._changes(each, query)), None)
            if step is not None:
                self._queues[key := self.entries[step.id]["cue"]].remove(step)
                self._last_served[key] = step
                self.redacted = self.redacted or REDACTED in (step.output or "")
            # A node that is resumed makes its calls again, and the journal answered those.
            elif self.resumed and (step := self._last_served.get(query.key)) and self._changes(step, query):
                return None
            return step

    def _same_input(self, query: CallQuery) -> Iterator[Step]:
        yield from self._queues.get(query.key, ())
        if self.redacted:
            # A value with a secret taken out changes the hashes after it, but not their redacted text.
            yield from (step for step in self._unserved(query.call.name) if step.input == query.text)

    def _changes(self, step: Step, query: CallQuery) -> list[str]:
        entry = self.entries[step.id]
        # A callback reports a model's other settings in another form than they are passed in.
        return changed_parts(entry.get("parts", query.parts), query.parts, only_tools="observed" in entry)

    def _unserved(self, name: str | None = None) -> list[Step]:
        steps = (step for queue in self._queues.values() for step in queue if name in (None, step.name))
        return sorted(steps, key=lambda step: step.number)

    def why_missing(self, query: CallQuery) -> str:
        with self._lock:
            same, similar = next(self._same_input(query), None), self._unserved(query.call.name)
        if same is not None:
            return f"since {same.id} was recorded, {' and '.join(self._changes(same, query))}"
        if query.key in self._last_served:
            return "the recorded run made this call fewer times"
        if query.call.kind != "model":
            return f"no recorded call had this input, {shorten(query.text, _MAX_ARGUMENTS_SHOWN)}"
        if similar and similar[0].input not in (None, query.text):
            return f"its prompt has changed, and has {first_difference(similar[0].input or '', query.text)}"
        return "no recorded call had this input"

    def enclosing_call(self, step: Step) -> Step | None:
        """The tool or model call that `step` ran inside. A replay answers that as a whole."""
        outer = self.steps.get(step.parent or "")
        return outer if outer is None or outer.kind != "node" else self.enclosing_call(outer)

    def unused(self) -> tuple[Step, ...]:
        """The calls that the recorded application made, and the replayed one did not."""
        return tuple(filter(self._is_expected, self._unserved()))

    def _is_expected(self, step: Step) -> bool:
        # A node that waited for an approval ran twice, and runs once in a replay.
        is_repeat = self._had_resume and self.entries[step.id]["cue"] in self._last_served
        return not (is_repeat or step.kind == "node" or self._is_recovery(step) or self.enclosing_call(step))

    def _is_recovery(self, step: Step) -> bool:
        """Whether the protocol may have made the call, and not the application."""
        causes = (each for name in step.upstream if name in self.steps for each in self.steps[name].failures)
        may_be_forced = self._had_forced_call and step.kind == "tool" and step.call_id is None
        return may_be_forced or any(failure.action in _FALLBACKS for failure in causes)
